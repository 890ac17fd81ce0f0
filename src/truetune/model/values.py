"""A model's values, one whole tensor at a time, wherever they are kept."""

from collections.abc import Callable, Mapping

import torch
from torch.distributed.tensor import DTensor

from truetune.private import torch as private_torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Values = Callable[[str], torch.Tensor]  # by plain name


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """For a sharded tensor this is a collective: every rank must ask for the same ones in the same order."""
    return private_torch.gathered(own) if isinstance(own := tensor.detach(), DTensor) else own


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rounded(values: Values, types: Mapping[str, torch.dtype]) -> Values:
    return lambda name: values(name).to(types[name]) if name in types else values(name)
