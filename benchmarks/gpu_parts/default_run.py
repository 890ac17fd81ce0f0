"""The part that uses truetune as a new user does: `train` with default settings, and then `chat`."""

import argparse
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_parts.findings import Findings
from benchmarks.gpu_parts.results import label
from benchmarks.gpu_parts.shapes import SHAPES, Shape
from tests.support import cards, tiny
from truetune.checkpoint.run import Run

_SAMPLES = 64  # four steps of the default batch
_SPEED = re.compile(r"\s+[\d,]+ tokens/s.*")  # the end of a step's line


def write_model(shape: Shape, folder: Path) -> None:
    """Write random weights in bf16. The GPU draws them, since the CPU would take longer than the training."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()


def chats(shape: Shape, tokenizer: Any) -> list[dict[str, Any]]:
    """Return chats of many lengths. The first has as many tokens as a sample may have."""
    draw = random.Random(0)
    words = shape.words()

    def chat(length: int) -> dict[str, Any]:
        """Return a chat of `length` words. Each turn begins with a letter, which counts as part of the frame."""
        text = [f" {word}" for word in draw.choices(words, k=length)]
        return tiny.chat("Q" + "".join(text[: length // 2]), "A" + "".join(text[length // 2 :]))

    frame = len(tokenizer.apply_chat_template(chat(0)["messages"], return_dict=False))
    most = shape.longest - frame
    return [chat(most), *(chat(draw.randint(most // 16, most)) for _ in range(_SAMPLES - 1))]


def truetune(findings: Findings, *arguments: object) -> list[str]:
    """Run a command and return its lines. The log gets each with its time, to show which phase was slow."""
    command = [sys.executable, "-m", "truetune", *map(str, arguments)]
    card = cards.simulated()
    started = time.monotonic()
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            lines.append(_SPEED.sub("", line).rstrip() if card else line.rstrip())
            print(f"{label(card)}{time.monotonic() - started:5.1f} s  {lines[-1]}", flush=True)
            if line.strip():
                findings.add("progress", f"The last line of `truetune {arguments[0]}` was: {lines[-1]}")
    if process.returncode:
        errors = [line for line in lines if line.startswith("error:")] or lines[-1:]
        findings.add("failure", " ".join([f"`truetune {arguments[0]}` exited with {process.returncode}.", *errors]))
        sys.exit(1)
    return lines


def train(model: Path, data: Path, run: Run, findings: Findings) -> None:
    lines = truetune(findings, "train", "--model.name", model, "--data.train", data, "--output", run.path)
    for line in lines:
        if line.startswith("note:"):
            findings.add_note(line.removeprefix("note: "))
    if not any(line.startswith("Plan") and "(cuda" in line for line in lines):
        findings.add("failure", "The run did not train on the GPU.")
    if not run.verification["passed"]:
        findings.add("failure", "The export did not pass verification.")
        return
    precision = run.recipe.model.precision
    peak = max(line["memory_bytes"] for line in run.metrics)
    findings.add(
        "result",
        f"The export is verified, after {len(run.metrics)} steps in {precision} with a peak of {peak / 1e9:.3g} GB.",
        precision=precision,
        peak_bytes=peak,
        losses=[line["loss"] for line in run.metrics],
        checks=run.verification["checks"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    findings = Findings(options.folder)
    model = options.folder / "model"
    run = Run(options.folder / "run")

    findings.add("result", f"The model has the shape {options.shape}, and random weights.", shape=options.shape)
    write_model(shape, model)
    tokenizer = shape.tokenizer()
    tokenizer.save_pretrained(model)
    data = tiny.write_jsonl(options.folder / "chats.jsonl", chats(shape, tokenizer))
    findings.add("progress", "The model and the data were written.")

    train(model, data, run, findings)
    truetune(findings, "chat", run.path, "--prompt", "what is it", "--max-tokens", 16)
    findings.add("result", "`truetune chat` answered from the export.")


if __name__ == "__main__":
    main()
