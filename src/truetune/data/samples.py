"""Tokenised samples, stored end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from truetune.data.images.vision_processor import SampleImages, Tensors, VisionProcessor
from truetune.errors import number_ranges

IGNORE = -100
WEIGHT = "weight"  # the key in `Sample.values` that multiplies each target's cross-entropy

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


class ImageSizes(NamedTuple):
    """The sizes of a sample's images."""

    patches: int = 0
    pairs: int = 0  # of patches in one frame
    window_pairs: int = 0  # the same within the tower's windows, if it has any
    image_tokens: int = 0
    image_bytes: int = 0  # as files
    shape: int = 0  # equal for samples whose inputs join without filling


@dataclass(frozen=True)
class Sample:
    """One sequence of tokens.

    `labels` follows transformers: as long as `input_ids`, unshifted, and IGNORE where a token is not a target.
    Each array in `values` has one row for each target: its shape is [targets] or [targets, k].
    """

    input_ids: Ids
    labels: Ids
    pictures: SampleImages | None = None
    seen: ImageSizes = field(default_factory=ImageSizes)
    values: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, array in self.values.items():
            if len(array) != self.targets:
                raise ValueError(f"A sample has {self.targets} targets, but {len(array)} values of {name!r}.")

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """The first label is never one: nothing precedes it."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))

    @property
    def replies(self) -> list[range]:
        """The runs of targets."""
        edges = np.flatnonzero(np.diff(self.labels != IGNORE, prepend=False, append=False))
        return [range(start, end) for start, end in edges.reshape(-1, 2)]

    def image_inputs(self) -> Tensors:
        """What the model takes beside the tokens, when the sample is alone in its batch."""
        by_token, others = self.pictures.inputs(self.input_ids) if self.pictures else ({}, {})
        return {key: value[None] for key, value in by_token.items()} | others

    def head(self, length: int) -> "Sample":
        """Return the first `length` tokens, with their targets' values. `length` must lie past any image."""
        labels = self.labels[:length]
        targets = np.count_nonzero(labels[1:] != IGNORE)
        values = {name: array[:targets] for name, array in self.values.items()}
        return replace(self, input_ids=self.input_ids[:length], labels=labels, values=values)

    def encoded_values(self) -> bytes:
        """Return `values` as the token cache stores them. A sample without values takes no bytes."""
        if not self.values:
            return b""
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in self.values.items()})


# One entry per sample. `row` counts the records of source number `source` from 1; `digest` is of the tokens.
# In `Samples.records`, its `Pictures` lie from `record` to `record_end`, and its values from there to `values_end`.
_FIELDS = (
    "start",
    "length",
    "targets",
    "source",
    "row",
    "record",
    "record_end",
    "values_end",
    *ImageSizes._fields,
    "digest",
)
INDEX = np.dtype([(name, "<i8") for name in _FIELDS])


@dataclass(frozen=True)
class Samples:
    input_ids: Ids
    labels: Ids
    records: NDArray[np.uint8]
    index: NDArray[np.void]
    sources: tuple[str, ...]
    vision_processor: VisionProcessor | None = None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Sample:
        entry = self.index[number]
        span = slice(entry["start"], entry["start"] + entry["length"])
        record = self.records[entry["record"] : entry["record_end"]].data
        pictures = SampleImages(self.vision_processor, record) if self.vision_processor and record else None
        encoded = self.records[entry["record_end"] : entry["values_end"]].tobytes()
        values = safetensors.numpy.load(encoded) if encoded else {}
        return Sample(self.input_ids[span], self.labels[span], pictures, values=values)

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    @property
    def has_images(self) -> NDArray[np.bool_]:
        return self.index["image_bytes"] > 0

    @property
    def lengths(self) -> Indices:
        return self.index["length"]

    @property
    def targets(self) -> Indices:
        return self.index["targets"]

    def select(self, which: Indices | NDArray[np.bool_]) -> "Samples":
        """A subset that shares the tokens."""
        return replace(self, index=self.index[which])

    def rows(self) -> str:
        """Where these samples came from: 'a.jsonl rows 1-4, 9; b.jsonl row 2'."""
        places = sorted(set(zip(self.index["source"].tolist(), self.index["row"].tolist(), strict=True)))
        by_source = groupby(places, key=lambda place: place[0])
        return "; ".join(
            f"{self.sources[source]} {name_rows([row for _, row in group])}" for source, group in by_source
        )


def name_rows(rows: Sequence[int], limit: int | None = None) -> str:
    """Return text such as "rows 1-4, 9" for ascending `rows`, with at most `limit` ranges."""
    ranges = number_ranges(rows)
    spans = ", ".join(ranges[:limit])
    if limit and len(ranges) > limit:
        spans += " and more"
    return f"row {spans}" if len(rows) == 1 else f"rows {spans}"
