"""`truetune suite`: rehearses a list of recipes, each in its own process or Slurm job."""
