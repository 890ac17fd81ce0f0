"""Truncates a model to its first layers, with their real weights, for the gradient check of `truetune rehearse`.

That check compares with the plain loop (`plain.py`), which runs stock transformers in fp32 on one device. A large model
does not fit there.
"""

import copy
import json
from pathlib import Path

import torch

from truetune.model import structure
from truetune.model.spec import ModelSpec
from truetune.standalone import host
from truetune.training import memory

_USABLE_SHARE = 0.7  # of the free memory


def room(device: torch.device) -> int:
    """Return how many parameters the plain loop has memory for.

    On a GPU, a parameter is given 12 bytes: 4 each for its weight, its gradient and activations. It is also given 12 on
    the host, where the two gradients are compared. Without a GPU, the host needs 20: the first 12, and both gradients.
    """
    host_bytes = _USABLE_SHARE * host.free_memory()
    if device.type == "cuda":
        return int(min(_USABLE_SHARE * memory.available(device) / 12, host_bytes / 12))
    return int(host_bytes / 20)


def layers_that_fit(spec: ModelSpec, parameters: int) -> int | None:
    """Return how many layers the model can keep to have at most `parameters` parameters, or None if it can keep all.

    The parameters outside the layers, such as the embedding, count too. The result is 0 if not even one layer fits.
    """
    layer_sizes = [sum(p.numel() for p in block.parameters()) for block in structure.blocks(spec.base)]
    total = sum(parameter.numel() for parameter in spec.base.parameters())
    if total <= parameters:
        return None
    for kept in reversed(range(len(layer_sizes))):
        if total - sum(layer_sizes[kept:]) <= parameters:
            return kept
    return 0


def write_truncated_model(folder: Path, spec: ModelSpec, layers: int) -> None:
    """Write a config with only the first `layers` layers, beside symlinks to the model's other files."""
    source = spec.info.source
    text_config = spec.info.config.get_text_config()
    config = copy.deepcopy(source.read_json("config.json"))
    section = config.get("text_config") or config
    depth = text_config.num_hidden_layers
    # Shorten the lists that have an entry for each layer, such as `layer_types`. Token ids match only by chance.
    for key, value in section.items():
        if isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            section[key] = value[:layers]
    section[text_config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    folder.mkdir(parents=True)
    for path in source.folder.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text(json.dumps(config))
