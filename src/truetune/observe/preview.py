"""What `truetune data` shows and writes."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.order import StepPlan
from truetune.data.prepare import Dataset
from truetune.data.samples import IGNORE, Sample, Samples
from truetune.errors import BadInput, count
from truetune.observe.terminal import Terminal

OPEN, CLOSE = "⟦", "⟧"
_SHOWN_CHARACTERS = 1500  # of one stretch of a sample
_BINS = 8
_BAR = 40


def summary(samples: Samples) -> str:
    tokens, targets = int(samples.lengths.sum()), int(samples.targets.sum())
    seeing = f" ({number:,} with images)" if (number := int(samples.has_images.sum())) else ""
    return f"{count(len(samples), 'sample')}{seeing}, {tokens:,} tokens, {targets:,} of them targets"


def show(data: Dataset, plan: StepPlan, tokenizer: Any, samples: int, terminal: Terminal) -> None:
    for number in range(min(samples, len(data.train))):
        sample, place = data.train[number], data.train.select(np.array([number])).rows()
        terminal.say(f"\n{place}: {len(sample):,} tokens, {count(sample.targets, 'target')} in {OPEN} {CLOSE}", "bold")
        terminal.say_marked(_stretches(sample, tokenizer), "bold green")
    lengths = data.train.lengths
    terminal.say(
        f"\nTokens per sample: least {lengths.min():,}, median {np.median(lengths):,.0f}, most {lengths.max():,}",
        "bold",
    )
    width = -(-(int(lengths.max() - lengths.min()) + 1) // _BINS)
    heights = np.bincount((lengths - lengths.min()) // width)
    for number, height in enumerate(heights):
        low = lengths.min() + number * width
        bar = "█" * -(-_BAR * height // heights.max())
        terminal.say(f"{low:>9,} - {low + width - 1:<9,}{height:>10,} {bar}".rstrip())
    terminal.say(f"\nTraining    {summary(data.train)}")
    if data.validation:
        terminal.say(f"Validation  {summary(data.validation)}")
    terminal.say(f"Steps       {plan.steps:,}, the first with {summary(data.train.select(plan.samples(1)))}")
    if data.stop_ids:
        terminal.say(f"Stops at    {', '.join(tokenizer.convert_ids_to_tokens(list(data.stop_ids)))}")


def write_jsonl(samples: Samples, path: Path) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            for number, entry in enumerate(samples.index):
                sample = samples[number]
                place = {"source": samples.sources[entry["source"]], "row": int(entry["row"])}
                tokens = {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}
                file.write(json.dumps(place | tokens) + "\n")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


def _stretches(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text, in turns outside and inside its targets. The brackets show them in a log too."""
    stretches = []
    for is_target, group in groupby(range(len(sample)), lambda place: place > 0 and sample.labels[place] != IGNORE):
        ids = sample.input_ids[list(group)].tolist()
        text = " ".join(map(str, ids)) + " " if tokenizer is None else tokenizer.decode(ids)
        if sample.pictures and (token := sample.pictures.sight.token) is not None:
            name = tokenizer.decode([token])
            text = re.sub(f"(?:{re.escape(name)}){{2,}}", lambda run: f"{name} x {len(run[0]) // len(name)} ", text)  # noqa: B023
        if (hidden := len(text) - _SHOWN_CHARACTERS) > 100:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [... {hidden:,} characters ...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        stretches.append((f"{OPEN}{text}{CLOSE}" if is_target else text, bool(is_target)))
    return stretches
