"""LoRA through peft: adding adapters, what they start as, and merging them."""

import copy
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.data.batching.order import derive_seed
from truetune.errors import BadInput, join_names, one_line
from truetune.model import structure
from truetune.model.hooks import Slot, substituted
from truetune.model.structure import Model
from truetune.model.values import Values
from truetune.recipe.schema import Lora


def add_adapters(model: Model, lora: Lora, layers: Sequence[str]) -> Any:
    """Adapt `layers` in place and freeze everything else. Returns the peft config that does the same."""
    stacks = structure.expert_stacks(model)
    linear = [name for name in layers if name not in stacks]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha and float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout * (lora.dropout_on == "input" and len(linear) == len(layers)),  # or peft refuses it
        target_modules=_shortest_names(model, linear),
        target_parameters=[name for name in layers if name in stacks] or None,
        rank_pattern=_expert_ranks(model, lora, [name for name in layers if name in stacks]),
        fan_in_fan_out=len(linear) == len(layers)
        and all(isinstance(model.get_submodule(name), Conv1D) for name in linear),
    )
    # peft takes a short name such as `up_proj` to mean the routed experts too.
    if stacks and inject(copy.deepcopy(model), config) != set(layers):
        config.target_modules = set(linear)
    if isinstance(adapted := inject(model, config), ValueError):
        raise BadInput(f"peft cannot adapt these layers; see lora.targets and lora.exclude. {one_line(adapted)}")
    if differing := sorted(adapted ^ set(layers)):
        raise BadInput(f"peft reads lora.targets differently for {join_names(differing)}. Choose other layers.")
    for layer in adapted_layers(model).values() if lora.dropout else ():
        if not isinstance(layer, ParamWrapper) and lora.dropout_on == "input":
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
        elif not isinstance(layer, ParamWrapper):
            layer.lora_B["default"].dropout = nn.Dropout(lora.dropout)
            layer.lora_B["default"].register_forward_hook(lambda up, _, output: up.dropout(output))
    return config


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def weight_name(name: str, layer: Any) -> str:
    """The plain name of the tensor that an adapted layer updates."""
    return structure.plain_name(f"{name}.{layer.parameter_name if isinstance(layer, ParamWrapper) else 'weight'}")


def adapted_stacks(model: nn.Module) -> list[Any]:
    """The adapters of routed experts."""
    return [layer for layer in adapted_layers(model).values() if isinstance(layer, ParamWrapper)]


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def merged_values(model: Model, values: Values) -> Values:
    """The values of a model without adapters that computes the same: each update is added to its weight in fp32."""
    layers = {weight_name(name, layer): (name, layer) for name, layer in adapted_layers(model).items()}

    def value(wanted: str) -> torch.Tensor:
        if wanted not in layers:
            return values(wanted)
        name, layer = layers[wanted]
        slots = [
            Slot(f"{name}.{side}.weight", getattr(layer, side)["default"], "weight") for side in ("lora_A", "lora_B")
        ]
        if isinstance(layer, ParamWrapper):
            with substituted(slots, lambda key, _: values(key)):
                left, right, scaling = layer.get_delta_factors("default")
            return torch.baddbmm(values(wanted).float(), left.float(), right.float(), alpha=scaling)
        down, up = (values(slot.name).float() for slot in slots)
        left, right = (down.T, up.T) if isinstance(layer.get_base_layer(), Conv1D) else (up, down)
        return torch.addmm(values(wanted).float(), left, right, alpha=layer.scaling["default"])

    return value


def initial_value(name: str, shape: torch.Size, seed: int, init: str = "kaiming", experts: int = 1) -> torch.Tensor:
    """Drawn from a generator of the tensor's own, so that no layout can change it. `kaiming` is what peft does."""
    if name.endswith(".lora_B.weight"):
        return torch.zeros(shape)
    generator, (rows, width) = torch.Generator().manual_seed(derive_seed(seed, "lora", name)), shape
    if init == "xavier":  # as torch counts the fans of [rank, width], or of [experts, width, rank]
        fans = rows + width * (rows // experts if experts > 1 else 1)
        return torch.empty(shape).normal_(0, math.sqrt(2 / fans), generator=generator)
    bound = 1 / math.sqrt(width)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _expert_ranks(model: Model, lora: Lora, stacks: Sequence[str]) -> dict[str, int]:
    """By the ends of their names, as peft's `rank_pattern`."""
    if lora.expert_rank == "same" or not stacks:
        return {}
    if not (chosen := structure.experts_per_token(model.config)) or lora.rank < chosen:
        raise BadInput(
            f"lora.expert_rank divides lora.rank of {lora.rank} by the experts that a token uses, and this model's "
            f"config names {chosen or 'none'}."
        )
    return {re.escape(".".join(name.split(".")[-2:])): lora.rank // chosen for name in stacks}


def inject(model: Model, config: Any) -> set[str] | ValueError:
    """What peft has adapted, or why it refuses. It gets a copy of the config, since it rewrites that."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about merging and tying, which training does not do
            inject_adapter_in_model(copy.deepcopy(config), model, low_cpu_mem_usage=True)
    except ValueError as error:
        return error
    found = adapted_layers(model).items()
    return {
        weight_name(name, layer) if isinstance(layer, ParamWrapper) else structure.plain_name(name)
        for name, layer in found
    }


def _shortest_names(model: Model, layers: Sequence[str]) -> list[str]:
    """`q_proj` where that means the same as listing them all, since serving tools expect the short form."""
    by_ending: dict[str, set[str]] = {}
    for name, _ in model.named_modules():
        by_ending.setdefault(name.rpartition(".")[2], set()).add(name)
    chosen = set(layers)
    return sorted({ending if by_ending[ending := name.rpartition(".")[2]] <= chosen else name for name in layers})
