"""Matrix products. Large fp32 ones go to oneDNN on AMD's processors, where torch's default, MKL, has half the speed."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

from truetune.private import torch as private_torch

SMALLEST = 1 << 24  # multiply-adds. oneDNN builds a kernel for each new shape, which smaller products do not repay.
_ROWS = 2048
# The most elements of a product that is added to a total of another dtype. A CPU first converts it in a copy.
_PART_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `inputs @ weight.T + bias` for two matrices. Call it only where autograd is not recording."""
    if is_faster(inputs, weight):
        return private_torch.onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def outer(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left.T @ right`, which is the form of a weight's gradient."""
    return linear(left.T, right.T)


def add_outer(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left.T @ right` to a tall fp32 matrix `total` in place, without a temporary of that size."""
    if is_faster(left.T[:_ROWS], right.T):
        for rows, columns in zip(total.split(_ROWS), left.split(_ROWS, 1), strict=True):
            rows += outer(columns, right)
    elif left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        part_rows = max(1, _PART_ELEMENTS[total.device.type] // total.shape[1])
        for rows, columns in zip(total.split(part_rows), left.split(part_rows, 1), strict=True):
            rows += columns.T @ right


def is_faster(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether to use oneDNN for this product. Nothing is timed, so a resumed run computes the same bits."""
    is_supported = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    return is_supported and len(inputs) * weight.numel() >= SMALLEST and is_amd() and _has_onednn()


@cache
def is_amd() -> bool:
    """Return whether this machine has an AMD processor."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "AuthenticAMD" in lines.read(256)
    return False


@cache
def bf16_instructions() -> tuple[str, ...]:
    """Return the instruction sets with which this CPU multiplies in bf16. An older torch cannot tell, and has none."""
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return tuple(name for name in _BF16_INSTRUCTIONS if capabilities.get(name))


@cache
def _has_onednn() -> bool:
    """Return whether torch's oneDNN product exists and is correct for both memory layouts of a weight."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(size, generator=generator) for size in ((37, 67), (19, 67), (19,)))
    exact = functional.linear(inputs.double(), weight.double(), bias.double())
    try:
        results = [private_torch.onednn_linear(inputs, layout, bias) for layout in (weight, weight.T.contiguous().T)]
    except (AttributeError, RuntimeError):
        return False
    return all((result - exact).norm() <= 1e-6 * exact.norm() for result in results)
