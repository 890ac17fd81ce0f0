"""One direction of the mesh, with collectives that autograd differentiates exactly.

Each rank computes a share of the loss, and the shares add up to it. The backward pass of every collective here is its
true adjoint, so each rank ends with a share of the gradient of whatever it has in common with others. It follows that
a layout whose forward pass is right has the right gradients, once the copies of a parameter have added theirs up.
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
_roll_call: ContextVar[Callable[[], None] | None] = ContextVar("roll_call", default=None)


@contextmanager
def in_lockstep(everyone: dist.ProcessGroup | None) -> Iterator[None]:
    """For code that may fail on some ranks only. The others then fail at their next collective, and none waits.

    `everyone` is a gloo group of all ranks, which all have to run the same collectives.
    """
    is_over = False

    def has_anyone_left(is_leaving: bool) -> bool:
        dist.all_reduce(flag := torch.tensor([int(is_leaving)]), group=everyone)
        return bool(flag)

    def roll_call() -> None:
        nonlocal is_over
        if is_over := is_over or has_anyone_left(False):
            raise NotImplementedError("it fails on some ranks")

    token = _roll_call.set(roll_call)
    try:
        yield
    finally:
        _roll_call.reset(token)
        if not is_over:
            has_anyone_left(True)


@dataclass(frozen=True)
class Axis:
    mesh: DeviceMesh | None = None  # of one dimension; None for an axis of one rank
    size: int = 1
    rank: int = 0

    @staticmethod
    def of(mesh: DeviceMesh | None) -> "Axis":
        return Axis() if mesh is None else Axis(mesh, mesh.size(), mesh.get_local_rank())

    @property
    def group(self) -> dist.ProcessGroup:
        assert self.mesh is not None
        return self.mesh.get_group()

    def part(self, length: int) -> range:
        """This rank's, as DTensor cuts: the last parts are the short ones."""
        step = math.ceil(length / self.size)
        return range(length)[self.rank * step : (self.rank + 1) * step]

    def own(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        part = self.part(tensor.shape[dim])
        return tensor.narrow(dim, part.start, len(part))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._apply(tensor, self._sum, self._sum)

    def gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return self._apply(tensor, partial(self._gather, dim), partial(self._scatter, dim))

    def scatter(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's part of the sum."""
        return self._apply(tensor, partial(self._scatter, dim), partial(self._gather, dim))

    def exchange(self, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """All to all, with that many rows to and from each rank."""
        operations = (partial(self._exchange, sent, received), partial(self._exchange, received, sent))
        return self._apply(tensor, *operations, alike=tensor.shape[1:])

    @never_compiled
    def _apply(
        self, tensor: torch.Tensor, operation: Operation, adjoint: Operation, alike: torch.Size | None = None
    ) -> torch.Tensor:
        """`alike` is the part of the shape that all ranks have in common, if not all of it."""
        if self.size == 1:
            return tensor
        if roll_call := _roll_call.get():
            roll_call()
            sizes = self._gather(
                0, torch.tensor([(tensor.shape if alike is None else alike).numel()], device=tensor.device)
            )
            if len(sizes.unique()) > 1:
                raise NotImplementedError("its ranks come to tensors of different sizes")
        return _Linear.apply(tensor, operation, adjoint)

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _gather(self, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        dim %= tensor.ndim
        shape = (*tensor.shape[:dim], self.size * tensor.shape[dim], *tensor.shape[dim + 1 :])
        parts = tensor.new_empty(shape)
        dist.all_gather_single(parts.view(-1), tensor.contiguous().view(-1), group=self.group)
        is_in_order = tensor.shape[:dim].numel() == 1
        return parts if is_in_order else torch.cat(parts.view(self.size, *tensor.shape).unbind(), dim)

    def _scatter(self, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        dim %= tensor.ndim
        parts = tensor.unflatten(dim, (self.size, tensor.shape[dim] // self.size)).movedim(dim, 0).contiguous()
        own = tensor.new_empty(parts.shape[1:])
        dist.reduce_scatter_single(own.view(-1), parts.view(-1), group=self.group)
        return own

    def _exchange(self, sent: Sequence[int], received: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), list(received), list(sent), group=self.group)
        return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, operation: Operation, adjoint: Operation) -> torch.Tensor:
        ctx.adjoint = adjoint
        return operation(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.adjoint(upstream), None, None
