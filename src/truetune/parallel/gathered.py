"""Whole tensors on every rank, one at a time, whichever ranks hold their pieces."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import nn

from truetune.model import structure
from truetune.model.values import Values, whole
from truetune.parallel.mesh import Mesh


class Gathered(Mapping[str, torch.Tensor]):
    """Making it and each look-up are collectives: every rank must ask for the same names in the same order."""

    def __init__(self, own: Mapping[str, torch.Tensor], mesh: Mesh, find: Values | None = None) -> None:
        """`find` looks one of `own` up, where it may have been replaced since."""
        self._find, self._mesh = find or own.__getitem__, mesh
        headers = {name: (mesh.pipeline.rank, tensor.shape, tensor.dtype) for name, tensor in own.items()}
        self._places, self._everywhere = headers, set(headers)
        if mesh.pipeline.size > 1:
            per_stage = mesh.size // mesh.pipeline.size
            stages = mesh.all_gather_object(None if mesh.rank % per_stage else headers)[::per_stage]
            self._places = {}
            for stage in stages:
                self._places |= {name: place for name, place in (stage or {}).items() if name not in self._places}
                self._everywhere &= set(stage or ())

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: shape for name, (_, shape, _) in self._places.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        holder, shape, dtype = self._places[name]
        if name in self._everywhere:
            return whole(self._find(name))
        is_holder, device = holder == self._mesh.pipeline.rank, self._mesh.device
        value = whole(self._find(name)).contiguous() if is_holder else torch.empty(shape, dtype=dtype, device=device)
        dist.broadcast(value, group=self._mesh.pipeline.group, group_src=holder)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def live_values(model: nn.Module, mesh: Mesh) -> Values:
    """Looks each tensor up when it is asked for, since FSDP2 and the model's own code replace them."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    places: dict[str, Callable[[nn.Module], torch.Tensor]] = {structure.plain_name(n): attrgetter(n) for n, _ in named}
    return Gathered(structure.tensors(model), mesh, lambda name: places[name](model)).__getitem__
