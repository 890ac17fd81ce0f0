"""The end of a run: exporting the live model, with the export's own validation loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from truetune.checkpoint import owned
from truetune.checkpoint.folder import require_run
from truetune.checkpoint.run import ANSWERS, BASE, EXPORT, PROBES, VERIFICATION, Run
from truetune.data.batching import packing
from truetune.data.batching.batch import BatchFormat, MicroBatch, collate
from truetune.data.samples import Samples
from truetune.export import tensor_files
from truetune.export.procedure import export_model
from truetune.export.prompting import Prompting
from truetune.export.tensor_files import Types
from truetune.export.trained import TrainedModel
from truetune.files.durable import published, writing
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward import forward
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.head import CHUNK_LOGITS
from truetune.model.loading.quantised import is_ragged, quantisation_settings
from truetune.model.loading.source import vocabulary
from truetune.model.lora import lora
from truetune.model.structure import Model
from truetune.monitor.terminal import Terminal
from truetune.parallel.engine import Engine
from truetune.recipe.schema import exports_an_adapter
from truetune.training import memory
from truetune.training.build import Trainer
from truetune.training.job import Job
from truetune.verification.recording import RecordedOutputs

_MOST_TOKENS = 4096  # in a micro-batch, unless a sample is longer


def export_loss(job: Job, engine: Engine, reference_model: ReferenceModel, types: Types) -> float | None:
    """Return the export's mean loss on the validation data, if there is any. Every rank calls.

    `types` are those of a whole model's tensors, and empty for an adapter.
    """
    validation = job.data.validation
    if not validation:
        return None
    if _is_what_training_computed_with(job, types):
        last = engine.mesh.on_rank_zero(lambda: job.run.metrics[-1].get("validation_loss"))
        if last is not None:
            return last
    return _total_loss(validation, engine, reference_model, types) / int(validation.targets.sum())


def _is_what_training_computed_with(job: Job, types: Types) -> bool:
    """Return whether the last validation had the export's weights. In bf16, training rounds them for each pass."""
    if types and job.recipe.lora and job.model.dtype != torch.float32:  # merging comes before the rounding
        return False
    return all(dtype == job.model.dtype for name, dtype in types.items() if name not in job.model.fp32)


def _total_loss(samples: Samples, engine: Engine, reference_model: ReferenceModel, types: Types) -> float:
    mesh, paths = engine.mesh, engine.sharded_model.plan.paths
    # Ranks gather each block as it runs, and only some samples run the vision tower. So there all ranks take all.
    ranks = 1 if samples.has_images.any() else mesh.size
    budget = min(engine.micro_batch_tokens, _MOST_TOKENS)
    share = packing.distribute(samples.lengths.tolist(), ranks, budget, paths.batching)[mesh.rank % ranks]
    form = BatchFormat(paths.pad, positions=paths.positions)
    total = 0.0
    with reference_model.on(paths, types) as model:
        for members in share:
            total += _batch_loss(
                model, paths, collate([samples[number] for number in members], reference_model.device, form)
            )
    return sum(mesh.all_gather_object(total)[:ranks])


def _batch_loss(model: Model, paths: FastPaths, batch: MicroBatch) -> float:
    """Return the sum over the targets. The mirror's output layer is widened in parts, so it is called as a module."""
    if paths.head is None:
        return forward.score(model, paths, batch)[0].item()
    hidden, _ = forward.head_input(model, paths, batch)
    rows = max(1, CHUNK_LOGITS[hidden.device.type] // 4 // vocabulary(model.config))
    total = 0.0
    for inputs, targets in zip(hidden.split(rows), batch.targets.split(rows), strict=True):
        logits = paths.head.finish(model.get_output_embeddings()(inputs).float())
        total += (logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0]).sum().item()
    return total


def export_and_record(job: Job, trainer: Trainer, recorded: RecordedOutputs, terminal: Terminal) -> None:
    """Export the live model into the run folder, and mark the run as finished. Every rank must call this."""
    mesh = trainer.engine.mesh
    prompting = Prompting.of(job.recipe, job.data.habits)
    is_adapter = exports_an_adapter(job.recipe)

    @contextmanager
    def export_folder() -> Iterator[Path | None]:
        with owned.replaced_folder(job.run, EXPORT, mesh.is_rank_zero, terminal.note) as folder:
            yield folder
            if folder:
                _forget_earlier_export(job.run, terminal)
                prompting.write(job.run.path)

    def export_with(reference_model: ReferenceModel) -> None:
        model = TrainedModel(
            run=job.run,
            spec=job.model,
            reference_model=reference_model,
            adapter_config=trainer.adapter_config,
            recorded=recorded,
            files=job.files,
            prompting=prompting,
            step=job.plan.steps,
            total_steps=job.plan.steps,
        )
        probes = published(job.run.path / PROBES, mesh.is_rank_zero)
        merge = job.recipe.lora is not None and not is_adapter
        export_model(model, mesh, export_folder(), probes, merge, loss_of=partial(export_loss, job, trainer.engine))

    mesh.activity.enter("exporting")
    memory.on_host_if_short(export_with, trainer.reference_model, mesh, terminal.note)
    if is_adapter and lora.adapted_stacks(trainer.reference_model.model):
        terminal.note("Servers may skip adapters on routed experts. For those, use `truetune export --merge`.")
    mesh.on_rank_zero(lambda: replace(require_run(job.run), finished=True).write(job.run))


def plain_base(job: Job) -> Path:
    """The folder from which plain transformers loads the base model, if need be after `write_base`."""
    return job.model.info.source.folder if job.model.loads_plainly else job.run.path / BASE


def write_base(job: Job, trainer: Trainer, terminal: Terminal) -> None:
    """A base model that plain transformers loads, in the run folder."""
    model, source = job.model, job.model.info.source
    is_decoded = job.recipe.model.init == "random" or is_ragged(model.weights.stored)
    with owned.replaced_folder(job.run, BASE, trainer.engine.mesh.is_rank_zero, terminal.note) as folder:
        if job.recipe.model.init == "random":
            tensor_files.write_weights(folder, model.base, trainer.reference_model.values, model.weights, {})
        elif folder:
            tensor_files.copy_weights(folder, source, model.weights)
        if folder:
            quantisation = {} if is_decoded else quantisation_settings(source.read_json("config.json"))
            job.files.write(folder, job.files.config | quantisation)
    trainer.engine.mesh.barrier()


def _forget_earlier_export(run: Run, terminal: Terminal) -> None:
    with writing(run.path):
        for name in (VERIFICATION, ANSWERS):
            (run.path / name).unlink(missing_ok=True)
        owned.remove_probes(run.path / PROBES, terminal.note)
