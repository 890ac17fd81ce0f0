"""The training loop, and what it measures: the loss, the speed and the memory."""

import math
import resource
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from truetune.data.batching.order import derive_seed
from truetune.data.samples import Samples
from truetune.errors import RunFailed
from truetune.model.seeds import seed_generators
from truetune.monitor.record import Recorder
from truetune.objectives import distill
from truetune.objectives.protocol import Objective
from truetune.parallel.batcher import RankBatches
from truetune.parallel.engine import Engine
from truetune.training import fp16
from truetune.training.build import Trainer
from truetune.training.ending import Ending
from truetune.training.job import Job
from truetune.training.optimizer import clip_divisor, update
from truetune.training.resume import Start
from truetune.training.saving import Checkpointer
from truetune.training.schedule import learning_rate
from truetune.training.validation import Validator


class StepLoss(NamedTuple):
    """What the passes of a step found. It is the same on every rank."""

    loss: float
    balancing: float  # the balancing loss of a mixture of experts, without its weight
    metrics: Mapping[str, float]
    grad_norm: float


def train(
    job: Job,
    trainer: Trainer,
    start: Start,
    record: Recorder,
    validator: Validator,
    checkpointer: Checkpointer,
    ending: Ending,
    check_stragglers: Callable[[int], None],
) -> int:
    """Take the steps after `start`, validate and save when due, and return the last step. Every rank must call this.

    `record` logs a line of metrics. `check_stragglers` is given this rank's tokens in each step, to find a slow rank.
    """
    steps = job.sampler.steps
    step = start.done

    # Validate before the first step. A resumed run may have failed in a validation, and then repeats that.
    line = trainer.engine.mesh.on_rank_zero(lambda: _stored_line(job, step))
    if metrics := validator.measure(line, is_last=step == steps):
        line |= metrics
        record(line)
        if step in (0, steps):  # `on_step` has seen the line of any other step
            ending.show(line)
    checkpointer.update_resumed()

    is_over = ending.is_over_at_start()
    while step < steps and not is_over:
        step += 1
        line = take_step(job, trainer, step)
        if step == steps:  # saved before validating, so that no later failure can lose the training
            record.store(line)
            checkpointer.save_last(step)
        line |= validator.measure(line, is_last=step == steps)
        record(line)
        ending.show(line)
        check_stragglers(trainer.prefetcher.own_tokens)
        is_over = step == steps or checkpointer.after(step, line["seconds"], ending.is_wanted)

    ending.conclude(step, checkpointer)
    if step < steps and (metrics := validator.measure(line, is_last=True)):
        record(line | metrics)
        ending.raise_failure(step, checkpointer)
    return step


def take_step(job: Job, trainer: Trainer, step: int) -> dict[str, Any]:
    """Take one optimizer step, and return its line of metrics. Every rank must call this."""
    engine = trainer.engine
    recipe = job.recipe
    started = time.perf_counter()

    # This is a function so that `oom_recovery` can repeat it if the GPU runs out of memory.
    def gradients() -> tuple[Samples, RankBatches, StepLoss]:
        engine.mesh.activity.enter("data", step)
        samples, rank_batches = trainer.prefetcher.take(step)
        seed_generators(derive_seed(recipe.seed, "dropout", step, engine.mesh.dropout_rank), engine.mesh.device)
        return samples, rank_batches, forward_backward(engine, trainer.objective, samples, rank_batches)

    scale = engine.loss_scale
    repeats = 0
    with engine.keeping_loss_scale(), ExitStack() as stack:
        if step == 1 and trainer.compiled and recipe.objective.has_reference:
            # The reference pass ran uncompiled, and the policy's first log-probabilities have to equal its results.
            stack.enter_context(trainer.compiled.paused())
        while True:  # in fp16, until the loss scale suits this step
            samples, rank_batches, (loss, balancing, metrics, grad_norm) = trainer.oom_recovery.run(gradients)
            engine.mesh.activity.enter("update")
            if not (scale and math.isfinite(loss) and scale.adjust(step, grad_norm)):
                break
            engine.clear_gradients()
            repeats += 1

    if not (math.isfinite(loss) and math.isfinite(grad_norm)):  # both are the same on every rank
        if scale:
            raise fp16.overflow_error(job, engine, samples, step, math.isfinite(loss))
        raise RunFailed(
            f"Step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, so the run stops before "
            f"its update. Look at its data, or lower optimizer.lr. The step contains {samples.rows()}."
        )
    lr = learning_rate(recipe.optimizer, step, job.sampler.steps)
    divisor = clip_divisor(grad_norm, recipe.optimizer.clip_norm) * (scale.value if scale else 1.0)
    update(trainer.optimizer, lr, divisor, engine.mesh.device)

    line: dict[str, Any] = {"step": step, "loss": loss}
    if recipe.train.balancing_loss:
        line["balancing_loss"] = balancing
    line |= {**metrics, "grad_norm": grad_norm, "lr": lr}
    if scale:
        line |= {"loss_scale": scale.value, "repeats": repeats}
        scale.after_update(step)
    return line | _speed_and_memory(trainer, samples, rank_batches, started)


