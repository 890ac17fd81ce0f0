"""Finding the modules that have a faster form, and giving it to those that pass the probe."""

from collections.abc import Callable

import torch

from truetune.model import structure
from truetune.model.fused.experts import Experts
from truetune.model.structure import Model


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
