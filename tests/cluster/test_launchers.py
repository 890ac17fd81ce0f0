"""A hang under the real launchers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.cluster import steps_of, until
from tests.support import live
from truetune import Run
from truetune.monitor.watchdog.evidence import Evidence

TIMEOUT = 5


def after_a_signal(launchers, rank, number):
    """Signal a rank, assert that every process ends, and return each launcher's stderr."""
    until(lambda: steps_of(Path("run")) > 1 or any(launcher.poll() is not None for launcher in launchers))
    processes = [child for launcher in launchers for child in psutil.Process(launcher.pid).children(recursive=True)]
    try:
        os.kill(Evidence.newest(Run("run")).heartbeat(rank).process.pid, number)
        deadline = time.monotonic() + TIMEOUT + 30
        errors = [launcher.communicate(timeout=deadline - time.monotonic())[1] for launcher in launchers]
        assert not psutil.wait_procs(processes, 1)[1]
    finally:
        for process in (*launchers, *processes):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert [launcher.returncode for launcher in launchers] == [1] * len(launchers)
    return errors


@pytest.fixture
def words(saved, tokens):
    keys = {"model.name": saved("llama"), "data.train": tokens, "output": "run", "train.steps": 10**6}
    return ["train", *(f"--{key}={value}" for key, value in keys.items()), f"--parallel.timeout_seconds={TIMEOUT}"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "verb"),
    [(signal.SIGSTOP, "stopped"), pytest.param(signal.SIGKILL, "was killed by SIGKILL", marks=pytest.mark.long)],
)
def test_nproc_ends_with_the_diagnosis_alone(words, number, verb):
    with live.start(*words, "--nproc", 3) as launcher:
        (errors,) = after_a_signal([launcher], 1, number)
    assert errors.startswith(f"error: rank 1 {verb} at step ")
    assert live.command("diagnose", "run").stdout.startswith(errors.removeprefix("error: "))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.parametrize(
    ("number", "verb"),
    [pytest.param(signal.SIGSTOP, "stopped", marks=pytest.mark.long), (signal.SIGKILL, "was killed")],
)
@pytest.mark.long
def test_two_nodes_end_with_one_diagnosis(words, port, number, verb):
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    with ExitStack() as stack:
        nodes = [stack.enter_context(live.start(*words, launcher=f"{torchrun} --node-rank {n}".split())) for n in "01"]
        errors = "".join(after_a_signal(nodes, 2, number))
    assert errors.count("error: rank ") == errors.count(f"error: rank 2 {verb} at step ") == 1, errors


# One rank comes late, which is allowed, and then none can connect.
NO_NETWORK = """
import time, torch, torch.distributed as dist
from truetune.parallel import meeting, mesh
from truetune.recipe.schema import Parallel

meeting._LEAST_SECONDS = 0
dist.init_process_group = lambda *_, **__: (print("all met", flush=True), time.sleep(100))
time.sleep(3 * mesh.world()[0])
mesh.join(Parallel(timeout_seconds=1), torch.device("cpu")).__enter__()
"""


@pytest.mark.long
def test_ranks_that_have_met_but_cannot_connect_give_up(port):
    keys = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", NO_NETWORK], env=os.environ | keys | {"RANK": rank}, **streams)
        for rank in "01"
    ]
    for number, rank in enumerate(ranks):
        assert f"all met\nerror: rank {number} on " in rank.communicate(timeout=90)[0]
        assert rank.returncode == 1
