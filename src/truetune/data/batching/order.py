"""Which samples form step k: a pure function of the recipe and the samples' lengths."""

import bisect
import hashlib
import math
from functools import lru_cache

import numpy as np

from truetune.data.samples import Indices
from truetune.recipe.schema import Recipe


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one named use of randomness."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def permutation(size: int, seed: int) -> Indices:
    """Sorts by SplitMix64. numpy's generators may change between its releases, and a run's order may not."""
    keys = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)), kind="stable")


class BatchSampler:
    """Every sample once per epoch. A step never spans two epochs, so an epoch's last step may be short."""

    def __init__(self, lengths: Indices, recipe: Recipe) -> None:
        self._lengths = lengths
        self._recipe = recipe
        self._epoch = lru_cache(maxsize=1)(self._cut_epoch)
        self._epoch_ends = [0]
        steps, epochs, limit = recipe.train.steps, recipe.train.epochs, recipe.train.step_limit or math.inf
        self._per_epoch = None if recipe.train.batch_tokens else len(self._epoch(0)[1]) - 1
        if steps is None and self._per_epoch is None:
            while len(self._epoch_ends) <= epochs and self._epoch_ends[-1] < limit:
                self._count_next_epoch()
        self.steps = steps or int(min(limit, epochs * self._per_epoch if self._per_epoch else self._epoch_ends[-1]))

    def samples(self, step: int) -> Indices:
        """The sample numbers of `step`, which counts from 1."""
        epoch, position = self._locate(step - 1)
        order, bounds = self._epoch(epoch)
        return order[bounds[position] : bounds[position + 1]]

    def coverage(self) -> tuple[int, Indices]:
        """How many whole epochs come before the last step's, and the samples that the run takes of that one."""
        epoch, position = self._locate(self.steps - 1)
        order, bounds = self._epoch(epoch)
        return epoch, order[: bounds[position + 1]]

    def _locate(self, done: int) -> tuple[int, int]:
        if self._per_epoch:
            return divmod(done, self._per_epoch)
        while self._epoch_ends[-1] <= done:
            self._count_next_epoch()
        epoch = bisect.bisect_right(self._epoch_ends, done) - 1
        return epoch, done - self._epoch_ends[epoch]

    def _count_next_epoch(self) -> None:
        _, bounds = self._epoch(len(self._epoch_ends) - 1)
        self._epoch_ends.append(self._epoch_ends[-1] + len(bounds) - 1)

    def _cut_epoch(self, epoch: int) -> tuple[Indices, list[int]]:
        """The epoch's sample order, and where in it each step begins and ends."""
        recipe, size = self._recipe, len(self._lengths)
        order = permutation(size, derive_seed(recipe.seed, "epoch", epoch)) if recipe.data.shuffle else np.arange(size)
        if recipe.train.batch_tokens is None:
            return order, [*range(0, size, recipe.train.batch_size or size), size]
        before = np.concatenate([[0], np.cumsum(self._lengths[order])])
        bounds, pack = [0], recipe.train.pack_tokens or recipe.train.batch_tokens
        while (start := bounds[-1]) < size:
            end = int(np.searchsorted(before, before[start] + pack, side="right")) - 1
            bounds.append(max(end, start + 1))
        return order, [*bounds[: -1 : recipe.train.batch_tokens // pack], size]
