"""Gloo ranks forked from a server that has done the imports: a second or two instead of torchrun's fifteen."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def skip_unless_supported(size):
    """Skip the running test if it is about to start more ranks than truetune supports on this torch."""
    if size > 1 and torch.__version__ < "2.13.0a0":
        pytest.skip(f"several ranks need torch 2.13 or later, and this is {torch.__version__}")


@contextmanager
def server():
    """Yield the context to start processes in. The fork server lacks sys.path, and hides a failed preload."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        yield _CONTEXT


def on_ranks(size, function, *args, detail=False, apart=False):
    """Return each rank's result. One rank is this process unless `apart`. `detail` compares collectives, slowly."""
    if size == 1 and not apart:
        return [function(*args)]
    with _ended(size, function, args, dist.DebugLevel.DETAIL if detail else dist.DebugLevel.OFF) as (scratch, _):
        failures = sorted(scratch.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not failures, failures[0].read_text()
        return [pickle.loads((scratch / f"{n}.result").read_bytes()) for n in range(size)]


def in_process(function, *args):
    """Return the function's result from a new process that has no process group."""
    with server() as context, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def exit_codes(size, function, *args):
    """Return the exit codes of ranks that may die. Once one has, the others are killed."""
    with _ended(size, function, args, dist.DebugLevel.OFF) as (_, codes):
        return codes


def each_to_its_end(size, function, *args):
    """Return the ranks' exit codes. When one rank dies, the others are left to end by themselves."""
    with _ended(size, function, args, dist.DebugLevel.OFF, is_patient=True) as (_, codes):
        return codes


@contextmanager
def _ended(size, function, args, debug, is_patient=False):
    """Run the ranks to their end, and yield the folder of their results and their exit codes."""
    skip_unless_supported(size)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            _CONTEXT.Process(target=_rank, args=(n, size, Path(scratch), function, args, debug)) for n in range(size)
        ]
        try:
            with server():
                for process in ranks:
                    process.start()
            while running := [p.sentinel for p in ranks if p.exitcode is None]:
                if not is_patient and any(p.exitcode for p in ranks):
                    break
                wait(running)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        yield Path(scratch), [process.exitcode for process in ranks]


def _rank(rank, size, scratch, function, args, debug):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.set_debug_level(debug)  # under DETAIL a mismatched collective is an error, not garbage
    try:
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=size)
        (scratch / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        (scratch / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