def forward_backward(
    engine: Engine, objective: Objective, samples: Samples, rank_batches: RankBatches | None = None
) -> StepLoss:
    """Accumulate the objective's gradients on a step's samples, and measure their norm. Every rank must call this.

    Give `rank_batches` if the samples have been collated already.
    """
    rank_batches = rank_batches or engine.batcher.rank_batches(samples)
    weighting = objective.weigh(samples, engine.logprobs)
    training_mode = objective.allows_dropout or not engine.has_dropout
    if weighting.sequence_loss:
        logprobs, balancing = engine.forward_backward_sequences(
            samples, rank_batches, weighting.sequence_loss, training_mode
        )
        loss, metrics = weighting.sequence_loss.summary(logprobs)
        (grad_norm,) = _read_with_norm(engine)
        return StepLoss(loss, balancing, metrics, grad_norm)
    if weighting.teach:
        means = engine.forward_backward_distilling(samples, rank_batches, weighting.teach, training_mode)
        loss, *terms, balancing, grad_norm = _read_with_norm(engine, means)
        return StepLoss(loss, balancing, dict(zip(distill.METRICS, terms, strict=True)), grad_norm)
    batches = rank_batches.weighted(weighting.weights)
    losses = engine.forward_backward(batches, weighting.divisor, training_mode, int(samples.targets.sum()))
    cross_entropy, balancing, grad_norm = _read_with_norm(engine, losses)
    loss = cross_entropy if weighting.loss is None else weighting.loss
    return StepLoss(loss, balancing, weighting.metrics, grad_norm)


def _read_with_norm(engine: Engine, *vectors: torch.Tensor) -> list[float]:
    """Return the values of `vectors` and then the gradient norm, for one host sync. Every rank must call this."""
    with engine.mesh.activity.during("update"):
        return torch.cat([*vectors, engine.gradient_norm()[None]]).tolist()


def _speed_and_memory(
    trainer: Trainer, samples: Samples, rank_batches: RankBatches, started: float
) -> dict[str, float]:
    """Return the tokens, FLOPs, time and peak memory of the step that has just ended. Every rank must call this."""
    mesh = trainer.engine.mesh
    targets = int(samples.targets.sum())
    # A GPU may still be updating. The host goes on meanwhile, and whatever it then has to wait counts in the next step.
    seconds = time.perf_counter() - started
    mesh.activity.enter("logging")  # so that a rank that waits here is known to be past the update
    memory = mesh.largest(_peak_memory(mesh.device))  # stages and experts differ, and the fullest rank is the limit
    flops = trainer.step_flops.of(samples, rank_batches.prefix_lengths)
    if trainer.step_flops.mismatched and (mismatched := trainer.objective.scored(samples)[len(samples) :]):
        prefix_lengths = trainer.engine.batcher.prefix_lengths(mismatched)
        flops += trainer.step_flops.of_mismatched(samples, mismatched, prefix_lengths)
    tflops_per_second = flops / seconds / mesh.size / 1e12  # of one rank
    metrics = {
        "tokens": int(samples.lengths.sum()),
        "target_tokens": targets,
        "flops": flops,
        "seconds": seconds,
        "tflops_per_second": tflops_per_second,
        "memory_bytes": memory,
    }
    if trainer.peak_tflops:
        metrics["mfu"] = tflops_per_second / trainer.peak_tflops
    if trainer.flops.without_formula:
        metrics["flops_estimated"] = True
    return metrics


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _stored_line(job: Job, step: int) -> dict[str, Any]:
    """Return that step's line of metrics.jsonl, or a line with only the step if there is none."""
    line = next((line for line in job.run.metrics if line["step"] == step), {"step": step})
    return {key: math.nan if value is None else value for key, value in line.items()}
