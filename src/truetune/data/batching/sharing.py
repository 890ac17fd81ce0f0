"""Samples that begin alike borrow those positions from their neighbour in the row, so they are computed once."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from truetune.data.batching import packing
from truetune.data.batching.packing import Shares
from truetune.data.samples import Ids

# Borrowing copies keys and values, which a few tokens, or a few in a hundred, do not pay for.
_FEWEST = 4
_SMALLEST_PART = 64
_KEPT_PART = 8  # the copy takes at most this part of the memory that a token of its own would
_PASS_TOKENS = 32  # one more micro-batch takes about as long as so many tokens


def borrowed(rows: Sequence[Ids]) -> list[int]:
    """How many tokens each takes from the one before it. It keeps at least one of its own."""
    return [0][: len(rows)] + [_worthwhile(_common(before, row), len(row)) for before, row in pairwise(rows)]


def load(rows: Sequence[Ids]) -> int:
    """How much of a micro-batch's budget they take."""
    return sum(len(row) - _saved(past) for row, past in zip(rows, borrowed(rows), strict=True))


def distribute(rows: Sequence[Ids], ranks: int, budget: int) -> Shares:
    """As `packing.distribute`, with those that begin alike side by side.

    A beginning that all have leaves the choice free, and then equal loads count. Otherwise groups stay together.
    """
    order = sorted(range(len(rows)), key=lambda number: rows[number].tobytes())
    rank_of = {number: place for place, number in enumerate(order)}
    ordered, lengths = [rows[number] for number in order], [len(row) for row in rows]
    common = min(_common(ordered[0], ordered[-1]), min(lengths) - 1)
    saved = _saved(_worthwhile(common, max(lengths)))
    free = packing.distribute([length - saved for length in lengths], ranks, max(1, budget - saved), "packed")
    free = [[sorted(members, key=rank_of.__getitem__) for members in share] for share in free]

    def tokens(members: Sequence[int]) -> int:
        return sum(lengths[number] for number in members) - sum(borrowed([rows[number] for number in members]))

    def duration(shares: Shares) -> int:
        return sum(max(map(tokens, turn)) + _PASS_TOKENS for turn in zip(*shares, strict=True))

    runs = [[order[place] for place in run] for run in _runs(ordered, ranks, budget)]
    return min(free, packing.deal(sorted(runs, key=tokens, reverse=True), ranks), key=duration)


def _runs(rows: Sequence[Ids], ranks: int, budget: int) -> list[list[int]]:
    """Neighbours, in as few rounds as the budget allows, and then as evenly as they go."""
    added = [len(row) - _saved(past) for row, past in zip(rows, borrowed(rows), strict=True)]

    def filled(limit: int) -> list[list[int]]:
        runs: list[list[int]] = []
        load = limit
        for place, row in enumerate(rows):
            if (load := load + added[place]) > limit:
                runs.append([])
                load = len(row)
            runs[-1].append(place)
        return runs

    room = (fewest := len(filled(budget))) + -fewest % ranks
    return filled(bisect_left(range(budget), True, key=lambda limit: len(filled(limit)) <= room))


def _common(before: Ids, row: Ids) -> int:
    length = min(len(before), len(row) - 1)
    differing = np.flatnonzero(before[:length] != row[:length])
    return int(differing[0]) if len(differing) else length


def _worthwhile(common: int, length: int) -> int:
    return common if common >= max(_FEWEST, length / _SMALLEST_PART) else 0


def _saved(past: int) -> int:
    """Of the budget."""
    return past - past // _KEPT_PART
