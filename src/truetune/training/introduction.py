"""What a run says of itself before its first step."""

import torch

from truetune.errors import count, some
from truetune.model import audit, fp32, vision
from truetune.model.kernels.choice import Kernels
from truetune.observe.preview import summary
from truetune.observe.terminal import Terminal
from truetune.parallel import gpus
from truetune.recipe.schema import exports_an_adapter
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.training.resume import Start


def introduce(job: Job, trainer: Trainer, start: Start, terminal: Terminal) -> None:
    recipe, mesh, data, layers = trainer.recipe, trainer.engine.mesh, job.data, job.model.learning.layers
    trained = sum(parameter.numel() for parameter in trainer.mirror.model.parameters() if parameter.requires_grad)
    method = f"LoRA of rank {recipe.lora.rank} on {count(len(layers), 'layer')}" if recipe.lora else "in full"
    if job.model.described.sight:
        parts = ", ".join(f"{part} {getattr(recipe.vision, part)}" for part in vision.PARTS)
        method = f"{method} ({parts})" if recipe.lora else parts
    if recipe.lora and not exports_an_adapter(recipe):
        terminal.note("A part is trained in full, so the export is a whole model, with the adapters merged into it.")
    held_out = f"; {len(data.validation):,} more for validation" if data.validation else ""
    model, is_random = job.model, recipe.model.init == "random"
    packed = None if is_random else model.described.source.quantisation()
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
        terminal.note(f"FLOPs are an estimate: there is no formula for {some(trainer.flops.doubts, 3)}.")
    if start.checkpoint:
        terminal.say(f"Resuming after step {start.done}, from {start.checkpoint.path}")
        if (ranks := start.checkpoint.manifest.ranks) != mesh.size:
            terminal.note(
                f"It was saved on {count(ranks, 'rank')}. The samples stay the same, and the result agrees to rounding "
                "unless there is dropout, whose draws depend on the layout."
            )


def _gpu_line(trainer: Trainer) -> str:
    """Name the card, the planned memory, and the settings that decide the speed."""
    train, kernel = trainer.recipe.train, trainer.engine.objective.paths.kernel
    settings = [f"micro-batches of up to {train.micro_batch_tokens:,} tokens"]
    if isinstance(kernel, Kernels):
        settings += sorted(kernel.names)
    if train.activation_checkpointing:
        settings.append("activation checkpointing")
    if train.compile:
        settings.append("compiled")
    name, planned = torch.cuda.get_device_name(trainer.engine.mesh.device), sum(trainer.planned.values())
    return f"{name}, {planned / 1e9:.3g} GB planned: {', '.join(settings)}"
