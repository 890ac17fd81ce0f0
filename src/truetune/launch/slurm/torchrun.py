"""torchrun, without the traceback with which it ends after a signal or a failed rank and buries what the ranks said."""

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    try:
        run.main()
    except (SignalException, ChildFailedError):  # it has logged the signal, or the rank and its code
        sys.exit(1)
