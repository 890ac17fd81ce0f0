"""One gradient norm for every layout."""

import math
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from truetune.model.values import local
from truetune.parallel.mesh import Mesh


@torch.no_grad()
def gradient_norm(gradients: Sequence[torch.Tensor], mesh: Mesh) -> torch.Tensor:
    """Local sums of squares, then one collective that is the same on every rank, whatever tensors it holds."""
    by_copies: dict[int, list[torch.Tensor]] = {}
    for gradient in gradients:
        if local(gradient).numel():
            by_copies.setdefault(mesh.size // _pieces(gradient), []).append(local(gradient))
    squares = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for copies, tensors in by_copies.items():
        squares += _sum_of_squares(tensors) / copies
    return mesh.sum(squares).sqrt()


def _sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cpu:
        # The CPU's norm kernel adds in fp32 from left to right, and loses 0.1% over an embedding. Rows are short.
        rows = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
        return torch.cat(rows).double().square().sum()
    return torch.nn.utils.get_total_norm(tensors).double().square()


def _pieces(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
