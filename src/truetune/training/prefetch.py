"""Preparing the micro-batches of each step while the step before it runs."""

from concurrent.futures import Future, ThreadPoolExecutor

from truetune.data.batching.order import BatchSampler
from truetune.data.samples import Samples
from truetune.parallel.batcher import Batcher, RankBatches


class Prefetcher:
    """Collates the next step's micro-batches in a background thread."""

    def __init__(self, samples: Samples, sampler: BatchSampler, batcher: Batcher) -> None:
        self._samples = samples
        self._sampler = sampler
        self._batcher = batcher
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._pending: dict[tuple[int, int], Future[RankBatches]] = {}  # by step and micro-batch size
        self.own_tokens = 0  # on this rank, in the step that was taken last

    def take(self, step: int) -> tuple[Samples, RankBatches]:
        """Return the step's samples, and this rank's micro-batches of the size that the batcher has now."""
        samples = self._samples_of(step)
        budget = self._batcher.micro_batch_tokens
        pending = self._pending.pop((step, budget), None)
        rank_batches = pending.result() if pending else self._batcher.rank_batches(samples)
        if step < self._sampler.steps:
            self._pending = {
                (step + 1, budget): self._thread.submit(self._batcher.rank_batches, self._samples_of(step + 1))
            }
        self.own_tokens = sum(batch.input_ids.numel() for batch in rank_batches.batches)
        return samples, rank_batches

    def _samples_of(self, step: int) -> Samples:
        return self._samples.select(self._sampler.samples(step))
