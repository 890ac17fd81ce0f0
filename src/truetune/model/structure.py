"""What a model is made of, found from its structure and never from its name."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

Model = Any  # a transformers PreTrainedModel

_NO_UNIT = "truetune_no_unit"


def starred(name: str) -> str:
    """With a star for each layer's number."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def plain_name(name: str) -> str:
    """A tensor's name without the traces of peft's wrappers. An adapter's is the one in peft's files."""
    return name.replace(".default.weight", ".weight") if ".lora_" in name else name.replace(".base_layer", "")


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers by plain name. A tied one appears under each of its names."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in named}


def constants(model: nn.Module, attributes: bool = True) -> dict[str, torch.Tensor]:
    """What no checkpoint holds: non-persistent buffers, and with `attributes` the tensors that are plain ones."""
    stored = model.state_dict().keys()
    found = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in stored}
    for prefix, module in model.named_modules() if attributes else ():
        own = {key: value for key, value in vars(module).items() if isinstance(value, torch.Tensor)}
        found |= {f"{prefix}.{key}".lstrip("."): value for key, value in own.items()}
    return found


def ties(model: nn.Module) -> list[list[str]]:
    """Each group of names that share one parameter."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(plain_name(name))
    return [group for group in names.values() if len(group) > 1]


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name in a tie, the first of them."""
    return {name: group[0] for group in ties(model) for name in group}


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
    found = (block for block in listed(model) if _NO_UNIT not in vars(block))
    return [block for block in found if (own := uses(block)) and all(everywhere[p] == own[p] for p in own)]


def embedding(model: Model) -> Any:
    """Of the tokens. Remote code may not say which it is."""
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), nn.Identity())


def layer_list(model: nn.Module) -> str | None:
    """The name of the list of layers that the tokens pass through."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model  # type: ignore[operator]
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    inside = set(decoder.modules())
    sizes = {name: (own in inside, sum(p.numel() for p in own.parameters())) for name, own in lists.items()}
    return max((name for name, (_, size) in sizes.items() if size), key=sizes.__getitem__, default=None)


def mark_as_no_unit(block: nn.Module) -> None:
    """In copies of its model too."""
    setattr(block, _NO_UNIT, True)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def expert_stacks(model: nn.Module) -> list[str]:
    """The parameters that hold one matrix for each routed expert: stacked, or rarely one above the other."""

    def is_stack(name: str, parameter: torch.Tensor) -> bool:
        if parameter.ndim != 3:
            return parameter.ndim == 2 and "experts." in name and not name.endswith(("weight", "bias"))
        owner = model.get_submodule(name.rpartition(".")[0])
        return "experts." in name or getattr(owner, "num_experts", None) == len(parameter)

    return [name for name, parameter in model.named_parameters() if is_stack(name, parameter)]


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Those behind transformers' interface for experts, with a row for each expert in every parameter."""
    return {
        name: module
        for name, module in model.named_modules()
        if {"has_gate", "is_transposed", "num_experts"} <= vars(module).keys()
        and {parameter.shape[:1] for parameter in module.parameters()} == {(module.num_experts,)}
    }


def experts_per_token(config: Any) -> int | None:
    text = layer_configs(config)[-1]
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")
    values = (getattr(holder, key, None) for holder in (text, getattr(text, "ffn_config", None)) for key in keys)
    return next((value for value in values if isinstance(value, int)), None)


def returns_router_logits(model: Model) -> bool:
    """Tell whether the model's config switches on its routers' logits, and with them any balancing loss."""
    sections = (model.config, model.config.get_text_config())
    return any(getattr(section, "output_router_logits", False) for section in sections)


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


def may_drop_out(model: Model) -> bool:
    """By its modules and their attributes. Only a real pass shows it for certain."""
    return any(
        isinstance(rate, float) and rate > 0 and (isinstance(module, nn.Dropout) or "drop" in name)
        for module in model.modules()
        for name, rate in vars(module).items()
    )


def active_share(model: Model, parameter: torch.Tensor) -> float:
    """The fraction of a matrix, or of a stack of experts' matrices, that one token passes through."""
    if parameter.ndim < 3:
        return 1.0
    chosen = experts_per_token(model.config)
    return min(1.0, chosen / parameter.shape[0]) if chosen else 1.0
