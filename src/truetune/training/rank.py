"""One rank's part in a run, from the recipe to the verdict."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from truetune.checkpoint import folder
from truetune.checkpoint.run import ANSWERS, REPORT, Run
from truetune.errors import RunFailed
from truetune.observe.record import Record
from truetune.observe.report import page
from truetune.observe.terminal import Terminal
from truetune.observe.trackers.relay import tracking
from truetune.observe.watch.ending import Diagnosed
from truetune.observe.watch.watchdog import watched
from truetune.parallel.mesh import Mesh, join, own_device, world
from truetune.recipe.schema import Recipe
from truetune.training import disk, farewell, finish, memory, phases, signals, unfinished
from truetune.training.introduction import introduce
from truetune.training.job import Job, plan_job
from truetune.training.resume import Start, find_start
from truetune.training.saving import stopped
from truetune.training.state import require_same_model
from truetune.verification import verdict


def run_rank(recipe: Recipe, accept_changes: bool = False) -> Run:
    terminal, request = Terminal(quiet=world()[0] != 0), signals.StopRequest()
    device = own_device()
    memory.tune_for_loading(device)
    job = plan_job(recipe, device, terminal)
    gpu_room = None
    with ExitStack() as handlers, ExitStack() as stack:  # the handlers stay while a failure is diagnosed
        with join(recipe.parallel, device) as mesh:
            phases.require_one_job(job, mesh)
            mesh.on_leader(lambda: stack.enter_context(folder.locked(job.run, terminal.note)))
            if start := find_start(job, mesh, accept_changes, terminal.note):
                mesh.on_leader(partial(disk.require_room, job, start.done, mesh, terminal.note))
                observers = stack.enter_context(ExitStack())  # they end after a failure has been diagnosed
                observe = partial(observers.enter_context, _observed(job, start, terminal))
                publish = partial(page.record_ending, job.run, note=terminal.note)
                stack.enter_context(watched(job.run, mesh, recipe.parallel.timeout_seconds, publish))
                with (
                    unfinished.naming_the_command(job, mesh),
                    memory.naming_the_cure(recipe, mesh.rank, job.data.longest),
                ):
                    gpu_room = _run(job, mesh, start, accept_changes, request, handlers, observe, terminal)
            else:
                terminal.say(f"{job.recipe.output} has finished training already. To go on, raise train.steps.")
                mesh.on_leader(partial(_track_finished_run, job, stack, terminal))
        if mesh.is_leader:
            mesh.activity.enter("verifying")
            with unfinished.naming_the_command(job, mesh):
                _conclude(job, request, device, gpu_room, terminal)
    if mesh.is_leader:
        farewell.say_how_to_go_on(job, terminal)
    return job.run


def _track_finished_run(job: Job, stack: ExitStack, terminal: Terminal) -> None:
    """Send the curves to a tracker that has been added since."""
    stack.enter_context(tracking(job.run, job.recipe, job.plan.steps, [], terminal.note))


@contextmanager
def _observed(job: Job, start: Start, terminal: Terminal) -> Iterator[Record]:
    """By the trackers and the report. A kill leaves a recent page, which holds no verdict of an earlier export."""
    refresh = page.refreshing(job.run, terminal.note)
    try:
        with tracking(job.run, job.recipe, start.done, start.accepted, terminal.note) as track:

            def record(line: dict[str, Any]) -> None:
                track(line)
                refresh()

            yield record
    except Diagnosed:  # the rank that has the word reports it, since this one may be the one that hangs
        raise
    except BaseException as error:
        page.record_ending(job.run, error, terminal.note)
        raise


def _run(
    job: Job,
    mesh: Mesh,
    start: Start,
    accept_changes: bool,
    request: signals.StopRequest,
    handlers: ExitStack,
    observe: Callable[[], Record],
    terminal: Terminal,
) -> int | None:
    """Train and export. Returns the bytes of weights that the verifier may keep on a GPU."""
    trainer = phases.prepare(job, mesh, start, terminal)
    if start.checkpoint and not start.accepted:
        require_same_model(job.model, trainer, start.checkpoint, accept_changes, terminal.note)
    introduce(job, trainer, start, terminal)
    handlers.enter_context(signals.handled(request))  # from here on there is something to save
    checkpointer = phases.train(job, trainer, start, request, terminal, observe)
    memory.release()
    witness, unsaved = checkpointer.check_last(job.plan.steps), None
    try:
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
    return trainer.verifier_room


def _conclude(
    job: Job, request: signals.StopRequest, device: torch.device, gpu_room: int | None, terminal: Terminal
) -> None:
    if has_passed := verdict.has_passed(job.run):
        terminal.say(f"Its export in {job.run.export} passed verification then. `truetune verify` checks it again.")
        verdict.note_lost_training(job.run.verification, terminal)  # its type may not be the one that `auto` chooses
        if (job.run.path / ANSWERS).exists() or not (job.run.path / REPORT).exists():  # else they were interrupted
            return

    def stop(received: signal.Signals) -> None:
        raise stopped(received.name, job.plan.steps)

    with signals.handled(stop):
        if request.name:
            stop(signal.Signals[request.name])
        memory.release()  # the stranger needs the room
        try:
            if not has_passed:
                verdict.verify(job.run, terminal, gpu_room=gpu_room)
            farewell.record_answers(job, device, terminal)
        finally:
            page.refresh(job.run, terminal.note)
