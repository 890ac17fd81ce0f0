"""A model's first few layers with their real weights, for when the plain loop cannot hold the whole."""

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
    """How many parameters the plain loop can hold: weights, gradients and activations, and two copies to compare."""
    on_host = _USABLE_SHARE * host.free_memory()
    if device.type == "cuda":
        return int(min(_USABLE_SHARE * memory.available(device) / 12, on_host / 12))
    return int(on_host / 20)


def layers_that_fit(spec: ModelSpec, parameters: int) -> int | None:
    """None if all do."""
    sizes = [sum(p.numel() for p in block.parameters()) for block in structure.blocks(spec.base)]
    total = sum(parameter.numel() for parameter in spec.base.parameters())
    if total <= parameters:
        return None
    return next((kept for kept in reversed(range(len(sizes))) if total - sum(sizes[kept:]) <= parameters), 0)


def write_truncated_model(folder: Path, spec: ModelSpec, layers: int) -> None:
    """A shorter config, beside links to the model's other files."""
    source, text = spec.info.source, spec.info.config.get_text_config()
    raw = copy.deepcopy(source.read_json("config.json"))
    section = raw.get("text_config") or raw
    depth = text.num_hidden_layers
    for key, value in section.items():
        if isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            section[key] = value[:layers]
    section[text.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    folder.mkdir(parents=True)
    for path in source.folder.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text(json.dumps(raw))
