"""The host's share of the stack checks. Only plain files are read, so nothing here can block in a driver."""
