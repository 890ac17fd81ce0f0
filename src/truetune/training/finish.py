"""Exports the model in memory at the end of a run, and measures the validation loss of the export.

This module also writes the run folder's copy of the base model. An adapter needs that copy if stock transformers would
load a different model from the base model's name, or if the model's code is in a local folder.
"""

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
from truetune.export.tensor_files import TensorDtypes
from truetune.export.trained import TrainedModel
from truetune.files.durable import published, writing
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward import forward
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.head import CHUNK_LOGITS
from truetune.model.forward.kernels.choice import Kernels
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

_MAX_MICRO_BATCH_TOKENS = 4096  # for the export's validation loss; a longer sample gets a micro-batch to itself


def export_and_record(job: Job, trainer: Trainer, recorded: RecordedOutputs, terminal: Terminal) -> None:
    """Export the model in memory into the run folder, and mark the run as finished. Every rank must call this.

    `recorded` has the trained model's outputs, which the verifier later compares with those of the export.
    """
    mesh = trainer.engine.mesh
    prompting = Prompting.of(job.recipe, job.data.prompt_stats)
    is_adapter = exports_an_adapter(job.recipe)

    @contextmanager
    def export_folder() -> Iterator[Path | None]:
        """Yield an empty folder on rank 0, and None on other ranks. Once filled, it replaces the earlier export."""
        with owned.replaced_folder(job.run, EXPORT, mesh.is_rank_zero, terminal.note) as folder:
            yield folder
            if folder:
                _remove_earlier_results(job.run, terminal)
                prompting.write(job.run.path)

    def export_with(reference_model: ReferenceModel) -> None:
        """Run the export. It is run again with a reference model on the CPU if the GPU runs out of memory."""
        model = TrainedModel(
            run=job.run,
            spec=job.spec,
            reference_model=reference_model,
            adapter_config=trainer.adapter_config,
            recorded=recorded,
            files=job.files,
            prompting=prompting,
            step=job.sampler.steps,
            total_steps=job.sampler.steps,
        )
        probes_folder = published(job.run.path / PROBES, mesh.is_rank_zero)
        merge = job.recipe.lora is not None and not is_adapter
        loss_of = partial(export_loss, job, trainer.engine)
        export_model(model, mesh, export_folder(), probes_folder, merge, loss_of=loss_of)

    if is_adapter and lora.lora_expert_modules(trainer.reference_model.model):
        terminal.note("Servers may skip adapters on routed experts. For those, use `truetune export --merge`.")
    mesh.activity.enter("exporting")
    memory.with_cpu_fallback(export_with, trainer.reference_model, mesh, terminal.note)
    mesh.on_rank_zero(lambda: replace(require_run(job.run), finished=True).write(job.run))


def _remove_earlier_results(run: Run, terminal: Terminal) -> None:
    """Remove the verdict, the example answers and the reference outputs of the export that is being replaced."""
    with writing(run.path):
        for name in (VERIFICATION, ANSWERS):
            (run.path / name).unlink(missing_ok=True)
        owned.remove_probes(run.path / PROBES, terminal.note)


def export_loss(job: Job, engine: Engine, reference_model: ReferenceModel, dtypes: TensorDtypes) -> float | None:
    """Return the export's mean loss on the validation data, or None without any. Every rank must call this.

    `dtypes` has the dtype in which each tensor of a full model is exported. It is empty for an adapter.
    """
    validation = job.data.validation
    if not validation:
        return None
    if _matches_training_weights(job, dtypes):
        last_loss = engine.mesh.on_rank_zero(lambda: job.run.metrics[-1].get("validation_loss"))
        if last_loss is not None:
            return last_loss
    return _total_loss(validation, engine, reference_model, dtypes) / int(validation.targets.sum())


