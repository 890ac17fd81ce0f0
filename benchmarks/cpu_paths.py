"""Times a step's forward and backward passes on a CPU with and without two fast paths, in turn in one process.

python -m benchmarks.cpu_paths DATA [--full] [--rounds N]
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import workloads
from benchmarks.runs import MODEL, Task, table
from tests.support import live
from truetune.model.forward.kernels import short
from truetune.recipe import read
from truetune.training import memory

# Whether the last block skips tokens, and whether short samples get their own attention.
CASES = {"Neither": (False, False), "Last block": (True, False), "Attention": (False, True), "Both": (True, True)}


def seconds_by_case(task: Task, rounds: int) -> dict[str, float]:
    """Return the median seconds of the first step's passes. A first round is warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in CASES}
    with tempfile.TemporaryDirectory() as folder:
        recipe = read.from_tree({}, task.recipe(Path(folder)))
        with live.assembled(recipe) as (job, trainer, _):
            engine = trainer.engine
            memory.tune_for_steps(engine.mesh.device, trainer.recipe, False)
            paths = engine.sharded_model.paths
            samples = job.data.train.select(job.sampler.samples(1))
            for _ in range(1 + rounds):
                for name, (skips, is_short) in CASES.items():
                    engine.sharded_model.paths = paths if skips else replace(paths, last_block=None)
                    batches = engine.batcher.rank_batches(samples).batches
                    started = time.perf_counter()
                    with mock.patch.object(short, "MOST_KEPT", short.MOST_KEPT if is_short else 0):
                        engine.forward_backward(batches, int(samples.targets.sum()))
                    seconds[name].append(time.perf_counter() - started)
                    engine.clear_gradients()
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--full", action="store_true", help="train all weights instead of LoRA")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table("Work", "Seconds with neither", *(f"{name}, speed-up" for name in list(CASES)[1:]), is_header=True)
    for work in ("gsm8k", "xquad"):
        task = Task(options.model, workloads.load(work, options.data, options.model, 16), lora=not options.full)
        neither, *others = seconds_by_case(task, options.rounds).values()
        table(work, f"{neither:.2f}", *(f"{neither / seconds:.3f}" for seconds in others))


if __name__ == "__main__":
    main()
