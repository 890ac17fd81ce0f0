"""Matrix products. Large fp32 ones go to oneDNN on AMD's processors, where torch's default, MKL, has half the speed."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

from truetune.private import torch as private_torch

SMALLEST = 1 << 24  # multiply-adds; oneDNN builds a kernel for each new shape, which less does not pay for
_ROWS = 2048
_PART_ELEMENTS = 1 << 25


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`inputs @ weight.T + bias` of two matrices, for use where autograd does not look."""
    if is_faster(inputs, weight):
        return private_torch.onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def outer(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left.T @ right`: a weight's gradient."""
    return linear(left.T, right.T)


def add_outer(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total += left.T @ right` for a tall fp32 `total`, without a second one of that size."""
    if is_faster(left.T[:_ROWS], right.T):
        for rows, columns in zip(total.split(_ROWS), left.split(_ROWS, 1), strict=True):
            rows += outer(columns, right)
    elif left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        parts = max(1, _PART_ELEMENTS // total.shape[1])
        for rows, columns in zip(total.split(parts), left.split(parts, 1), strict=True):
            rows += columns.T @ right


def is_faster(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    """Never chosen by a clock, so that a resumed run computes the same bits."""
    is_fit = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    return is_fit and len(inputs) * weight.numel() >= SMALLEST and is_amd() and _has_onednn()


@cache
def is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "AuthenticAMD" in lines.read(256)
    return False


@cache
def _has_onednn() -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(size, generator=generator) for size in ((37, 67), (19, 67), (19,)))
    exact = functional.linear(inputs.double(), weight.double(), bias.double())
    try:
        found = [private_torch.onednn_linear(inputs, own, bias) for own in (weight, weight.T.contiguous().T)]
    except (AttributeError, RuntimeError):
        return False
    return all((result - exact).norm() <= 1e-6 * exact.norm() for result in found)
