"""The three parts of an image-text model, found from its structure, and what training does with each."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from truetune.data.images.join import Positions
from truetune.model import structure
from truetune.model.structure import Model

PARTS = ("tower", "projector", "language")
_PROJECTING = re.compile("merger|projector|connector")  # some towers end in their projector


def tower(model: nn.Module) -> Any:
    """None for a model without one."""
    own: Any = model
    if getattr(own.config, "vision_config", None) is None or not hasattr(own, "get_encoder"):
        return None
    if (found := own.get_encoder(modality="image")) is not model and found is not own.base_model:
        return found
    kind = type(own.config.vision_config)
    return next((module for module in model.modules() if type(getattr(module, "config", None)) is kind), None)


def parts(model: Model) -> dict[str, str]:
    """For each parameter's plain name. What hears instead of sees belongs to none."""
    eye, decoder = tower(model), model.get_decoder()
    ends = [child for name, child in eye.named_children() if _PROJECTING.search(name)]
    seeing = set(eye.parameters())
    language = {*decoder.parameters(), *model.get_output_embeddings().parameters()} - seeing
    within = seeing - {parameter for child in ends for parameter in child.parameters()}
    return {
        structure.plain_name(name): "tower" if p in within else "language" if p in language else "projector"
        for name, p in model.named_parameters(remove_duplicate=False)
        if "audio" not in name
    }


def language_blocks(model: Model) -> list[nn.Module]:
    inside = set(model.get_decoder().modules()) - set(tower(model).modules())
    return [block for block in structure.blocks(model) if block in inside]


def pass_gradients_to_the_embedding(model: Model) -> None:
    """Where a tower or projector learns, a micro-batch without images has to take the same way back as one with.

    Otherwise ranks would sum their gradients in different orders, or have no backward pass at all.
    """
    structure.embedding(model).register_forward_hook(_with_gradient)


def _with_gradient(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
    return output + output.new_zeros(()).requires_grad_() if torch.is_grad_enabled() else output


def positions(model: Model) -> Positions | None:
    """For a model that gives an image's tokens their rows and columns. It can work them out for one sample only."""
    if not hasattr(inner := model.base_model, "get_rope_index"):
        return None
    known = inspect.signature(inner.get_rope_index).parameters

    def of(input_ids: torch.Tensor, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return inner.get_rope_index(input_ids, **{key: value for key, value in inputs.items() if key in known})[0]

    return of
