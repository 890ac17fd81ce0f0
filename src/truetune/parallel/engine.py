"""Runs a step's forward and backward passes on all ranks. The training loop leaves its collectives to this module.

A data rank is a position on the data-parallel axis.
Tensor, context and pipeline ranks that have the same data rank work on the same samples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from truetune.data.batching.batch import MicroBatch, send
from truetune.data.samples import Sample, Samples
from truetune.model.forward.forward import Losses
from truetune.model.forward.module_state import state_restored
from truetune.model.forward.vocabulary_gradients import added_in_place
from truetune.model.seeds import random_state, set_random_state
from truetune.model.structure import Model
from truetune.model.values import local
from truetune.objectives.protocol import SequenceLoss, Teach, summed
from truetune.parallel.axes import data_parallel
from truetune.parallel.axes.independent import independent_passes
from truetune.parallel.axes.overlap import Overlap
from truetune.parallel.axes.replicated import ReplicatedGradients
from truetune.parallel.axes.schedule import LossFunction, Pipeline
from truetune.parallel.batcher import Batcher, RankBatches
from truetune.parallel.loss_scale import LossScale
from truetune.parallel.mesh import Mesh
from truetune.parallel.norm import gradient_norm
from truetune.parallel.placement import ParallelizedModel
from truetune.parallel.sequence_weights import weigher
from truetune.standalone.precision import full_precision
from truetune.standalone.stock_attention import bounded_attention

_TAUGHT_BATCHES = 8  # micro-batches for each pipeline rank whose teacher states an evaluation keeps at a time
T = TypeVar("T")


class Engine:
    """Computes the losses and gradients of a sharded model. Callers need not know the parallel layout."""

    def __init__(
        self, placed: ParallelizedModel, mesh: Mesh, micro_batch_tokens: int, sample: Sample, group_size: int = 1
    ) -> None:
        """Prepare to run steps on a parallelized model. Every rank must call this.

        A pipeline runs the short `sample` once, to find the shapes that its stages send.
        Each `group_size` consecutive samples go into the same micro-batch if they fit.
        """
        self.sharded_model = placed.sharded_model
        self.mesh = mesh
        self.batcher = Batcher(self.sharded_model, mesh, micro_batch_tokens, group_size)
        self.parameters = [parameter for parameter in self.sharded_model.parameters() if parameter.requires_grad]
        self.has_dropout = False  # set by the trial pass in `training/build_engine.py`
        # Returns samples with images as the checks run them. It is set in `training/build_engine.py` too.
        self.with_small_images: Callable[[Sequence[Sample]], list[Sample]] = list
        self.largest_batch = 0  # the tokens in the largest micro-batch of the latest pass
        self.loss_scale = LossScale() if placed.mixed.half_dtype == torch.float16 else None
        self._keeps_loss_scale = False
        self._placed = placed
        self._replicated = ReplicatedGradients(self.parameters, placed.stages, mesh)
        self.overlap = Overlap(self.sharded_model, mesh.device, placed.reduces_once)
        self._pipeline = Pipeline(self.sharded_model, mesh, self.overlap, sample) if self.sharded_model.stages else None

    def forward_backward(
        self, batches: Sequence[MicroBatch], divisor: int, dropout: bool = True, targets: int | None = None
    ) -> torch.Tensor:
        """Accumulate the step's gradients, and return [loss, balancing loss]. Every rank must call this.

        The loss is the weighted cross-entropy of all ranks' micro-batches, divided by `divisor`. The balancing loss is
        a mean over the step's targets, so give their number as `targets` if `divisor` counts something else.
        In fp16, clear the gradients first. They come out unscaled, and are not finite if the loss scale was too large.
        """
        return self._forward_backward(batches, divisor, dropout, targets)[0]

    def forward_backward_sequences(
        self, samples: Samples, rank_batches: RankBatches, loss: SequenceLoss, dropout: bool
    ) -> tuple[torch.Tensor, float]:
        """Accumulate the gradients of a loss on the samples' summed log-probabilities. Every rank must call this.

        Return those log-probabilities, [samples] in fp64 on the CPU, and the balancing loss.
        Only the pairs that are spread over two micro-batches need a forward pass before the training pass.
        """
        known = torch.zeros(len(samples), dtype=torch.float64)
        if len(rank_batches.split):
            known[rank_batches.split] = self.step_logprobs(samples.select(rank_batches.split))
        batches = [
            replace(batch, weigh=weigher(loss, known, batch, members, self.mesh.context)) if members else batch
            for batch, members in zip(rank_batches.batches, rank_batches.members, strict=True)
        ]
        counts = samples.targets.tolist()
        totals, batch_losses = self._forward_backward(batches, len(samples) // loss.group_size, dropout, sum(counts))
        balancing = totals[1].item() if self.sharded_model.balance else 0.0
        return summed(self._gather_logprobs(rank_batches, batch_losses, counts)), balancing

    def forward_backward_distilling(
        self, samples: Samples, rank_batches: RankBatches, teach: Teach, dropout: bool
    ) -> torch.Tensor:
        """Run the teacher, and accumulate the gradients of the distillation loss. Every rank must call this.

        Return [loss, divergence term, cross-entropy, balancing loss], each a mean over the targets.
        """
        targets = int(samples.targets.sum())
        batches = self._taught(list(samples), rank_batches.batches, rank_batches.members, teach)
        totals, batch_losses = self._forward_backward(batches, targets, dropout, targets)
        return torch.cat([totals[:1], self._sum_terms(batches, batch_losses) / targets, totals[1:]])

    def distillation_losses(self, samples: Sequence[Sample], teach: Teach) -> torch.Tensor:
        """Return [loss, divergence term, cross-entropy], summed over the targets. Every rank must call this."""
        total = torch.zeros(3, dtype=torch.float64, device=self.mesh.device)
        at_once = _TAUGHT_BATCHES * self.mesh.pipeline.size
        for chunk, rank_batches in self.batcher.in_chunks(samples):
            for start in range(0, len(rank_batches.batches), at_once):
                part = slice(start, start + at_once)
                batches = self._taught(samples[chunk], rank_batches.batches[part], rank_batches.members[part], teach)
                batch_losses = self._evaluate(batches)
                total += torch.cat([self._sum_losses(batch_losses)[:1], self._sum_terms(batches, batch_losses)])
        return total

    def _taught(
        self, samples: Sequence[Sample], batches: Sequence[MicroBatch], members: Sequence[Sequence[int]], teach: Teach
    ) -> list[MicroBatch]:
        # Set now, so that the micro-batches also shrink if the teacher runs out of memory.
        self.largest_batch = max(batch.input_ids.numel() for batch in batches)
        batch_samples = [[samples[index] for index in indices] for indices in members]
        return teach(batches, batch_samples, self.batcher.micro_batch_tokens)

    def _sum_terms(self, batches: Sequence[MicroBatch], batch_losses: Sequence[Losses]) -> torch.Tensor:
        """Return the two weighted terms of the distillation loss in fp64, summed over the targets of all ranks."""
        total = torch.zeros(2, dtype=torch.float64, device=self.mesh.device)
        if self.mesh.tensor.rank == 0:  # tensor ranks all have the same terms
            for batch, losses in zip(batches, batch_losses, strict=False):
                terms = losses.per_target if batch.weights is None else losses.per_target * batch.weights[:, None]
                total += terms.sum(0, dtype=torch.float64)
        return self.mesh.sum(total)

    def states(self, samples: Sequence[Sample]) -> list[torch.Tensor]:
        """Return each sample's states, [targets, width] on the CPU, or an empty list before the last pipeline rank.

        Every rank must call this, each data rank with samples of its own, or with none.
        """
        batch_members = self.batcher.on_one_rank(samples)
        # Sharded ranks communicate in every micro-batch, so all need equally many.
        batch_members += [[] for _ in range(self.mesh.largest(len(batch_members)) - len(batch_members))]
        with self.sharded_model.returning_states():
            outputs = self._evaluate([self.batcher.collate(samples, members) for members in batch_members])
        by_sample: dict[int, torch.Tensor] = {}
        for members, output in zip(batch_members, outputs, strict=False):
            if members:
                counts = [samples[index].targets for index in members]
                by_sample.update(zip(members, output.per_target.split(counts), strict=True))
        return [by_sample[index] for index in sorted(by_sample)]

    def _forward_backward(
        self, batches: Sequence[MicroBatch], divisor: int, dropout: bool, targets: int | None
    ) -> tuple[torch.Tensor, list[Losses]]:
        """Return the result of `forward_backward`, and this rank's share of each micro-batch's losses."""
        self.sharded_model.train(dropout)
        balance = self.sharded_model.balance
        balancing_divisor = targets or divisor

        def loss_fn(losses: Losses) -> torch.Tensor:
            if not balance:
                return losses.total / divisor
            # The sum is divided by `divisor` below, so this leaves the balancing loss divided by its own divisor.
            factor = balance.weight * (divisor / balancing_divisor)
            return (losses.total + factor * losses.balancing) / divisor

        with self.mesh.activity.during("backward"):
            batch_losses = self._run_scaled(batches, loss_fn, divisor)
            total = self._sum_losses(batch_losses)
            for parameter in self.parameters:
                # A sharded parameter that no sample used gets a zero gradient. Unsharded ones must too, or the
                # layout would decide whether momentum moves them.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self._replicated.all_reduce()
        total[0].div_(divisor)
        total[1].div_(balancing_divisor)
        return total, batch_losses

    def _run_scaled(self, batches: Sequence[MicroBatch], loss_fn: LossFunction, divisor: int) -> list[Losses]:
        """Run the forward and backward passes with the loss scale, if any. The losses are unscaled."""
        if self.loss_scale is None:
            return self._run(batches, loss_fn)
        scale = self.loss_scale.value
        factor = self.loss_scale.weight_factor(divisor)

        def unscaled(losses: Losses) -> Losses:
            return losses._replace(total=losses.total / factor)

        scaled_batches = [_with_scaled_weights(batch, factor) for batch in batches]
        batch_losses = self._run(scaled_batches, lambda losses: scale * loss_fn(unscaled(losses)))
        if not self._keeps_loss_scale:
            with torch.no_grad():
                for parameter in self.parameters:
                    if parameter.grad is not None:
                        local(parameter.grad).div_(scale)
        return list(map(unscaled, batch_losses))

    @contextmanager
    def keeping_loss_scale(self) -> Iterator[None]:
        """Leave the gradients multiplied by the loss scale in the block, for an update that divides as it reads."""
        self._keeps_loss_scale = True
        try:
            yield
        finally:
            self._keeps_loss_scale = False

    def clear_gradients(self) -> None:
        """Free the gradients of all trainable parameters."""
        for parameter in self.parameters:
            parameter.grad = None

    def gradient_norm(self) -> torch.Tensor:
        """Return the global norm of the unscaled gradients, an fp64 scalar on the device. Every rank must call this."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = gradient_norm(gradients, self._replicated.counts, self.mesh)
        return norm / self.loss_scale.value if self.loss_scale and self._keeps_loss_scale else norm

    def total_loss(self, batches: Sequence[MicroBatch]) -> float:
        """Return all ranks' summed, weighted cross-entropy, without dropout. Every rank must call this."""
        return self._sum_losses(self._evaluate(batches))[0].item()

    def logprobs(self, samples: Iterable[Sample], adapters: bool = True) -> list[torch.Tensor]:
        """Return each sample's log-probabilities, [targets] in fp32 on the CPU, without gradients or dropout.

        With `adapters=False` they are those of the model without LoRA. Every rank must call this with the same
        samples. The data ranks divide the work, and every rank gets all results.
        """
        samples = list(samples)
        logprobs: list[torch.Tensor] = []
        with nullcontext() if adapters else self.sharded_model.without_adapters():
            for chunk, rank_batches in self.batcher.in_chunks(samples):
                counts = [sample.targets for sample in samples[chunk]]
                logprobs += self._gather_logprobs(rank_batches, self._evaluate(rank_batches.batches), counts)
        return logprobs

    def step_logprobs(self, samples: Samples) -> torch.Tensor:
        """Return each sample's summed log-probability, [samples] in fp64 on the CPU. Every rank must call this.

        The micro-batches are those of a step on these samples, so the rounding is the same as in its training pass.
        """
        rank_batches = self.batcher.rank_batches(samples)
        batch_losses = self._evaluate(rank_batches.batches)
        return summed(self._gather_logprobs(rank_batches, batch_losses, samples.targets.tolist()))

    def _gather_logprobs(
        self, rank_batches: RankBatches, batch_losses: Sequence[Losses], counts: list[int]
    ) -> Sequence[torch.Tensor]:
        """Return each sample's log-probabilities from all ranks, [targets] on the CPU. `counts` gives their lengths.

        `batch_losses` is empty on all pipeline ranks but the last.
        """
        device = self.mesh.device
        gathered = torch.zeros(sum(counts), device=device)
        indices = np.split(np.arange(sum(counts)), np.cumsum(counts))  # of each sample's targets in `gathered`
        # One rank fills in each target, and the others add zeros. Tensor ranks all have the same losses.
        if self.mesh.tensor.rank == 0:
            for members, batch, losses in zip(rank_batches.members, rank_batches.batches, batch_losses, strict=False):
                if members:
                    batch_indices = send(np.concatenate([indices[index] for index in members]), device)
                    gathered.index_copy_(0, batch_indices.index_select(0, batch.target_indices), losses.per_target)
        return self.mesh.sum(gathered).neg().cpu().split(counts)

    def target_losses(self, samples: Sequence[Sample]) -> torch.Tensor:
        """Return the cross-entropy at each target of a few samples, [targets]. Every rank must call this.

        Unlike in `logprobs`, every data rank runs all samples.
        One data rank then sees all choices of a mixture-of-experts router, and can record them.
        """
        batch_members = self.batcher.on_one_rank(samples)
        batches = [self.batcher.collate(samples, members) for members in batch_members]
        # Only the last pipeline rank computes losses. The others add these zeros.
        by_sample = [torch.zeros(sample.targets, device=self.mesh.device) for sample in samples]
        for members, batch, losses in zip(batch_members, batches, self._evaluate(batches), strict=False):
            per_target = self.sharded_model.gather_target_losses(batch, losses.per_target)
            counts = [samples[index].targets for index in members]
            for index, sample_losses in zip(members, per_target.split(counts), strict=True):
                by_sample[index] = sample_losses
        return self.mesh.pipeline.sum(torch.cat(by_sample))

    def run_alone(self, work: Callable[[Model], T], keeps_copies: bool) -> T:
        """Return `work(model)`, where `model` takes the calls of a stock transformers model, also those with a cache.

        Every rank must call this, and the model must not be split. Each rank may run the model as often as it likes,
        without gradients or dropout. On several ranks, `work` has to catch the errors that the run is to survive.
        With `keeps_copies`, the weights are gathered and cast once instead of in every pass, which takes `copy_bytes`.
        """
        assert not self.mesh.layout.splits_the_model
        sharded_model = self.sharded_model
        placed = self._placed
        activity = self.mesh.activity
        with (
            activity.during("evaluation"),
            torch.no_grad(),
            full_precision(),
            self.unchanged(),
            independent_passes(sharded_model, self.mesh, placed.reshards, keeps_copies),
            data_parallel.cast_once(sharded_model, placed.cast if keeps_copies else set(), placed.mixed.half_dtype),
            sharded_model.model.register_forward_pre_hook(lambda *_: activity.advance()),
        ):
            return sharded_model.eval()(work)

    @property
    def copy_bytes(self) -> int:
        """Return the bytes of all weights that the forward pass gathers or casts."""
        return data_parallel.copy_bytes(self.sharded_model, self._placed.cast, self._placed.mixed.half_dtype)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Keep the forward passes in the block from having any effect on later steps."""
        casts = self._placed.mixed.casts  # compiled blocks depend on them
        casts_before = dict(casts)
        random_before = random_state(self.mesh.device)
        try:
            with state_restored(self.sharded_model):
                yield
        finally:
            set_random_state(self.mesh.device, random_before)
            for signature in casts.keys() - casts_before.keys():
                del casts[signature]
            casts.update(casts_before)

    def _run(self, batches: Sequence[MicroBatch], loss_fn: LossFunction | None) -> list[Losses]:
        """Run the forward passes, and with `loss_fn` the backward passes too.

        Return this rank's share of each micro-batch's losses. The list is empty on all pipeline ranks but the last.
        """
        self.largest_batch = max((batch.input_ids.numel() for batch in batches), default=0)
        with full_precision(), bounded_attention(self.sharded_model):
            if self._pipeline:
                batch_losses = self._pipeline.run(batches, loss_fn)
            else:
                batch_losses = self._run_in_turn(batches, loss_fn)
        self.overlap.release()
        return batch_losses

    def _run_in_turn(self, batches: Sequence[MicroBatch], loss_fn: LossFunction | None) -> list[Losses]:
        """Run the micro-batches one after another, without a pipeline."""
        batch_losses = []
        for number, batch in enumerate(batches, 1):
            activity = self.mesh.activity.during("forward" if loss_fn else "evaluation")
            with activity, self.overlap.forward(), self._accumulating():
                losses = self.sharded_model(batch)
            if loss_fn:
                self.overlap.before_backward(number == len(batches))
                loss_fn(losses).backward()
            batch_losses.append(losses.detached())
        return batch_losses

    def _accumulating(self) -> AbstractContextManager[None]:
        """Return a context for a forward pass, in which one CPU rank in fp32 adds up the vocabulary's gradients."""
        is_plain = self.mesh.size == 1 and self.mesh.device.type == "cpu" and not self._placed.cast
        return added_in_place(self.sharded_model.model) if is_plain and torch.is_grad_enabled() else nullcontext()

    @torch.no_grad()
    def _evaluate(self, batches: Sequence[MicroBatch]) -> list[Losses]:
        """Return each micro-batch's losses, without gradients or dropout."""
        self.sharded_model.eval()
        with self.mesh.activity.during("evaluation"):
            return self._run(batches, None)

    def _sum_losses(self, batch_losses: Sequence[Losses]) -> torch.Tensor:
        """Return [cross-entropy, balancing loss] in fp64, summed over the micro-batches of all ranks."""
        total = torch.zeros(2, dtype=torch.float64, device=self.mesh.device)
        for losses in batch_losses:
            total += torch.stack([losses.total, losses.balancing])
        return self.mesh.sum(total)


def _with_scaled_weights(batch: MicroBatch, factor: float) -> MicroBatch:
    """Return the micro-batch with each target's weight multiplied by `factor`."""
    if weigh := batch.weigh:
        return replace(batch, weigh=lambda losses: weigh(losses) * factor)
    if batch.weights is None:
        return replace(batch, weights=torch.full((len(batch.targets),), factor, device=batch.targets.device))
    return replace(batch, weights=batch.weights * factor)
