"""Prefix sharing: when neighbours in a packed row start with the same tokens, that prefix is computed once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from truetune.data.batching import packing
from truetune.data.batching.packing import BinsByRank
from truetune.data.samples import Ids

# Sharing copies keys and values. That does not pay for a prefix of a few tokens, or for a tiny part of a sample.
_MIN_PREFIX_TOKENS = 4
_MIN_PREFIX_FRACTION = 1 / 64
_SHARED_TOKENS_PER_TOKEN = 8  # the copies of this many shared tokens need at most the memory of one computed token
_OVERHEAD_TOKENS = 32  # one more micro-batch takes about as long as this many tokens


def shared_prefix_lengths(sequences: Sequence[Ids]) -> list[int]:
    """Return how many leading tokens each sequence shares with the one before it. Its last token is never shared."""
    if not sequences:
        return []
    prefix_lengths = [0]
    for previous, sequence in pairwise(sequences):
        prefix_lengths.append(_prefix_to_share(_common_prefix(previous, sequence), len(sequence)))
    return prefix_lengths


def load(sequences: Sequence[Ids]) -> int:
    """Return how many tokens of the micro-batch budget the sequences use when they are packed in this order."""
    return sum(_costs(sequences))


def distribute(sequences: Sequence[Ids], ranks: int, budget: int) -> BinsByRank:
    """Return each rank's micro-batches like `packing.distribute`, with similar sequences next to each other.

    Two assignments are tried, and the faster one is returned. The first balances the load, and counts only on the
    prefix that all sequences have. The second keeps groups with a common prefix together.
    """
    # Sorting puts sequences with a common prefix next to each other.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    position_of = {index: position for position, index in enumerate(order)}
    ordered = [sequences[index] for index in order]
    lengths = [len(sequence) for sequence in sequences]

    def computed_tokens(members: Sequence[int]) -> int:
        shared_tokens = sum(shared_prefix_lengths([sequences[index] for index in members]))
        return sum(lengths[index] for index in members) - shared_tokens

    def duration(by_rank: BinsByRank) -> int:
        """Estimate a step's time in tokens: each round lasts as long as its largest micro-batch."""
        rounds = zip(*by_rank, strict=True)
        return sum(max(map(computed_tokens, round_bins)) + _OVERHEAD_TOKENS for round_bins in rounds)

    common_to_all = min(_common_prefix(ordered[0], ordered[-1]), min(lengths) - 1)
    saved = _saved_tokens(_prefix_to_share(common_to_all, max(lengths)))
    balanced = packing.distribute([length - saved for length in lengths], ranks, max(1, budget - saved), "packed")
    for rank_bins in balanced:
        for members in rank_bins:
            members.sort(key=position_of.__getitem__)

    bins = []
    for positions in _consecutive_bins(ordered, ranks, budget):
        bins.append([order[position] for position in positions])
    grouped = packing.deal(sorted(bins, key=computed_tokens, reverse=True), ranks)
    return min(balanced, grouped, key=duration)


def _consecutive_bins(sequences: Sequence[Ids], ranks: int, budget: int) -> list[list[int]]:
    """Split the sequences into bins of neighbours: in as few rounds as `budget` allows, then as evenly as possible."""
    costs = _costs(sequences)

    def fill(limit: int) -> list[list[int]]:
        """Fill bins in order, with at most `limit` tokens each unless a bin is a single sequence."""
        bins: list[list[int]] = []
        tokens = limit  # so that the first sequence opens a bin
        for position, sequence in enumerate(sequences):
            tokens += costs[position]
            if tokens > limit:
                bins.append([])
                tokens = len(sequence)  # the first sequence of a bin shares nothing
            bins[-1].append(position)
        return bins

    rounds = math.ceil(len(fill(budget)) / ranks)
    # The smallest limit that needs no extra round gives the most even bins.
    smallest_limit = bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= rounds * ranks)
    return fill(smallest_limit)


def _costs(sequences: Sequence[Ids]) -> list[int]:
    """Return how many tokens of the budget each sequence uses when it follows the one before it."""
    prefix_lengths = shared_prefix_lengths(sequences)
    return [len(sequence) - _saved_tokens(prefix) for sequence, prefix in zip(sequences, prefix_lengths, strict=True)]


def _common_prefix(previous: Ids, sequence: Ids) -> int:
    """Return the length of the common prefix, which never includes the last token of `sequence`."""
    length = min(len(previous), len(sequence) - 1)
    differing = np.flatnonzero(previous[:length] != sequence[:length])
    return int(differing[0]) if len(differing) else length


def _prefix_to_share(prefix_length: int, length: int) -> int:
    """Return `prefix_length` if sharing it pays for a sample of `length` tokens, and otherwise 0."""
    return prefix_length if prefix_length >= max(_MIN_PREFIX_TOKENS, length * _MIN_PREFIX_FRACTION) else 0


def _saved_tokens(prefix_length: int) -> int:
    """Return how many tokens of the micro-batch budget a shared prefix saves."""
    return prefix_length - prefix_length // _SHARED_TOKENS_PER_TOKEN
