"""Compares each phase's peak memory with the plan and the card, at real sizes on the simulated GPU, offline.

    python -m benchmarks.simulate [CASE ...] [--longest TOKENS] [--set KEY=VALUE]

Exits with 1 if a phase needs more than the plan or the card, or if a fast path is off.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_parts.findings import leaves_the_tuned_path
from benchmarks.simulate.cases import CASES
from tests.support import cards

_MOST_WORKERS = 4


def simulate(name: str, longest: int, keys: list[str]) -> dict[str, Any] | str:
    """Return what the case measured, or the end of its output if it failed."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "found.json"
        variables = {
            "SIMULATED_CUDA_DRY": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TRUETUNE_CACHE": scratch,
        }
        environment = os.environ | cards.variables(CASES[name].card) | variables
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-m", "benchmarks.simulate.dry_run", name, str(longest), str(out), *keys]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return (done.stdout + done.stderr)[-4000:] if done.returncode else json.loads(out.read_text())


def report(found: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the lines of one case's table, and what is wrong with the case."""
    from truetune.estimate.footprint import MARGIN

    # The simulator counts tensors alone, so the plan's share for CUDA's own use is taken off both limits.
    runtime = found["planned"]["runtime"]
    plan = sum(found["planned"].values()) - runtime
    card = found["card"] - runtime
    settings = [found["precision"], f"micro-batches of up to {found['micro_batch_tokens']:,} tokens", *found["kernels"]]
    if found["recomputes"]:
        settings.append("activation checkpointing")
    lines = [f"  {', '.join(settings)}", f"  {'Phase':<25}{'Peak':>9}{'Plan':>10}{'Card':>10}"]
    problems = [note for note in found["notes"] if leaves_the_tuned_path(note)]
    if plan + runtime > (1 - MARGIN["cuda"]) * found["card"]:
        problems.append(f"The plan leaves less than its margin of {MARGIN['cuda']:.0%} of the card.")
    for name, phase in found["phases"].items():
        line = f"  {name:<25}" + " ".join(f"{size / 1e9:6.1f} GB" for size in (phase["peak"], plan, card))
        if "tokens" in phase:
            line += (
                f"   {phase['tokens']:,} tokens, {phase['micro_batches']} micro-batches of "
                f"{phase['launches'] // phase['micro_batches']:,} launches, {phase['syncs']:,} host syncs, "
                f"{phase['traffic'] / 1e12:.2f} TB of traffic"
            )
        lines.append(line)
        for limit, size in {"plan": plan, "card": card}.items():
            if phase["peak"] > size:
                problems.append(f"{name} needs {(phase['peak'] - size) / 1e9:.2f} GB more than the {limit}.")
    if "generation fails" in found["answers"]:
        problems.append(f"Answers for the report: {found['answers']}")
    return lines, problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--longest", type=int, default=4096, help="tokens in the longest sample")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of the recipe")
    arguments = parser.parse_args()
    names = arguments.cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. The cases are {', '.join(CASES)}")
    if obstacle := cards.why_unavailable():
        sys.exit(f"Nothing was simulated: {obstacle}.")

    print("Simulated on the CPU. These are no results from a GPU, and they leave out fragmentation.", flush=True)
    failed = []
    with ThreadPoolExecutor(min(_MOST_WORKERS, os.cpu_count() or 1)) as pool:
        results = pool.map(partial(simulate, longest=arguments.longest, keys=arguments.set), names)
        for name, found in zip(names, results, strict=True):
            lines, problems = ([], [f"The run failed:\n{found}"]) if isinstance(found, str) else report(found)
            print(f"\n{CASES[name].title}, samples of up to {arguments.longest:,} tokens, simulated {CASES[name].card}")
            print(*lines, *(f"  FAIL: {problem}" for problem in problems), sep="\n", flush=True)
            if problems:
                failed.append(name)
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")
    print("\nEvery phase is within its plan and its card.")


if __name__ == "__main__":
    main()
