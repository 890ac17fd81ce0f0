"""One rank's part in a run, from the recipe to the verdict, in phases that a rehearsal shares."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from truetune import signals
from truetune.checkpoint import folder, owned
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.run import ANSWERS, BASE, DATA, FORMAT, METRICS, REPORT, Run
from truetune.errors import BadInput, RunFailed, count
from truetune.export import verdict
from truetune.files.durable import write_json
from truetune.monitor.preview import for_the_report
from truetune.monitor.record import Record, recording
from truetune.monitor.report import page
from truetune.monitor.terminal import Terminal
from truetune.monitor.trackers.relay import tracking
from truetune.monitor.watchdog.ending import Diagnosed
from truetune.monitor.watchdog.stragglers import stragglers
from truetune.monitor.watchdog.watchdog import watched
from truetune.parallel.mesh import Mesh, join, own_device, world
from truetune.recipe.schema import Recipe
from truetune.recipe.training_settings import training_settings
from truetune.training import disk, finish, loop, memory, summary
from truetune.training.build import Trainer, build_trainer
from truetune.training.job import Job, prepare_job
from truetune.training.optimizer import allocate_state
from truetune.training.resume import Start, find_start
from truetune.training.saving import Checkpointer, require_same_model, restore, stopped
from truetune.training.summary import introduce

_BACKSTOP_SECONDS = 600  # for a hang in native code that stops the watchdog of every rank as well


def prepare(job: Job, mesh: Mesh, start: Start, terminal: Terminal) -> Trainer:
    """The model and the optimizer as they were at the start."""
    mesh.activity.enter("loading", 0)
    trainer = build_trainer(job, mesh, terminal)
    memory.tune_for_steps(mesh.device, trainer.recipe.train)
    if start.checkpoint:
        restore(job.model, trainer, start.checkpoint)
        mesh.barrier()
    else:  # so that the first step needs the memory of all others
        allocate_state(trainer.optimizer, 0)
    return trainer


def train(
    job: Job,
    trainer: Trainer,
    start: Start,
    request: signals.StopRequest,
    terminal: Terminal,
    observe: Callable[[], Record] | None = None,
    saves_last: bool = True,
) -> Checkpointer:
    """Take every step that is left. With `saves_last`, the last is saved unchecked, and `check_last` comes next.

    The leader calls `observe` once the folder is the run's.
    """
    mesh, checkpointer = trainer.engine.mesh, Checkpointer(job, trainer, request, terminal, saves_last)
    mesh.on_rank_zero(lambda: _begin(job, trainer, start, terminal))
    track = _observe_on_rank_zero(observe, mesh)
    is_stale = job.recipe.model.init == "pretrained" and (start.accepted or not (job.run.path / BASE).is_dir())
    if job.model.has_own_base and (is_stale or not start.checkpoint):
        finish.write_base(job, trainer, terminal)
    try:
        with (
            memory.naming_the_cure(trainer.recipe, mesh.rank, job.data.longest),
            recording(
                job.run.path / METRICS if mesh.is_rank_zero else None, terminal, start.done, job.plan.steps, track
            ) as record,
            stragglers(mesh, terminal.note) as compare,
            mesh.limited(2 * job.recipe.parallel.timeout_seconds + _BACKSTOP_SECONDS),
        ):
            loop.train(job, trainer, start.done, record, checkpointer, compare)
    except Exception:
        checkpointer.saver.settle()
        raise
    mesh.activity.enter("saving")
    return checkpointer


def require_one_job(job: Job, mesh: Mesh) -> None:
    """Nodes read their own copies of the recipe and the data."""
    settings = {key: value for key, value in training_settings(job.recipe).items() if key != "data.date"}
    views = mesh.all_gather_object((settings, job.identity))
    for rank, (others, identity) in enumerate(views):
        if others != views[0][0] or identity.changes_since(views[0][1]):
            raise BadInput(f"Rank {rank} read another recipe, model or data than rank 0. All nodes need the same.")


def _observe_on_rank_zero(observe: Callable[[], Record] | None, mesh: Mesh) -> Record:
    """Return what takes this rank's lines of metrics. If a tracker cannot start, every rank raises."""
    records: list[Record] = []
    if observe:
        mesh.on_rank_zero(lambda: records.append(observe()))
    return records[0] if records else lambda _: None


