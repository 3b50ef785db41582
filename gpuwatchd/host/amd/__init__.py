"""AMD GPUs, through amdgpu's and KFD's files and pyrsmi."""

PCI_ID = 0x1002
