"""Measures the validation loss of the export itself, whose weights may be rounded otherwise than those in training."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from truetune.data.batching import packing
from truetune.data.batching.batch import BatchFormat, MicroBatch, collate
from truetune.data.samples import Sample
from truetune.export.tensor_files import TensorDtypes
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward import forward
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.head import CHUNK_LOGITS
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.loading.source import vocabulary
from truetune.model.structure import Model
from truetune.objectives.choice import objective_of
from truetune.objectives.protocol import summed
from truetune.objectives.reference import ReferenceLogprobs
from truetune.parallel.engine import Engine
from truetune.recipe.schema import Objective
from truetune.training.job import Job
from truetune.waiting import waiting_for

_MAX_MICRO_BATCH_TOKENS = 4096  # a longer sample gets a micro-batch to itself


@waiting_for("Measuring the export's validation loss")
def export_loss(
    job: Job, engine: Engine, step: int, reference_model: ReferenceModel, dtypes: TensorDtypes
) -> dict[str, float]:
    """Return the export's validation loss and, for pairs, its reward accuracy. Every rank must call this.

    The keys are those of a line of metrics, and there are none without validation data.
    `step` is the exported one. `dtypes` has the dtype in which each tensor of a full model is exported. It is empty
    for an adapter.
    """
    validation = job.data.validation
    if not validation:
        return {}
    keys = _measured_keys(job.recipe.objective)
    if _matches_training_weights(job, dtypes):
        last_line = engine.mesh.on_rank_zero(lambda: job.run.metrics[-1])
        # The line of an earlier step may be of a sample, or of other validation data.
        if last_line["step"] == step and all(last_line.get(key) is not None for key in keys):
            return {key: last_line[key] for key in keys}
    export = Fp32Logprobs(engine, reference_model, dtypes)
    if job.recipe.objective.data_kind == "supervised":
        return dict.fromkeys(keys, -summed(export(validation)).sum().item() / int(validation.targets.sum()))
    return _preference_metrics(job, export, keys)


def _measured_keys(objective: Objective) -> list[str]:
    """Return the metrics that are measured on the export. Distillation's whole loss would need the teacher."""
    if objective.name == "distill":
        return ["validation_sft_loss"]
    if objective.data_kind == "pairs":
        return ["validation_loss", "validation_reward_accuracy"]
    return ["validation_loss"]


def _matches_training_weights(job: Job, dtypes: TensorDtypes) -> bool:
    """Return whether the last validation used exactly the export's weights, so that its loss is the export's.

    In bf16, training rounds the weights for each pass, just as an export in bf16 does.
    """
    # A merged export rounds the sum of a weight and its adapter, whereas 16-bit training rounds each separately.
    if dtypes and job.recipe.lora and job.spec.dtype != torch.float32:
        return False
    return all(dtype == job.spec.dtype for name, dtype in dtypes.items() if name not in job.spec.fp32)


@dataclass(frozen=True)
class Fp32Logprobs:
    """The `Logprobs` of a model that is not split and computes in fp32, with its weights rounded to `dtypes`."""

    engine: Engine  # supplies the ranks, the fast paths and the size of a micro-batch
    model: ReferenceModel
    dtypes: TensorDtypes

    def __call__(self, samples: Iterable[Sample], adapters: bool = True) -> list[torch.Tensor]:
        """Return each sample's log-probabilities, [targets] on the CPU. Every rank must make the same calls."""
        if not adapters:
            raise ValueError("An export cannot be run without its adapters.")
        return self._of(list(samples))

    def _of(self, samples: list[Sample]) -> list[torch.Tensor]:
        mesh = self.engine.mesh
        paths = _unsplit(self.engine.sharded_model.paths)
        # Running a block all-gathers its weights, so all ranks must run the same blocks. Only samples with images run
        # the vision encoder. So if there are any, the samples are not divided among the ranks: every rank runs all.
        ranks = 1 if any(sample.sample_images for sample in samples) else mesh.size
        max_tokens = min(self.engine.batcher.micro_batch_tokens, _MAX_MICRO_BATCH_TOKENS)
        rank_batches = packing.distribute(list(map(len, samples)), ranks, max_tokens, paths.batching)[mesh.rank % ranks]
        batch_format = BatchFormat(paths.pad, positions=paths.positions)
        own: list[tuple[int, np.ndarray]] = []
        with self.model.on(paths, self.dtypes) as model:
            for indices in rank_batches:
                batch = collate([samples[index] for index in indices], self.model.device, batch_format)
                logprobs = -_target_losses(model, paths, batch).cpu()
                # A dummy batch has one entry in `target_counts`, and no index.
                own += zip(indices, (part.numpy() for part in logprobs.split(batch.target_counts)), strict=False)
        by_index = dict(chain.from_iterable(mesh.all_gather_object(own)[:ranks]))
        return [torch.from_numpy(by_index[index]) for index in range(len(samples))]


