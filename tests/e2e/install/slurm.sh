#!/usr/bin/env bash
# Slurm's controller, node daemon and clients, for test_slurm.py.
source "$(dirname "$0")/common.bash"

debian_packages slurmctld slurmd slurm-client munge
