"""Reading what lies between GPUs: RDMA ports, PCIe switches and the limits that jobs inherit."""
