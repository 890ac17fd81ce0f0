"""One rank's part in a run, from the recipe to the verdict."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from truetune.checkpoint import folder
from truetune.checkpoint.run import MARKER, Run
from truetune.errors import RunFailed
from truetune.observe.record import Record
from truetune.observe.report import page
from truetune.observe.terminal import Terminal
from truetune.observe.trackers.relay import tracking
from truetune.observe.watch.watchdog import watched
from truetune.parallel.mesh import Mesh, join, own_device, world
from truetune.recipe.schema import Recipe
from truetune.training import farewell, finish, memory, phases, signals
from truetune.training.introduction import introduce
from truetune.training.job import Job, plan_job
from truetune.training.resume import Start, find_start
from truetune.training.saving import stopped
from truetune.training.state import require_same_model
from truetune.verification import verdict


def run_rank(recipe: Recipe, accept_changes: bool = False) -> Run:
    terminal, request = Terminal(quiet=world()[0] != 0), signals.StopRequest()
    device = own_device()
    job = plan_job(recipe, device, terminal)
    with ExitStack() as handlers, ExitStack() as stack:  # the handlers stay while a failure is diagnosed
        with join(recipe.parallel, device) as mesh:
            phases.require_one_job(job, mesh)
            mesh.on_leader(lambda: stack.enter_context(folder.locked(job.run, terminal.note)))
            if start := find_start(job, mesh, accept_changes, terminal.note):
                track = stack.enter_context(_observed(job, start, terminal) if mesh.is_leader else nullcontext(_ignore))
                stack.enter_context(watched(job.run, mesh, recipe.parallel.timeout_seconds))
                with memory.naming_the_cure(recipe, mesh.rank, job.data.longest):
                    _run(job, mesh, start, accept_changes, request, handlers, track, terminal)
            else:
                terminal.say(f"{job.recipe.output} has finished training already. To go on, raise train.steps.")
        if mesh.is_leader:
            mesh.activity.enter("verifying")
            _conclude(job, request, device, terminal)
    if mesh.is_leader:
        farewell.say_how_to_go_on(job, terminal)
    return job.run


def _ignore(_: object) -> None:
    pass


@contextmanager
def _observed(job: Job, start: Start, terminal: Terminal) -> Iterator[Record]:
    """By the trackers. A run that ends early still gets its report, and a refused resume changes nothing."""

    def begun() -> int | None:
        return (job.run.path / MARKER).stat().st_mtime_ns if (job.run.path / MARKER).exists() else None

    earlier = begun()
    try:
        with tracking(job.run, job.recipe, start.done, terminal.note) as track:
            yield track
    except BaseException:
        if begun() != earlier:
            page.refresh(job.run, terminal.note)
        raise


def _run(
    job: Job,
    mesh: Mesh,
    start: Start,
    accept_changes: bool,
    request: signals.StopRequest,
    handlers: ExitStack,
    track: Record,
    terminal: Terminal,
) -> None:
    trainer = phases.prepare(job, mesh, start, terminal)
    if start.checkpoint and not start.accepted:
        require_same_model(job.model, trainer, start.checkpoint, terminal.note if accept_changes else None)
    introduce(job, trainer, start, terminal)
    handlers.enter_context(signals.handled(request))  # from here on there is something to save
    checkpointer = phases.train(job, trainer, start, request, terminal, track)
    memory.release()
    witness, unsaved = checkpointer.observe(job.plan.steps), None
    try:
        if start.done < job.plan.steps:
            checkpointer.save(job.plan.steps, witness)
        checkpointer.saver.wait()
    except RunFailed as error:
        if not checkpointer.saver.has_failed:
            raise
        unsaved = error
        terminal.note(f"{error} The export is much smaller, so it is tried all the same.")
    if not unsaved and (name := mesh.agree(request.name)):
        raise stopped(name, job.plan.steps)
    trainer.optimizer.state.clear()
    finish.export_and_record(job, trainer, witness, terminal)
    if unsaved:
        raise RunFailed(f"{unsaved} The export is written. Run the same command to verify it.")


def _conclude(job: Job, request: signals.StopRequest, device: torch.device, terminal: Terminal) -> None:
    if verdict.has_passed(job.run):
        terminal.say(f"Its export in {job.run.export} passed verification then. `truetune verify` checks it again.")
        return

    def stop(received: signal.Signals) -> None:
        raise stopped(received.name, job.plan.steps)

    with signals.handled(stop):
        if request.name:
            stop(signal.Signals[request.name])
        memory.release()  # the stranger needs the room
        try:
            verdict.verify(job.run, terminal)
            farewell.record_answers(job, device, terminal)
        finally:
            page.refresh(job.run, terminal.note)
