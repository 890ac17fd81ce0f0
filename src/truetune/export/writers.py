"""The formats of an export: a transformers folder, and a PEFT adapter."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from truetune.checkpoint.run import BASE
from truetune.errors import BadInput
from truetune.export import card, dtype_choice, model_files, tensor_files, verdict
from truetune.export.dtype_choice import ExportType
from truetune.export.model_files import Companions
from truetune.export.trained import TrainedModel, adapter_base
from truetune.export.usage import Usage
from truetune.model import structure
from truetune.model.loading.remote import trust
from truetune.model.loading.remote.files import code_files
from truetune.model.spec import Blueprint
from truetune.parallel.mesh import Mesh
from truetune.verification.reference import Exported

# Writes a model into a folder, and describes the result. Every rank must call it. Only rank 0 has a folder.
Writer = Callable[[Path | None, TrainedModel, Mesh], Exported]


def write_adapter(folder: Path | None, model: TrainedModel, mesh: Mesh) -> Exported:
    """Write the model's LoRA weights as a PEFT adapter in fp32."""
    blueprint = model.blueprint
    base, revision = mesh.on_leader(lambda: adapter_base(model.run, blueprint))
    if base == blueprint.described.source.name and not blueprint.loads_plainly:
        raise BadInput(f"{model.run.path / BASE} is gone, and the adapter needs it. Add --merge.")
    tensor_files.write_adapter(folder, model.mirror.model, model.mirror.values, model.adapter_config, base, revision)
    if folder:
        _write_other_files(folder, model, None, (base, revision))
    return replace(
        describe(blueprint, model.files),
        base_dtype=None if blueprint.dtype == torch.float32 else blueprint.dtype,
        adapter_config=model.adapter_config,
        base=base,
    )


def write_model(folder: Path | None, model: TrainedModel, mesh: Mesh) -> Exported:
    """Write a model without adapters as a transformers folder, in the dtype that `export.dtype` selects."""
    blueprint = model.blueprint
    weights = blueprint.weights
    with model.mirror.unchanged():
        chosen = dtype_choice.choose(blueprint, model.mirror, model.witness.inputs, mesh)

    # The source stores one tensor of each tie. Where merging has undone a tie, the export needs the others too.
    still_tied = {name for group in structure.ties(model.mirror.model) for name in group}
    once_tied = [name for group in structure.ties(blueprint.base) for name in group]
    added = [name for name in once_tied if name not in still_tied and name not in weights]
    tensor_files.write_weights(folder, blueprint.base, model.mirror.values, weights, chosen.types, added)

    config = _true_config(model, chosen)
    if folder:
        _write_other_files(folder, model, config, None)
    fp32_links = [link for link in weights.links if set(link.targets) & set(blueprint.fp32)]
    return replace(
        describe(blueprint, model.files),
        types=chosen.types,
        config=config,
        rounding=chosen.rounding,
        stored_fp32=sorted({key for link in fp32_links for key in link.sources}),
    )


def describe(blueprint: Blueprint, files: Companions) -> Exported:
    """Return what the verifier has to know of an export in any format."""
    described = blueprint.described
    return Exported(
        tokenizer=described.tokenizer,
        stop_ids=files.stop_ids,
        fp32=blueprint.fp32,
        code=trust.digests(code_files(described.source)) if described.code else {},
        sight=described.sight,
        template=files.template,
    )


def _write_other_files(
    folder: Path, model: TrainedModel, config: dict[str, Any] | None, base: tuple[str, str | None] | None
) -> None:
    blueprint = model.blueprint
    usage = Usage.of(blueprint, model.files, base)
    model.files.write(folder, config)
    card.write(folder, blueprint.recipe, usage, blueprint.described.source.revision, (model.step, model.total_steps))
    model.prompting.public().write(folder)
    verdict.mark_unverified(folder)


def _true_config(model: TrainedModel, chosen: ExportType) -> dict[str, Any]:
    """Return the source's config.json with the dtype and the ties that the exported weights really have.

    Loaders believe the config: they round to its dtype, and use the embedding as a tied output layer.
    """
    config = model.files.config
    declared = config.get("dtype") or config.get("torch_dtype")
    if chosen.name != "source" or declared not in (None, chosen.rounding.dtype):
        config = model_files.typed(config, chosen.rounding.dtype)
    network = model.mirror.model
    sections = (network.config, network.config.get_text_config())
    if not structure.ties(network) and any(getattr(section, "tie_word_embeddings", False) for section in sections):
        config = model_files.untied(config)
        for section in sections:
            section.tie_word_embeddings = False
    return config
