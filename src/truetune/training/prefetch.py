"""The micro-batches of each step, made while the step before it runs."""

from concurrent.futures import Future, ThreadPoolExecutor

from truetune.data.batching.order import BatchSampler
from truetune.data.samples import Samples
from truetune.parallel.engine import Engine, RankBatches


class Prefetcher:
    def __init__(self, samples: Samples, plan: BatchSampler, engine: Engine) -> None:
        self._samples, self._plan, self._engine = samples, plan, engine
        self._thread = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[tuple[int, int], Future[RankBatches]] = {}  # by step and micro-batch size
        self.own_tokens = 0  # of this rank, in the step that was taken last

    def take(self, step: int) -> tuple[Samples, RankBatches]:
        """Return the step's samples, and this rank's micro-batches of the size that the engine has now."""
        samples, budget = self._of(step), self._engine.micro_batch_tokens
        ahead = self._ahead.pop((step, budget), None)
        share = ahead.result() if ahead else self._engine.share(samples)
        if step < self._plan.steps:
            self._ahead = {(step + 1, budget): self._thread.submit(self._engine.share, self._of(step + 1))}
        self.own_tokens = sum(batch.input_ids.numel() for batch in share.batches)
        return samples, share

    def _of(self, step: int) -> Samples:
        return self._samples.select(self._plan.samples(step))
