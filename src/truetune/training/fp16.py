"""Deciding whether a model can be trained in fp16, and explaining a run that has overflowed all the same."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch

from truetune.checkpoint import manifest
from truetune.data.samples import Samples
from truetune.errors import BadInput, RunFailed
from truetune.model.checks import fp16_range
from truetune.model.checks.fp16_range import FP16_MAX, Peak
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.spec import ModelSpec
from truetune.monitor.terminal import Terminal
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe
from truetune.training import memory
from truetune.training.job import Job, how_to_go_on_in_fp32, in_precision
from truetune.training.second_model import second_model_key
from truetune.verification.recording import check_training, record_training_losses
from truetune.waiting import waiting_for

_HEADROOM = 2  # other samples and later steps may have larger activations than the measured ones
_ROW_TOKENS = 512
_TOKENS = 2048  # in all rows together
_MAX_ROWS = 32
T = TypeVar("T")


class FailsInFp16(BadInput):
    """The loaded model does not work in fp16. All ranks raise this together, before the first step."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # a clause for the note, if the run goes on in fp32


def checked_job(job: Job, given: Recipe, mesh: Mesh, terminal: Terminal) -> Job:
    """Return the job, or the same job in fp32 if `auto` has proposed fp16 and the model comes close to overflowing.

    `given` is the recipe as the user gave it. If it asks for fp16 and the model overflows, raise BadInput.
    Every rank must call this. Rank 0 measures, so all decide alike.
    """
    if job.spec.dtype != torch.float16:
        return job
    peaks = mesh.on_rank_zero(lambda: _peaks(job, mesh.device, terminal))
    overflowing = _first_above(FP16_MAX, peaks)
    peak = overflowing or _first_above(FP16_MAX / _HEADROOM, peaks)
    if peak is None:
        return job
    if overflowing:
        size = f"reaches {peak.value:,.0f}, which " if math.isfinite(peak.value) else ""
        cause = f"{peak.place} {size}exceeds fp16's limit of {FP16_MAX:,.0f}"
    else:
        cause = f"{peak.place} reaches {peak.value:,.0f}, which is close to fp16's limit of {FP16_MAX:,.0f}"
    if given.model.precision == "auto":
        return _in_fp32(job, given, cause, mesh, terminal)
    if overflowing:
        raise BadInput(
            f"model.precision: {cause}. No loss scale prevents that. Use fp32, or bf16 on a GPU that has it."
        )
    terminal.note(f"The run may overflow, and would then stop: {cause}.")
    return job


def with_fp32_fallback(
    work: Callable[[Job], T], job: Job, given: Recipe, set_up: Callable[[Job], Job], mesh: Mesh, terminal: Terminal
) -> tuple[Job, T]:
    """Return the job and `work(job)`. If `auto` has proposed fp16 and the loaded model fails in it, use fp32 instead.

    `work` builds the trainer. `set_up` does for the fp32 job what the caller has done for `job` already.
    Every rank must call this.
    """
    try:
        return job, work(job)
    except FailsInFp16 as error:
        if given.model.precision != "auto":
            raise
        cause = error.cause
    memory.release()  # Only here, after the handler, is the fp16 model free.
    job = set_up(_in_fp32(job, given, cause, mesh, terminal))
    return job, work(job)


def _in_fp32(job: Job, given: Recipe, cause: str, mesh: Mesh, terminal: Terminal) -> Job:
    """Say why `auto` gives up fp16, and return a new job in the same folder. It has no reference log-probabilities."""
    terminal.note(f"This run is in fp32, which is slower and needs more memory: {cause}.")
    return in_precision(job, given, "fp32", mesh.device)


def _first_above(limit: float, peaks: list[Peak]) -> Peak | None:
    """Return the first peak above the limit. NaN is left to the checks of loading, since no precision cures it."""
    return next((peak for peak in peaks if peak.value > limit), None)


def _peaks(job: Job, device: torch.device, terminal: Terminal) -> list[Peak]:
    """Return the peaks of the job's models on a few training samples."""
    inputs = _inputs(job.data.train)
    peaks = _peaks_of(job.spec, inputs, device, terminal)
    if job.second_model:
        key = second_model_key(job.recipe)
        second_peaks = _peaks_of(job.second_model, inputs, device, terminal)
        peaks += [Peak(f"{place} of {key}", value) for place, value in second_peaks]
    return peaks


