"""Parameters that an axis shards. They are stored as DTensors, and the model's code sees this rank's shard."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from truetune.model import structure
from truetune.parallel.axis import Axis


@dataclass(frozen=True)
class ShardSpec:
    """Says that a parameter is sharded along its dimension `dim`, over the ranks of `axis`."""

    axis: Axis
    dim: int

    def piece(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard. An unsharded tensor, such as an fp32 one or the reference model's, is sliced."""
        return tensor.to_local() if isinstance(tensor, DTensor) else self.axis.local_shard(tensor, self.dim)


def distribute(model: nn.Module, specs: Mapping[str, ShardSpec], unsharded: Collection[str]) -> None:
    """Replace a meta model's parameters with DTensors as `specs` says, except those in `unsharded`.

    Both use plain names, and must contain all names of a tied parameter or none.
    """
    sharded: dict[nn.Parameter, nn.Parameter] = {}  # so that tied parameters stay tied
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        plain_name = structure.plain_name(name)
        if plain_name not in specs or plain_name in unsharded:
            continue
        if parameter not in sharded:
            spec = specs[plain_name]
            shard = spec.piece(parameter.detach()).contiguous()
            dtensor = DTensor.from_local(
                shard, spec.axis.mesh, [Shard(spec.dim)], shape=parameter.shape, stride=parameter.stride()
            )
            sharded[parameter] = nn.Parameter(dtensor, parameter.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, sharded[parameter])
