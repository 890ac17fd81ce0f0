"""Find where the samples of a packed row begin. Each trainer marks that in a different column."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from truetune.data.read.record import RowError

_UNIT = "(seq|sequence|sample|doc|document|segment|example|pack)"
_LENGTHS = re.compile(rf"(packed_)?({_UNIT}_?)?(lens?|lengths?)")
_OFFSETS = re.compile(rf"cu_{_UNIT}_?lens(_[qk])?|boundaries|{_UNIT}_(boundaries|offsets|starts|ends|start_ids?)")
_SAMPLE_IDS = re.compile(rf"attention_mask|{_UNIT}_(ids?|idx|indices|index)")
_POSITIONS = re.compile(r"position_ids|pos_ids|positions|input_pos")


def is_marker(name: str) -> bool:
    """Return whether a column with this snake-case name may mark the boundaries of packed samples."""
    return any(pattern.fullmatch(name) for pattern in (_LENGTHS, _OFFSETS, _SAMPLE_IDS, _POSITIONS))


def starts(markers: Mapping[str, list[Any]], length: int) -> tuple[int, ...]:
    """Return the index of each sample's first token in a row of `length` tokens.

    `markers` are the columns that may mark boundaries. Those that mark any must all agree.
    """
    by_column = {name: _boundaries(name, numbers, length) for name, numbers in markers.items()}
    marking = [name for name in by_column if by_column[name]]
    if not marking:
        return (0,)
    first = marking[0]
    for name in marking:
        if by_column[name] != by_column[first]:
            raise RowError(f"it packs several samples, and {first} and {name} disagree about where they begin")
    return (0, *by_column[first])


def _boundaries(name: str, numbers: list[Any], length: int) -> list[int]:
    """Return the start of every sample but the first, according to one column."""
    if not set(map(type, numbers)) <= {int, bool}:
        if name != "attention_mask" and _SAMPLE_IDS.fullmatch(name) and len(numbers) != length:
            return []
        raise RowError(f"{name} must contain whole numbers only")
    if _LENGTHS.fullmatch(name):
        return _from_lengths(name, numbers, length)
    if _OFFSETS.fullmatch(name):
        return _from_offsets(name, numbers, length)
    if len(numbers) != length:
        if name == "attention_mask" or _POSITIONS.fullmatch(name):
            raise RowError(f"it has {length} input_ids but {len(numbers)} values in {name}")
        return []  # such as the ids of the documents that the row came from
    if _POSITIONS.fullmatch(name):
        return _from_positions(name, numbers)
    return _from_sample_ids(name, numbers)


def _from_lengths(name: str, lengths: list[int], total: int) -> list[int]:
    if len(lengths) > 1 and (sum(lengths) != total or min(lengths) < 0):
        raise RowError(f"its {name} do not add up to its {total} tokens")
    return sorted({end for end in accumulate(lengths[:-1]) if 0 < end < total})


def _from_offsets(name: str, offsets: list[int], total: int) -> list[int]:
    if offsets != sorted(offsets) or not all(0 <= offset <= total for offset in offsets):
        raise RowError(f"its {name} must be increasing token indices within its {total} tokens")
    return sorted(set(offsets) - {0, total})


def _from_positions(name: str, positions: list[int]) -> list[int]:
    """Return the token indices at which the position ids start again."""
    restarts = [index for index, (before, after) in enumerate(pairwise(positions), 1) if after != before + 1]
    if any(positions[index] != min(positions) for index in restarts):
        raise RowError(f"its {name} neither count up nor start again, and other positions cannot be trained")
    return restarts


def _from_sample_ids(name: str, sample_ids: list[int]) -> list[int]:
    """Return the token indices at which a per-token sample id changes."""
    if name == "attention_mask" and not all(sample_ids):
        raise RowError("its attention_mask marks padding; store rows without padding")
    changes = [index for index, (before, after) in enumerate(pairwise(sample_ids), 1) if after != before]
    if changes and len(changes) >= len(set(sample_ids)):
        raise RowError(f"its {name} numbers packed samples, but a number comes back after another")
    return changes
