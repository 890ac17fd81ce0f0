"""The ranks' first meeting. They may arrive hours apart, but once all are there, connecting them has a limit."""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from truetune.parallel import interface

_LEAST_SECONDS = 600  # NCCL needs minutes on a large cluster, however short its steps are
_OUTWARD = "outward address"  # of any rank that reaches the first node over a network


@contextmanager
def connecting(patience: timedelta, timeout: float) -> Iterator[None]:
    """Wait for every rank, and choose gloo's network interface.

    The process ends if the block outlasts the timeout, since NCCL cannot be interrupted.
    """
    shared, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore(f"truetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    if address := interface.outward_address():
        store.set(_OUTWARD, address)
    meeting, position = divmod(store.add("arrivals", 1) - 1, size)  # a process may join several times
    if position == size - 1:
        store.set(f"complete/{meeting}", "")
    store.wait([f"complete/{meeting}"], patience)
    interface.choose(store.get(_OUTWARD).decode() if store.check([_OUTWARD]) else None)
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
        "all had started. Look at the network: NCCL_DEBUG=INFO in env shows what NCCL tries, and "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose an interface.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
