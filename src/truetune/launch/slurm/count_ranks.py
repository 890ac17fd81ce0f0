"""Prints how many ranks a node runs if the recipe does not say: one for each usable GPU, or else one."""

import sys
from pathlib import Path

from truetune.launch import environment
from truetune.launch.slurm.refusal import ending_the_job
from truetune.recipe import read

if __name__ == "__main__":
    with ending_the_job():
        variables = read.from_file(Path(sys.argv[1])).env
        environment.enter(environment.resolvable(variables))  # they may hide GPUs or name a driver

        from truetune.parallel import gpus

        print(gpus.count_usable() or 1)
