"""Where a job starts in its run folder: at step 1, after a checkpoint, not at all, or only with consent."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from truetune.checkpoint import folder, manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.manifest import Checkpoint
from truetune.checkpoint.newest import newest_whole
from truetune.checkpoint.run import PROBES
from truetune.errors import BadInput
from truetune.export.model_files import tokenizer_changes
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe
from truetune.recipe.training_settings import training_settings
from truetune.training.job import Job
from truetune.training.schedule import learning_rate

_LENGTH = ("train.steps", "train.epochs", "train.step_limit")
_VISIBLE_WITHIN_SECONDS = 90  # network file systems remember for a while that a file was absent


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    accepted: list[str] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0


def find_start(job: Job, mesh: Mesh, accept_changes: bool, note: Callable[[str], None]) -> Start | None:
    """None if the run has finished. Every rank calls, while the leader holds the lock."""
    run, steps = job.run, job.plan.steps
    require_shared(run.path / folder.LOCK, mesh)
    run_info = mesh.on_rank_zero(lambda: RunInfo.of(run))
    has_export, has_probes = mesh.on_rank_zero(lambda: (run.export.is_dir(), (run.path / PROBES).is_dir()))
    if run_info and run_info.finished and has_export and has_probes and steps <= run_info.steps:
        any_type = ("export.dtype",) if job.recipe.export.dtype == "auto" else ()
        changes = _changes(run_info.recipe, run_info.identity, job, ignored=(*_LENGTH, *any_type))
        changes += [f"steps: {run_info.steps} there, {steps} here"] * (steps != run_info.steps)
        if changes:
            raise _refusal(
                f"{run.path} holds the finished model of another recipe. Name a new output, train it further with more "
                "train.steps and --accept-changes, or get an earlier step or another type with `truetune export`.",
                changes,
            )
        if (
            job.identity.base != run_info.identity.base
            and mesh.is_rank_zero
            and not Path(run_info.identity.base).exists()
        ):
            replace(run_info, identity=job.identity).write(run)
            note(f"The base model has moved. `truetune export` now finds it in {job.identity.base}.")
        return None

    if (checkpoint := newest_whole(run, mesh, note)) is None:
        if damaged := mesh.on_rank_zero(lambda: manifest.saved_steps(run)):
            raise BadInput(
                f"output: every checkpoint in {run.path} is damaged, so the training up to step {damaged[0]} cannot "
                f"go on. Nothing was changed. Restore a checkpoint from a backup, or name a new output to start again."
            )
        if has_export:
            raise BadInput(f"output: {run.path} holds an export, but no checkpoint to go on from. Name a new output.")
        return Start()

    then = checkpoint.manifest
    changes = _changes(then.recipe, then.identity, job, ignored=(*_LENGTH, "export.dtype"))
    changes += tokenizer_changes(job.model.info.source, job.files, then.tokenizer_files)
    changes += _other_rates(then.recipe, then.steps, job, then.step)
    if steps < then.step or (changes and steps == then.step):
        raise _refusal(
            f"{run.path} is at step {then.step}, and this recipe ends at step {steps}. Name a new output, raise "
            "train.steps, or get a checkpoint with `truetune export`.",
            changes,
        )
    if changes and not accept_changes:
        raise _refusal(
            f"{run.path} was trained up to step {then.step} in another way. Name a new output, or go on from there "
            "with --accept-changes.",
            changes,
        )
    for change in changes:
        note(f"Accepted from step {then.step + 1} on: {change}.")
    return Start(checkpoint, changes)


def require_shared(path: Path, mesh: Mesh) -> None:
    """The leader has made `path`."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not (is_seen := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    if fault := mesh.first_error(None if is_seen else f"rank {mesh.rank} cannot see {path.parent}"):
        raise BadInput(f"output: {fault}. Every rank writes checkpoints there, so it needs a shared file system.")


def _changes(before: Recipe, identity: Identity, job: Job, ignored: tuple[str, ...]) -> list[str]:
    old, new = training_settings(before), training_settings(job.recipe)
    changes = job.identity.changes_since(identity)
    # What a name stands for is compared by its content.
    ignored += ("model.name",)
    if not changes:
        ignored += tuple(key for key in ("data.train", "data.validation") if _are_names(old[key], new[key]))
    keys = [key for key in {**old, **new} if key not in ignored and old.get(key) != new.get(key)]
    if keys:
        changes = [change for change in changes if "same data" not in change]
    return [f"{key}: {json.dumps(old.get(key))} there, {json.dumps(new.get(key))} here" for key in keys] + changes


def _are_names(*values: object) -> bool:
    return all(isinstance(name, str) for value in values for name in (value if isinstance(value, list) else [value]))


def _other_rates(before: Recipe, steps: int, job: Job, done: int) -> list[str]:
    """Most schedules depend on the run's length."""
    for step in range(1, done + 1 if steps != job.plan.steps >= done else 0):
        old, new = (learning_rate(before.optimizer, step, total) for total in (steps, job.plan.steps))
        if old != new:
            return [
                f"with {job.plan.steps} steps instead of {steps}, step {step} has the rate {new:.4g}, not {old:.4g}"
            ]
    return []


def _refusal(message: str, changes: list[str]) -> BadInput:
    return BadInput(f"output: {message}" + "".join(f"\n  {change}" for change in changes))
