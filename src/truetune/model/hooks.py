"""Changing what a module gets, returns or computes with, through hooks on the instance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from truetune.model import structure
from truetune.private.torch import put_parameter

Change = Callable[[torch.Tensor], torch.Tensor]
Substitute = Callable[[str, torch.Tensor], torch.Tensor]  # (plain name, parameter) -> what to use instead


def among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else kwargs[_key(kwargs)]


def on_input(module: nn.Module, change: Change) -> RemovableHandle:
    """Runs before the hooks that are there already."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        changed = change(among(args, kwargs))
        return ((changed, *args[1:]), kwargs) if args else (args, kwargs | {_key(kwargs): changed})

    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def on_output(module: nn.Module, change: Change) -> RemovableHandle:
    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        return change(output) if isinstance(output, torch.Tensor) else (change(output[0]), *output[1:])

    return module.register_forward_hook(hook)


def _key(kwargs: dict[str, Any]) -> str:
    if "hidden_states" in kwargs:
        return "hidden_states"
    return next(key for key, value in kwargs.items() if isinstance(value, torch.Tensor) and value.is_floating_point())


@dataclass(frozen=True)
class Slot:
    """One place that holds a parameter."""

    name: str
    module: nn.Module
    attribute: str


def slots_of(module: nn.Module) -> list[Slot]:
    places = (name.rpartition(".") for name, _ in module.named_parameters(remove_duplicate=False))
    return [Slot(structure.plain_name("".join(place)), module.get_submodule(place[0]), place[2]) for place in places]


def slots_by_unit(model: nn.Module) -> dict[nn.Module, list[Slot]]:
    """The slots of each block. Those outside the blocks are listed under `model`."""
    blocks = structure.blocks(model)
    unit_of = {module: block for block in blocks for module in block.modules()}
    units: dict[nn.Module, list[Slot]] = {unit: [] for unit in (model, *blocks)}
    for slot in slots_of(model):
        units[unit_of.get(slot.module, model)].append(slot)
    return units


@contextmanager
def substituted(slots: Iterable[Slot], substitute: Substitute, keep_ties: bool = True) -> Iterator[None]:
    originals = [(slot, getattr(slot.module, slot.attribute)) for slot in slots]
    made: dict[int, torch.Tensor] = {}
    try:
        for slot, original in originals:
            if not keep_ties or id(original) not in made:
                made[id(original)] = substitute(slot.name, original)
            put_parameter(slot.module, slot.attribute, made[id(original)])
        yield
    finally:
        for slot, original in originals:
            put_parameter(slot.module, slot.attribute, original)


def substitute_in_forward(module: nn.Module, slots: Sequence[Slot], substitute: Substitute) -> None:
    """Wraps this instance's `forward` instead of hooking it, so that a recomputation substitutes again."""
    forward = module.forward

    @wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with substituted(slots, substitute):
            return forward(*args, **kwargs)

    module.forward = wrapped
