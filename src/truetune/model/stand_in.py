"""Made-up weights for a skeleton, the same on every rank, for probes that run before the real ones are loaded."""

import math
import zlib

import torch

from truetune.model import structure
from truetune.model.structure import Model
from truetune.model.values import Values

_POOL = 1_000_003  # a prime, so that no two rows of a matrix begin at the same place


def stand_in_values(model: Model, device: torch.device) -> Values:
    """Every layer matters about as much as in a trained model, adapters too. Making a tensor costs one copy."""
    pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).to(device)
    tensors = structure.tensors(model)
    first = {name: group[0] for group in structure.ties(model) for name in group}

    def value(name: str) -> torch.Tensor:
        own, name = tensors[name], first.get(name, name)
        if not own.is_floating_point():
            return torch.zeros_like(own, device=device) if own.is_meta else own
        if not (own.is_meta or own.isnan().any()):
            return own
        start = zlib.crc32(name.encode()) % _POOL
        drawn = torch.cat([pool[start:], pool[:start]]) if start + own.numel() > _POOL else pool[start:][: own.numel()]
        drawn = drawn * (0.5 / math.sqrt(own.shape[-1])) if own.ndim > 1 else 0.1 * drawn + (not name.endswith("bias"))
        return drawn.repeat(math.ceil(own.numel() / _POOL))[: own.numel()].view(own.shape)

    return value
