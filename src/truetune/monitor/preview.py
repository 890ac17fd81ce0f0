"""Shows tokenised samples as text, for `truetune data` and for the report."""

import json
import math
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

OPEN = "⟦"
CLOSE = "⟧"
_SHOWN_CHARACTERS = 1500  # for each span of a sample
_REPORT_EXAMPLES = 3
_REPORT_SPANS = 40  # for each example
_HISTOGRAM_BINS = 8
_BAR_WIDTH = 40


def summary(samples: Samples) -> str:
    """Return one line with the numbers of samples, tokens and targets."""
    tokens = int(samples.lengths.sum())
    targets = int(samples.targets.sum())
    with_images = int(samples.has_images.sum())
    image_note = f" ({with_images:,} with images)" if with_images else ""
    return f"{count(len(samples), 'sample')}{image_note}, {tokens:,} tokens, {targets:,} of them targets"


def show(data: Dataset, sampler: BatchSampler, tokenizer: Any, sample_count: int, terminal: Terminal) -> None:
    """Print the first training samples, a histogram of the lengths, and the totals."""
    for index in range(min(sample_count, len(data.train))):
        _show_sample(data.train, index, tokenizer, terminal)
    _show_lengths(data.train, terminal)
    terminal.say(f"\nTraining    {summary(data.train)}")
    if data.validation:
        terminal.say(f"Validation  {summary(data.validation)}")
    terminal.say(f"Steps       {sampler.steps:,}, the first with {summary(data.train.select(sampler.samples(1)))}")
    if data.stop_ids:
        terminal.say(f"Stops at    {', '.join(tokenizer.convert_ids_to_tokens(list(data.stop_ids)))}")


def _show_sample(samples: Samples, index: int, tokenizer: Any, terminal: Terminal) -> None:
    """Print one sample with its targets highlighted."""
    sample = samples[index]
    row = samples.select(np.array([index])).rows()
    terminal.say(f"\n{row}: {len(sample):,} tokens, {count(sample.targets, 'target')} in {OPEN} {CLOSE}", "bold")
    # The brackets mark the targets in a log file too, which has no colours.
    spans = [
        (f"{OPEN}{text}{CLOSE}" if is_target else text, is_target) for text, is_target in _spans(sample, tokenizer)
    ]
    terminal.say_marked(spans, "bold green")


def _show_lengths(samples: Samples, terminal: Terminal) -> None:
    """Print a histogram of the samples' lengths."""
    lengths = samples.lengths
    shortest = lengths.min()
    longest = lengths.max()
    terminal.say(f"\nTokens per sample: least {shortest:,}, median {np.median(lengths):,.0f}, most {longest:,}", "bold")
    bin_width = math.ceil((int(longest - shortest) + 1) / _HISTOGRAM_BINS)
    heights = np.bincount((lengths - shortest) // bin_width)
    for index, height in enumerate(heights):
        low = shortest + index * bin_width
        bar = "█" * math.ceil(_BAR_WIDTH * height / heights.max())
        terminal.say(f"{low:>9,} - {low + bin_width - 1:<9,}{height:>10,} {bar}".rstrip())


def write_jsonl(samples: Samples, path: Path) -> None:
    """Write one JSON line for each sample, with its source, row, `input_ids` and `labels`."""
    try:
        with path.open("w", encoding="utf-8") as file:
            for index, entry in enumerate(samples.index):
                sample = samples[index]
                location = {"source": samples.sources[entry["source"]], "row": int(entry["row"])}
                tokens = {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}
                file.write(json.dumps(location | tokens) + "\n")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


def report_data_summary(data: Dataset, tokenizer: Any) -> dict[str, Any]:
    """Return the content of data.json: summary lines and a few evenly spaced samples."""
    lines = [f"Training: {summary(data.train)}"]
    if data.validation:
        lines.append(f"Validation: {summary(data.validation)}")
    indices = np.unique(np.linspace(0, len(data.train) - 1, _REPORT_EXAMPLES).astype(np.int64))
    # Stored keys: "place" is the sample's file and row, and "stretches" are its spans.
    examples = [
        {
            "place": data.train.select(np.array([index])).rows(),
            "stretches": _first_spans(_spans(data.train[index], tokenizer)),
        }
        for index in indices
    ]
    return {"summary": [*lines, *data.readings(), *data.remarks()], "examples": examples}


def _first_spans(spans: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    if len(spans) <= _REPORT_SPANS:
        return spans
    return [*spans[:_REPORT_SPANS], (" [... the rest is not shown]", False)]


def decoded(sample: Sample, tokenizer: Any) -> str:
    """Return a sample's text. Repeated image tokens are counted, and a long text is shortened in the middle."""
    ids = sample.input_ids.tolist()
    text = " ".join(map(str, ids)) + " " if tokenizer is None else tokenizer.decode(ids)
    if sample.sample_images:
        text = _collapse_image_tokens(text, sample.sample_images.vision_processor.token, tokenizer)
    hidden = len(text) - _SHOWN_CHARACTERS
    if hidden > 100:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} [... {hidden:,} characters ...] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return text


def _collapse_image_tokens(text: str, token_id: int | None, tokenizer: Any) -> str:
    """Replace each run of the image token with one token and a count, such as "<image> x 576"."""
    if token_id is None:
        return text
    token = tokenizer.decode([token_id])
    if not token:
        return text
    return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda match: f"{token} x {len(match[0]) // len(token)} ", text)


def _spans(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """Split a sample into `(text, is_target)` spans. A target span shows the labels, since those are trained."""
    groups = groupby(range(len(sample)), lambda index: bool(index > 0 and sample.labels[index] != IGNORE))
    spans = []
    for is_target, token_indices in groups:
        ids = sample.labels if is_target else sample.input_ids
        span = replace(sample, input_ids=ids[list(token_indices)])
        spans.append((decoded(span, tokenizer), is_target))
    return spans
