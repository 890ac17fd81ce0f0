"""Giving a skeleton, sharded or not, its values. Each rank touches only the parts that it holds."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from truetune.data.batching.order import derive_seed
from truetune.errors import BadInput, join_names
from truetune.model import structure
from truetune.model.hooks import slots_by_unit, substituted
from truetune.model.loading import audit
from truetune.model.loading.stored import Part
from truetune.model.loading.weights import WeightMap
from truetune.model.lora import lora
from truetune.model.seeds import seed_generators
from truetune.model.structure import Model
from truetune.private import torch as private_torch
from truetune.private import transformers as private_transformers


def allocate(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, keeps ties and the values of buffers. Parameters hold NaN, for the audit to find."""
    for parameter in model.parameters():
        blank = torch.full_like(parameter, math.nan if parameter.is_floating_point() else 0, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(blank, parameter.requires_grad))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


@torch.no_grad()
def load_pretrained(model: Model, weights: WeightMap) -> None:
    done = set()
    for name, tensor in structure.tensors(model).items():
        if name in weights and id(tensor) not in done:
            done.add(id(tensor))
            local, part = _local(tensor)
            if local.numel():
                audit.require_stored_numbers(name, local.copy_(weights.read(name, part)))


@torch.no_grad()
def load_random(model: Model, base: Model, weights: WeightMap, seed: int, device: torch.device) -> None:
    """The model's own initialisation, a block at a time, so the same on every layout. `base` is a bare skeleton."""
    live = structure.tensors(model)
    for name, value in _random_values(copy.deepcopy(base), seed, device):
        if name in weights and name in live:
            # As if saved and loaded, since an adapter's export refers to a stored copy of these weights.
            fill(live[name], value.to(weights.stored_dtype(name)))


@torch.no_grad()
def load_adapters(model: Model, seed: int, init: str) -> None:
    experts = {layer.lora_A["default"].weight: layer.num_experts for layer in lora.adapted_stacks(model)}
    for name, tensor in structure.tensors(model).items():
        if lora.is_adapter(name):
            fill(tensor, lora.initial_value(name, tensor.shape, seed, init, experts.get(tensor, 1)))


def _random_values(base: Model, seed: int, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    def blank(name: str, parameter: torch.Tensor) -> torch.Tensor:
        return nn.Parameter(torch.full_like(parameter, math.nan, device=device))

    units = slots_by_unit(base)
    in_blocks = {module for unit in units if unit is not base for module in unit.modules()}
    for number, (unit, slots) in enumerate(units.items()):
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            stack.enter_context(substituted(slots, blank))
            seed_generators(derive_seed(seed, "init", number), device)
            private_transformers.initialise(base, set(base.modules()) - in_blocks if unit is base else unit.modules())
            values = {slot.name: getattr(slot.module, slot.attribute) for slot in slots}
        if unset := [name for name, value in values.items() if value.isnan().any()]:
            raise BadInput(f"model.init is random, but the model's code has no initial values for {join_names(unset)}.")
        yield from values.items()


@torch.no_grad()
def fill(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`value` is the whole, of which this rank takes its part."""
    local, part = _local(tensor)
    if local.numel():
        local.copy_(value[part])


def _local(tensor: torch.Tensor) -> tuple[torch.Tensor, Part]:
    if isinstance(tensor, DTensor):
        return tensor.to_local(), private_torch.local_part(tensor)
    return tensor, ()
