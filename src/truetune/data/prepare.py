"""From the recipe's data files to training and validation samples."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.chat import ChatRenderer
from truetune.data.order import derive_seed, permutation
from truetune.data.samples import IGNORE, Sample, Samples, collect, name_rows
from truetune.errors import BadInput, count
from truetune.recipe.schema import Recipe

SHOWN_FAULTS = 5


@dataclass(frozen=True)
class Dataset:
    train: Samples
    validation: Samples | None
    stop_ids: tuple[int, ...]  # the tokens that end the trained replies


def prepare(recipe: Recipe, tokenizer: Any, vocabulary: int, note: Callable[[str], None]) -> Dataset:
    """Expects `data.date` resolved. `vocabulary` is the number of the model's embedding rows."""
    data = recipe.data
    renderer = ChatRenderer(tokenizer, data.date)

    def load(sources: str | list[str]) -> Samples:
        names = [sources] if isinstance(sources, str) else sources
        found: list[tuple[int, int, Sample]] = []
        for number, name in enumerate(names):
            found += [(number, row, sample) for row, sample in _read(name, recipe, renderer, vocabulary, note)]
        if not found:
            raise BadInput(f"No samples to train on in {', '.join(names)}.")
        return collect(found, names)

    train, validation = load(data.train), None
    if isinstance(data.validation, float):
        train, validation = _hold_out(train, data.validation, recipe.seed)
    elif data.validation is not None:
        validation = load(data.validation)
    return Dataset(train, validation, renderer.stop_ids)


def _read(
    name: str, recipe: Recipe, renderer: ChatRenderer, vocabulary: int, note: Callable[[str], None]
) -> Iterator[tuple[int, Sample]]:
    limit, policy = recipe.data.max_length, recipe.data.overlong
    faults, overlong = [], []
    try:
        lines = Path(name).read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot read {name}: {error}.") from None
    for row, (line, text) in enumerate(((n, text) for n, text in enumerate(lines, 1) if text.strip()), 1):
        try:
            for sample in _samples(json.loads(text), renderer):
                if (worst := int(max(sample.input_ids.max(), sample.labels.max()))) >= vocabulary:
                    raise BadInput(f"token id {worst} is outside the model's vocabulary of {vocabulary}")
                if limit and len(sample) > limit:
                    if policy == "error":
                        raise BadInput(f"{len(sample)} tokens exceed data.max_length ({limit}); see data.overlong")
                    overlong.append(row)
                    if policy == "drop":
                        continue
                    sample = sample.head(limit)
                if not sample.targets:
                    raise BadInput("no token is a target")
                yield row, sample
        except (BadInput, ValueError) as error:
            faults.append(f"{name} line {line}: {error}")
            if len(faults) == SHOWN_FAULTS:
                break
    if faults:
        raise BadInput("\n".join(faults))
    if overlong:
        note(f"{name}: data.overlong is {policy} for {count(len(overlong), 'sample')}, {name_rows(overlong)}")


def _samples(record: Any, renderer: ChatRenderer) -> list[Sample]:
    if isinstance(record, dict) and "input_ids" in record:
        ids, labels = record["input_ids"], record["labels" if "labels" in record else "input_ids"]
        for values in (ids, labels):
            if not values or not isinstance(values, list) or any(type(value) is not int for value in values):
                raise BadInput("input_ids and labels must be lists of whole numbers")
        if len(ids) != len(labels):
            raise BadInput(f"{len(ids)} input_ids but {len(labels)} labels")
        for value in ids + [label for label in labels if label != IGNORE]:
            if not 0 <= value < 2**31:
                raise BadInput(f"token id {value} is outside the model's vocabulary")
        return [Sample(np.array(ids, np.int32), np.array(labels, np.int32))]
    if isinstance(record, dict) and "messages" in record:
        return renderer.samples(record["messages"], record.get("tools"))
    raise BadInput("expected an object with `messages` or `input_ids`")


def _hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Split by row, so that the samples of one chat stay on one side."""
    rows, row_of_sample = np.unique((samples.index["source"] << 40) + samples.index["row"], return_inverse=True)
    held = max(1, round(fraction * len(rows)))
    if held >= len(rows):
        raise BadInput(f"data.validation: {fraction} of {count(len(rows), 'row')} leaves nothing to train on.")
    chosen = np.isin(row_of_sample, permutation(len(rows), derive_seed(seed, "validation"))[:held])
    return samples.select(~chosen), samples.select(chosen)
