"""LoRA through peft: which layers get an adapter, and what it starts as."""

import math
import warnings
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.data.order import derive_seed
from truetune.errors import BadInput, brief, did_you_mean, some
from truetune.model import structure
from truetune.model.structure import Model
from truetune.model.values import Values
from truetune.recipe.schema import ALL_LINEAR, Lora


def choose_layers(model: Model, lora: Lora) -> list[str]:
    """The names of the layers to adapt. Every pattern has to match one."""
    layers = structure.linear_layers(model)
    head = model.get_output_embeddings()
    chosen: set[str] = set()
    for pattern in lora.targets:
        if pattern == ALL_LINEAR:
            chosen |= {name for name, layer in layers.items() if layer is not head}
        else:
            chosen |= _matching("lora.targets", pattern, layers)
    # Excluding the head from `all-linear` is a common precaution: it changes nothing, and is no mistake.
    excluded = [_matching("lora.exclude", pattern, layers) for pattern in lora.exclude]
    if not (chosen := chosen.difference(*excluded)):
        raise BadInput("lora.exclude removes every layer that lora.targets selects.")
    return [name for name in layers if name in chosen]


def add_adapters(model: Model, lora: Lora, layers: Sequence[str]) -> Any:
    """Adapt `layers` in place and freeze everything else. Returns the peft config that does the same."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha and float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_shortest_names(model, layers),
        fan_in_fan_out=all(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # about merging and tying, which training does not do
            inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(f"peft cannot adapt these layers; see lora.targets and lora.exclude. {brief(error)}") from None
    if differing := sorted(set(adapted_layers(model)) ^ set(layers)):
        raise BadInput(f"peft reads lora.targets differently for {some(differing)}. Name those in lora.exclude.")
    return config


def adapted_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def merged_values(model: Model, values: Values) -> Values:
    """The values of a model without adapters that computes the same: each update is added to its weight in fp32."""
    layers: dict[str, Any] = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}

    def value(name: str) -> torch.Tensor:
        if (layer := layers.get(name)) is None:
            return values(name)
        down, up = (values(name.removesuffix("weight") + f"lora_{side}.weight").float() for side in "AB")
        left, right = (down.T, up.T) if isinstance(layer.get_base_layer(), Conv1D) else (up, down)
        return torch.addmm(values(name).float(), left, right, alpha=layer.scaling["default"])

    return value


def initial_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """peft's distributions, drawn from a generator of the tensor's own so that no layout can change them."""
    if name.endswith(".lora_B.weight"):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _matching(key: str, pattern: str, layers: Collection[str]) -> set[str]:
    """A pattern is a glob for the whole name, or for its end from a dot onwards."""
    if found := {name for name in layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}:
        return found
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
    raise BadInput(
        f"{key}: {pattern} matches no linear layer of the model.{did_you_mean(pattern, [*kinds, ALL_LINEAR])} "
        f"Its layers end in {some(kinds, 20)}; a whole name is {next(iter(layers), 'missing')}."
    )


def _shortest_names(model: Model, layers: Sequence[str]) -> list[str]:
    """`q_proj` where that means the same as listing them all, since serving tools expect the short form."""
    by_ending: dict[str, set[str]] = {}
    for name, _ in model.named_modules():
        by_ending.setdefault(name.rpartition(".")[2], set()).add(name)
    chosen = set(layers)
    return sorted({ending if by_ending[ending := name.rpartition(".")[2]] <= chosen else name for name in layers})
