"""Measures whether cost stays linear at ten times the batch, and at ten times the steps.

    python -m benchmarks.growth DATA

DATA is as for benchmarks.against_trl. Micro-batches have the same size throughout, so only the counts grow.
"""

import argparse
from pathlib import Path

from benchmarks import workloads
from benchmarks.runs import MODEL, Task, measure, table

BATCH = 4
STEPS = 2
TOKENS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    rows = workloads.load("gsm8k", options.data, options.model, 10 * BATCH * STEPS)
    table("Samples in a step", "Steps", "Tokens per second", "Start, s", "Peak, GB", is_header=True)
    for batch, steps in ((BATCH, STEPS), (10 * BATCH, STEPS), (BATCH, 10 * STEPS)):
        task = Task(options.model, rows[: batch * steps], True, batch, keys={"train.micro_batch_tokens": TOKENS})
        found = measure("truetune", task)
        table(batch, steps, f"{found.tokens_per_second:.0f}", f"{found.startup:.1f}", f"{found.peak / 1e9:.2f}")


if __name__ == "__main__":
    main()
