"""Snapshots, their comparison, and the baselines that the daemon keeps."""
