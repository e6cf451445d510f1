"""Several runs from one command: here in turn, side by side, or on SLURM."""
