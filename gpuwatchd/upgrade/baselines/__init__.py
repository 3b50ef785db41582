"""The daemon's own measurements, and its comparisons after a change of stack."""
