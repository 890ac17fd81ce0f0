"""Parameters that several ranks hold: adding up their gradients, and counting each once in the norm."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from truetune.model.values import local
from truetune.parallel.mesh import Mesh

_BUCKET = 1 << 22  # elements that share a collective


class ReplicatedGradients:
    def __init__(self, parameters: Sequence[nn.Parameter], stages: Mapping[nn.Parameter, int], mesh: Mesh) -> None:
        """`stages` says how many pipeline ranks hold each. FSDP2 has done its part by the time `add_up` is called."""
        self.counts = [mesh.size // mesh.pipeline.size * stages[p] // _pieces(p) for p in parameters]
        whole = [p for p in parameters if not _is_along(p, "shard", "expert", "expert_tensor")]
        self._sums = [(group, whole) for group in (mesh.weights.get_all_groups() if mesh.weights else ())]
        if mesh.tensor.size > 1:
            uncut = [p for p in parameters if not _is_along(p, "tensor", "expert_tensor")]
            self._sums.append((mesh.tensor.group, uncut))
        if mesh.pipeline.size > 1:
            self._sums.append((mesh.pipeline.group, [p for p in parameters if stages[p] == mesh.pipeline.size]))
        if mesh.ends:
            self._sums.append((mesh.ends, [p for p in parameters if stages[p] == 2]))

    def add_up(self) -> None:
        for group, parameters in self._sums:
            bucket: list[torch.Tensor] = []
            for gradient in (local(p.grad) for p in parameters if p.grad is not None):
                if sum(tensor.numel() for tensor in bucket) + gradient.numel() > _BUCKET:
                    _all_reduce(bucket, group)
                    bucket = []
                bucket.append(gradient)
            _all_reduce(bucket, group)


def _all_reduce(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    if len(tensors) == 1 and tensors[0].is_contiguous():
        dist.all_reduce(tensors[0], group=group)
    elif tensors:
        dist.all_reduce(total := torch.cat([tensor.flatten() for tensor in tensors]), group=group)
        for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _is_along(tensor: torch.Tensor, *names: str) -> bool:
    return isinstance(tensor, DTensor) and bool(set(names) & set(tensor.device_mesh.mesh_dim_names or ()))


def _pieces(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
