"""Runs whole steps on the mesh. The only user of collectives within a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from truetune.data import packing, sharing
from truetune.data.batch import MicroBatch
from truetune.data.samples import Ids, Indices, Sample, Samples
from truetune.model.forward import Losses
from truetune.model.values import local
from truetune.parallel import data_parallel
from truetune.parallel.copies import Copies
from truetune.parallel.mesh import Mesh
from truetune.parallel.norm import gradient_norm
from truetune.parallel.placement import Placed
from truetune.parallel.schedule import Goal, Pipeline
from truetune.standalone.precision import full_precision
from truetune.standalone.stock_attention import bounded_attention


class Share(NamedTuple):
    batches: list[MicroBatch]  # this rank's
    pasts: Indices  # for each sample on any rank, how many of its tokens it borrows from another


class Engine:
    def __init__(self, placed: Placed, mesh: Mesh, micro_batch_tokens: int, sample: Sample) -> None:
        """`sample` is a short one, to try the stages on."""
        self.objective, self.mesh, self.micro_batch_tokens = placed.objective, mesh, micro_batch_tokens
        self.parameters = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        self.has_dropout = False
        self.largest_batch = 0  # tokens, in the latest pass
        self._copies = Copies(self.parameters, placed.stages, mesh)
        self._pipeline = Pipeline(self.objective, mesh, sample) if self.objective.stages else None

    def share(self, samples: Samples) -> Share:
        """Every rank works the same split out for itself."""
        form, each = self.objective.form, [samples[number] for number in range(len(samples))]
        rows, pasts = [form.inputs(sample) for sample in each], np.zeros(len(each), np.int64)
        shares = self._distribute(rows, self.mesh.layout.data)
        for members in (members for share in shares for members in share):
            pasts[members] = form.pasts([rows[number] for number in members])
        own = shares[self.mesh.data_rank]
        return Share([self.objective.collate([each[number] for number in members]) for members in own], pasts)

    def forward_backward(self, batches: Sequence[MicroBatch], divisor: int, dropout: bool = True) -> torch.Tensor:
        """The loss and the balancing loss, each summed over all ranks' micro-batches and divided by `divisor`.

        Leaves the gradients of their weighted sum behind.
        """
        balance = self.objective.train(dropout).balance

        def goal(losses: Losses) -> torch.Tensor:
            return (losses.total + balance.weight * losses.balancing if balance else losses.total) / divisor

        with self.mesh.activity.during("backward"):
            total = self._total(self._run(batches, goal))
            for parameter in self.parameters:
                # A sharded parameter that no sample used gets zeros. So must any other, or the layout would decide
                # whether momentum moves it.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self._copies.add_up()
        return total / divisor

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
        """The loss summed over all ranks' micro-batches, without dropout."""
        return self._total(self._evaluate(batches))[0].item()

    def target_losses(self, samples: Sequence[Sample]) -> torch.Tensor:
        """The loss at each target of the same few samples on every rank, packed as training would pack them."""
        share = self._distribute([self.objective.form.inputs(sample) for sample in samples], 1)[0]
        batches = [self.objective.collate([samples[n] for n in members]) for members in share]
        found = {n: torch.zeros(sample.targets, device=self.mesh.device) for n, sample in enumerate(samples)}
        for members, batch, losses in zip(share, batches, self._evaluate(batches), strict=False):
            each = self.objective.at_every_target(batch, losses.each)
            found.update(zip(members, each.split([samples[n].targets for n in members]), strict=True))
        return self.mesh.pipeline.sum(torch.cat(list(found.values())))

    def _distribute(self, rows: Sequence[Ids], ranks: int) -> packing.Shares:
        """A schedule takes micro-batches in rounds of one for each pipeline rank."""
        count, paths = ranks * self.mesh.pipeline.size, self.objective.paths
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
        with full_precision(), bounded_attention(self.objective):
            found = self._pipeline.run(batches, goal) if self._pipeline else self._run_in_turn(batches, goal)
        data_parallel.release(self.objective)
        return found

    def _run_in_turn(self, batches: Sequence[MicroBatch], goal: Goal | None) -> list[Losses]:
        found = []
        for number, batch in enumerate(batches, 1):
            data_parallel.sync_replicas(self.objective, number == len(batches))
            with self.mesh.activity.during("forward" if goal else "evaluation"):
                losses = self.objective(batch)
            if goal:
                goal(losses).backward()
            found.append(losses.detached())
        return found

    @torch.no_grad()
    def _evaluate(self, batches: Sequence[MicroBatch]) -> list[Losses]:
        self.objective.eval()
        with self.mesh.activity.during("evaluation"):
            return self._run(batches, None)

    def _total(self, found: Sequence[Losses]) -> torch.Tensor:
        total = torch.zeros(2, dtype=torch.float64, device=self.mesh.device)
        for losses in found:
            total += torch.stack([losses.total, losses.balancing])
        return self.mesh.sum(total)
