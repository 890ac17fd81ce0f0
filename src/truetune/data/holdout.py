"""Holding out a fraction of the training data for validation."""

import numpy as np

from truetune.data.batching.order import derive_seed, permutation
from truetune.data.samples import Indices, Samples
from truetune.errors import BadInput, count


def hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Returns the samples for training and those for validation.

    The samples of one row stay on one side, and so do rows that have an equal sample. A single document is split by
    piece.
    """
    _, row_of_sample = np.unique((samples.index["source"] << 40) + samples.index["row"], return_inverse=True)
    group_of_row = _groups(row_of_sample, samples.index["digest"])
    if not group_of_row.any() and (samples.lengths - samples.targets == 1).all():
        row_of_sample = np.arange(len(samples))
        group_of_row = _groups(row_of_sample, samples.index["digest"])
    rows = len(group_of_row)
    wanted = max(1, round(fraction * rows))
    if wanted >= rows:
        raise BadInput(f"data.validation: {fraction} of {count(rows, 'row')} leaves nothing to train on.")
    if not group_of_row.any():
        raise BadInput(
            f"data.validation: all {rows:,} rows are equal or share samples, so none can be held out that training "
            "would not see. Give validation data of its own, or none."
        )
    order = group_of_row[permutation(rows, derive_seed(seed, "validation"))]
    is_held = np.isin(group_of_row[row_of_sample], _first_groups(order, wanted))
    return samples.select(~is_held), samples.select(is_held)


def _groups(row_of_sample: Indices, digests: Indices) -> Indices:
    """For each row, the first of the rows with which equal samples link it, directly or through others."""
    _, first, kind = np.unique(digests, return_index=True, return_inverse=True)
    first_row = row_of_sample[first][kind]
    is_repeat = first_row != row_of_sample
    parent = np.arange(row_of_sample.max() + 1)

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = int(parent[row])
        return row

    for one, other in zip(first_row[is_repeat].tolist(), row_of_sample[is_repeat].tolist(), strict=True):
        earlier, later = sorted((root(one), root(other)))
        parent[later] = earlier
    while (parent[parent] != parent).any():
        parent = parent[parent]
    return parent


def _first_groups(order: Indices, wanted: int) -> list[int]:
    """Takes groups as `order` names them, up to `wanted` rows. If each has more than that, it takes the smallest."""
    sizes = np.bincount(order)
    taken: set[int] = set()
    for group in order.tolist():
        if group not in taken and sizes[group] <= wanted:
            taken.add(group)
            wanted -= sizes[group]
        if not wanted:
            break
    return list(taken) or [int(order[sizes[order].argmin()])]
