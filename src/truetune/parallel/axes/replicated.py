"""Sums the gradients of parameters that several ranks have, and counts their copies for the gradient norm."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from truetune.model.values import local
from truetune.parallel.mesh import Mesh

_BUCKET_ELEMENTS = 1 << 22  # small gradients share one all-reduce, up to this size


class ReplicatedGradients:
    """The all-reduces that FSDP2 does not do: one for each group in which parameters are replicated."""

    def __init__(self, parameters: Sequence[nn.Parameter], stages: Mapping[nn.Parameter, int], mesh: Mesh) -> None:
        """Plan the all-reduces. `stages` gives the number of pipeline ranks that have each parameter."""
        ranks_per_stage = mesh.size // mesh.pipeline.size
        # For each parameter, how many ranks have the same shard as this one.
        self.counts = [ranks_per_stage * stages[p] // _shard_count(p) for p in parameters]
        outside_fsdp = [p for p in parameters if not _is_sharded_along(p, "shard", "expert", "expert_tensor")]
        fsdp_groups = mesh.weights.get_all_groups() if mesh.weights else []
        self._reductions = [(group, outside_fsdp) for group in fsdp_groups]
        if mesh.tensor.size > 1:
            outside_tensor = [p for p in parameters if not _is_sharded_along(p, "tensor", "expert_tensor")]
            self._reductions.append((mesh.tensor.group, outside_tensor))
        if mesh.pipeline.size > 1:
            self._reductions.append((mesh.pipeline.group, [p for p in parameters if stages[p] == mesh.pipeline.size]))
        if mesh.pipeline_ends:
            self._reductions.append((mesh.pipeline_ends, [p for p in parameters if stages[p] == 2]))

    def all_reduce(self) -> None:
        """Sum the gradients in place, after FSDP2 has reduced its own. Every rank must call this."""
        for group, parameters in self._reductions:
            bucket: list[torch.Tensor] = []
            for gradient in (local(p.grad) for p in parameters if p.grad is not None):
                if sum(tensor.numel() for tensor in bucket) + gradient.numel() > _BUCKET_ELEMENTS:
                    _all_reduce(bucket, group)
                    bucket = []
                bucket.append(gradient)
            _all_reduce(bucket, group)


def _all_reduce(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    if len(tensors) == 1 and tensors[0].is_contiguous():
        dist.all_reduce(tensors[0], group=group)
    elif tensors:
        total = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(total, group=group)
        for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _is_sharded_along(tensor: torch.Tensor, *names: str) -> bool:
    """Return whether the tensor is a DTensor on a mesh with any of the named dimensions."""
    return isinstance(tensor, DTensor) and bool(set(names) & set(tensor.device_mesh.mesh_dim_names or ()))


def _shard_count(tensor: torch.Tensor) -> int:
    """Return the number of distinct shards of a tensor."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
