"""What one rank does in a run: prepare the job, train, export and verify.

`run_rank` is the entry point. `truetune rehearse` calls two of its phases, `prepare` and `train`, directly.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from truetune import signals, waiting
from truetune.checkpoint import folder, owned
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.kept_export import keep_export
from truetune.checkpoint.quantising_cost import QuantisingCost
from truetune.checkpoint.run import BASE, DATA, FORMAT, METRICS, Run
from truetune.errors import BadInput, RunFailed, count
from truetune.files.durable import write_json
from truetune.monitor.preview import report_data_summary
from truetune.monitor.record import Record, recording
from truetune.monitor.report import page
from truetune.monitor.terminal import Terminal
from truetune.monitor.trackers.relay import tracking
from truetune.monitor.watchdog.ending import Diagnosed
from truetune.monitor.watchdog.stalls import watched_for_stalls
from truetune.monitor.watchdog.stragglers import stragglers
from truetune.monitor.watchdog.watchdog import watched
from truetune.parallel.mesh import Mesh, join, rank_device, world
from truetune.recipe.schema import Recipe
from truetune.recipe.training_settings import training_settings
from truetune.training import cpu_precision, disk, finish, fp16, loop, memory, reference_pass, summary
from truetune.training.auto_layout import on_chosen_layout
from truetune.training.best import resume_standing
from truetune.training.build import Trainer, build_trainer
from truetune.training.cadence import Cadence
from truetune.training.callbacks import Callbacks
from truetune.training.early_verifier import EarlyVerifier
from truetune.training.ending import Ending
from truetune.training.job import Job, prepare_job
from truetune.training.memory_plan import advise_on_oom
from truetune.training.optimizer import allocate_state
from truetune.training.quantising_cost import cost_of_quantising
from truetune.training.results import verify_and_report
from truetune.training.resume import Start, describe_finished, find_start
from truetune.training.rounded_start import require_earlier_training_kept
from truetune.training.saving import Checkpointer, require_same_model, restore, stopped_error
from truetune.training.task_scores import TaskScores
from truetune.training.validation import Validator
from truetune.verification import verifier_process

# Added to the collectives' timeout, so that the watchdog reports a hang first.
# That timeout is the last resort for a hang in native code, which can stop every rank's watchdog too.
_BACKSTOP_SECONDS = 600


@dataclass(frozen=True)
class Request:
    """What the caller asks of a run, beside its recipe."""

    accept_changes: bool = False
    callbacks: Callbacks = field(default_factory=Callbacks)
    stop: signals.StopRequest = field(default_factory=signals.StopRequest)


def run_rank(recipe: Recipe, accept_changes: bool = False, callbacks: Callbacks | None = None) -> Run:
    """Train, export and verify the recipe, resuming if its run folder has a checkpoint. Every rank must call this."""
    terminal = Terminal(quiet=world()[0] != 0)
    with watched_for_stalls(recipe.parallel.timeout_seconds), waiting.shown_by(terminal.waiting):
        return _run_rank(recipe, Request(accept_changes, callbacks or Callbacks()), terminal)


def _run_rank(recipe: Recipe, request: Request, terminal: Terminal) -> Run:
    device = rank_device()
    memory.tune_for_loading(device)
    job = prepare_job(recipe, device, terminal)
    gpu_room = None  # the bytes of weights that the verifier may keep on a GPU
    # The signal handlers are removed last, so that they stay in place while the watchdog diagnoses a failure.
    with ExitStack() as signal_handlers, verifier_process.kept_ahead() as verifiers, ExitStack() as stack:
        with join(recipe.parallel, device) as mesh:
            require_same_job(job, mesh)
            mesh.on_rank_zero(lambda: stack.enter_context(folder.locked(job.run, terminal.note)))
            start = find_start(job, mesh, request.accept_changes, terminal.note)
            if start is None:
                terminal.say(mesh.on_rank_zero(partial(describe_finished, job)))
                mesh.on_rank_zero(partial(_track_finished_run, job, stack, terminal))
            else:
                if request.accept_changes and not (recipe.output or start.checkpoint):
                    terminal.note(folder.NOTHING_TO_GO_ON_WITH)
                given = job.recipe if start.checkpoint else recipe  # a resumed run keeps what `auto` chose
                was_checked = start.checkpoint and start.checkpoint.manifest.loss_scale and not start.is_other_model
                if not was_checked:
                    job = fp16.checked_job(job, given, mesh, terminal)
                if start.checkpoint:
                    cpu_precision.note_if_emulated(job, recipe, mesh, terminal)
                else:
                    require_earlier_training_kept(job, recipe, mesh, terminal.note)
                    job = cpu_precision.faster_job(job, recipe, mesh, terminal)
                with_room = partial(_with_room_on_disk, start=start, mesh=mesh, terminal=terminal)
                with_room(job)
                # The trackers start later, but their place on the stack makes them close after the watchdog.
                trackers = stack.enter_context(ExitStack())
                record_ending = partial(page.record_ending, job.run, note=terminal.note)
                stack.enter_context(watched(job.run, mesh, recipe.parallel.timeout_seconds, record_ending))

                def work(job: Job, mesh: Mesh) -> int | None:
                    verifier = EarlyVerifier(job, mesh, verifiers)
                    followers = _trackers_and_report(job, start, verifier, terminal)
                    start_trackers = partial(trackers.enter_context, followers)
                    with summary.suggest_how_to_finish(job, mesh), advise_on_oom(job, mesh):
                        return _train_and_export(
                            job, mesh, start, request, signal_handlers, start_trackers, verifier, terminal
                        )

                on_layout = partial(on_chosen_layout, work, mesh=mesh, terminal=terminal)
                job, gpu_room = fp16.with_fp32_fallback(on_layout, job, given, with_room, mesh, terminal)
        # The other ranks are done. Rank 0 verifies alone, and still holds the run folder's lock.
        if mesh.is_rank_zero:
            mesh.activity.enter("verifying")
            with summary.suggest_how_to_finish(job, mesh):
                scoring_error = verify_and_report(job, request.callbacks, request.stop, device, gpu_room, terminal)
    if mesh.is_rank_zero:
        summary.print_next_steps(job, terminal)
        if scoring_error:
            raise scoring_error
    return job.run


def _with_room_on_disk(job: Job, start: Start, mesh: Mesh, terminal: Terminal) -> Job:
    """Return the job, or raise if the disk has no room for what it will write. Every rank must call this."""
    mesh.on_rank_zero(partial(disk.require_room, job, start.done, mesh, terminal.note))
    return job


def _train_and_export(
    job: Job,
    mesh: Mesh,
    start: Start,
    request: Request,
    signal_handlers: ExitStack,
    start_trackers: Callable[[], Record],
    verifier: EarlyVerifier,
    terminal: Terminal,
) -> int | None:
    """Train and export, and return the bytes of weights that the verifier may keep on a GPU.

    Every rank must call this.
    """
    scores = TaskScores.of(job, mesh, request.callbacks, terminal)
    cadence = Cadence.of(job, scores.tokens) if scores else Cadence.of(job)
    trainer = prepare(replace(job, reuses_checks=True), mesh, start, terminal)
    if start.checkpoint and not start.accepted:  # changes that --accept-changes allowed may alter the outputs
        require_same_model(job.spec, trainer, start.checkpoint, request.accept_changes, terminal.note)
    if scores:
        scores.prepare(trainer)
    summary.print_run_summary(job, trainer, start, terminal, cadence)
    # From here on, a signal saves a checkpoint before it stops the run.
    signal_handlers.enter_context(signals.handled(request.stop))
    validator = Validator(job, trainer, cadence, scores)
    step, checkpointer = train(job, trainer, start, validator, request, terminal, start_trackers)
    memory.release()
    verifier.start()

    last = finish.Exported(step, checkpointer.record_last_outputs(step), validator.standing)
    save_error = None
    try:
        checkpointer.saver.wait()
    except RunFailed as error:
        if not checkpointer.saver.has_failed:
            raise
        save_error = error
        terminal.note(f"{error} The export is much smaller, so it is tried all the same.")
    if not save_error:
        signal_name = mesh.first_error(request.stop.name)  # a stop signal that any rank has received
        if signal_name:
            raise stopped_error(signal_name, step)

    trainer.optimizer.state.clear()  # frees memory for the export
    exported = finish.choose_export(job, trainer, last, checkpointer, request.accept_changes, terminal)
    finish.export_and_record(job, trainer, exported, terminal)
    if save_error:
        raise RunFailed(f"{save_error} The export is written. Run the same command to verify it.")
    return trainer.verifier_room


def prepare(job: Job, mesh: Mesh, start: Start, terminal: Terminal) -> Trainer:
    """Build the trainer, and restore it from the checkpoint if the run resumes. Every rank must call this."""
    mesh.activity.enter("loading", 0)
    missing = reference_pass.load_stored(job, mesh, start.done, terminal.note)
    compute_missing = partial(reference_pass.compute_missing, job, missing, terminal=terminal)
    names_reference = job.recipe.objective.reference is not None
    trainer = build_trainer(job, mesh, terminal, compute_missing if names_reference and missing.total else None)
    memory.tune_for_steps(mesh.device, trainer.recipe, bool(job.spec.four_bit_names))
    if not names_reference:  # until a checkpoint is restored, the live model is the one that training starts from
        compute_missing(trainer.engine)
    if start.checkpoint:
        restore(job.spec, trainer, start.checkpoint)
        mesh.barrier()
    else:  # allocated now, so that the first step needs as much memory as every later one
        allocate_state(trainer.optimizer, 0)
    return trainer


def train(
    job: Job,
    trainer: Trainer,
    start: Start,
    validator: Validator,
    request: Request,
    terminal: Terminal,
    start_trackers: Callable[[], Record] | None = None,
    saves_last: bool = True,
) -> tuple[int, Checkpointer]:
    """Set up the run folder, take every step that is left, and return the last one. Every rank must call this.

    With `saves_last`, the last step is saved without recorded outputs, which `record_last_outputs` adds later.
    Rank 0 calls `start_trackers` once the folder is set up, and passes each line of metrics to the function it returns.
    """
    mesh = trainer.engine.mesh
    checkpointer = Checkpointer(job, trainer, start, validator, request.stop, terminal, saves_last)
    ending = Ending(job, mesh, start, validator, request.callbacks.on_step, terminal)
    cost = cost_of_quantising(job, trainer, start, terminal)
    mesh.on_rank_zero(lambda: _set_up_run_folder(job, trainer, start, cost, terminal))
    track = _start_trackers_on_rank_zero(start_trackers, mesh)
    # Some adapters need their own copy of the base model, in the run folder's `base/`.
    is_base_stale = job.recipe.model.init == "pretrained" and (start.accepted or not (job.run.path / BASE).is_dir())
    if job.spec.has_own_base and (is_base_stale or not start.checkpoint):
        finish.write_base(job, trainer, terminal)
    mesh.on_rank_zero(lambda: finish.keep_initial_adapter(job, terminal))

    metrics_path = job.run.path / METRICS if mesh.is_rank_zero else None
    try:
        with (
            advise_on_oom(job, mesh, trainer.oom_recovery),
            recording(metrics_path, terminal, start.done, job.sampler.steps, track) as record,
            stragglers(mesh, terminal.note) as check_stragglers,
            mesh.with_timeout(2 * job.recipe.parallel.timeout_seconds + _BACKSTOP_SECONDS),
        ):
            resume_standing(job, trainer, start, validator, terminal.note)
            step = loop.train(job, trainer, start, record, validator, checkpointer, ending, check_stragglers)
    except Exception:
        checkpointer.saver.join()  # so that a save in progress is not lost
        raise
    finally:
        memory.end_steps()
    mesh.activity.enter("saving")
    return step, checkpointer


def require_same_job(job: Job, mesh: Mesh) -> None:
    """Raise unless all ranks read the same recipe, model and data. Every rank must call this.

    They can differ, since each node reads its own copies.
    """
    settings = {key: value for key, value in training_settings(job.recipe).items() if key != "data.date"}
    by_rank = mesh.all_gather_object((settings, job.identity))
    first_settings, first_identity = by_rank[0]
    for rank, (rank_settings, identity) in enumerate(by_rank):
        if rank_settings != first_settings or identity.changes_since(first_identity):
            raise BadInput(f"Rank {rank} read another recipe, model or data than rank 0. All nodes need the same.")


def _start_trackers_on_rank_zero(start_trackers: Callable[[], Record] | None, mesh: Mesh) -> Record:
    """Return the function that sends a line of metrics to the trackers. On other ranks than 0 it does nothing.

    Every rank must call this. If a tracker cannot start, every rank raises.
    """
    started: list[Record] = []  # `on_rank_zero` would try to send a returned function to the other ranks
    if start_trackers:
        mesh.on_rank_zero(lambda: started.append(start_trackers()))
    if started:
        return started[0]
    return lambda _: None


def _set_up_run_folder(
    job: Job, trainer: Trainer, start: Start, cost: QuantisingCost | None, terminal: Terminal
) -> None:
    """Write run.json, recipe.yaml and data.json, and remove what the folder has from steps after `start.done`."""
    earlier = RunInfo.of(job.run)
    accepted = []
    if earlier:
        accepted = [entry for entry in earlier.accepted if entry["step"] < start.done]
    if start.accepted:
        accepted.append({"step": start.done, "changes": start.accepted})
    run_info = RunInfo(
        recipe=trainer.recipe,
        identity=job.identity,
        steps=job.sampler.steps,
        finished=False,
        accepted=accepted,
        asked_warmup=job.asked_warmup,
        predates_own_balance=job.predates_own_balance,
        quantising_cost=cost,
        tokens=job.spec.info.tokens,
        working_directory=str(Path.cwd()),
        early_end=start.early_end,
    )
    if start.is_other_model:
        keep_export(job.run, terminal.note)
    folder.begin(job.run, run_info, start.done, terminal.note)
    if not job.spec.has_own_base:
        owned.remove_folder(job.run, BASE, terminal.note)  # an earlier recipe may have written one
    data_summary = {"format": FORMAT, **job.data.as_json(), **report_data_summary(job.data, job.spec.info.tokenizer)}
    write_json(job.run.path / DATA, data_summary)
    if earlier:
        lost_steps = start.done - sum("loss" in line for line in job.run.metrics)
        if lost_steps:
            terminal.note(f"{METRICS} has lost the lines of {count(lost_steps, 'earlier step')}.")


def _track_finished_run(job: Job, stack: ExitStack, terminal: Terminal) -> None:
    """Send a finished run's metrics to any tracker that has been added to the recipe since."""
    stack.enter_context(tracking(job.run, job.recipe, job.sampler.steps, [], terminal.note))


@contextmanager
def _trackers_and_report(job: Job, start: Start, verifier: EarlyVerifier, terminal: Terminal) -> Iterator[Record]:
    """Yield a function that sends a line of metrics to the trackers and `verifier`, and refreshes the HTML report.

    Refreshing it during training means that a killed run leaves a recent report.
    An older report could still show the verdict on an earlier export.
    """
    refresh = page.refreshing(job.run, terminal.note)
    try:
        with tracking(job.run, job.recipe, start.done, start.accepted, terminal.note) as track:

            def record(line: dict[str, Any]) -> None:
                track(line)
                refresh()
                verifier.after_step(line)

            yield record
    except Diagnosed:  # the rank that made the diagnosis reports it, since this rank may be the one that hangs
        raise
    except BaseException as error:
        page.record_ending(job.run, error, terminal.note)
        raise
