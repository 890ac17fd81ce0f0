"""Runs torchrun without its final traceback after a signal or a failed rank, which would bury the ranks' errors."""

import sys

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from truetune.launch.slurm.refusal import ending_the_job
from truetune.parallel.version import require_torch_for

if __name__ == "__main__":
    with ending_the_job():
        require_torch_for(2, torch.__version__)  # the job's script starts one rank without torchrun
    try:
        run.main()
    except (SignalException, ChildFailedError):  # it has logged the signal, or the rank and its code
        sys.exit(1)
