"""The training loop, and what it measures: the loss, the speed, the memory and the validation loss."""

import math
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from truetune.data.batching.order import derive_seed
from truetune.data.samples import Samples
from truetune.errors import RunFailed
from truetune.model.seeds import seed_generators
from truetune.monitor.record import Recorder
from truetune.objectives.protocol import Objective, Weighting
from truetune.parallel.engine import Engine, RankBatches
from truetune.training.build import Trainer
from truetune.training.job import Job
from truetune.training.saving import Checkpointer
from truetune.training.schedule import learning_rate


def cost(trainer: Trainer, samples: Samples, share: RankBatches, started: float) -> dict[str, float]:
    """Of the step that has just ended."""
    mesh, peak, targets = trainer.engine.mesh, trainer.peak_tflops, int(samples.targets.sum())
    if mesh.device.type == "cuda":
        torch.cuda.synchronize(mesh.device)  # or the update would count towards the next step
    seconds = time.perf_counter() - started
    mesh.activity.enter("logging")  # so that a rank that waits here is known to be past the update
    memory = mesh.largest(_peak_memory(mesh.device))  # stages and experts differ, and the fullest rank is the limit
    flops = trainer.flops.of(samples.lengths, targets, share.prefix_lengths) + trainer.flops.vision.of(samples.index)
    rate = flops / seconds / mesh.size / 1e12
    line = {"tokens": int(samples.lengths.sum()), "target_tokens": targets, "flops": flops, "seconds": seconds}
    line |= {"tflops_per_second": rate, "memory_bytes": memory}
    return line | ({"mfu": rate / peak} if peak else {}) | ({"flops_estimated": True} if trainer.flops.doubts else {})


def validate(engine: Engine, objective: Objective, sets: Mapping[str | None, Samples]) -> dict[str, float]:
    """Return the objective's loss and metrics over all sets, and in each named set. Every rank must call this."""
    totals: dict[str, list[float]] = {}
    divisor = 0
    by_set = {}
    for name, samples in sets.items():
        weighting = objective.weigh(samples, engine.logprobs)
        if weighting.loss is None:
            sums = {"loss": _total_loss(engine, samples, weighting.weights)}
        else:
            sums = {"loss": weighting.loss * weighting.divisor}
        sums |= {key: mean * weighting.divisor for key, mean in weighting.metrics.items()}
        divisor += weighting.divisor
        for key, value in sums.items():
            totals.setdefault(key, []).append(value)
            if name:
                by_set[f"validation_{key}/{name}"] = value / weighting.divisor
    return {f"validation_{key}": sum(values) / divisor for key, values in totals.items()} | by_set


def _total_loss(engine: Engine, samples: Samples, weights: Sequence[torch.Tensor] | None) -> float:
    """Return the sum of the targets' weighted cross-entropies. Every rank must call this."""
    return sum(
        engine.total_loss(share.weighted(None if weights is None else weights[chunk]))
        for chunk, share in engine.shares_in_chunks(list(samples))
    )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def train(
    job: Job, trainer: Trainer, done: int, record: Recorder, checkpointer: Checkpointer, compare: Callable[[int], None]
) -> None:
    """Take the steps after step `done`, and validate and save when due. `compare` looks for a slow rank."""
    validation = job.data.validation_sets()
    every = job.recipe.train.validate_every
    steps = job.plan.steps

    def validated() -> dict[str, float]:
        return trainer.savings.retried(lambda: validate(trainer.engine, trainer.objective, validation))

    if validation and done in (0, steps):  # an earlier start may have failed in its last validation
        line = trainer.engine.mesh.on_rank_zero(lambda: _stored_line(job, done))
        if "validation_loss" not in line:
            record(line | validated())
    for step in range(done + 1, steps + 1):
        line = take_step(job, trainer, step)
        if step == steps:  # first, so that nothing which follows can lose the training
            record.store(line)
            checkpointer.save_last(step)
        if validation and (step == steps or (every and step % every == 0)):
            line |= validated()
        record(line)
        compare(trainer.prefetcher.own_tokens)
        if step < steps:
            checkpointer.after(step)


def _stored_line(job: Job, step: int) -> dict[str, Any]:
    return next((line for line in job.run.metrics if line["step"] == step), {"step": step})


def take_step(job: Job, trainer: Trainer, step: int) -> dict[str, Any]:
    """Take one optimizer step, and return its line of metrics. Every rank must call this."""
    engine = trainer.engine
    objective = trainer.objective
    optimizer = trainer.optimizer
    recipe = job.recipe
    started = time.perf_counter()

    def forward_backward() -> tuple[Samples, RankBatches, Weighting, list[float]]:
        engine.mesh.activity.enter("data", step)
        samples, share = trainer.prefetcher.take(step)
        weighting = objective.weigh(samples, engine.logprobs)
        batches = share.weighted(weighting.weights)
        targets = int(samples.targets.sum())
        seed_generators(derive_seed(recipe.seed, "dropout", step, engine.mesh.dropout_rank), engine.mesh.device)
        losses = engine.forward_backward(batches, weighting.divisor, objective.allows_dropout, targets)
        return samples, share, weighting, losses.tolist()

    samples, share, weighting, (cross_entropy, balancing) = trainer.savings.retried(forward_backward)
    loss = cross_entropy if weighting.loss is None else weighting.loss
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
    losses = {"loss": loss, "balancing_loss": balancing} if recipe.train.balancing_loss else {"loss": loss}
    line = {"step": step, **losses, **weighting.metrics, "grad_norm": norm, "lr": lr}
    return line | cost(trainer, samples, share, started)
