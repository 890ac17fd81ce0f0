"""Divides samples among the data ranks, and packs each rank's share into micro-batches. It makes no collective."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from truetune.data.batching import groups, packing
from truetune.data.batching.batch import MicroBatch
from truetune.data.samples import Ids, Indices, Sample
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import ShardedModel

_CHUNK = 1024  # samples that an evaluation collates at a time
_IMAGE_CHUNK = 16  # samples for each rank at a time, if they have images


class RankBatches(NamedTuple):
    """This rank's micro-batches for a list of samples that all data ranks divide among themselves."""

    batches: list[MicroBatch]
    prefix_lengths: Indices  # for each sample on any rank, the length of the prefix that it shares with another
    members: list[list[int]]  # for each micro-batch, the indices of its samples in the list
    split: Indices  # the samples on any rank whose pair is spread over two micro-batches

    def weighted(self, weights: Sequence[torch.Tensor] | None) -> list[MicroBatch]:
        """Return the micro-batches with the given weights: one [targets] tensor for each sample on any rank."""
        if weights is None:
            return self.batches
        return [
            batch.with_weights([weights[index].float().numpy(force=True) for index in members])
            for batch, members in zip(self.batches, self.members, strict=True)
        ]


@dataclass
class Batcher:
    """Builds the micro-batches of a sharded model. Every rank computes the same split."""

    sharded_model: ShardedModel
    mesh: Mesh
    micro_batch_tokens: int  # lowered during a run if a GPU runs out of memory
    group_size: int  # so many consecutive samples go into the same micro-batch, if they fit

    def rank_batches(self, samples: Iterable[Sample]) -> RankBatches:
        """Split the samples over the data ranks, and collate this rank's."""
        samples = list(samples)
        members_by_rank, prefix_lengths = self._split(samples)
        local_members = members_by_rank[self.mesh.data_rank]
        batches = [self.collate(samples, members) for members in local_members]
        split = groups.split_groups(members_by_rank, self.group_size)
        return RankBatches(batches, prefix_lengths, local_members, split)

    def prefix_lengths(self, samples: Sequence[Sample]) -> Indices:
        """Return the length of the prefix that each sample shares with another in `rank_batches`."""
        return self._split(samples)[1]

    def in_chunks(self, samples: Sequence[Sample]) -> Iterator[tuple[slice, RankBatches]]:
        """Yield consecutive slices of the samples with this rank's micro-batches, to collate only few at a time."""
        if not samples:
            return
        has_images = any(sample.sample_images for sample in samples)
        chunk_size = _IMAGE_CHUNK * self.mesh.size if has_images else _CHUNK
        group_starts = np.arange(0, len(samples), self.group_size)
        for starts in np.array_split(group_starts, math.ceil(len(samples) / chunk_size)):
            chunk = slice(starts[0], starts[-1] + self.group_size)
            yield chunk, self.rank_batches(samples[chunk])

    def on_one_rank(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Return the indices of the samples in each micro-batch, for a data rank that runs all of them."""
        return self._distribute(self._inputs(samples), 1)[0] if samples else []

    def collate(self, samples: Sequence[Sample], members: Sequence[int]) -> MicroBatch:
        """Return the micro-batch of the samples with those indices."""
        return self.sharded_model.collate([samples[index] for index in members])

    def _split(self, samples: Sequence[Sample]) -> tuple[packing.BinsByRank, Indices]:
        """Return the result of `_distribute` for all data ranks, and the length of each sample's shared prefix."""
        sequences = self._inputs(samples)
        members_by_rank = self._distribute(sequences, self.mesh.layout.data)
        batch_format = self.sharded_model.batch_format
        prefix_lengths = np.zeros(len(samples), np.int64)
        for members in chain.from_iterable(members_by_rank):
            prefix_lengths[members] = batch_format.prefix_lengths([sequences[index] for index in members])
        return members_by_rank, prefix_lengths

    def _inputs(self, samples: Sequence[Sample]) -> list[Ids]:
        return [self.sharded_model.batch_format.inputs(sample) for sample in samples]

    def _distribute(self, sequences: Sequence[Ids], ranks: int) -> packing.BinsByRank:
        """Pack the sequences into micro-batches, and return their indices as [data rank][micro-batch][sample].

        A pipeline schedule needs a number of micro-batches that is a multiple of the pipeline's size.
        So the sequences are packed for `ranks * pipeline size` virtual ranks.
        Each real rank then interleaves the micro-batches of its virtual ranks.
        """
        virtual_ranks = ranks * self.mesh.pipeline.size
        paths = self.sharded_model.paths
        budget = self.micro_batch_tokens
        packed = groups.distribute(sequences, self.group_size, virtual_ranks, budget, paths.batching, paths.shared)
        return [list(chain.from_iterable(zip(*packed[rank::ranks], strict=True))) for rank in range(ranks)]
