"""Random weights for a meta model, the same on every rank, for checks that run before the real ones are loaded."""

import math
import zlib
from functools import cache

import torch

from truetune.model import structure
from truetune.model.structure import Model
from truetune.model.values import Values

_POOL_SIZE = 1_000_003  # A prime, so that no two rows of a matrix begin at the same offset.
_MAX_OFFSET = 1 << 18


def stand_in_values(model: Model, device: torch.device) -> Values:
    """Return random weights by name, scaled so that every layer and adapter matters about as much as after training.

    Matrices of the same width are overlapping views of one tensor, so a pass through the model copies none of them.
    """
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0)).to(device)
    tensors = structure.tensors(model)
    canonical_tied_names = structure.canonical_tied_names(model)

    def random_values(size: int, scale: float) -> torch.Tensor:
        """Return enough random values to take `size` of them from any offset."""
        return (scale * pool[: size + _MAX_OFFSET]).repeat(math.ceil((size + _MAX_OFFSET) / _POOL_SIZE))

    @cache
    def matrix_values(width: int) -> torch.Tensor:
        size = max(tensor.numel() for tensor in tensors.values() if tensor.ndim > 1 and tensor.shape[-1] == width)
        return random_values(size, 0.5 / math.sqrt(width))

    def value(name: str) -> torch.Tensor:
        tensor = tensors[name]
        name = canonical_tied_names.get(name, name)  # Tied tensors get the same values.
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor
        if not (tensor.is_meta or tensor.isnan().any()):
            return tensor
        start = zlib.crc32(name.encode()) % _MAX_OFFSET // 16 * 16  # Kernels need aligned memory.
        if tensor.ndim > 1:
            source = matrix_values(tensor.shape[-1])
        else:
            mean = 0 if name.endswith("bias") else 1
            source = random_values(tensor.numel(), 0.1) + mean
        return source[start : start + tensor.numel()].view(tensor.shape)

    return value
