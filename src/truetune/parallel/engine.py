"""Runs whole steps on the mesh. The only user of collectives within a step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from truetune.data.batching import packing, sharing
from truetune.data.batching.batch import MicroBatch, send
from truetune.data.samples import Ids, Indices, Sample
from truetune.model.forward.forward import Losses
from truetune.model.values import local
from truetune.parallel.axes import data_parallel
from truetune.parallel.axes.replicated import ReplicatedGradients
from truetune.parallel.axes.schedule import Goal, Pipeline
from truetune.parallel.mesh import Mesh
from truetune.parallel.norm import gradient_norm
from truetune.parallel.placement import Placed
from truetune.standalone.precision import full_precision
from truetune.standalone.stock_attention import bounded_attention

_CHUNK = 1024  # samples that an evaluation collates at a time
_IMAGE_CHUNK = 16  # the same for each rank, where samples have images


class RankBatches(NamedTuple):
    batches: list[MicroBatch]  # this rank's
    prefix_lengths: Indices  # for each sample on any rank, how many of its tokens it borrows from another
    members: list[list[int]]  # for each of the batches, the numbers of its samples

    def weighted(self, weights: Sequence[torch.Tensor] | None) -> list[MicroBatch]:
        """Return the micro-batches with the given weights: one [targets] tensor for each sample on any rank."""
        if weights is None:
            return self.batches
        return [
            batch.with_weights([weights[number].float().numpy(force=True) for number in members])
            for batch, members in zip(self.batches, self.members, strict=True)
        ]


class Engine:
    def __init__(self, placed: Placed, mesh: Mesh, micro_batch_tokens: int, sample: Sample) -> None:
        """`sample` is a short one, to try the stages on."""
        self.sharded_model, self.mesh, self.micro_batch_tokens = placed.sharded_model, mesh, micro_batch_tokens
        self.parameters = [parameter for parameter in self.sharded_model.parameters() if parameter.requires_grad]
        self.has_dropout = False
        self.largest_batch = 0  # tokens, in the latest pass
        self._copies = ReplicatedGradients(self.parameters, placed.stages, mesh)
        self._pipeline = Pipeline(self.sharded_model, mesh, sample) if self.sharded_model.stages else None

    def share(self, samples: Iterable[Sample]) -> RankBatches:
        """Split the samples over the data ranks, and collate this rank's. Every rank computes the same split."""
        samples = list(samples)
        form = self.sharded_model.form
        rows = [form.inputs(sample) for sample in samples]
        shares = self._distribute(rows, self.mesh.layout.data)
        prefix_lengths = np.zeros(len(samples), np.int64)
        for share in shares:
            for members in share:
                prefix_lengths[members] = form.prefix_lengths([rows[number] for number in members])
        own = shares[self.mesh.data_rank]
        batches = [self.sharded_model.collate([samples[number] for number in members]) for members in own]
        return RankBatches(batches, prefix_lengths, own)

    def shares_in_chunks(self, samples: Sequence[Sample]) -> Iterator[tuple[slice, RankBatches]]:
        """Yield consecutive slices of the samples, each with its share, so that few are collated at a time."""
        if not samples:
            return
        has_images = any(sample.pictures for sample in samples)
        size = _IMAGE_CHUNK * self.mesh.size if has_images else _CHUNK
        for numbers in np.array_split(np.arange(len(samples)), math.ceil(len(samples) / size)):
            chunk = slice(numbers[0], numbers[-1] + 1)
            yield chunk, self.share(samples[chunk])

    def forward_backward(
        self, batches: Sequence[MicroBatch], divisor: int, dropout: bool = True, targets: int | None = None
    ) -> torch.Tensor:
        """Accumulate the step's gradients, and return [loss, balancing loss]. Every rank must call this.

        The loss is the weighted cross-entropy of all ranks' micro-batches, divided by `divisor`. The balancing loss is
        a mean over the step's targets, so give their number as `targets` if `divisor` counts something else.
        """
        self.sharded_model.train(dropout)
        balance = self.sharded_model.balance
        balancing_divisor = targets or divisor

        def goal(losses: Losses) -> torch.Tensor:
            if not balance:
                return losses.total / divisor
            factor = balance.weight * (divisor / balancing_divisor)
            return (losses.total + factor * losses.balancing) / divisor

        with self.mesh.activity.during("backward"):
            total = self._total(self._run(batches, goal))
            for parameter in self.parameters:
                # A sharded parameter that no sample used gets zeros. So must any other, or the layout would decide
                # whether momentum moves it.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self._copies.add_up()
        total[0].div_(divisor)
        total[1].div_(balancing_divisor)
        return total

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def clip(self, limit: float | None) -> float:
        """Scale the gradients down to a norm of `limit`. Returns the norm before."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = gradient_norm(gradients, self._copies.counts, self.mesh)
        if limit is not None and (value := norm.item()) > limit and value < float("inf"):
            for gradient in gradients:
                local(gradient).mul_(limit / (value + 1e-6))
        return norm.item()

    def total_loss(self, batches: Sequence[MicroBatch]) -> float:
        """Return the weighted cross-entropy of all ranks' micro-batches, without dropout. Every rank must call."""
        return self._total(self._evaluate(batches))[0].item()

    def logprobs(self, samples: Iterable[Sample], adapters: bool = True) -> list[torch.Tensor]:
        """Return each sample's log-probabilities, [targets] in fp32 on the CPU, without gradients or dropout.

        With `adapters=False` they are those of the model without LoRA. Every rank must call this with the same
        samples. The data ranks divide the work, and every rank gets all results.
        """
        samples = list(samples)
        logprobs: list[torch.Tensor] = []
        with nullcontext() if adapters else self.sharded_model.without_adapters():
            for chunk, share in self.shares_in_chunks(samples):
                counts = [sample.targets for sample in samples[chunk]]
                logprobs += self._gathered_losses(share, counts).neg().cpu().split(counts)
        return logprobs

    def _gathered_losses(self, share: RankBatches, counts: Sequence[int]) -> torch.Tensor:
        """Return all ranks' cross-entropies, [targets] in the samples' order. `counts` gives each sample's targets."""
        device = self.mesh.device
        gathered = torch.zeros(sum(counts), device=device)
        indices = np.split(np.arange(sum(counts)), np.cumsum(counts))  # of each sample's targets in `gathered`
        found = self._evaluate(share.batches)  # empty on all pipeline ranks but the last
        # One rank fills in each target, and the others add zeros. Tensor ranks all have the same losses.
        if self.mesh.tensor.rank == 0:
            for members, batch, losses in zip(share.members, share.batches, found, strict=False):
                if members:
                    whole_row = send(np.concatenate([indices[number] for number in members]), device)
                    gathered.index_copy_(0, whole_row.index_select(0, batch.numbers), losses.each)
        return self.mesh.sum(gathered)

    def target_losses(self, samples: Sequence[Sample]) -> torch.Tensor:
        """Return the cross-entropy at each target of a few samples, [targets]. Every rank must call this.

        Unlike in `logprobs`, every data rank runs all samples, so that one rank can record how they are routed.
        """
        share = self._distribute([self.sharded_model.form.inputs(sample) for sample in samples], 1)[0]
        batches = [self.sharded_model.collate([samples[n] for n in members]) for members in share]
        found = {n: torch.zeros(sample.targets, device=self.mesh.device) for n, sample in enumerate(samples)}
        for members, batch, losses in zip(share, batches, self._evaluate(batches), strict=False):
            each = self.sharded_model.at_every_target(batch, losses.each)
            found.update(zip(members, each.split([samples[n].targets for n in members]), strict=True))
        return self.mesh.pipeline.sum(torch.cat(list(found.values())))

    def _distribute(self, rows: Sequence[Ids], ranks: int) -> packing.Shares:
        """A schedule takes micro-batches in rounds of one for each pipeline rank."""
        count, paths = ranks * self.mesh.pipeline.size, self.sharded_model.paths
        if paths.shared:
            lanes = sharing.distribute(rows, count, self.micro_batch_tokens)
        else:
            lanes = packing.distribute([len(row) for row in rows], count, self.micro_batch_tokens, paths.batching)
        return [
            [members for turn in zip(*lanes[rank::ranks], strict=True) for members in turn] for rank in range(ranks)
        ]

    def _run(self, batches: Sequence[MicroBatch], goal: Goal | None) -> list[Losses]:
        """This rank's shares of the losses, if it computes any. With `goal`, also the backward passes."""
        self.largest_batch = max((batch.input_ids.numel() for batch in batches), default=0)
        with full_precision(), bounded_attention(self.sharded_model):
            found = self._pipeline.run(batches, goal) if self._pipeline else self._run_in_turn(batches, goal)
        data_parallel.release(self.sharded_model)
        return found

    def _run_in_turn(self, batches: Sequence[MicroBatch], goal: Goal | None) -> list[Losses]:
        found = []
        for number, batch in enumerate(batches, 1):
            data_parallel.sync_replicas(self.sharded_model, number == len(batches))
            with self.mesh.activity.during("forward" if goal else "evaluation"):
                losses = self.sharded_model(batch)
            if goal:
                goal(losses).backward()
            found.append(losses.detached())
        return found

    @torch.no_grad()
    def _evaluate(self, batches: Sequence[MicroBatch]) -> list[Losses]:
        self.sharded_model.eval()
        with self.mesh.activity.during("evaluation"):
            return self._run(batches, None)

    def _total(self, found: Sequence[Losses]) -> torch.Tensor:
        total = torch.zeros(2, dtype=torch.float64, device=self.mesh.device)
        for losses in found:
            total += torch.stack([losses.total, losses.balancing])
        return self.mesh.sum(total)
