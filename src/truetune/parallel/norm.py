"""The global gradient norm, which is the same for every parallel layout."""

from collections.abc import Sequence

import torch

from truetune.model.values import local
from truetune.parallel.mesh import Mesh


@torch.no_grad()
def gradient_norm(gradients: Sequence[torch.Tensor], copies: Sequence[int], mesh: Mesh) -> torch.Tensor:
    """Return the L2 norm of all ranks' gradients, as an fp64 scalar. Every rank must call this.

    `copies` gives, for each gradient, the number of ranks that have the same shard, so that it counts once. There is
    exactly one all-reduce, whichever tensors a rank has.
    """
    by_copies: dict[int, list[torch.Tensor]] = {}
    for gradient, copy_count in zip(gradients, copies, strict=True):
        if local(gradient).numel():
            by_copies.setdefault(copy_count, []).append(local(gradient))
    squares = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for copy_count, tensors in by_copies.items():
        squares += _sum_of_squares(tensors) / copy_count
    return mesh.sum(squares).sqrt()


def _sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cpu:
        # The CPU's norm kernel adds in fp32 from left to right, and loses 0.1% over an embedding. Rows are short.
        rows = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
        return torch.cat(rows).double().square().sum()
    return torch.nn.utils.get_total_norm(tensors).double().square()
