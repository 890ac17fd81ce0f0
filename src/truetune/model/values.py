"""Access to a model's weights one full tensor at a time, whether they are sharded, in memory or on disk."""

from collections.abc import Callable, Mapping

import torch
from torch.distributed.tensor import DTensor

from truetune.private import torch as private_torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Values = Callable[[str], torch.Tensor]  # returns the full tensor for a `structure.plain_name`


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor, detached. If it is sharded, every rank must call this, in the same order."""
    detached = tensor.detach()
    return private_torch.gathered(detached) if isinstance(detached, DTensor) else detached


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a tensor, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rounded(values: Values, dtypes: Mapping[str, torch.dtype]) -> Values:
    """Return `values` with each tensor that `dtypes` names cast to its dtype."""
    return lambda name: values(name).to(dtypes[name]) if name in dtypes else values(name)