def _preference_metrics(job: Job, export: Fp32Logprobs, keys: list[str]) -> dict[str, float]:
    """Return those metrics of the objective, which must be means over its pairs or rows. Every rank must call this.

    Each validation set is weighed by itself, as in training, since KTO's loss depends on the other rows of a set.
    """
    objective = objective_of(job.recipe, _reference_logprobs(job, export))
    totals = dict.fromkeys(keys, 0.0)
    groups = 0
    for samples in job.data.validation_sets().values():
        weighting = objective.weigh(samples, export)
        assert weighting.sequence_loss
        loss, metrics = weighting.sequence_loss.summary(summed(export(samples)))
        means = {"loss": loss, **metrics}
        for key in keys:
            totals[key] += means[key.removeprefix("validation_")] * weighting.divisor
        groups += weighting.divisor
    return {key: total / groups for key, total in totals.items()}


def _reference_logprobs(job: Job, export: Fp32Logprobs) -> ReferenceLogprobs:
    """Return the reference log-probabilities that the export's are compared with. Every rank must call this.

    Those of a 16-bit run have rounding errors that can exceed all that training has changed. So the base model is run
    again, in the same way as the export. That is not possible for random weights or for `objective.reference`.
    """
    recipe = job.recipe
    is_base_on_disk = recipe.model.init == "pretrained" and recipe.objective.reference is None
    if job.spec.dtype == torch.float32 or not (recipe.objective.has_reference and is_base_on_disk):
        return job.reference_logprobs
    model, values = job.spec.base, job.spec.base_values()
    if start := job.spec.trainable.start:
        model, values = job.spec.build()[0], start.beside(values)
    base = Fp32Logprobs(export.engine, ReferenceModel(model, values, export.model.device), {})
    reference = ReferenceLogprobs()
    objective = objective_of(recipe, reference)
    for samples in job.data.validation_sets().values():
        # In the same micro-batches as for the export, so that a model that has not changed has rewards of exactly zero.
        scored = objective.scored(samples)
        for part in filter(None, (scored[: len(samples)], scored[len(samples) :])):
            reference.add(part, summed(base(part)))
    return reference


def _unsplit(paths: FastPaths) -> FastPaths:
    """Return the fast paths of training for the reference model, which is not split and may be on the CPU."""
    kernel = Kernels() if paths.kernel else None  # Those that training chose may need a GPU.
    return replace(paths, kernel=kernel, vocabulary=None, across=None)


def _target_losses(model: Model, paths: FastPaths, batch: MicroBatch) -> torch.Tensor:
    """Return the cross-entropy of each of the micro-batch's targets, [targets].

    The output layer is called as a module, instead of using its weight as the chunked loss does. The reference model
    has no fp32 copy of that weight, and upcasts it slice by slice during the call.
    """
    if paths.head is None:
        return forward.score(model, paths, batch)[1]
    hidden, _ = forward.head_input(model, paths, batch)
    chunk_size = max(1, CHUNK_LOGITS[hidden.device.type] // 4 // vocabulary(model.config))
    losses = []
    for inputs, targets in zip(hidden.split(chunk_size), batch.targets.split(chunk_size), strict=True):
        logits = paths.head.finish(model.get_output_embeddings()(inputs).float())
        losses.append(logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0])
    return torch.cat(losses)
