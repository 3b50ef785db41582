"""Working with cluster schedulers."""
