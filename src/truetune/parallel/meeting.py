"""The ranks' first meeting. They may arrive hours apart, but once all are there, connecting them has a limit."""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

_LEAST_SECONDS = 600  # NCCL needs minutes on a large cluster, however short its steps are


@contextmanager
def connecting(patience: timedelta, timeout: float) -> Iterator[None]:
    """Waits for every rank. Then ends the process if the block outlasts the timeout: NCCL cannot be interrupted."""
    shared, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore(f"truetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    meeting, position = divmod(store.add("arrivals", 1) - 1, size)  # a process may join several times
    if position == size - 1:
        store.set(f"complete/{meeting}", "")
    store.wait([f"complete/{meeting}"], patience)
    seconds = max(timeout, _LEAST_SECONDS)
    timer = threading.Timer(seconds, _give_up, (rank, seconds))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _give_up(rank: int, seconds: float) -> None:
    print(
        f"error: rank {rank} on {socket.gethostname()} could not connect to the others within {seconds:g} s, though "
        "all had started. Look at the network: NCCL_DEBUG=INFO in env shows what NCCL tries.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
