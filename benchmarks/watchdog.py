"""Measures what the watchdog and the search for slow ranks add to a step, on two CPU ranks. Linux only.

python -m benchmarks.watchdog

Stretches of steps with and without them alternate in one run. That ratio is noisy, so their own time is counted too:
the CPU time of their threads and of their calls in the training thread. The flight recorder is on in both, as it is
in plain torch.
"""

import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.runs import table
from tests.support import live, tiny
from tests.support.ranks import on_ranks
from truetune import Recipe
from truetune.monitor.watchdog.stragglers import stragglers
from truetune.monitor.watchdog.watchdog import watched
from truetune.training.build import Trainer
from truetune.training.job import Job
from truetune.training.loop import take_step

PAIRS = 15
STEPS = 8
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "max_position_embeddings": 256}


def stretch(job: Job, trainer: Trainer, after_step: Callable[[int], None]) -> float:
    """Take STEPS steps, and return their seconds."""
    started = time.perf_counter()
    for step in range(1, STEPS + 1):
        take_step(job, trainer, step)
        after_step(trainer.prefetcher.own_tokens)
    return time.perf_counter() - started


def watched_stretch(job: Job, trainer: Trainer) -> tuple[float, float]:
    """Take STEPS steps under the watchdog. Return their seconds, and the CPU seconds of the monitoring."""
    mesh = trainer.engine.mesh
    spent = []

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            started = time.thread_time()
            function(*args)
            spent.append(time.thread_time() - started)

        return call

    with watched(job.run, mesh, 600), stragglers(mesh, print) as compare:
        mesh.activity.on_change = timed(mesh.activity.on_change)
        seconds = stretch(job, trainer, timed(compare))
        threads = [thread for thread in threading.enumerate() if thread.name in ("watchdog", "stragglers")]
        assert len(threads) == 2
        spent += [time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads]
    mesh.barrier()
    return seconds, sum(spent)


def measure(recipe: Recipe) -> list[tuple[float, float, float]]:
    with live.assembled(recipe) as (job, trainer, _):
        stretch(job, trainer, lambda _: None)
        return [(stretch(job, trainer, lambda _: None), *watched_stretch(job, trainer)) for _ in range(PAIRS)]


def main(folder: Path) -> None:
    os.environ["TRUETUNE_CACHE"] = str(folder / "cache")
    data = tiny.write_jsonl(folder / "rows.jsonl", tiny.token_rows([200] * 4))
    model = tiny.save(folder / "model", "llama", **SIZES)
    pairs = on_ranks(2, measure, live.recipe(model, data, output=str(folder / "run"), train__steps=STEPS))[0]
    low, middle, high = statistics.quantiles(watching / plain for plain, watching, _ in pairs)
    total = sum(pair[1] for pair in pairs)
    table("Step, s", "With / without", "Quartiles", "Own time", is_header=True)
    share = sum(pair[2] for pair in pairs) / total
    table(f"{total / PAIRS / STEPS:.2f}", f"{middle:.3f}", f"{low:.3f} to {high:.3f}", f"{share:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
