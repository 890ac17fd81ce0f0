"""Compares peak resident memory with TRL's on the same work, and with the prediction of `truetune plan`.

    python -m benchmarks.memory DATA

DATA is as for benchmarks.against_trl. truetune runs to its end, with checkpoint, export and verification. TRL only
trains, one sample at a time.
"""

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import workloads
from benchmarks.runs import MODEL, Task, measure, table, truetune_command


def planned(task: Task) -> int:
    """Return the peak bytes that `truetune plan` predicts for the task."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*truetune_command("plan", task.recipe(Path(scratch))), "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["memory"]["total"]


def row(name: str, task: Task, theirs: int | None = None) -> None:
    """Measure the task and print its row of the table. `theirs` is TRL's peak in bytes."""
    ours = measure("truetune", task, to_the_end=True).peak
    plan = planned(task)
    compared = (f"{theirs / 1e9:.2f}", f"{ours / theirs:.2f}") if theirs else ("", "")
    table(name, f"{ours / 1e9:.2f}", f"{plan / 1e9:.2f}", f"{plan / ours - 1:+.0%}", *compared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    rows = workloads.load("gsm8k", options.data, options.model, 2 * Task.batch)
    longest = {"train.micro_batch_tokens": max(len(row["input_ids"]) for row in rows)}
    table("Run", "Peak, GB", "Planned", "Error", "TRL's peak", "Ratio", is_header=True)
    for method in ("Full", "LoRA"):
        task = Task(options.model, rows, lora=method == "LoRA")
        theirs = measure("trl", replace(task, keys={"batch": 1})).peak
        row(f"{method}, micro-batches of the longest sample", replace(task, keys=longest), theirs)
        row(f"{method}, defaults", task)
        row(f"{method}, activation checkpointing", replace(task, keys={"train.activation_checkpointing": True}))


if __name__ == "__main__":
    main()
