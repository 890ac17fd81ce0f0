"""From a model's values to an export, and to the reference by which that is judged."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from truetune.checkpoint import card, companions, export
from truetune.checkpoint.prompting import Prompting
from truetune.model import lora, structure
from truetune.model.mirror import Mirror
from truetune.model.remote import trust
from truetune.model.remote.files import code_files
from truetune.model.structure import Model
from truetune.model.weights import untie
from truetune.training.blueprint import Blueprint
from truetune.training.export_type import ExportType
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
        _complete(folder, blueprint, None, (adapter.base, adapter.revision))
    base_dtype = None if blueprint.dtype == torch.float32 else blueprint.dtype
    return replace(common(blueprint), base_dtype=base_dtype, adapter_config=adapter.config, base=adapter.base)


def write_model(folder: Path | None, blueprint: Blueprint, mirror: Mirror, chosen: ExportType) -> Exported:
    """Every rank calls; `folder` is None on all but the leader. The mirror has no adapters."""
    base, weights, types = blueprint.base, blueprint.weights, chosen.types
    tied = {name for group in structure.ties(mirror.model) for name in group}
    added = [name for group in structure.ties(base) for name in group if name not in tied and name not in weights]
    export.write_weights(folder, base, mirror.values, weights, types, added)
    config = _true_config(blueprint, mirror.model, chosen)
    if folder:
        _complete(folder, blueprint, config, None)
    files = sorted({key for link in weights.links if set(link.targets) & set(blueprint.fp32) for key in link.sources})
    return replace(common(blueprint), types=types, config=config, rounding=chosen.rounding, stored_fp32=files)


def _complete(
    folder: Path, blueprint: Blueprint, config: dict[str, Any] | None, base: tuple[str, str | None] | None
) -> None:
    blueprint.companions.write(folder, config)
    card.write(folder, blueprint.recipe, blueprint.usage(base), blueprint.described.source.revision, blueprint.steps)
    Prompting.of(blueprint.recipe, blueprint.habits).public().write(folder)
    verdict.mark_unverified(folder)


def _true_config(blueprint: Blueprint, model: Model, chosen: ExportType) -> dict[str, Any]:
    """Loaders believe the config: they round to its type, and put the embedding in the place of a tied output layer."""
    config, usual = blueprint.companions.config, chosen.rounding.dtype
    declared = config.get("dtype") or config.get("torch_dtype")
    if chosen.name != "source" or declared not in (None, usual):
        config = companions.typed(config, usual)
    settings = (model.config, model.config.get_text_config())
    if not structure.ties(model) and any(getattr(part, "tie_word_embeddings", False) for part in settings):
        config = companions.untied(config)
        for part in settings:
            part.tie_word_embeddings = False
    return config


def merged(blueprint: Blueprint, mirror: Mirror) -> Mirror:
    """The same model without adapters. A tied weight that has one gets a tensor of its own."""
    skeleton = copy.deepcopy(blueprint.base)
    tied = {name for group in structure.ties(skeleton) for name in group}
    for name in tied.intersection(lora.weight_name(*entry) for entry in lora.adapted_layers(mirror.model).items()):
        untie(skeleton, name)
    return Mirror(skeleton, lora.merged_values(mirror.model, mirror.values), mirror.device)


def common(blueprint: Blueprint) -> Exported:
    described = blueprint.described
    code = trust.digests(code_files(described.source)) if described.code else {}
    return Exported(
        tokenizer=described.tokenizer,
        stop_ids=blueprint.companions.stop_ids,
        fp32=blueprint.fp32,
        code=code,
        sight=described.sight,
        template=blueprint.companions.template,
    )
