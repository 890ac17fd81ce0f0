"""The end of training: the export, and the record by which it is judged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from truetune.checkpoint import export, owned
from truetune.checkpoint.folder import require_run
from truetune.checkpoint.prompting import Prompting
from truetune.checkpoint.run import ANSWERS, BASE, EXPORT, PROBES, VERIFICATION, Run
from truetune.export.procedure import export_model
from truetune.export.trained import TrainedModel
from truetune.files.durable import published, writing
from truetune.model import lora
from truetune.model.mirror import Mirror
from truetune.model.quantised import is_ragged, quantisation_settings
from truetune.observe.terminal import Terminal
from truetune.recipe.schema import exports_an_adapter
from truetune.training import shortage
from truetune.training.assemble import Trainer
from truetune.training.export_loss import export_loss
from truetune.training.job import Job
from truetune.verification.witness import Witness


def export_and_record(job: Job, trainer: Trainer, witness: Witness, terminal: Terminal) -> None:
    """Export the live model into the run folder, and mark the run as finished. Every rank must call this."""
    mesh = trainer.engine.mesh
    prompting = Prompting.of(job.recipe, job.data.habits)
    is_adapter = exports_an_adapter(job.recipe)

    @contextmanager
    def export_folder() -> Iterator[Path | None]:
        with owned.replaced_folder(job.run, EXPORT, mesh.is_leader, terminal.note) as folder:
            yield folder
            if folder:
                _forget_earlier_export(job.run, terminal)
                prompting.write(job.run.path)

    def export_with(mirror: Mirror) -> None:
        model = TrainedModel(
            run=job.run,
            blueprint=job.model,
            mirror=mirror,
            adapter_config=trainer.adapter_config,
            witness=witness,
            files=job.files,
            prompting=prompting,
            step=job.plan.steps,
            total_steps=job.plan.steps,
        )
        probes = published(job.run.path / PROBES, mesh.is_leader)
        merge = job.recipe.lora is not None and not is_adapter
        export_model(model, mesh, export_folder(), probes, merge, loss_of=partial(export_loss, job, trainer.engine))

    mesh.activity.enter("exporting")
    shortage.on_host_if_short(export_with, trainer.mirror, mesh, terminal.note)
    if is_adapter and lora.adapted_stacks(trainer.mirror.model):
        terminal.note("Servers may skip adapters on routed experts. For those, use `truetune export --merge`.")
    mesh.on_leader(lambda: replace(require_run(job.run), finished=True).write(job.run))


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
            job.files.write(folder, job.files.config | quantisation)
    trainer.engine.mesh.wait()


def _forget_earlier_export(run: Run, terminal: Terminal) -> None:
    with writing(run.path):
        for name in (VERIFICATION, ANSWERS):
            (run.path / name).unlink(missing_ok=True)
        owned.remove_probes(run.path / PROBES, terminal.note)
