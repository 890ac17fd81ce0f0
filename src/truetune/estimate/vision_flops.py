"""FLOPs of the vision tower and the projector, from the patch grids that were counted with the data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truetune.model import structure, vision
from truetune.model.structure import Model


@dataclass(frozen=True)
class VisionFlops:
    """By the fields of `Seen`."""

    patches: int = 0
    pairs: int = 0
    window_pairs: int = 0
    image_tokens: int = 0

    def of(self, index: NDArray[np.void]) -> int:
        return sum(cost * int(index[name].sum()) for name, cost in vars(self).items())


def count_vision_flops(model: Model) -> VisionFlops:
    """A matrix counts three times if it is trained, twice if a gradient passes through it, and else once."""
    parts, tower, config = vision.parts(model), vision.tower(model), model.config.vision_config
    tensors = {name: tensor for name, tensor in structure.tensors(model).items() if name in parts}
    trainable = {parts[name] for name, tensor in tensors.items() if tensor.requires_grad}
    blocks = [block for block in structure.blocks(tower) if any(map(_is_attention, block.modules()))]
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    costs = dict.fromkeys(("tower", "projector"), 0)
    for name, matrix in tensors.items():
        is_counted = matrix in in_blocks if parts[name] == "tower" else parts[name] == "projector"
        if is_counted and matrix.ndim == 2 and matrix not in tables:
            is_passed = bool(trainable & {"tower", parts[name]})
            costs[parts[name]] += 2 * matrix.numel() * (3 if matrix.requires_grad else 1 + is_passed)
    width = getattr(config, "embed_dim", None) or config.hidden_size
    pair = 4 * width * (3 if "tower" in trainable else 1)
    full = len([number for number in getattr(config, "fullatt_block_indexes", ()) if number < len(blocks)])
    return VisionFlops(costs["tower"], pair * full, pair * (len(blocks) - full), costs["projector"])


def _is_attention(module: nn.Module) -> bool:
    return "attention" in type(module).__name__.lower()
