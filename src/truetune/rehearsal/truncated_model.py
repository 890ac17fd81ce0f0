"""A model's first few layers with their real weights, for when the full model does not fit the plain loop."""

import copy
import json
from pathlib import Path

import torch

from truetune.model import structure
from truetune.model.spec import ModelSpec
from truetune.standalone import host
from truetune.training import memory

_USABLE_SHARE = 0.7


def room(device: torch.device) -> int:
    """Return how many parameters the plain loop has memory for.

    Each needs its weight, its gradient and activations on the device, and two gradients to compare on the host.
    """
    on_host = _USABLE_SHARE * host.free_memory()
    if device.type == "cuda":
        return int(min(_USABLE_SHARE * memory.available(device) / 12, on_host / 12))
    return int(on_host / 20)


def layers_that_fit(spec: ModelSpec, parameters: int) -> int | None:
    """Return how many layers fit in a budget of `parameters`, or None if the full model fits."""
    sizes = [sum(p.numel() for p in block.parameters()) for block in structure.blocks(spec.base)]
    total = sum(parameter.numel() for parameter in spec.base.parameters())
    if total <= parameters:
        return None
    for kept in reversed(range(len(sizes))):
        if total - sum(sizes[kept:]) <= parameters:
            return kept
    return 0


def write_truncated_model(folder: Path, spec: ModelSpec, layers: int) -> None:
    """Write a config with only the first `layers` layers, beside symlinks to the model's other files."""
    source = spec.info.source
    text_config = spec.info.config.get_text_config()
    config = copy.deepcopy(source.read_json("config.json"))
    section = config.get("text_config") or config
    depth = text_config.num_hidden_layers
    for key, value in section.items():
        if isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            section[key] = value[:layers]
    section[text_config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    folder.mkdir(parents=True)
    for path in source.folder.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text(json.dumps(config))
