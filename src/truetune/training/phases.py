"""The phases that a run and a rehearsal have in common. Every rank calls each."""

from collections.abc import Callable

from truetune.checkpoint import folder, owned
from truetune.checkpoint.folder import Marker
from truetune.checkpoint.run import BASE, DATA, FORMAT, METRICS
from truetune.errors import BadInput, count
from truetune.files.durable import write_json
from truetune.observe.preview import for_the_report
from truetune.observe.record import Record, recording
from truetune.observe.terminal import Terminal
from truetune.observe.watch.stragglers import stragglers
from truetune.parallel.mesh import Mesh
from truetune.recipe.maths import maths
from truetune.training import finish, loop, memory, signals
from truetune.training.assemble import Trainer, assemble
from truetune.training.job import Job
from truetune.training.optimizer import allocate_state
from truetune.training.resume import Start
from truetune.training.saving import Checkpointer
from truetune.training.state import restore

_BACKSTOP_SECONDS = 600  # for a hang in native code that stops the watchdog of every rank as well


def prepare(job: Job, mesh: Mesh, start: Start, terminal: Terminal) -> Trainer:
    """The model and the optimizer as they were at the start."""
    mesh.activity.enter("loading", 0)
    trainer = assemble(job, mesh, terminal)
    memory.tune_for_steps(mesh.device, trainer.recipe.train)
    if start.checkpoint:
        restore(job.model, trainer, start.checkpoint)
        mesh.wait()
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
    mesh.on_leader(lambda: _begin(job, trainer, start, terminal))
    track = _observe_on_leader(observe, mesh)
    is_stale = job.recipe.model.init == "pretrained" and (start.accepted or not (job.run.path / BASE).is_dir())
    if job.model.has_own_base and (is_stale or not start.checkpoint):
        finish.write_base(job, trainer, terminal)
    try:
        with (
            memory.naming_the_cure(trainer.recipe, mesh.rank, job.data.longest),
            recording(
                job.run.path / METRICS if mesh.is_leader else None, terminal, start.done, job.plan.steps, track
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
    settings = {key: value for key, value in maths(job.recipe).items() if key != "data.date"}
    views = mesh.collect((settings, job.identity))
    for rank, (others, identity) in enumerate(views):
        if others != views[0][0] or identity.changes_since(views[0][1]):
            raise BadInput(f"Rank {rank} read another recipe, model or data than rank 0. All nodes need the same.")


def _observe_on_leader(observe: Callable[[], Record] | None, mesh: Mesh) -> Record:
    """Return what takes this rank's lines of metrics. If a tracker cannot start, every rank raises."""
    records: list[Record] = []
    if observe:
        mesh.on_leader(lambda: records.append(observe()))
    return records[0] if records else lambda _: None


def _begin(job: Job, trainer: Trainer, start: Start, terminal: Terminal) -> None:
    earlier = Marker.of(job.run)
    accepted = [entry for entry in earlier.accepted if entry["step"] < start.done] if earlier else []
    accepted += [{"step": start.done, "changes": start.accepted}] * bool(start.accepted)
    marker = Marker(
        trainer.recipe, job.identity, job.plan.steps, False, accepted, job.asked_warmup, job.predates_own_balance
    )
    folder.begin(job.run, marker, start.done, terminal.note)
    if not job.model.has_own_base:
        owned.remove_folder(job.run, BASE, terminal.note)  # of an earlier recipe
    write_json(
        job.run.path / DATA,
        {"format": FORMAT, **job.data.as_json(), **for_the_report(job.data, job.model.described.tokenizer)},
    )
    if earlier and (lost := start.done - sum("loss" in line for line in job.run.metrics)):
        terminal.note(f"{METRICS} has lost the lines of {count(lost, 'earlier step')}.")
