"""Validating the model in training, and keeping track of which step is the best."""

import hashlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from truetune.checkpoint.standing import LOSS, SAMPLED, Standing
from truetune.data.samples import Samples
from truetune.errors import TruetuneError
from truetune.objectives import distill
from truetune.objectives.protocol import Objective, Weighting, summed
from truetune.parallel.engine import Engine
from truetune.recipe.metric_names import key_of
from truetune.training.build import Trainer
from truetune.training.cadence import Cadence, ValidationSets
from truetune.training.job import Job
from truetune.training.task_scores import TaskScores
from truetune.waiting import waiting_for


class Validator:
    """Runs the validations that are due. Every rank must make the same calls, and has the same attributes."""

    def __init__(self, job: Job, trainer: Trainer, cadence: Cadence, scores: TaskScores | None) -> None:
        self._job = job
        self._trainer = trainer
        self._cadence = cadence
        self._scores = scores if scores and scores.is_live else None
        self._sets = job.data.validation_sets()
        self.standing = self._new_standing() if self._sets else None
        self.failure: TruetuneError | None = None  # of a task metric. The run raises it once the step is saved.
        self.longest_seconds = 0.0  # of this job's validations. Only this attribute differs between ranks.

    @property
    def is_out_of_patience(self) -> bool:
        """Return whether train.patience validations in a row have had no new best."""
        patience = self._job.recipe.train.patience
        return bool(patience and self.standing and self.standing.since_best >= patience)

    def is_due(self, step: int) -> bool:
        """Return whether a validation is planned after that step."""
        return bool(self._sets) and self._cadence.is_due(step)

    def measure(self, line: Mapping[str, Any], is_last: bool) -> dict[str, float]:
        """Return the validation metrics that the line of the step just taken should have, and lacks."""
        step = line["step"]
        was_begun = LOSS in line or SAMPLED + LOSS in line  # by an earlier start, which may have had another plan
        if not (self._sets and self.standing and (is_last or was_begun or self._cadence.is_due(step))):
            return {}
        began = time.monotonic()
        sample = self._cadence.sample
        needs_whole = is_last or step == 0 or not sample
        if step and step == self.standing.newest_step:  # it has counted already
            metrics = self._loss(self._sets) if is_last and LOSS not in line else {}
        else:
            metrics = self._loss(self._sets) if needs_whole else {}
            metrics |= self._sampled_loss()
            try:
                metrics |= self._task_scores()
            except TruetuneError as error:
                self.failure = error
                return metrics  # it does not count, so a resumed run repeats it
        self.standing = self.standing.after({"step": step, **metrics})
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        return metrics

    def compared_metrics(self) -> dict[str, float]:
        """Return those metrics of the live model that a validation between the first and the last has."""
        return (self._sampled_loss() or self._loss(self._sets)) | self._task_scores()

    @waiting_for("Validating")
    def _loss(self, sets: ValidationSets) -> dict[str, float]:
        trainer = self._trainer
        return trainer.oom_recovery.run(lambda: validate(trainer.engine, trainer.objective, sets))

    def _sampled_loss(self) -> dict[str, float]:
        sample = self._cadence.sample
        return {SAMPLED + key: value for key, value in self._loss(sample).items()} if sample else {}

    def _task_scores(self) -> dict[str, float]:
        return self._scores.measure(self._trainer) if self._scores else {}

    def _new_standing(self) -> Standing:
        """Return a standing without results, which says what this job compares."""
        recipe = self._job.recipe
        settings = recipe.evaluate
        key = key_of(settings.best_by)
        if self._cadence.sample and key not in map(key_of, settings.metrics):
            key = SAMPLED + key
        # The teacher's and the reference's names may change, while the models stay the same.
        digest = hashlib.sha256(recipe.objective.model_dump_json(exclude={"teacher", "reference"}).encode())
        for samples in self._sets.values():
            digest.update(samples.index["digest"].tobytes() + samples.targets.tobytes())
        sample = f"{settings.rows} rows, {settings.max_tokens} tokens, seed {recipe.seed}"
        return Standing(key, digest.hexdigest(), sample, self._cadence.sample_size)


def validate(engine: Engine, objective: Objective, sets: ValidationSets) -> dict[str, float]:
    """Return the objective's loss and metrics over all sets, and in each named set. Every rank must call this."""
    sums: dict[str, list[float]] = {}
    counts: Counter[str] = Counter()
    by_set = {}
    for name, samples in sets.items():
        weighting = objective.weigh(samples, engine.logprobs)
        for key, total in _summed_metrics(engine, samples, weighting).items():
            count = weighting.metric_counts.get(key, weighting.divisor)
            sums.setdefault(key, []).append(total)
            counts[key] += count
            if name:
                by_set[f"validation_{key}/{name}"] = total / count
    overall = {f"validation_{key}": sum(totals) / counts[key] for key, totals in sums.items()}
    if {"chosen_reward", "rejected_reward"} <= sums.keys():  # under KTO, a set may have only one kind of answer
        margin = overall["validation_chosen_reward"] - overall["validation_rejected_reward"]
        overall["validation_reward_margin"] = margin
    return overall | by_set


def _summed_metrics(engine: Engine, samples: Samples, weighting: Weighting) -> dict[str, float]:
    """Return a validation set's loss and metrics as sums instead of means, so that several sets can be pooled."""
    if weighting.teach:
        totals = engine.distillation_losses(list(samples), weighting.teach).tolist()
        return dict(zip(("loss", *distill.METRICS), totals, strict=True))
    loss = weighting.loss
    metrics = weighting.metrics
    if weighting.sequence_loss:
        loss, metrics = weighting.sequence_loss.summary(summed(engine.logprobs(samples)))
    total_loss = _total_loss(engine, samples, weighting.weights) if loss is None else loss * weighting.divisor
    sums = {key: mean * weighting.metric_counts.get(key, weighting.divisor) for key, mean in metrics.items()}
    return {"loss": total_loss, **sums}


def _total_loss(engine: Engine, samples: Samples, weights: Sequence[torch.Tensor] | None) -> float:
    """Return the sum of the targets' weighted cross-entropies. Every rank must call this."""
    return sum(
        engine.total_loss(rank_batches.weighted(None if weights is None else weights[chunk]))
        for chunk, rank_batches in engine.batcher.in_chunks(list(samples))
    )
