"""Where the samples of a packed row begin. Each trainer marks that in a column of its own."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from truetune.data.read.record import RowError

_UNIT = "(seq|sequence|sample|doc|document|segment|example|pack)"
_LENGTHS = re.compile(rf"(packed_)?({_UNIT}_?)?(lens?|lengths?)")
_OFFSETS = re.compile(rf"cu_{_UNIT}_?lens(_[qk])?|boundaries|{_UNIT}_(boundaries|offsets|starts|ends|start_ids?)")
_NUMBERS = re.compile(rf"attention_mask|{_UNIT}_(ids?|idx|indices|index)")
_POSITIONS = re.compile(r"position_ids|pos_ids|positions|input_pos")


def is_marker(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_LENGTHS, _OFFSETS, _NUMBERS, _POSITIONS))


def starts(markers: Mapping[str, list[Any]], length: int) -> tuple[int, ...]:
    """The place of each sample's first token. A column that marks no boundary leaves that to the others."""
    found = {name: _boundaries(name, numbers, length) for name, numbers in markers.items()}
    marking = [name for name in found if found[name]]
    for name in marking:
        if found[name] != found[marking[0]]:
            raise RowError(f"it packs several samples, and {marking[0]} and {name} disagree about where they begin")
    return (0, *found[marking[0]]) if marking else (0,)


def _boundaries(name: str, numbers: list[Any], length: int) -> list[int]:
    """The starts after the first."""
    if not set(map(type, numbers)) <= {int, bool}:
        if name != "attention_mask" and _NUMBERS.fullmatch(name) and len(numbers) != length:
            return []
        raise RowError(f"{name} must hold whole numbers only")
    if _LENGTHS.fullmatch(name):
        if len(numbers) > 1 and (sum(numbers) != length or min(numbers) < 0):
            raise RowError(f"its {name} do not add up to its {length} tokens")
        return sorted({end for end in accumulate(numbers[:-1]) if 0 < end < length})
    if _OFFSETS.fullmatch(name):
        if numbers != sorted(numbers) or not all(0 <= number <= length for number in numbers):
            raise RowError(f"its {name} must be rising places within its {length} tokens")
        return sorted(set(numbers) - {0, length})
    if len(numbers) != length:
        if name == "attention_mask" or _POSITIONS.fullmatch(name):
            raise RowError(f"it has {length} input_ids but {len(numbers)} values in {name}")
        return []  # such as the ids of the documents that it came from
    steps = {place: after - before for place, (before, after) in enumerate(pairwise(numbers), 1)}
    if _POSITIONS.fullmatch(name):
        found = [place for place, step in steps.items() if step != 1]
        if any(numbers[place] != min(numbers) for place in found):
            raise RowError(f"its {name} neither count up nor start again, and other positions cannot be trained")
        return found
    if name == "attention_mask" and not all(numbers):
        raise RowError("its attention_mask marks padding; store rows without padding")
    found = [place for place, step in steps.items() if step]
    if found and len(found) >= len(set(numbers)):
        raise RowError(f"its {name} numbers packed samples, but a number comes back after another")
    return found
