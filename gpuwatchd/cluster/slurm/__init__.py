"""What Slurm's health check, prolog and epilog do. The scripts that Slurm starts are in deploy/slurm."""
