"""The training loop."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from truetune.data.order import derive_seed
from truetune.data.samples import Samples
from truetune.errors import RunFailed
from truetune.observe.record import Record
from truetune.parallel.engine import Engine
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.training.saving import Checkpointer
from truetune.training.schedule import learning_rate

_VALIDATION_CHUNK = 1024  # samples collated at a time
_IMAGE_CHUNK = 16  # the same for each rank, where they have images


def train(
    job: Job, trainer: Trainer, done: int, record: Record, checkpointer: Checkpointer, compare: Callable[[int], None]
) -> None:
    """`compare` looks for a slow rank."""
    validation, every, steps = job.data.validation_sets(), job.recipe.train.validate_every, job.plan.steps
    if validation and not done:
        record({"step": 0, **validate(trainer.engine, validation)})
    for step in range(done + 1, steps + 1):
        line = take_step(job, trainer, step)
        if validation and (step == steps or (every and step % every == 0)):
            line |= validate(trainer.engine, validation)
        trainer.engine.mesh.activity.enter("logging")
        record(line)
        compare(trainer.feed.own_tokens)
        if step < steps:
            checkpointer.after(step)


def take_step(job: Job, trainer: Trainer, step: int) -> dict[str, Any]:
    """Returns the step's line of metrics."""
    engine, optimizer, recipe = trainer.engine, trainer.optimizer, job.recipe
    started = time.perf_counter()
    engine.mesh.activity.enter("data", step)
    samples, share = trainer.feed.take(step)
    targets = int(samples.targets.sum())
    torch.manual_seed(derive_seed(recipe.seed, "dropout", step, engine.mesh.dropout_rank))

    loss, balancing = engine.forward_backward(share.batches, targets).tolist()
    engine.mesh.activity.enter("update")
    norm = engine.clip(recipe.optimizer.clip_norm)
    if not (math.isfinite(loss) and math.isfinite(norm)):  # both are the same on every rank
        raise RunFailed(
            f"Step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, so the run stops before its "
            f"update. Look at its data, or lower optimizer.lr. The step holds {samples.rows()}."
        )
    lr = learning_rate(recipe.optimizer, step, job.plan.steps)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return {
        "step": step,
        "loss": loss,
        **({"balancing_loss": balancing} if recipe.train.balancing_loss else {}),
        "grad_norm": norm,
        "lr": lr,
        "tokens": int(samples.lengths.sum()),
        "target_tokens": targets,
        **_speed(
            trainer,
            trainer.flops.of(samples.lengths, targets, share.pasts) + trainer.flops.vision.of(samples.index),
            started,
        ),
    }


def _speed(trainer: Trainer, flops: int, started: float) -> dict[str, float]:
    mesh, peak = trainer.engine.mesh, trainer.peak_tflops
    if mesh.device.type == "cuda":
        torch.cuda.synchronize(mesh.device)  # or the update would count towards the next step
    seconds = time.perf_counter() - started
    rate = flops / seconds / mesh.size / 1e12
    line = {"flops": flops, "seconds": seconds, "tflops_per_second": rate}
    return line | ({"mfu": rate / peak} if peak else {}) | ({"flops_estimated": True} if trainer.flops.doubts else {})


def validate(engine: Engine, sets: Mapping[str | None, Samples]) -> dict[str, float]:
    """The mean loss of a target, over all sets and in each that has a name."""
    totals = {name: _total_loss(engine, samples) for name, samples in sets.items()}
    targets = {name: int(samples.targets.sum()) for name, samples in sets.items()}
    named = {f"validation_loss/{name}": totals[name] / targets[name] for name in sets if name}
    return {"validation_loss": sum(totals.values()) / sum(targets.values())} | named


def _total_loss(engine: Engine, samples: Samples) -> float:
    size = _IMAGE_CHUNK * engine.mesh.size if samples.has_images.any() else _VALIDATION_CHUNK
    chunks = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / size))
    return sum(engine.total_loss(engine.share(samples.select(chunk)).batches) for chunk in chunks)