def _peaks_of(spec: ModelSpec, inputs: list[dict[str, Any]], device: torch.device, terminal: Terminal) -> list[Peak]:
    """Return the peaks of one model, from the CPU if the GPU has no room. Random weights are not drawn yet."""
    if spec.recipe.model.init == "random":
        return []
    stored = spec.base_values()
    reads = count(1)
    with terminal.progress("Checking fp16's range", None) as update:

        def values(name: str) -> torch.Tensor:
            update(next(reads), "tensors read")
            return stored(name)

        return memory.on_device_or_cpu(partial(fp16_range.peaks, spec.base, values, spec.fp32, inputs), device)


def _inputs(train: Samples) -> list[dict[str, Any]]:
    """Return the model's arguments for one batch of text samples, and for one sample with images.

    Each pass reads all weights, so there are no more than these two.
    The text samples are spread from the longest to the shortest, and a short one is repeated to fill its row.
    """
    inputs = []
    by_length = train.select(train.lengths.argsort(kind="stable")[::-1])
    if texts := by_length.select(~by_length.has_images):
        length = min(int(texts.lengths[0]), _ROW_TOKENS)
        indices = np.unique(np.linspace(0, len(texts) - 1, min(_TOKENS // length, _MAX_ROWS)).astype(int))
        rows = np.stack([np.resize(texts[index].input_ids, length) for index in indices])
        inputs.append({"input_ids": torch.from_numpy(rows).long()})
    if with_images := by_length.select(by_length.has_images):
        sample = with_images[len(with_images) - 1]
        inputs.append({"input_ids": torch.tensor(sample.input_ids).long()[None], **sample.image_inputs()})
    return inputs


@waiting_for("Checking the losses in fp16")
def require_same_losses(
    engine: Engine, reference_model: ReferenceModel, job: Job, spec: ModelSpec, note: Callable[[str], None]
) -> None:
    """Raise unless the loaded fp16 model gives the losses of its fp32 reference model. Every rank must call this.

    This finds what the peaks cannot: an underflow, or an overflow within a module, such as in a norm's squares.
    The export has to pass the same comparison, so without it such a run would fail only after its last step.
    """
    mesh = engine.mesh
    live = record_training_losses(engine, job.data.train)
    with reference_model.unchanged():
        check = memory.with_cpu_fallback(
            lambda model: check_training(live, model, torch.float16), reference_model, mesh, note
        )
    difference = f"differ from those in fp32 by {check.value:.1e} (tolerance {check.limit:.1e})"
    if problem := mesh.first_error(None if check.passed else difference):
        advice = how_to_go_on_in_fp32(job) if manifest.saved_steps(job.run) else "Set model.precision to fp32."
        if mesh.layout.splits_the_model:
            advice += f" That run also checks whether the layout, {mesh.layout}, is the cause."
        subject = second_model_key(job.recipe) if spec is job.second_model else "the model"
        raise FailsInFp16(
            f"model.precision: this model does not work in fp16: its losses {problem}. {advice}",
            f"in fp16 the losses of {subject} {problem}",
        )


def overflow_error(job: Job, engine: Engine, samples: Samples, step: int, is_loss_finite: bool) -> RunFailed:
    """Return the error for a step that no loss scale can save. Every rank must call this."""
    engine.clear_gradients()
    module = engine.mesh.first_error(
        fp16_range.first_module_to_overflow(engine.sharded_model.model, lambda: engine.step_logprobs(samples))
    )
    if module:
        cause = f"the output of {module} overflows fp16 in the forward pass, which no loss scale prevents"
    elif is_loss_finite:
        cause = "its gradients are not finite in fp16 even at the smallest loss scale"
    else:
        cause = "its loss is not finite in fp16, which no loss scale prevents"
    return RunFailed(
        f"Step {step} stops the run before its update: {cause}. {how_to_go_on_in_fp32(job)} "
        f"If the loss had been rising, lower optimizer.lr instead. The step contains {samples.rows()}."
    )