def _begin(job: Job, trainer: Trainer, start: Start, terminal: Terminal) -> None:
    earlier = RunInfo.of(job.run)
    accepted = [entry for entry in earlier.accepted if entry["step"] < start.done] if earlier else []
    accepted += [{"step": start.done, "changes": start.accepted}] * bool(start.accepted)
    run_info = RunInfo(
        trainer.recipe, job.identity, job.plan.steps, False, accepted, job.asked_warmup, job.predates_own_balance
    )
    folder.begin(job.run, run_info, start.done, terminal.note)
    if not job.model.has_own_base:
        owned.remove_folder(job.run, BASE, terminal.note)  # of an earlier recipe
    write_json(
        job.run.path / DATA,
        {"format": FORMAT, **job.data.as_json(), **for_the_report(job.data, job.model.info.tokenizer)},
    )
    if earlier and (lost := start.done - sum("loss" in line for line in job.run.metrics)):
        terminal.note(f"{METRICS} has lost the lines of {count(lost, 'earlier step')}.")


def run_rank(recipe: Recipe, accept_changes: bool = False) -> Run:
    terminal, request = Terminal(quiet=world()[0] != 0), signals.StopRequest()
    device = own_device()
    memory.tune_for_loading(device)
    job = prepare_job(recipe, device, terminal)
    gpu_room = None
    with ExitStack() as handlers, ExitStack() as stack:  # the handlers stay while a failure is diagnosed
        with join(recipe.parallel, device) as mesh:
            require_one_job(job, mesh)
            mesh.on_rank_zero(lambda: stack.enter_context(folder.locked(job.run, terminal.note)))
            if start := find_start(job, mesh, accept_changes, terminal.note):
                mesh.on_rank_zero(partial(disk.require_room, job, start.done, mesh, terminal.note))
                observers = stack.enter_context(ExitStack())  # they end after a failure has been diagnosed
                observe = partial(observers.enter_context, _observed(job, start, terminal))
                publish = partial(page.record_ending, job.run, note=terminal.note)
                stack.enter_context(watched(job.run, mesh, recipe.parallel.timeout_seconds, publish))
                with (
                    summary.naming_the_command(job, mesh),
                    memory.naming_the_cure(recipe, mesh.rank, job.data.longest),
                ):
                    gpu_room = _run(job, mesh, start, accept_changes, request, handlers, observe, terminal)
            else:
                terminal.say(f"{job.recipe.output} has finished training already. To go on, raise train.steps.")
                mesh.on_rank_zero(partial(_track_finished_run, job, stack, terminal))
        if mesh.is_rank_zero:
            mesh.activity.enter("verifying")
            with summary.naming_the_command(job, mesh):
                _conclude(job, request, device, gpu_room, terminal)
    if mesh.is_rank_zero:
        summary.say_how_to_go_on(job, terminal)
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
    trainer = prepare(job, mesh, start, terminal)
    if start.checkpoint and not start.accepted:
        require_same_model(job.model, trainer, start.checkpoint, accept_changes, terminal.note)
    introduce(job, trainer, start, terminal)
    handlers.enter_context(signals.handled(request))  # from here on there is something to save
    checkpointer = train(job, trainer, start, request, terminal, observe)
    memory.release()
    recorded, unsaved = checkpointer.check_last(job.plan.steps), None
    try:
        checkpointer.saver.wait()
    except RunFailed as error:
        if not checkpointer.saver.has_failed:
            raise
        unsaved = error
        terminal.note(f"{error} The export is much smaller, so it is tried all the same.")
    if not unsaved and (name := mesh.first_error(request.name)):
        raise stopped(name, job.plan.steps)
    trainer.optimizer.state.clear()
    finish.export_and_record(job, trainer, recorded, terminal)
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
            summary.record_answers(job, device, terminal)
        finally:
            page.refresh(job.run, terminal.note)
