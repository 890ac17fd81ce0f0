"""Compares truetune with TRL's SFTTrainer on the same tokens in the same order, with the same optimizer.

    python -m benchmarks.against_trl DATA [--cases gsm8k xquad-lora] [--rounds 1] [--precision bf16] [--avx2]

DATA is a folder with gsm8k-test.jsonl and xquad.en.json. TRL's settings are swept first, and its fastest is the one
compared. Each run is a fresh process, and the two take turns. Run it on an idle machine.

Peak memory is that of the largest process. truetune's is from its first round, which runs to the end, with checkpoint,
export and verification. TRL only trains.
"""

import argparse
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.runs import MODEL, Task, measure, table

# In bf16 the two round at different places: TRL's autocast keeps the residual stream in fp32.
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SWEEP_BATCH = 4  # enough to rank the settings
TRL_SETTINGS = {"1": {"batch": 1}, "2": {"batch": 2}, "4": {"batch": 4}, "4-flat": {"batch": 4, "padding_free": True}}
CASES = [f"{name}-{method}" for name in workloads.WORKLOADS for method in ("full", "lora")]


def processor() -> str:
    """Return the processor's name, the threads, and the instructions that torch uses."""
    import torch  # not at the top, since it may read `AVX2` as it is imported

    from truetune.model.forward.products import bf16_instructions

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "A processor")
    is_limited = AVX2.items() <= os.environ.items()
    for_bf16 = "" if is_limited else " and ".join(bf16_instructions())
    used = f"{torch.backends.cpu.get_cpu_capability()}{' (forced)' * is_limited}, {for_bf16 or 'no bf16 instructions'}"
    return f"{name}, {torch.get_num_threads()} threads, {used}"


def product_peak(precision: str) -> float:
    """Return the peak FLOP/s of a matrix product, over torch's two libraries and a few sizes."""
    import torch

    from truetune.model.forward import products
    from truetune.model.values import DTYPES

    best = 0.0
    for size in (1024, 2048, 3072):
        matrix = torch.randn(size, size).to(DTYPES[precision])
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


def compare(case: str, task: Task, settings: str, rounds: int, peak: float) -> float:
    """Print the case's row of the table, and return the largest relative difference between the losses."""
    peer = replace(task, keys=TRL_SETTINGS[settings])
    pairs = [(measure("truetune", task, to_the_end=not number), measure("trl", peer)) for number in range(rounds)]
    ours, theirs = zip(*pairs, strict=True)
    memory = [ours[0].peak, median(run.peak for run in theirs)]
    speeds = [median(run.tokens_per_second for run in runs) for runs in (ours, theirs)]
    ratios = (a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, theirs, strict=True))
    table(
        case,
        *(f"{speed:.0f}" for speed in speeds),
        settings,
        f"{speeds[0] / speeds[1]:.2f}",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        f"{median(run.flops_per_second for run in ours) / peak:.0%}",
        *(f"{size / 1e9:.2f}" for size in memory),
        f"{memory[0] / memory[1]:.2f}",
        *(f"{median(run.startup for run in runs):.1f}" for runs in (ours, theirs)),
    )
    return max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours[0].lines, theirs[0].lines, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cases", nargs="+", choices=[*workloads.WORKLOADS, *CASES], default=CASES)
    parser.add_argument("--precision", choices=list(LOSS_TOLERANCE), default="fp32", help="of both trainers")
    parser.add_argument("--avx2", action="store_true", help="keep both trainers from using newer instructions")
    parser.add_argument("--steps", type=int, default=2, help="the first is warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", choices=list(TRL_SETTINGS), help="this batch instead of the sweep's best")
    options = parser.parse_args()
    gaps = []
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if options.avx2 and options.precision == "bf16":
        parser.error("AVX2 has no bf16 instructions")
    if options.avx2:
        os.environ.update(AVX2)
    peak = product_peak(options.precision)
    print(f"{processor()}. A product in {options.precision} reaches {peak / 1e9:.0f} GFLOP/s.\n")
    speeds = ("truetune", "TRL", "TRL's batch", "Ratio", "Each round", "Share of peak")
    table("Work", *speeds, "Peak, GB", "TRL's", "Ratio", "Start, s", "TRL's start, s", is_header=True)
    for case in (case for case in CASES if {case, case.split("-")[0]} & set(options.cases)):
        name, method = case.split("-")
        rows = workloads.load(name, options.data, options.model, Task.batch * options.steps)
        task = Task(options.model, rows, lora=method == "lora", precision=options.precision)
        gaps.append(compare(case, task, options.trl or fastest_settings(case, task), options.rounds, peak))
    print(f"\nThe losses differ by at most {max(gaps):.1e}.")
    if max(gaps) > LOSS_TOLERANCE[options.precision]:
        sys.exit("The losses disagree, so the two did not do the same work.")


if __name__ == "__main__":
    main()
