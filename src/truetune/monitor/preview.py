"""The data as people read it: in `truetune data`, and in the report."""

import json
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.batching.order import BatchSampler
from truetune.data.prepare import Dataset
from truetune.data.samples import IGNORE, Sample, Samples
from truetune.errors import BadInput, count
from truetune.monitor.terminal import Terminal

OPEN, CLOSE = "⟦", "⟧"
_SHOWN_CHARACTERS = 1500  # of one stretch of a sample
_EXAMPLES, _STRETCHES = 3, 40  # in a report
_BINS = 8
_BAR = 40


def summary(samples: Samples) -> str:
    tokens, targets = int(samples.lengths.sum()), int(samples.targets.sum())
    seeing = f" ({number:,} with images)" if (number := int(samples.has_images.sum())) else ""
    return f"{count(len(samples), 'sample')}{seeing}, {tokens:,} tokens, {targets:,} of them targets"


def show(data: Dataset, plan: BatchSampler, tokenizer: Any, samples: int, terminal: Terminal) -> None:
    for number in range(min(samples, len(data.train))):
        sample, place = data.train[number], data.train.select(np.array([number])).rows()
        terminal.say(f"\n{place}: {len(sample):,} tokens, {count(sample.targets, 'target')} in {OPEN} {CLOSE}", "bold")
        # The brackets show the targets in a log too.
        marked = [
            (f"{OPEN}{text}{CLOSE}" if is_target else text, is_target)
            for text, is_target in _stretches(sample, tokenizer)
        ]
        terminal.say_marked(marked, "bold green")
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


def for_the_report(data: Dataset, tokenizer: Any) -> dict[str, Any]:
    lines = [
        f"Training: {summary(data.train)}",
        *([f"Validation: {summary(data.validation)}"] if data.validation else []),
    ]
    numbers = np.unique(np.linspace(0, len(data.train) - 1, _EXAMPLES).astype(np.int64))
    examples = [
        {
            "place": data.train.select(np.array([n])).rows(),
            "stretches": _first(_stretches(data.train[n], tokenizer)),
        }
        for n in numbers
    ]
    return {"summary": [*lines, *data.readings(), *data.remarks()], "examples": examples}


def _first(stretches: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    return [*stretches[:_STRETCHES], (" [... the rest is not shown]", False)] if stretches[_STRETCHES:] else stretches


def decoded(sample: Sample, tokenizer: Any) -> str:
    """Shortened in the middle if it is long."""
    ids = sample.input_ids.tolist()
    text = " ".join(map(str, ids)) + " " if tokenizer is None else tokenizer.decode(ids)
    if (
        sample.pictures
        and (token := sample.pictures.vision_processor.token) is not None
        and (name := tokenizer.decode([token]))
    ):
        text = re.sub(f"(?:{re.escape(name)}){{2,}}", lambda run: f"{name} x {len(run[0]) // len(name)} ", text)
    if (hidden := len(text) - _SHOWN_CHARACTERS) > 100:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} [... {hidden:,} characters ...] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return text


def _stretches(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text, in turns outside and inside its targets. A target is shown as its label, which is trained."""
    groups = groupby(range(len(sample)), lambda place: bool(place > 0 and sample.labels[place] != IGNORE))
    stretches = []
    for is_target, places in groups:
        ids = (sample.labels if is_target else sample.input_ids)[list(places)]
        stretches.append((decoded(replace(sample, input_ids=ids), tokenizer), is_target))
    return stretches
