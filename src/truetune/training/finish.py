"""The end of training: the export, and the record by which it is judged."""

from dataclasses import replace

from truetune.checkpoint import export
from truetune.checkpoint.durable import discard, published, writing
from truetune.checkpoint.folder import require_run
from truetune.checkpoint.run import BASE, PROBES, VERIFICATION, Run
from truetune.observe.terminal import Terminal
from truetune.training import exporting
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.verification import reference
from truetune.verification.witness import Witness, check_training


def export_and_record(job: Job, trainer: Trainer, witness: Witness, terminal: Terminal) -> None:
    """The export comes first: whatever fails later, it is safe."""
    mesh, mirror, model = trainer.engine.mesh, trainer.mirror, job.model
    with published(job.run.export, mesh.is_leader) as folder:
        if not job.recipe.lora:
            exported = exporting.write_model(folder, model, mirror)
        else:
            source = model.described.source
            base = (str(job.run.path / BASE), None) if has_own_base(job) else (source.name, source.revision)
            exported = exporting.write_adapter(folder, model, mirror, exporting.Adapter(trainer.adapter_config, *base))
        if folder:
            _forget_earlier_export(job.run)
    mesh.wait()
    if job.recipe.lora and model.companions.new_stop_ids and not has_own_base(job):
        terminal.note(
            f"The base model does not stop at token {model.companions.new_stop_ids[0]}, and peft ignores an adapter's "
            "generation_config.json. Pass generation_config=GenerationConfig.from_pretrained(EXPORT) to generate."
        )

    checks = [check_training(witness, mirror, model.dtype)]
    with published(job.run.path / PROBES, mesh.is_leader) as folder:
        reference.record(folder, mirror, witness.inputs, exported, checks)
    mesh.on_leader(lambda: replace(require_run(job.run), finished=True).write(job.run))


def has_own_base(job: Job) -> bool:
    """Adapters on random weights mean nothing without those."""
    return bool(job.recipe.lora) and job.recipe.model.init == "random"


def write_base(job: Job, trainer: Trainer) -> None:
    with published(job.run.path / BASE, trainer.engine.mesh.is_leader) as folder:
        export.write_weights(folder, job.model.base, trainer.mirror.values, job.model.weights, {})
        if folder:
            job.model.companions.write(folder, job.model.companions.config)
    trainer.engine.mesh.wait()


def _forget_earlier_export(run: Run) -> None:
    with writing(run.path):
        (run.path / VERIFICATION).unlink(missing_ok=True)
        discard(run.path / PROBES)
