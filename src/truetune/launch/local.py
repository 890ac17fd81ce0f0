"""Starting several ranks on this machine with torchrun's agent, and speaking for them with one voice."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from truetune.checkpoint.run import Run
from truetune.errors import RunFailed, TruetuneError, error_for
from truetune.recipe.schema import Recipe


def launch(recipe: Recipe, ranks: int) -> Run:
    """Raises the error of the rank that failed first. Its peers' errors only follow from that."""
    with tempfile.TemporaryDirectory(prefix="truetune-") as name, _as_agent(ranks):
        mailbox = Path(name)
        (mailbox / "recipe.json").write_text(recipe.model_dump_json())
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(str(mailbox / "logs")),
        )
        try:
            elastic_launch(config, sys.executable)("-P", "-m", "truetune.launch.worker", name)
        except ChildFailedError as error:
            raise _first_failure(mailbox, error) from None
        except SignalException as error:
            raise RunFailed(f"Stopped by {error.sigval.name} before the run had finished.") from None
        return Run(Path((mailbox / "run").read_text()))


def _first_failure(mailbox: Path, error: ChildFailedError) -> TruetuneError:
    # The agent ends the survivors with SIGTERM. Any other signal came from outside, and is the cause.
    for rank, failure in sorted(error.failures.items()):
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM and not (mailbox / f"{rank}.error").exists():
            hint = " The system may have run out of memory." if failure.exitcode == -signal.SIGKILL else ""
            return RunFailed(f"Rank {rank} was killed by {signal.Signals(-failure.exitcode).name}.{hint}")
    if reports := [json.loads(path.read_text()) for path in mailbox.glob("*.error")]:
        first = min(reports, key=lambda report: report["time"])
        return error_for(first["exit_code"], first["message"])
    rank, failure = error.get_first_failure()
    return RunFailed(f"Rank {rank} ended with status {failure.exitcode}.")


@contextmanager
def _as_agent(ranks: int) -> Iterator[None]:
    """Set what the ranks inherit, and undo what the agent does to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment = dict(os.environ)
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    }
    silenced = logging.root.manager.disable
    os.environ.update(defaults | environment)
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(silenced)
        for key in os.environ.keys() - environment.keys():
            del os.environ[key]
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
