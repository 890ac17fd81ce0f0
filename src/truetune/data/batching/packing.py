"""How a step's samples are spread over ranks and micro-batches. This changes the speed, never the result."""

import heapq
import math
from collections.abc import Sequence
from typing import Literal

Batching = Literal["packed", "padded", "single"]
Shares = list[list[list[int]]]  # for each rank, its micro-batches as numbers of samples
_MOST_PADDING = 0.15  # of a padded micro-batch


def distribute(lengths: Sequence[int], ranks: int, budget: int, batching: Batching) -> Shares:
    """Micro-batches that run at the same time are of similar size, so that no rank waits.

    A micro-batch exceeds `budget` tokens, padding included, only when it is a single sample.
    """
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    if batching == "packed":
        rounds = math.ceil(sum(min(length, budget) for length in lengths) / (budget * ranks))
        while (bins := _balance(longest_first, lengths, rounds * ranks, budget)) is None:
            rounds += max(1, rounds // 32)
        bins = sorted(filter(None, bins), key=lambda members: -sum(lengths[position] for position in members))
    elif batching == "padded":
        bins = _group(longest_first, lengths, min(budget, math.ceil(sum(lengths) / ranks / (1 - _MOST_PADDING))))
        bins.sort(key=lambda members: -len(members) * lengths[members[0]])
        while len(bins) % ranks and len(largest := max(bins, key=len)) > 1:  # a rank would idle
            place, half = bins.index(largest), len(largest) // 2
            bins[place : place + 1] = [largest[:half], largest[half:]]
    else:
        bins = [[position] for position in longest_first]
    return deal(bins, ranks)


def deal(largest_first: list[list[int]], ranks: int) -> Shares:
    """Every rank gets as many micro-batches, if need be empty ones, because sharded ranks communicate in each."""
    bins = largest_first + [[] for _ in range(-len(largest_first) % ranks)]
    rounds_of_bins = [bins[start : start + ranks] for start in range(0, len(bins), ranks)]
    # Alternate the direction, or rank 0 would take the largest of every round.
    return [[row[-1 - rank if turn % 2 else rank] for turn, row in enumerate(rounds_of_bins)] for rank in range(ranks)]


def _group(longest_first: Sequence[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Neighbours in length, for as long as they fit and need little padding."""
    bins: list[list[int]] = []
    tokens = 0
    for position in longest_first:
        tokens += lengths[position]
        padded = (len(bins[-1]) + 1) * lengths[bins[-1][0]] if bins else math.inf
        if padded > budget or tokens < (1 - _MOST_PADDING) * padded:
            bins.append([])
            tokens = lengths[position]
        bins[-1].append(position)
    return bins


def _balance(order: Sequence[int], lengths: Sequence[int], size: int, budget: int) -> list[list[int]] | None:
    """Put each sample into the lightest of `size` bins. None when that overfills one."""
    bins: list[list[int]] = [[] for _ in range(size)]
    lightest = [(0, number) for number in range(size)]
    for position in order:
        load, number = lightest[0]
        if load and load + lengths[position] > budget:
            return None
        bins[number].append(position)
        heapq.heapreplace(lightest, (load + lengths[position], number))
    return bins
