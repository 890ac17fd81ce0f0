"""One dimension of the device mesh, with collectives that autograd differentiates exactly.

The loss is the sum of one term from each rank. The backward pass of every collective here is its exact adjoint:
all-reduce for all-reduce, and reduce-scatter for all-gather. So each rank ends with a partial gradient of every
replicated parameter, and `axes/replicated.py` sums those. A layout whose forward pass is right therefore has the right
gradients too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from truetune.model.forward.compiled import never_compiled

Operation = Callable[[torch.Tensor], torch.Tensor]
# Set inside `in_lockstep`, and called before each collective. It raises if another rank has left that context.
_check_peers: ContextVar[Callable[[], None] | None] = ContextVar("check_peers", default=None)


@contextmanager
def in_lockstep(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Run a block that may fail on some ranks only, without leaving the others waiting in a collective.

    Before each collective of an `Axis`, the ranks ask each other whether one has left the `with` block.
    If so, the others raise NotImplementedError, which the start-up checks report as a failed check.
    `group` is a gloo group of all ranks. Every rank must call this, and run the same collectives inside it.
    """
    peer_has_left = False

    def has_anyone_left(is_leaving: bool) -> bool:
        flag = torch.tensor([int(is_leaving)])
        dist.all_reduce(flag, group=group)
        return bool(flag)

    def check_peers() -> None:
        nonlocal peer_has_left
        if peer_has_left or has_anyone_left(False):
            peer_has_left = True
            raise NotImplementedError("it fails on some ranks")

    token = _check_peers.set(check_peers)
    try:
        yield
    finally:
        _check_peers.reset(token)
        if not peer_has_left:
            has_anyone_left(True)  # pairs with the other ranks' next check, or with this same call


@dataclass(frozen=True)
class Axis:
    """This rank's process group along one mesh dimension. Every rank of the group must call each collective."""

    mesh: DeviceMesh | None = None  # one-dimensional, or None for an axis of one rank
    size: int = 1
    rank: int = 0

    @staticmethod
    def of(mesh: DeviceMesh | None) -> "Axis":
        """Return the axis of a one-dimensional mesh, or an axis of one rank for None."""
        return Axis() if mesh is None else Axis(mesh, mesh.size(), mesh.get_local_rank())

    @property
    def group(self) -> dist.ProcessGroup:
        """Return the process group. An axis of one rank has none."""
        assert self.mesh is not None
        return self.mesh.get_group()

    def part(self, length: int) -> range:
        """Return this rank's indices in a dimension of size `length`. As in DTensor, the last shards are shorter."""
        shard_size = math.ceil(length / self.size)
        return range(length)[self.rank * shard_size : (self.rank + 1) * shard_size]

    def local_shard(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Return this rank's shard of `tensor` along `dim`, as a view and without communication."""
        part = self.part(tensor.shape[dim])
        return tensor.narrow(dim, part.start, len(part))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of all ranks' tensors (all-reduce)."""
        return self._apply(tensor, self._sum, self._sum)

    def gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Return all ranks' tensors, concatenated along `dim` (all-gather)."""
        return self._apply(tensor, partial(self._gather, dim), partial(self._scatter, dim))

    def scatter(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Sum all ranks' tensors, and return this rank's shard along `dim` (reduce-scatter)."""
        return self._apply(tensor, partial(self._scatter, dim), partial(self._gather, dim))

    def exchange(self, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Send `sent[r]` rows to each rank r, and receive `received[r]` rows from it (all-to-all).

        `tensor` is [sum(sent), ...] and the result is [sum(received), ...].
        """
        operation = partial(self._exchange, sent, received)
        adjoint = partial(self._exchange, received, sent)
        return self._apply(tensor, operation, adjoint, common_shape=tensor.shape[1:])

    @never_compiled
    def _apply(
        self, tensor: torch.Tensor, operation: Operation, adjoint: Operation, common_shape: torch.Size | None = None
    ) -> torch.Tensor:
        """Run the collective `operation`, with `adjoint` as its backward pass.

        `common_shape` is the part of the shape that must be equal on all ranks, by default all of it. It is checked
        only inside `in_lockstep`.
        """
        if self.size == 1:
            return tensor
        if check_peers := _check_peers.get():
            check_peers()
            shape = tensor.shape if common_shape is None else common_shape
            sizes = self._gather(0, torch.tensor([shape.numel()], device=tensor.device))
            if len(sizes.unique()) > 1:
                raise NotImplementedError("its ranks come to tensors of different sizes")
        return _Collective.apply(tensor, operation, adjoint)

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _gather(self, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        dim %= tensor.ndim
        shape = (*tensor.shape[:dim], self.size * tensor.shape[dim], *tensor.shape[dim + 1 :])
        parts = tensor.new_empty(shape)
        dist.all_gather_single(parts.view(-1), tensor.contiguous().view(-1), group=self.group)
        # The collective concatenates along the first dimension, which is right if all before `dim` have size 1.
        is_in_order = tensor.shape[:dim].numel() == 1
        return parts if is_in_order else torch.cat(parts.view(self.size, *tensor.shape).unbind(), dim)

    def _scatter(self, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        dim %= tensor.ndim
        parts = tensor.unflatten(dim, (self.size, tensor.shape[dim] // self.size)).movedim(dim, 0).contiguous()
        shard = tensor.new_empty(parts.shape[1:])
        dist.reduce_scatter_single(shard.view(-1), parts.view(-1), group=self.group)
        return shard

    def _exchange(self, sent: Sequence[int], received: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), list(received), list(sent), group=self.group)
        return result


class _Collective(torch.autograd.Function):
    """A collective whose backward pass is the given adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, operation: Operation, adjoint: Operation) -> torch.Tensor:
        ctx.adjoint = adjoint
        return operation(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.adjoint(grad_output), None, None
