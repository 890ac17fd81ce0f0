"""The end of training: the export, and the record by which it is judged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from truetune.checkpoint import export, owned
from truetune.checkpoint.durable import published, writing
from truetune.checkpoint.folder import require_run
from truetune.checkpoint.prompting import Prompting
from truetune.checkpoint.run import ANSWERS, BASE, EXPORT, PROBES, VERIFICATION, Run
from truetune.model import lora
from truetune.model.mirror import Mirror
from truetune.model.quantised import is_ragged, quantisation_settings
from truetune.observe.terminal import Terminal
from truetune.recipe.schema import exports_an_adapter
from truetune.training import export_type, exporting, shortage
from truetune.training.assemble import Trainer
from truetune.training.export_loss import export_loss
from truetune.training.job import Job
from truetune.verification import reference
from truetune.verification.witness import Witness, check_training


def export_and_record(job: Job, trainer: Trainer, witness: Witness, terminal: Terminal) -> None:
    """The export comes first: whatever fails later, it is safe."""
    work = partial(_export_and_record, job, trainer, witness, terminal)
    shortage.on_host_if_short(work, trainer.mirror, trainer.engine.mesh, terminal.note)


def _export_and_record(job: Job, trainer: Trainer, witness: Witness, terminal: Terminal, mirror: Mirror) -> None:
    mesh, model = trainer.engine.mesh, job.model
    is_adapter = exports_an_adapter(job.recipe)
    mesh.activity.enter("exporting")
    with owned.replaced_folder(job.run, EXPORT, mesh.is_leader, terminal.note) as folder:
        if not is_adapter:
            mirror = exporting.merged(model, mirror) if job.recipe.lora else mirror
            with mirror.unchanged():
                chosen = export_type.choose(model, mirror, witness.inputs, mesh)
            exported = exporting.write_model(folder, model, mirror, chosen)
        else:
            adapter = exporting.Adapter(trainer.adapter_config, *adapter_base(job))
            exported = exporting.write_adapter(folder, model, mirror, adapter)
        if folder:
            _forget_earlier_export(job.run, terminal)
            Prompting.of(job.recipe, model.habits).write(job.run.path)
    mesh.wait()
    if is_adapter and lora.adapted_stacks(mirror.model):
        terminal.note("Servers may skip adapters on routed experts. For those, use `truetune export --merge`.")

    with mirror.unchanged(), published(job.run.path / PROBES, mesh.is_leader) as folder:
        checks = [check_training(witness, mirror, model.dtype)]
        loss = export_loss(job, trainer.engine, mirror, exported.types)
        reference.record(folder, mirror, witness.inputs, replace(exported, validation_loss=loss), checks)
    mesh.on_leader(lambda: replace(require_run(job.run), finished=True).write(job.run))


def adapter_base(job: Job) -> tuple[str, str | None]:
    """Its name and its revision."""
    source = job.model.described.source
    return (str(job.run.path / BASE), None) if job.model.has_own_base else (source.name, source.revision)


def plain_base(job: Job) -> Path:
    """The folder from which plain transformers loads the base model, if need be after `write_base`."""
    return job.model.described.source.folder if job.model.loads_plainly else job.run.path / BASE


def write_base(job: Job, trainer: Trainer, terminal: Terminal) -> None:
    """A base model that plain transformers loads, in the run folder."""
    model, source = job.model, job.model.described.source
    is_decoded = job.recipe.model.init == "random" or is_ragged(model.weights.stored)
    with owned.replaced_folder(job.run, BASE, trainer.engine.mesh.is_leader, terminal.note) as folder:
        if job.recipe.model.init == "random":
            export.write_weights(folder, model.base, trainer.mirror.values, model.weights, {})
        elif folder:
            export.copy_weights(folder, source, model.weights)
        if folder:
            quantisation = {} if is_decoded else quantisation_settings(source.read_json("config.json"))
            model.companions.write(folder, model.companions.config | quantisation)
    trainer.engine.mesh.wait()


def _forget_earlier_export(run: Run, terminal: Terminal) -> None:
    with writing(run.path):
        for name in (VERIFICATION, ANSWERS):
            (run.path / name).unlink(missing_ok=True)
        owned.remove_probes(run.path / PROBES, terminal.note)
