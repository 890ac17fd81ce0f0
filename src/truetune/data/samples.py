"""Tokenised samples, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    """`labels` follows transformers: as long as `input_ids`, unshifted, IGNORE where a token is no target."""

    input_ids: Ids
    labels: Ids

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """The first label is never one: nothing precedes it."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))

    def head(self, length: int) -> "Sample":
        return Sample(self.input_ids[:length], self.labels[:length])


# One entry per sample. `row` counts the records of source number `source` from 1; `digest` is of the tokens.
INDEX = np.dtype([(name, "<i8") for name in ("start", "length", "targets", "source", "row", "digest")])


@dataclass(frozen=True)
class Samples:
    input_ids: Ids
    labels: Ids
    index: NDArray[np.void]
    sources: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Sample:
        entry = self.index[number]
        span = slice(entry["start"], entry["start"] + entry["length"])
        return Sample(self.input_ids[span], self.labels[span])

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
    """'rows 1-4, 9', for ascending `rows`, with at most `limit` spans."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), key=lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:limit])
    spans += " and more" if limit and len(runs) > limit else ""
    return f"row {spans}" if len(rows) == 1 else f"rows {spans}"
