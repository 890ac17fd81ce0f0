"""The rehearsal in order: what the ranks do together, and what one process does once they have made room."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from truetune.checkpoint import manifest
from truetune.checkpoint.manifest import Checkpoint
from truetune.checkpoint.newest import newest_whole
from truetune.checkpoint.run import PROBES, Run
from truetune.checkpoint.tensors import Reader
from truetune.data.batching.order import BatchSampler
from truetune.errors import RunFailed
from truetune.estimate.footprint import MemorySettings
from truetune.export import writers
from truetune.export.verdict import explanation
from truetune.files.durable import published
from truetune.model.checks.reference_model import ReferenceModel
from truetune.monitor.terminal import Terminal
from truetune.monitor.watchdog.watchdog import watched
from truetune.parallel.gathered import Gathered
from truetune.parallel.mesh import Mesh, join, own_device, world
from truetune.recipe.schema import Recipe, flatten, updated
from truetune.rehearsal import table
from truetune.rehearsal.gradients import check_gradients
from truetune.rehearsal.reloads import Digests, check_other_layouts, check_reload, live_digests
from truetune.rehearsal.table import NotRun, Row
from truetune.signals import StopRequest
from truetune.training import disk, finish, memory, runner
from truetune.training.build import Trainer
from truetune.training.job import Job, prepare_job
from truetune.training.resume import Start, require_shared
from truetune.training.saving import state
from truetune.training.summary import introduce
from truetune.verification import reference
from truetune.verification.checks import Check
from truetune.verification.comparison import compare_export
from truetune.verification.recording import RecordedOutputs, check_rebuilt, check_training, record_outputs

STEPS = 4
_VALIDATION_SAMPLES = 8
# Two runs with the same kernels differ by about the same each time, and the yardstick takes twice as many steps.
_RUN_TO_RUN_FACTOR = 4


@dataclass(frozen=True)
class Findings:
    run: Run
    source: Path | None  # the base model's folder, unless its weights are random
    checkpoint: Checkpoint
    digests: Digests
    recorded: RecordedOutputs
    gradients: Row
    reload: Row
    resume: Row


@contextmanager
def _exit_is_a_failure() -> Iterator[None]:
    """A model's own code may call `sys.exit`, which would end the rehearsal with any code that it likes."""
    try:
        yield
    except SystemExit as error:
        raise RunFailed(f"Some code called sys.exit({error.code!r}) before the checks were done.") from None


