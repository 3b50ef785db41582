"""The child process that asks the drivers, and what the vendors' sources share in it."""
