"""Starts ranks, on this machine or as a Slurm job."""