@_exit_is_a_failure()
def on_each_rank(recipe: Recipe, scratch: Path) -> Findings | None:
    """The leader's `scratch` is used, and the leader gets the findings."""
    terminal, quiet = Terminal(quiet=world()[0] != 0), Terminal(quiet=True)
    device = own_device()
    memory.tune_for_loading(device)
    real = prepare_job(updated(recipe, {"output": str(scratch / "continuous")}), device, terminal)
    with join(recipe.parallel, device) as mesh, ExitStack() as stack:
        runner.require_one_job(real, mesh)
        scratch = mesh.all_gather_object(scratch)[0]
        job = _shortened(real, scratch / "continuous", mesh, save_every=STEPS // 2)
        mesh.on_rank_zero(lambda: disk.require_room(job, 0, mesh, terminal.note))
        stack.enter_context(watched(job.run, mesh, recipe.parallel.timeout_seconds))
        stack.enter_context(memory.naming_the_cure(recipe, mesh.rank, real.data.longest))
        terminal.say(f"Rehearsing {STEPS} steps. The whole run has {real.plan.steps:,}.")
        digests, recorded = _run_through(job, mesh, scratch, terminal)
        if (last := newest_whole(job.run, mesh, terminal.note)) is None or last.manifest.step != STEPS:
            raise RunFailed(f"The checkpoint of step {STEPS} was damaged as soon as it had been written.")
        # The free memory changes, and with another micro-batch size a resumed run would round differently.
        resolved = dict(flatten(last.manifest.recipe))
        fixed = updated(job.recipe, {key: resolved[key] for key in MemorySettings.KEYS})

        terminal.say("Reloading")
        memory.release()
        trainer = runner.prepare(job, mesh, Start(last), quiet)
        found, behaviour = live_digests(job, trainer), check_rebuilt(recorded, trainer.reference_model, "")
        reload = check_reload(table.RELOAD, digests, found, behaviour, f"the checkpoint of step {STEPS}")
        del trainer

        terminal.say(f"Resuming after step {STEPS // 2}")
        resume = _check_resume(replace(job, model=replace(job.model, recipe=fixed)), mesh, scratch, digests, last)
        mesh.activity.enter("verifying")
        terminal.say("Comparing gradients with a plain loop")
        memory.release()
        gradients = check_gradients(job, mesh, scratch)
    source = finish.plain_base(job) if recipe.model.init == "pretrained" else None
    return Findings(job.run, source, last, digests, recorded, gradients, reload, resume) if mesh.is_rank_zero else None


@_exit_is_a_failure()
def conclude(findings: Findings, terminal: Terminal) -> list[Row]:
    run = findings.run
    memory.release()
    terminal.say("Loading the base model and the export in fresh processes")
    loaded: Row = NotRun(table.LOADED, "model.init is random, so nothing is loaded")
    if findings.source:
        loaded = _judged(table.LOADED, findings.source, run.path.with_name("loaded"))
    verifier = _judged(table.VERIFIER, run.export, run.path / PROBES)
    terminal.say("Reloading on another layout")
    others = check_other_layouts(run, findings.checkpoint, findings.digests, findings.recorded)
    return [loaded, findings.gradients, findings.reload, verifier, *others, findings.resume]


def _shortened(job: Job, output: Path, mesh: Mesh, save_every: int) -> Job:
    """The same job with its first few steps only, in a new folder."""
    values = {"output": str(output), "train.steps": STEPS, "checkpoint.every": save_every, "checkpoint.keep": 2}
    recipe, data = updated(job.recipe, values), job.data
    if data.validation:
        few = np.unique(np.linspace(0, len(data.validation) - 1, _VALIDATION_SAMPLES).astype(np.int64))
        data = replace(data, validation=data.validation.select(few))
    mesh.on_rank_zero(lambda: output.mkdir(parents=True))
    require_shared(output, mesh)
    model = replace(job.model, recipe=recipe)
    return replace(job, run=Run(output), model=model, data=data, plan=BatchSampler(data.train.lengths, recipe))


def _run_through(job: Job, mesh: Mesh, scratch: Path, terminal: Terminal) -> tuple[Digests, RecordedOutputs]:
    """As `train` does it, with a record of the model as it was loaded."""
    trainer = runner.prepare(job, mesh, Start(), terminal)
    introduce(job, trainer, Start(), terminal)
    if job.recipe.model.init == "pretrained":
        dtype = job.model.dtype if job.recipe.lora and job.model.dtype != torch.float32 else None
        reference_model = ReferenceModel(job.model.base, trainer.reference_model.values, mesh.device)
        stored = {name: buffer.dtype for name, buffer in job.model.base.named_buffers() if name in job.model.weights}
        own = writers.describe(job.model, job.files)
        exported = reference.Exported(stored, job.files.config, dtype, fp32=own.fp32, code=own.code)
        masters = job.model.trainable.whole(job.model.base) if dtype else ()
        exported = replace(
            exported, vision_processor=own.vision_processor, has_processor=False, fp32=[*own.fp32, *masters]
        )
        loaded = record_outputs(trainer.engine, trainer.reference_model, job.data.train)
        live = check_training(loaded, trainer.reference_model, job.model.dtype)  # the mirror has buffers of its own
        with published(scratch / "loaded", mesh.is_rank_zero) as folder:
            reference.record(folder, reference_model, loaded.inputs, exported, [live])
    checkpointer = runner.train(job, trainer, Start(), StopRequest(), terminal)
    recorded = checkpointer.check_last(STEPS)
    checkpointer.saver.wait()
    digests = live_digests(job, trainer)
    finish.export_and_record(job, trainer, recorded, terminal)
    if job.recipe.model.init == "pretrained" and not (job.model.loads_plainly or job.model.has_own_base):
        finish.write_base(job, trainer, terminal)
    return digests, recorded


def _check_resume(job: Job, mesh: Mesh, scratch: Path, digests: Digests, last: Checkpoint) -> Check:
    halfway, quiet = manifest.read(job.run, STEPS // 2), Terminal(quiet=True)

    def distance(name: str, start: Start) -> tuple[float, bool]:
        """How far another run ends from the continuous one, and whether it is the same bit for bit."""
        memory.release()
        other = _shortened(job, scratch / name, mesh, save_every=STEPS)
        trainer = runner.prepare(other, mesh, start, quiet)
        runner.train(other, trainer, start, StopRequest(), quiet, saves_last=False)
        if mesh.all_gather_object(live_digests(other, trainer) == digests)[0]:
            return 0.0, True
        return _distance(other, trainer, Reader(last), Reader(halfway)), False

    resumed, is_same = distance("resumed", Start(halfway))
    if is_same:
        return Check(table.RESUME, 0, 0, f"after step {STEPS // 2} of {STEPS}; weights and optimizer state bit for bit")
    noise, is_deterministic = distance("repeated", Start())
    if is_deterministic:
        return Check(
            table.RESUME, resumed or 1, 0, "the continuous run repeats bit for bit, and the resumed one differs"
        )
    detail = f"the kernels are not deterministic: a second continuous run is off by {noise:.2g} of the weights' change"
    return Check(table.RESUME, resumed, _RUN_TO_RUN_FACTOR * noise, detail)


def _distance(job: Job, trainer: Trainer, end: Reader, halfway: Reader) -> float:
    """Of the live weights from those at the `end`, as a share of the way since `halfway`."""
    mesh, apart, way = trainer.engine.mesh, 0.0, 0.0
    for name in (live := Gathered(state(job.model, trainer), mesh)):
        if name.startswith("model.") and (value := live[name]).is_floating_point() and mesh.is_rank_zero:
            goal = end.read(name).double()
            apart += (value.cpu() - goal).square().sum().item()
            way += (halfway.read(name) - goal).square().sum().item()
    return mesh.all_gather_object(math.sqrt(apart / (way or 1)))[0]


def _judged(name: str, model: Path, probes: Path) -> Check:
    """Verify the model in that folder. Return the first check that failed, or else that of the logits."""
    try:
        report = compare_export(model, probes)
    except RunFailed as error:
        return table.crashed(name, "the verification", error)
    checks = sorted(report["checks"], key=lambda check: (check["passed"], check["name"] != "logits (mean KL)"))
    value, limit = (math.nan if checks[0][key] is None else checks[0][key] for key in ("value", "limit"))
    passed = "every tensor bit for bit, then the logits' mean KL"
    return Check(name, value, limit, passed if report["passed"] else explanation(report).strip())
