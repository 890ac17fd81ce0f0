"""Measures the time and memory to build two large example recipes on a fake process group, each in a new process.

python -m benchmarks.large_models
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def measure(example: str, rank: int) -> str:
    from tests.layouts import large

    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRUETUNE_CACHE"] = folder
        total, own = large.assemble(example, rank, Path(folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = time.perf_counter() - started
    return f"{total / 1e9:.1f}B parameters, {own / 1e9:.2f}B on rank {rank}; {seconds:.1f} s, {peak / 1e9:.2f} GB"


if __name__ == "__main__":
    for example, rank in (("dense_49b", 0), ("dense_49b", 31), ("experts_120b", 0)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{example}: {pool.submit(measure, example, rank).result()}", flush=True)
