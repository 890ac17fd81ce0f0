"""Jobs on Slurm: their script, and the commands that submit, list and cancel them."""
