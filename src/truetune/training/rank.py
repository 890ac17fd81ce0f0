"""One rank's part in a run, from the recipe to the verdict."""

import gc
import zlib
from contextlib import ExitStack

import torch

from truetune.checkpoint import folder
from truetune.checkpoint.run import DATA, FORMAT, METRICS, VERIFICATION, Run, write_json
from truetune.errors import BadInput, RunFailed, count
from truetune.observe.preview import summary
from truetune.observe.record import recording
from truetune.observe.terminal import Terminal
from truetune.parallel.mesh import Mesh, check_layout, join, own_device, world
from truetune.recipe.maths import maths
from truetune.recipe.schema import Recipe
from truetune.training import loop, memory
from truetune.training.assemble import Trainer, assemble
from truetune.training.finish import export_and_record
from truetune.training.job import Job, plan_job
from truetune.verification import verdict


def run_rank(recipe: Recipe) -> Run:
    rank, ranks = world()
    terminal = Terminal(quiet=rank != 0)
    check_layout(recipe.parallel, ranks)
    device = own_device()
    job = plan_job(recipe, device, terminal)
    with ExitStack() as lock:
        with join(recipe.parallel, device) as mesh:
            _require_one_job(job, mesh)
            if mesh.on_leader(lambda: _claim(job, lock, terminal)):
                _train(job, mesh, terminal)
        if not mesh.is_leader:
            return job.run
        if (job.run.path / VERIFICATION).exists():
            verdict.announce(job.run.verification, job.run.export, terminal)
        else:
            gc.collect()  # the stranger needs the room
            torch.cuda.empty_cache()
            verdict.verify(job.run, terminal)
    return job.run


def _require_one_job(job: Job, mesh: Mesh) -> None:
    """Nodes read their own copies of the recipe and the data."""
    settings = {key: value for key, value in maths(job.recipe).items() if key != "data.date"}
    views = mesh.collect((settings, job.identity, zlib.crc32(job.data.train.index.tobytes())))
    if others := [rank for rank, view in enumerate(views) if view != views[0]]:
        raise BadInput(f"Rank {others[0]} read another recipe, model or data than rank 0. All nodes need the same.")


def _claim(job: Job, lock: ExitStack, terminal: Terminal) -> bool:
    """Take the run folder. Returns whether there is training left to do."""
    run = job.run
    lock.enter_context(folder.locked(run))
    if run.export.is_dir():
        folder.require_same(run, job.recipe, job.identity)
        terminal.say(f"{job.recipe.output} has finished training already. To train again, name another output.")
        return False
    if (run.path / METRICS).exists():
        terminal.note(f"{job.recipe.output} holds a run without an export. Training starts again from step 1.")
    return True


def _train(job: Job, mesh: Mesh, terminal: Terminal) -> None:
    if mesh.device.type == "cpu":
        memory.keep_freed_memory()
    try:
        trainer = assemble(job, mesh, terminal)
        _introduce(job, trainer, terminal)
        mesh.on_leader(lambda: _begin(job, trainer))
        with recording(job.run.path / METRICS if mesh.is_leader else None, terminal, job.plan.steps) as record:
            loop.train(job, trainer, record)
        trainer.optimizer.state.clear()
        export_and_record(job, trainer, terminal)
    except torch.OutOfMemoryError as error:
        raise RunFailed(
            f"Rank {mesh.rank} ran out of memory. Lower train.micro_batch_tokens, set train.activation_checkpointing "
            f"to true, use LoRA, or add ranks. {error}"
        ) from None


def _begin(job: Job, trainer: Trainer) -> None:
    (job.run.path / VERIFICATION).unlink(missing_ok=True)  # of an export that has been removed
    folder.begin(job.run, trainer.recipe, job.identity)
    write_json(job.run.path / DATA, {"format": FORMAT, **job.data.as_json()})


def _introduce(job: Job, trainer: Trainer, terminal: Terminal) -> None:
    recipe, mesh, data = trainer.recipe, trainer.engine.mesh, job.data
    trained = sum(parameter.numel() for parameter in trainer.engine.parameters)
    method = f"LoRA of rank {recipe.lora.rank} on {count(len(job.lora_layers), 'layer')}" if recipe.lora else "in full"
    held_out = f"; {len(data.validation):,} more for validation" if data.validation else ""
    terminal.say(
        f"Model  {recipe.model.name}, {method}: {trained:,} parameters to train\n"
        f"Data   {summary(data.train)}{held_out}\n"
        f"Plan   {count(job.plan.steps, 'step')} in {recipe.model.precision} on {count(mesh.size, 'rank')} "
        f"({mesh.device.type}), into {recipe.output}"
    )