def _matches_training_weights(job: Job, dtypes: TensorDtypes) -> bool:
    """Return whether the last validation used exactly the export's weights, so that its loss is the export's.

    In bf16, training rounds the weights for each pass, just as an export in bf16 does.
    """
    # A merged export rounds the sum of a weight and its adapter, whereas 16-bit training rounds each separately.
    if dtypes and job.recipe.lora and job.spec.dtype != torch.float32:
        return False
    return all(dtype == job.spec.dtype for name, dtype in dtypes.items() if name not in job.spec.fp32)


def _total_loss(samples: Samples, engine: Engine, reference_model: ReferenceModel, dtypes: TensorDtypes) -> float:
    """Return the summed cross-entropy with the weights rounded to `dtypes`. Every rank must call this."""
    mesh = engine.mesh
    paths = _unsplit(engine.sharded_model.paths)
    # Running a block all-gathers its weights, so all ranks must run the same blocks. Only samples with images run the
    # vision encoder. So if there are any, the samples are not divided among the ranks: every rank runs all of them.
    ranks = 1 if samples.has_images.any() else mesh.size
    max_tokens = min(engine.micro_batch_tokens, _MAX_MICRO_BATCH_TOKENS)
    rank_batches = packing.distribute(samples.lengths.tolist(), ranks, max_tokens, paths.batching)[mesh.rank % ranks]
    batch_format = BatchFormat(paths.pad, positions=paths.positions)
    total = 0.0
    with reference_model.on(paths, dtypes) as model:
        for indices in rank_batches:
            batch_samples = [samples[index] for index in indices]
            total += _batch_loss(model, paths, collate(batch_samples, reference_model.device, batch_format))
    return sum(mesh.all_gather_object(total)[:ranks])


def _unsplit(paths: FastPaths) -> FastPaths:
    """Return the fast paths of training for the reference model, which is not split and may be on the CPU."""
    kernel = Kernels() if paths.kernel else None  # Those that training chose may need a GPU.
    return replace(paths, kernel=kernel, vocabulary=None, across=None)


def _batch_loss(model: Model, paths: FastPaths, batch: MicroBatch) -> float:
    """Return the summed cross-entropy of the micro-batch's targets.

    The output layer is called as a module, instead of using its weight as the chunked loss does. The reference model
    has no fp32 copy of that weight, and upcasts it slice by slice during the call.
    """
    if paths.head is None:
        return forward.score(model, paths, batch)[0].item()
    hidden, _ = forward.head_input(model, paths, batch)
    chunk_size = max(1, CHUNK_LOGITS[hidden.device.type] // 4 // vocabulary(model.config))
    total = 0.0
    for inputs, targets in zip(hidden.split(chunk_size), batch.targets.split(chunk_size), strict=True):
        logits = paths.head.finish(model.get_output_embeddings()(inputs).float())
        total += (logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0]).sum().item()
    return total


def stock_base_folder(job: Job) -> Path:
    """Return the folder from which stock transformers loads the base model as it was trained.

    That is the original folder if possible, and otherwise the copy that `write_base` writes.
    """
    return job.spec.info.source.folder if job.spec.loads_with_stock_transformers else job.run.path / BASE


def write_base(job: Job, trainer: Trainer, terminal: Terminal) -> None:
    """Write the base model into the run folder, in a form that stock transformers loads. Every rank must call this."""
    spec = job.spec
    source = spec.info.source
    # Random weights are never quantised. FP8 weights with partial blocks are dequantised as they are copied.
    is_unquantised = job.recipe.model.init == "random" or is_ragged(spec.weights.stored)
    with owned.replaced_folder(job.run, BASE, trainer.engine.mesh.is_rank_zero, terminal.note) as folder:
        if job.recipe.model.init == "random":
            tensor_files.write_weights(folder, spec.base, trainer.reference_model.values, spec.weights, {})
        elif folder:
            tensor_files.copy_weights(folder, source, spec.weights)
        if folder:
            quantisation = {} if is_unquantised else quantisation_settings(source.read_json("config.json"))
            job.files.write(folder, job.files.config | quantisation)
    trainer.engine.mesh.barrier()
