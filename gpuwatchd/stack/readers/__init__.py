"""Reads the host's side of the stack. Only plain files are read, so nothing here can block in a driver."""
