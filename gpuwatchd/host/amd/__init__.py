"""AMD GPUs, through amdgpu's and KFD's files and pyrsmi."""
