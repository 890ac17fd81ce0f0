"""Deciding whether `precision: auto` takes bf16 on a CPU. It does where a step is measured to be clearly faster."""

import math
from functools import partial

import torch

from truetune.data.arrays import chunks
from truetune.errors import BadInput, one_line
from truetune.estimate.planner import AUTO_SHARE
from truetune.model.forward.products import bf16_instructions
from truetune.monitor.terminal import Terminal
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe
from truetune.training import memory, memory_plan, step_timing
from truetune.training.check_cache import Checking, remembered_by
from truetune.training.check_key import timing_key
from truetune.training.job import Job, how_to_go_on_in_fp32, in_precision
from truetune.training.rounded_start import require_earlier_training_kept
from truetune.waiting import waiting_for

LEAST_SPEEDUP = 1.3
# A smaller model spends its time outside the products, and a shorter run has too little to save.
_LEAST_PARAMETERS = 20e6
_LEAST_FLOPS = 2e13
_LEAST_STEP_MULTIPLE = 10  # The run has at least this many times the tokens that are timed.


def faster_job(job: Job, given: Recipe, mesh: Mesh, terminal: Terminal) -> Job:
    """Return a new run's job, or the same job in bf16 if `given` leaves that to `auto` and it pays on these CPUs.

    Every rank must call this. Rank 0 measures, so all decide alike.
    """
    if mesh.device.type != "cpu" or given.model.precision != "auto" or not _may_pay(job):
        return job
    if not all(mesh.all_gather_object(bool(bf16_instructions()))):
        return job
    timing = partial(_speedup, job, mesh.layout.data)
    speedup = mesh.on_rank_zero(
        lambda: remembered_by(partial(timing_key, job), timing, Mesh(mesh.device), terminal.note)
    )
    if speedup is None:
        return job
    measured = f"A step in bf16 was measured to be {speedup:.2f} times as fast as in fp32"
    if speedup < LEAST_SPEEDUP:
        terminal.note(f"{measured}, so this run is in fp32. `auto` takes bf16 from {LEAST_SPEEDUP} times.")
        return job
    in_bf16 = in_precision(job, given, "bf16", mesh.device)
    if drawback := _drawback(job, in_bf16, given, mesh):
        terminal.note(f"{measured}, but this run stays in fp32, since {drawback}.")
        return job
    terminal.note(f"{measured}, so this run is in bf16. `--model.precision fp32` rounds less.")
    return in_bf16


def note_if_emulated(job: Job, given: Recipe, mesh: Mesh, terminal: Terminal) -> None:
    """Warn a resumed run if `auto` has chosen bf16 on another machine, and a CPU here lacks the instructions.

    Every rank must call this.
    """
    is_inherited = given.model.precision == "auto" and job.spec.dtype == torch.bfloat16
    if is_inherited and mesh.device.type == "cpu" and _may_pay(job) and mesh.any(not bf16_instructions())[0]:
        terminal.note(
            "This run keeps bf16, which is several times slower than fp32 on a CPU without bf16 instructions. "
            f"{how_to_go_on_in_fp32(job)}"
        )


def _may_pay(job: Job) -> bool:
    """Return whether the run is large enough for bf16 to matter. A vision encoder's time is not measured."""
    parameters = job.spec.base.num_parameters()
    if parameters < _LEAST_PARAMETERS or job.data.with_images:
        return False
    uses, train = job.sampler.uses(), job.data.train
    tokens = sum(int(uses[chunk].astype(int) @ train.select(chunk).lengths) for chunk in chunks(len(uses)))
    return 6 * parameters * tokens >= _LEAST_FLOPS and tokens >= _LEAST_STEP_MULTIPLE * step_timing.TOKENS


@waiting_for("Timing a step in fp32 and in bf16")
def _speedup(job: Job, data_ranks: int, checking: Checking) -> float | None:
    """Return how many times as fast a step is in bf16, or None if it cannot be timed."""
    samples, step_tokens = step_timing.samples_to_time(job, data_ranks)
    try:
        fp32, bf16 = step_timing.step_seconds(job.spec, samples, step_tokens, ["fp32", "bf16"])
    except Exception as error:  # A model's code may raise anything, in bf16 or with fewer layers.
        checking.is_repeatable = False
        checking.note(f"This run is in fp32, since a step in bf16 could not be timed: {one_line(error)}")
        return None
    finally:
        memory.release()
    return math.floor(100 * fp32 / bf16) / 100  # as the notes give it


def _drawback(job: Job, in_bf16: Job, given: Recipe, mesh: Mesh) -> str | None:
    """Return a clause that says why the job is better off in fp32, if it is. Every rank must call this."""
    try:
        require_earlier_training_kept(in_bf16, given, mesh, lambda _: None)
    except BadInput:
        return "LoRA in bf16 rounds the frozen weights, which may lose some of their earlier training"
    available = min(mesh.all_gather_object(memory.available(mesh.device)))

    def needs_too_much() -> bool:
        needed = memory_plan.planned_bytes(in_bf16, mesh, available)
        return needed > AUTO_SHARE * available and needed > memory_plan.planned_bytes(job, mesh, available)

    return "the weights' copies in bf16 may not fit into memory" if mesh.on_rank_zero(needs_too_much) else None
