"""Judging the network ports, and the host's set-up for traffic between GPUs."""
