"""Starts several ranks on this machine with torchrun's agent, and returns one result or raises one error."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from truetune.errors import RunFailed, TruetuneError
from truetune.launch.caller import python_state_kept
from truetune.launch.ranks import Interrupted
from truetune.launch.worker import posted
from truetune.monitor.watchdog.ending import Diagnosed, with_signals
from truetune.parallel import gpus
from truetune.parallel.version import require_torch_for
from truetune.signals import STOP_SIGNALS, handled
from truetune.training import heap

T = TypeVar("T")


def launch(work: Callable[[], T], ranks: int, on_cpu: bool = False) -> T:
    """Run `work` on `ranks` new processes, and return rank 0's result.

    Raises the error of the rank that failed first, since the other ranks' errors only follow from it. The ranks get
    their work and leave their results in a temporary folder, the mailbox.
    """
    require_torch_for(ranks, torch.__version__)
    with tempfile.TemporaryDirectory(prefix="truetune-") as name, _as_agent(ranks, on_cpu):
        mailbox = Path(name)
        (mailbox / "work").write_bytes(pickle.dumps(work))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            # We forward the stop signals ourselves, since the agent would give the ranks only 30 seconds to save.
            signals_to_handle="SIGHUP,SIGQUIT",
            logs_specs=DefaultLogsSpecs(str(mailbox / "logs")),
        )
        try:
            with handled(partial(_forward_signal, mailbox, ranks)):
                elastic_launch(config, sys.executable)("-P", "-m", "truetune.launch.worker", name)
        except ChildFailedError as error:
            raise _first_failure(mailbox, error) from None
        except SignalException as error:
            raise Interrupted(f"Stopped by {error.sigval.name}, without saving.") from None
        return posted(mailbox, "result")[0]


def _forward_signal(mailbox: Path, ranks: int, received: signal.Signals) -> None:
    """Send a stop signal to the ranks that are still running, or abort if they have not all started."""
    pids = posted(mailbox, "pid")
    if len(pids) < ranks:
        raise SignalException("the ranks have not started", received)
    (mailbox / "signal").write_text(received.name)
    for rank in pids.keys() - posted(mailbox, "result").keys():
        with suppress(ProcessLookupError):
            os.kill(pids[rank], received)


def _first_failure(mailbox: Path, error: ChildFailedError) -> TruetuneError:
    """Return the error that best explains why the ranks ended."""
    errors = posted(mailbox, "error")
    stop_signal = (mailbox / "signal").read_text() if (mailbox / "signal").exists() else None
    killed = {}  # the signal that killed each rank that left no error
    for rank, failure in sorted(error.failures.items()):
        if failure.exitcode < 0 and rank not in errors:
            killed[rank] = -failure.exitcode
    if stop_signal and not errors and set(killed.values()) <= set(STOP_SIGNALS):
        return Interrupted(f"Stopped by {stop_signal} before there was anything to save.")
    first = min(errors.values(), key=lambda time_and_error: time_and_error[0])[1] if errors else None
    if isinstance(first, Diagnosed):
        return with_signals(first, {rank: signal.Signals(number).name for rank, number in killed.items()})
    # The agent ends the survivors with SIGTERM. Any other signal came from outside, and is the cause.
    for rank, number in killed.items():
        if number != signal.SIGTERM:
            hint = " The system may have run out of memory." if number == signal.SIGKILL else ""
            return RunFailed(f"Rank {rank} was killed by {signal.Signals(number).name}.{hint}")
    if first:
        return first
    rank, failure = error.get_first_failure()
    return RunFailed(f"Rank {rank} ended with status {failure.exitcode}.")


@contextmanager
def _as_agent(ranks: int, on_cpu: bool) -> Iterator[None]:
    """Set what the ranks inherit, and undo what the agent does to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with python_state_kept():
        if ranks > 1 and (on_cpu or not gpus.count_usable()):
            heap.ask_for_huge_pages()
        os.environ.update(defaults | dict(os.environ))
        if on_cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.disable(logging.ERROR)
        yield
