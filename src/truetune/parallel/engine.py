"""Runs whole steps on the mesh. The only user of collectives within a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from truetune.data.batch import MicroBatch, collate
from truetune.data.packing import distribute
from truetune.data.samples import Sample, Samples
from truetune.model.forward import Objective
from truetune.model.values import local
from truetune.parallel import data_parallel
from truetune.parallel.mesh import Mesh
from truetune.parallel.norm import gradient_norm


class Engine:
    def __init__(self, objective: Objective, mesh: Mesh, micro_batch_tokens: int) -> None:
        self.objective = objective
        self.mesh = mesh
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._budget = micro_batch_tokens

    def micro_batches(self, samples: Samples) -> list[MicroBatch]:
        """This rank's share of `samples`. Every rank works the same split out for itself."""
        shares = distribute(samples.lengths.tolist(), self.mesh.size, self._budget, self.objective.paths.batching)
        return [self._collate([samples[n] for n in members]) for members in shares[self.mesh.rank]]

    def forward_backward(self, batches: Sequence[MicroBatch], divisor: int, dropout: bool = True) -> torch.Tensor:
        """The loss and the balancing loss, each summed over all ranks' micro-batches and divided by `divisor`.

        Leaves the gradients of their weighted sum behind.
        """
        self.objective.train(dropout)
        total, balance = torch.zeros(2, dtype=torch.float64, device=self.mesh.device), self.objective.balance
        for number, batch in enumerate(batches, 1):
            data_parallel.sync_replicas(self.objective, number == len(batches))
            loss, _, balancing = self.objective(batch)
            ((loss + balance.weight * balancing if balance else loss) / divisor).backward()
            total += torch.stack([loss, balancing]).detach()
        for parameter in self.parameters:
            # A sharded parameter that no sample used gets zeros. So must any other, or the layout would decide
            # whether momentum moves it.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        data_parallel.sum_replicated(self.parameters, self.mesh)
        return self.mesh.sum(total) / divisor

    @torch.no_grad()
    def clip(self, limit: float | None) -> float:
        """Scale the gradients down to a norm of `limit`. Returns the norm before."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = gradient_norm(gradients, self.mesh)
        if limit is not None and (value := norm.item()) > limit and value < float("inf"):
            for gradient in gradients:
                local(gradient).mul_(limit / (value + 1e-6))
        return norm.item()

    def total_loss(self, batches: Sequence[MicroBatch]) -> float:
        """The loss summed over all ranks' micro-batches, without dropout."""
        total = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        with self._evaluating():
            for batch in batches:
                total += self.objective(batch).total
        return self.mesh.sum(total).item()

    def target_losses(self, samples: Sequence[Sample]) -> torch.Tensor:
        """The loss at each target of the same few samples on every rank, packed as training would pack them."""
        lengths = [len(sample) for sample in samples]
        losses: dict[int, torch.Tensor] = {}
        with self._evaluating():
            for members in distribute(lengths, 1, self._budget, self.objective.paths.batching)[0]:
                each = self.objective(self._collate([samples[n] for n in members])).each
                losses.update(zip(members, each.split([samples[n].targets for n in members]), strict=True))
        return torch.cat([losses[number] for number in range(len(samples))])

    def _collate(self, samples: Sequence[Sample]) -> MicroBatch:
        return collate(samples, self.mesh.device, self.objective.paths.pad)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.objective.eval()
        with torch.no_grad():
            yield
        data_parallel.release(self.objective)
