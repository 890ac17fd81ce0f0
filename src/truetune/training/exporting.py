"""From a model's values to an export, and to the reference by which that is judged."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from truetune.checkpoint import export
from truetune.model import lora, structure
from truetune.model.mirror import Mirror
from truetune.model.weights import untie
from truetune.training.blueprint import Blueprint
from truetune.verification import verdict
from truetune.verification.reference import Exported


@dataclass(frozen=True)
class Adapter:
    config: Any  # peft's
    base: str
    revision: str | None


def write_adapter(folder: Path | None, blueprint: Blueprint, mirror: Mirror, adapter: Adapter) -> Exported:
    """Every rank calls; `folder` is None on all but the leader."""
    export.write_adapter(folder, mirror.model, mirror.values, adapter.config, adapter.base, adapter.revision)
    if folder:
        blueprint.companions.write(folder, with_config=False)
        verdict.mark_unverified(folder)
    base_dtype = None if blueprint.dtype == torch.float32 else blueprint.dtype
    return replace(_common(blueprint), base_dtype=base_dtype, adapter_config=adapter.config)


def write_model(folder: Path | None, blueprint: Blueprint, mirror: Mirror) -> Exported:
    """Every rank calls; `folder` is None on all but the leader. The mirror has no adapters."""
    base, weights, companions = blueprint.base, blueprint.weights, blueprint.companions
    types = export.export_types(base, weights, blueprint.recipe.export.dtype)
    tied = {name for group in structure.ties(mirror.model) for name in group}
    added = [name for group in structure.ties(base) for name in group if name not in tied and name not in weights]
    export.write_weights(folder, base, mirror.values, weights, types, added)
    head = getattr(mirror.model.get_output_embeddings(), "weight", None)
    configs = (mirror.model.config, mirror.model.config.get_text_config())
    # Other loaders believe the config, and would put the embedding in the place of the output layer.
    untied = head is not mirror.model.get_input_embeddings().weight and not tied
    untied = untied and any(getattr(config, "tie_word_embeddings", False) for config in configs)
    for config in configs if untied else ():
        config.tie_word_embeddings = False
    if folder:
        companions.write(folder, with_config=True, untied=untied)
        verdict.mark_unverified(folder)
    declared = companions.config.get("dtype") or companions.config.get("torch_dtype")
    start = blueprint.base_values() if blueprint.recipe.model.init == "pretrained" else None
    return replace(_common(blueprint), types=types, declared_type=declared, start=start)


def merged(blueprint: Blueprint, mirror: Mirror) -> Mirror:
    """The same model without adapters. A tied weight that has one gets a tensor of its own."""
    skeleton = copy.deepcopy(blueprint.base)
    tied = {name for group in structure.ties(skeleton) for name in group}
    for name in tied.intersection(lora.weight_name(*entry) for entry in lora.adapted_layers(mirror.model).items()):
        untie(skeleton, name)
    return Mirror(skeleton, lora.merged_values(mirror.model, mirror.values), mirror.device)


def _common(blueprint: Blueprint) -> Exported:
    return Exported(tokenizer=blueprint.described.tokenizer, stop_ids=blueprint.companions.stop_ids)
