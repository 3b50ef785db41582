"""What the daemon hands out: metrics, the status page and JSON."""
