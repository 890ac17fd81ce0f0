"""Finding the modules that have a faster form, and giving it to those that pass the probe."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from truetune.model import structure
from truetune.model.forward.fused import grouped
from truetune.model.forward.fused.experts import Experts
from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.forward.fused.gated import Gated
from truetune.model.forward.fused.linear import Adapted, Linear
from truetune.model.forward.fused.norm import Norm, OffsetNorm
from truetune.model.forward.fused.probe import Values
from truetune.model.forward.fused.rotary import Rotary
from truetune.model.structure import Model
from truetune.private import transformers as private_transformers

_FORMS: tuple[type[FusedModule], ...] = (Adapted, Linear, Norm, OffsetNorm, Gated, Rotary)


def fuse(model: Model, device: torch.device, note: Callable[[str], None]) -> None:
    """A module that only looks like a norm or an MLP of the usual kind keeps its own code, which is no fault."""
    faults: dict[tuple[type[FusedModule], object], str | None] = {}

    def passes(form: type[FusedModule], module: nn.Module) -> bool:
        if (key := (form, _kind(module))) not in faults:
            faults[key] = form(copy.deepcopy(module).train()).fault(Values(device))
        return faults[key] is None

    found = [
        next((form(module) for form in _FORMS if form.suits(module) and passes(form, module)), None)
        for module in model.modules()
        if "forward" not in vars(module)
    ]
    for form in filter(None, found):
        form.module.forward = form.__call__  # given an object, the compiler would make a graph for each block
    if fault := next((fault for (form, _), fault in faults.items() if fault and form is Adapted), None):
        note(f"Fused adapters are off, so peft's own code runs: {fault}.")


def fused_adapters(model: nn.Module) -> list[nn.Module]:
    """Return the layers with adapters that `fuse` has made one function."""
    return [module for module in model.modules() if isinstance(getattr(module.forward, "__self__", None), Adapted)]


def _kind(module: nn.Module) -> object:
    """Equal for modules that compute the same function of their weights."""
    if Rotary.suits(module):
        return type(module)
    settings = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | None)}
    return type(module), repr(module), repr(settings)


def fuse_experts(model: Model, device: torch.device, note: Callable[[str], None]) -> None:
    """Copies of `model` keep this."""
    faults: dict[object, str | None] = {}
    for name in filter(lambda name: name != structure.plain_name(name), structure.expert_modules(model)):
        experts = Experts.of(model, name)
        if (kind := (type(experts.module), *experts.adapters)) not in faults:
            faults[kind] = experts.fault(device)
        experts.is_low_rank = faults[kind] is None
    if fault := next(filter(None, faults.values()), None):
        note(f"Low-rank products are off for the experts, so each pass copies their weights: {fault}.")


def loop_over_experts(model: Model, device: torch.device, dtype: torch.dtype) -> None:
    """Where the GPU has no grouped kernel, have experts without adapters wait for it only once in a layer too."""
    if grouped.needs_loop(device, dtype):
        for name in structure.expert_modules(model):
            Experts.of(model, name)


def keep_experts_grouped(model: Model, device: torch.device) -> None:
    """Stop transformers from copying an expert for each token in evaluation, which no plan counts."""
    if device.type == "cuda" and "auto" in private_transformers.experts_implementations(model):
        model.set_experts_implementation("grouped_mm")
