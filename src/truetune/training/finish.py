"""The end of training: the export, and the record by which it is judged."""

import torch

from truetune.checkpoint import export
from truetune.checkpoint.run import BASE, PROBES
from truetune.observe.terminal import Terminal
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.verification import reference


def export_and_record(job: Job, trainer: Trainer, terminal: Terminal) -> None:
    """The export comes first: whatever fails later, the trained weights are safe."""
    model, is_leader = trainer.engine.objective.model, trainer.engine.mesh.is_leader
    types: dict[str, torch.dtype] = {}
    base, revision = job.source.name, job.source.revision
    if job.recipe.lora and job.recipe.model.init == "random":
        base, revision = str(job.run.path / BASE), None
        with export.published(job.run.path / BASE, is_leader) as folder:
            export.write_weights(folder, model, job.weights, types)
            if folder:
                job.companions.write(folder, with_config=True)
    with export.published(job.run.export, is_leader) as folder:
        if job.recipe.lora:
            export.write_adapter(folder, model, trainer.adapter_config, base, revision)
        else:
            types = export.export_types(job.base, job.weights, job.recipe.export.dtype)
            export.write_weights(folder, model, job.weights, types)
        if folder:
            job.companions.write(folder, with_config=not job.recipe.lora)
    if job.recipe.lora and job.companions.new_stop_ids and job.recipe.model.init != "random":
        terminal.note(
            f"The base model does not stop at token {job.companions.new_stop_ids[0]}, and peft ignores an adapter's "
            "generation_config.json. Pass generation_config=GenerationConfig.from_pretrained(EXPORT) to generate."
        )

    base_dtype = job.dtype if job.recipe.lora and job.dtype != torch.float32 else None
    exported = reference.Exported(types, base_dtype, job.tokenizer, job.companions.stop_ids)
    with export.published(job.run.path / PROBES, is_leader) as folder:
        reference.record(folder, trainer.engine, trainer.mirror, job.data.train, job.dtype, exported)
