"""Parameters that an axis cuts. They are stored as DTensors, and the model's code gets this rank's piece."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from truetune.model import structure
from truetune.parallel.axis import Axis


@dataclass(frozen=True)
class ShardSpec:
    axis: Axis
    dim: int

    def piece(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that is stored whole, as the fp32 ones and the mirror's are, is cut as it is used."""
        return tensor.to_local() if isinstance(tensor, DTensor) else self.axis.own(tensor, self.dim)


def distribute(model: nn.Module, cuts: Mapping[str, ShardSpec], whole: Collection[str]) -> None:
    """`model` is a skeleton. `cuts` and `whole` go by plain name, and hold all names of a tie or none."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (cut := cuts.get(structure.plain_name(name))) and structure.plain_name(name) not in whole:
            if parameter not in made:
                piece, shape, stride = cut.piece(parameter.detach()).contiguous(), parameter.shape, parameter.stride()
                spread = DTensor.from_local(piece, cut.axis.mesh, [Shard(cut.dim)], shape=shape, stride=stride)
                made[parameter] = nn.Parameter(spread, parameter.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[parameter])
