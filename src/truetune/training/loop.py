"""The training loop."""

import math
import time
from collections.abc import Callable
from typing import Any

from truetune.data.order import derive_seed
from truetune.data.samples import Samples
from truetune.errors import RunFailed
from truetune.model.seeds import seed_generators
from truetune.objectives.protocol import Weighting
from truetune.observe.record import Recorder
from truetune.parallel.engine import Share
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.training.measure import cost, validate
from truetune.training.saving import Checkpointer
from truetune.training.schedule import learning_rate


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
        line = trainer.engine.mesh.on_leader(lambda: _stored_line(job, done))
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
        compare(trainer.feed.own_tokens)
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

    def forward_backward() -> tuple[Samples, Share, Weighting, list[float]]:
        engine.mesh.activity.enter("data", step)
        samples, share = trainer.feed.take(step)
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
