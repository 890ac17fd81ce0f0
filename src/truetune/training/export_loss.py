"""The validation loss of the export itself, whose weights may be rounded."""

import torch

from truetune.checkpoint.export import Types
from truetune.data import packing
from truetune.data.batch import Form, MicroBatch, collate
from truetune.data.samples import Samples
from truetune.model import forward
from truetune.model.forward import Paths
from truetune.model.head import CHUNK_LOGITS
from truetune.model.mirror import Mirror
from truetune.model.source import vocabulary
from truetune.model.structure import Model
from truetune.parallel.engine import Engine
from truetune.training.job import Job

_MOST_TOKENS = 4096  # in a micro-batch, unless a sample is longer


def export_loss(job: Job, engine: Engine, mirror: Mirror, types: Types) -> float | None:
    """Return the export's mean loss on the validation data, if there is any. Every rank calls.

    `types` are those of a whole model's tensors, and empty for an adapter.
    """
    validation = job.data.validation
    if not validation:
        return None
    if _is_what_training_computed_with(job, types):
        last = engine.mesh.on_leader(lambda: job.run.metrics[-1].get("validation_loss"))
        if last is not None:
            return last
    return _total_loss(validation, engine, mirror, types) / int(validation.targets.sum())


def _is_what_training_computed_with(job: Job, types: Types) -> bool:
    """Return whether the last validation had the export's weights. In bf16, training rounds them for each pass."""
    if types and job.recipe.lora and job.model.dtype != torch.float32:  # merging comes before the rounding
        return False
    return all(dtype == job.model.dtype for name, dtype in types.items() if name not in job.model.fp32)


def _total_loss(samples: Samples, engine: Engine, mirror: Mirror, types: Types) -> float:
    mesh, paths = engine.mesh, engine.objective.plan.paths
    # Ranks gather each block as it runs, and only some samples run the vision tower. So there all ranks take all.
    ranks = 1 if samples.has_images.any() else mesh.size
    budget = min(engine.micro_batch_tokens, _MOST_TOKENS)
    share = packing.distribute(samples.lengths.tolist(), ranks, budget, paths.batching)[mesh.rank % ranks]
    form = Form(paths.pad, positions=paths.positions)
    total = 0.0
    with mirror.on(paths, types) as model:
        for members in share:
            total += _batch_loss(model, paths, collate([samples[number] for number in members], mirror.device, form))
    return sum(mesh.collect(total)[:ranks])


def _batch_loss(model: Model, paths: Paths, batch: MicroBatch) -> float:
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
