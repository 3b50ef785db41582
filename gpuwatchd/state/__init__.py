"""What gpuwatchd remembers of a machine."""
