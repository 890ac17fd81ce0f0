"""What a model is made of, found from its structure and never from its name."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from truetune.errors import BadInput, brief

Model = Any  # a transformers PreTrainedModel


def skeleton(config: Any) -> Model:
    """The model in fp32 with its parameters on the meta device.

    Buffers stay real. Most are in no checkpoint, so what the constructor computes is their only source.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        # One that is there already is being tied, and has to stay the same object.
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        except Exception as error:
            cause = brief(error).partition(" Model type should be")[0]
            raise BadInput(f"Cannot build a causal language model of type {config.model_type}: {cause}") from None


def plain_name(name: str) -> str:
    """A tensor's name without the traces of peft's wrappers. An adapter's is the one in peft's files."""
    return name.replace(".default.weight", ".weight") if ".lora_" in name else name.replace(".base_layer", "")


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers by plain name. A tied one appears under each of its names."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in named}


def ties(model: nn.Module) -> list[list[str]]:
    """Each group of names that share one parameter."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(plain_name(name))
    return [group for group in names.values() if len(group) > 1]


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the units of sharding and of recomputation. One that shares weights is no unit."""

    def listed(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = not isinstance(child, nn.ModuleList | nn.ModuleDict) and any(True for _ in child.children())
            if isinstance(module, nn.ModuleList) and is_layer:
                yield child
            else:
                yield from listed(child)

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in listed(model) if (own := uses(block)) and all(everywhere[p] == own[p] for p in own)]


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def expert_stacks(model: nn.Module) -> list[str]:
    """The parameters that hold one matrix for each routed expert."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and "experts." in name]


def layer_configs(config: Any) -> list[Any]:
    """One for each layer. Where layers differ, transformers refuses to answer for the whole."""
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    layers = getattr(text, "num_hidden_layers", None)
    return [text] * (layers if isinstance(layers, int) else 1)


def head_size(layer_config: Any) -> int | None:
    heads = getattr(layer_config, "num_attention_heads", None)
    size = getattr(layer_config, "head_dim", None) or (isinstance(heads, int) and layer_config.hidden_size // heads)
    return size if isinstance(size, int) and size else None


def active_share(model: Model, parameter: torch.Tensor) -> float:
    """The fraction of a matrix, or of a stack of experts' matrices, that one token passes through."""
    if parameter.ndim == 2:
        return 1.0
    chosen = getattr(layer_configs(model.config)[-1], "num_experts_per_tok", None)
    return min(1.0, chosen / parameter.shape[0]) if isinstance(chosen, int) else 1.0
