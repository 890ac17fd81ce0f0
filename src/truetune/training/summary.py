"""What a run tells the user before its first step, after its verdict, and when it fails at the end."""

import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from truetune.checkpoint import manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.run import ANSWERS, FORMAT, PROBES, RECIPE, REPORT
from truetune.errors import BadInput, RunFailed, TruetuneError, count, join_names
from truetune.estimate.footprint import MemorySettings
from truetune.export.trained import adapter_base
from truetune.export.usage import Usage
from truetune.files.durable import write_json
from truetune.generation.answers import Models, before_and_after
from truetune.model import vision
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.loading import audit, fp32
from truetune.monitor.preview import summary
from truetune.monitor.terminal import Terminal
from truetune.parallel import gpus
from truetune.parallel.mesh import Mesh
from truetune.private import recorder
from truetune.recipe.schema import exports_an_adapter, flatten
from truetune.training import finish, memory
from truetune.training.build import Trainer
from truetune.training.job import Job
from truetune.training.resume import Start


def introduce(job: Job, trainer: Trainer, start: Start, terminal: Terminal) -> None:
    recipe, mesh, data, layers = trainer.recipe, trainer.engine.mesh, job.data, job.model.trainable.layers
    trained = sum(
        parameter.numel() for parameter in trainer.reference_model.model.parameters() if parameter.requires_grad
    )
    method = f"LoRA of rank {recipe.lora.rank} on {count(len(layers), 'layer')}" if recipe.lora else "in full"
    if job.model.info.vision_processor:
        parts = ", ".join(f"{part} {getattr(recipe.vision, part)}" for part in vision.PARTS)
        method = f"{method} ({parts})" if recipe.lora else parts
    if recipe.lora and not exports_an_adapter(recipe):
        terminal.note("A part is trained in full, so the export is a whole model, with the adapters merged into it.")
    held_out = f"; {len(data.validation):,} more for validation" if data.validation else ""
    model, is_random = job.model, recipe.model.init == "random"
    packed = None if is_random else model.info.source.quantisation()
    layout = f"; {mesh.layout}" * mesh.layout.splits_the_model
    decoded = f", dequantised from {packed.method}" if packed else ""
    kept = f"fp32   {count(len(model.fp32), 'tensor')}, never rounded: {fp32.summary(model.fp32)}\n" * bool(model.fp32)
    terminal.say(
        f"Model  {recipe.model.name}{decoded}, {method}: {trained:,} parameters to train\n"
        f"Audit  {audit.sources(model.base, model.weights, is_random)}\n{kept}"
        f"Data   {summary(data.train)}{held_out}\n"
        f"Plan   {count(job.plan.steps, 'step')} in {recipe.model.precision} on {count(mesh.size, 'rank')} "
        f"({mesh.device.type}{layout}), into {recipe.output}"
    )
    if mesh.device.type == "cuda":
        terminal.say(f"GPU    {_gpu_line(trainer)}")
    elif reason := gpus.why_unused():
        terminal.note(reason)
    if trainer.flops.doubts:
        terminal.note(f"FLOPs are an estimate: there is no formula for {join_names(trainer.flops.doubts, 3)}.")
    if start.checkpoint:
        terminal.say(f"Resuming after step {start.done}, from {start.checkpoint.path}")
        if (ranks := start.checkpoint.manifest.ranks) != mesh.size:
            terminal.note(
                f"It was saved on {count(ranks, 'rank')}. The samples stay the same, and the result agrees to rounding "
                "unless there is dropout, whose draws depend on the layout."
            )


def _gpu_line(trainer: Trainer) -> str:
    """Name the card, the planned memory, and the settings that decide the speed."""
    train, kernel = trainer.recipe.train, trainer.engine.sharded_model.paths.kernel
    settings = [f"micro-batches of up to {train.micro_batch_tokens:,} tokens"]
    if isinstance(kernel, Kernels):
        settings += sorted(kernel.names)
    if train.activation_checkpointing:
        settings.append("activation checkpointing")
    if train.compile:
        settings.append("compiled")
    name, planned = torch.cuda.get_device_name(trainer.engine.mesh.device), sum(trainer.planned.values())
    return f"{name}, {planned / 1e9:.3g} GB planned: {', '.join(settings)}"


def record_answers(job: Job, device: torch.device, terminal: Terminal) -> None:
    recipe, model, validation = job.recipe, job.model, job.data.validation
    if validation and recipe.report.answers:
        terminal.say("Answering a few validation prompts, for the report")
    base = finish.plain_base(job) if finish.plain_base(job).is_dir() else None
    models = Models(job.run.export, base, model.base.num_parameters(), bool(model.info.code), model.info.tokenizer)
    with torch.random.fork_rng([]):  # a caller's own draws go on as they would
        answers = before_and_after(models, validation, recipe.report.answers, device)
    memory.release()
    with suppress(RunFailed):  # the report will fail to be written too, and say why
        write_json(job.run.path / ANSWERS, {"format": FORMAT, **answers})


def say_how_to_go_on(job: Job, terminal: Terminal) -> None:
    base = adapter_base(job.run, job.model) if exports_an_adapter(job.recipe) else None
    usage = Usage.of(job.model, job.files, base)
    if (job.run.path / REPORT).exists():
        terminal.say(f"\nReport {job.run.path / REPORT}")
    terminal.say(f"Try    truetune chat {shlex.quote(str(job.recipe.output))}\nModel  {job.run.export}\n")
    terminal.say("\n".join(f"    {line}" for line in usage.lines(str(job.run.export))))


@contextmanager
def naming_the_command(job: Job, mesh: Mesh) -> Iterator[None]:
    """Add that to any failure, once the checkpoint of the last step exists."""
    run, steps = job.run, job.plan.steps
    try:
        yield
    except Exception as error:
        # A verdict, a stop and a diagnosis are complete as they are, and a peer's failure is the peer's to tell.
        is_told = isinstance(error, TruetuneError) and type(error) not in (RunFailed, BadInput)
        if is_told or recorder.is_from_peer(error) or steps not in manifest.saved_steps(run):
            raise
        cause = str(error) if isinstance(error, TruetuneError) else traceback.format_exc().rstrip()
        saved = f"The training is saved in {manifest.place(run, steps)}."
        kind = BadInput if isinstance(error, BadInput) else RunFailed
        raise kind(f"{cause}\n{saved} {_how_to_finish(job, mesh)}") from error


def _how_to_finish(job: Job, mesh: Mesh) -> str:
    run = job.run
    run_info, folder = RunInfo.of(run), shlex.quote(str(run.path))
    if run_info and run_info.finished and (run.path / PROBES).is_dir():
        return f"The export is written. To finish the job, run:\n  truetune verify {folder}"
    command = ["truetune", "train", str(run.path / RECIPE)]
    if mesh.device.type == "cuda":  # the stored recipe has the first choices, which may have been too large
        given = dict(flatten(job.recipe))
        command += [f"--{key}=auto" for key in MemorySettings.KEYS if given[key] == "auto"]
    where = f" on {mesh.size} ranks, as before" if mesh.size > 1 else ""
    lines = [f"To finish the job, run this{where}:", f"  {shlex.join(command)}"]
    if manifest.read(run, job.plan.steps).is_checked:
        out = shlex.quote(f"{run.path}-export")
        lines += ["Or export it in one process, a layer at a time:", f"  truetune export {folder} --out {out}"]
    return "\n".join(lines)
