"""Compares truetune with TRL's SFTTrainer on the same tokens in the same order, with the same optimizer.

    python -m benchmarks.against_trl DATA [--cases gsm8k-full xquad-lora]

DATA is a folder with gsm8k-test.jsonl and xquad.en.json. TRL's settings are swept first, and its fastest is the one
compared. Each run is a fresh process, and the two take turns. Run it on an idle machine.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks import workloads
from benchmarks.runs import MODEL, Task, measure, table
from truetune.model.forward import products

LOSS_TOLERANCE = 1e-3
SWEEP_BATCH = 4  # enough to rank the settings
TRL_SETTINGS = {"1": {"batch": 1}, "2": {"batch": 2}, "4": {"batch": 4}, "4-flat": {"batch": 4, "padding_free": True}}
CASES = [f"{name}-{method}" for name in workloads.WORKLOADS for method in ("full", "lora")]


def product_peak() -> float:
    """Return the peak FLOP/s of a matrix product, over torch's two libraries and a few sizes."""
    best = 0.0
    for size in (1024, 2048, 3072):
        matrix = torch.randn(size, size)
        for multiply in (torch.nn.functional.linear, products.linear) * 4:
            started = time.perf_counter()
            multiply(matrix, matrix)
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def fastest_settings(case: str, task: Task) -> str:
    """Return the name of the entry of TRL_SETTINGS that is fastest on a short form of the task."""
    short = replace(task, rows=task.rows[: 2 * SWEEP_BATCH], batch=SWEEP_BATCH)
    speeds = {name: measure("trl", replace(short, keys=keys)).tokens_per_second for name, keys in TRL_SETTINGS.items()}
    print(
        f"{case}: TRL by batch: " + ", ".join(f"{name}: {rate:.0f}" for name, rate in speeds.items()), file=sys.stderr
    )
    return max(speeds, key=speeds.__getitem__)


def compare(case: str, task: Task, settings: str, rounds: int) -> float:
    """Print the case's row of the table, and return the largest relative difference between the losses."""
    peer = replace(task, keys=TRL_SETTINGS[settings])
    ours, theirs = zip(*((measure("truetune", task), measure("trl", peer)) for _ in range(rounds)), strict=True)
    speeds = [median(run.tokens_per_second for run in runs) for runs in (ours, theirs)]
    ratios = (a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, theirs, strict=True))
    table(
        case,
        *(f"{speed:.0f}" for speed in speeds),
        f"{speeds[0] / speeds[1]:.2f}",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        f"{median(run.flops_per_second for run in ours) / product_peak():.0%}",
        *(f"{median(run.startup for run in runs):.1f}" for runs in (ours, theirs)),
    )
    return max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours[0].lines, theirs[0].lines, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--steps", type=int, default=2, help="the first is warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", choices=list(TRL_SETTINGS), help="this batch instead of the sweep's best")
    options = parser.parse_args()
    gaps = []
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    starts = ("Start, s", "TRL's start, s")
    table("Work", "truetune", "TRL", "Ratio", "Each round", "Share of peak", *starts, is_header=True)
    for case in options.cases:
        name, method = case.split("-")
        rows = workloads.load(name, options.data, options.model, Task.batch * options.steps)
        task = Task(options.model, rows, lora=method == "lora")
        gaps.append(compare(case, task, options.trl or fastest_settings(case, task), options.rounds))
    print(f"The peak is {product_peak() / 1e9:.0f} GFLOP/s. The losses differ by at most {max(gaps):.1e}.")
    if max(gaps) > LOSS_TOLERANCE:
        sys.exit("The losses disagree, so the two did not do the same work.")


if __name__ == "__main__":
    main()
