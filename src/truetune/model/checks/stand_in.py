"""Made-up weights for a skeleton, the same on every rank, for probes that run before the real ones are loaded."""

import math
import zlib
from functools import cache

import torch

from truetune.model import structure
from truetune.model.structure import Model
from truetune.model.values import Values

_POOL = 1_000_003  # a prime, so that no two rows of a matrix begin at the same place
_SHIFTS = 1 << 18


def stand_in_values(model: Model, device: torch.device) -> Values:
    """Every layer matters about as much as in a trained model, adapters too.

    Matrices of one width are overlapping stretches of one tensor, so a pass through the model copies none.
    """
    pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).to(device)
    tensors, first = structure.tensors(model), structure.first_names(model)

    def repeated(size: int, scale: float) -> torch.Tensor:
        return (scale * pool[: size + _SHIFTS]).repeat(math.ceil((size + _SHIFTS) / _POOL))

    @cache
    def stretch(width: int) -> torch.Tensor:
        size = max(tensor.numel() for tensor in tensors.values() if tensor.shape[1:][-1:] == (width,))
        return repeated(size, 0.5 / math.sqrt(width))

    def value(name: str) -> torch.Tensor:
        own, name = tensors[name], first.get(name, name)
        if not own.is_floating_point():
            return torch.zeros_like(own, device=device) if own.is_meta else own
        if not (own.is_meta or own.isnan().any()):
            return own
        start = zlib.crc32(name.encode()) % _SHIFTS // 16 * 16  # kernels want aligned memory
        source = stretch(own.shape[-1]) if own.ndim > 1 else repeated(own.numel(), 0.1) + (not name.endswith("bias"))
        return source[start : start + own.numel()].view(own.shape)

    return value
