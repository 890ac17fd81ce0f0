"""One gradient norm for every layout."""

from collections.abc import Sequence

import torch

from truetune.model.values import local
from truetune.parallel.mesh import Mesh


@torch.no_grad()
def gradient_norm(gradients: Sequence[torch.Tensor], copies: Sequence[int], mesh: Mesh) -> torch.Tensor:
    """Local sums of squares, then one collective that is the same on every rank, whatever tensors it holds.

    `copies` says for each how many ranks hold this rank's piece of it.
    """
    by_copies: dict[int, list[torch.Tensor]] = {}
    for gradient, number in zip(gradients, copies, strict=True):
        if local(gradient).numel():
            by_copies.setdefault(number, []).append(local(gradient))
    squares = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for number, tensors in by_copies.items():
        squares += _sum_of_squares(tensors) / number
    return mesh.sum(squares).sqrt()


def _sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cpu:
        # The CPU's norm kernel adds in fp32 from left to right, and loses 0.1% over an embedding. Rows are short.
        rows = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
        return torch.cat(rows).double().square().sum()
    return torch.nn.utils.get_total_norm(tensors).double().square()
