"""Building the trainer: from a job to loaded, sharded and checked models that are ready for the first step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from truetune.estimate import checks, devices, footprint
from truetune.estimate.flops import Flops
from truetune.estimate.sizing import Sizing
from truetune.estimate.step_flops import StepFlops
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward.compiled import Compiled
from truetune.model.loading.shared_tokens import shared_tokens
from truetune.monitor.terminal import Terminal
from truetune.objectives.choice import objective_of
from truetune.objectives.protocol import Objective
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.parallel.refusal import LayoutRefused
from truetune.parallel.teacher import ShardedTeacher
from truetune.recipe.schema import Recipe, updated
from truetune.stages.locator import errors_about
from truetune.standalone.precision import full_precision
from truetune.training import compiling, memory, memory_plan
from truetune.training.build_engine import build_engine, build_meta_models
from truetune.training.job import Job
from truetune.training.optimizer import adam
from truetune.training.prefetch import Prefetcher
from truetune.training.second_model import notes_about, second_layout, second_model_key


@dataclass(frozen=True)
class Trainer:
    """Everything that one rank needs to take training steps."""

    recipe: Recipe  # with every value resolved, the memory settings too
    engine: Engine
    objective: Objective
    compiled: Compiled | None
    optimizer: torch.optim.Optimizer
    reference_model: ReferenceModel  # an unsharded fp32 model that reads the live weights, for checks and the export
    prefetcher: Prefetcher
    flops: Flops
    step_flops: StepFlops  # with the teacher, and with any passes that the objective adds
    peak_tflops: float | None  # kept out of the recipe, which may be used again on another device
    adapter_config: Any  # peft's config, or None in a full fine-tune
    oom_recovery: memory_plan.OomRecovery
    planned: Mapping[str, int]  # the estimated bytes of this rank's memory, by what they are used for
    verifier_room: int | None  # the bytes of weights that the verifier may keep on a GPU


@full_precision()
def build_trainer(
    job: Job, mesh: Mesh, terminal: Terminal, use_reference: Callable[[Engine], None] | None = None
) -> Trainer:
    """Build, shard, load and check the model and any teacher, and create the optimizer. Every rank must call this.

    With `use_reference`, the model that objective.reference names is loaded first, passed to it, and freed.
    """
    spec = job.spec
    recipe = job.recipe
    note = terminal.note
    memory.expand_segments(mesh.device)
    memory.tune_for_loading(mesh.device)
    if mesh.size > 1:
        require_no_layerdrop(spec.info.config)

    # Build the model without weights, and choose the settings that depend on its size.
    model, meta_model, adapter_config = build_meta_models(spec, mesh.device, note)
    sizing = memory_plan.size_job(job, model)
    planner, memory_settings = memory_plan.choose(job, sizing, mesh, note)
    compiled = Compiled() if _should_try_compiling(recipe, sizing, mesh) else None

    if use_reference:
        use_reference(_build_second_engine(job, memory_settings, mesh, note))
        memory.release()
    engine, reference_model = build_engine(job, spec, model, meta_model, memory_settings, mesh, note, compiled)
    teacher = _build_teacher(job, engine, memory_settings, note) if recipe.objective.teacher else None
    may_offload = memory_settings.offload_optimizer or memory.can_recover(mesh)
    optimizer = adam(engine.parameters, recipe.optimizer, mesh, note, may_offload)
    oom_recovery = memory_plan.OomRecovery(planner, memory_settings, engine, optimizer, compiled, note)
    if compiled:
        batches = engine.batcher.rank_batches(job.data.train.select(job.sampler.samples(1))).batches
        with engine.sharded_model.without_encoder_cache():
            compiling.switch_on(compiled, engine, batches, spec.dtype, recipe.train.compile == "auto", note)

    # Record what was chosen.
    chosen = {"data.packing": engine.sharded_model.paths.packed, "train.compile": bool(compiled and compiled.is_on)}
    resolved = updated(recipe, memory_settings.as_keys() | chosen)
    planned = planner.footprint(memory_settings)
    return Trainer(
        recipe=resolved,
        engine=engine,
        objective=objective_of(recipe, job.reference_logprobs, teacher),
        compiled=compiled,
        optimizer=optimizer,
        reference_model=reference_model,
        prefetcher=Prefetcher(job.data.train, job.sampler, engine.batcher),
        flops=sizing.flops,
        step_flops=sizing.step_flops,
        peak_tflops=recipe.train.peak_tflops or devices.peak_of(mesh.device, recipe.model.precision),
        adapter_config=adapter_config,
        oom_recovery=oom_recovery,
        planned=planned,
        verifier_room=checks.verifier_room(sizing.memory_profile, planned) if mesh.device.type == "cuda" else None,
    )


def _build_second_engine(
    job: Job, memory_settings: footprint.MemorySettings, mesh: Mesh, note: Callable[[str], None]
) -> Engine:
    """Return the engine of the teacher or the reference. Every rank must call this.

    The model has no backward pass, so it recomputes nothing, and frees each block's gathered weights at once.
    """
    spec = job.second_model
    assert spec is not None
    key = second_model_key(job.recipe)
    note = notes_about(key, note)
    mesh = replace(mesh, layout=second_layout(mesh.layout, spec.base))  # no process group depends on `expert`
    memory_settings = replace(memory_settings, recompute=False, reshard=True)
    with errors_about(key):
        model, meta_model, _ = build_meta_models(spec, mesh.device, note)
        return build_engine(job, spec, model, meta_model, memory_settings, mesh, note)[0]


def _build_teacher(
    job: Job, student: Engine, memory_settings: footprint.MemorySettings, note: Callable[[str], None]
) -> ShardedTeacher:
    """Load the teacher on the student's ranks. Every rank must call this."""
    assert job.second_model is not None
    engine = _build_second_engine(job, memory_settings, student.mesh, note)
    tokens = shared_tokens(job.spec.info, job.second_model.info)
    return ShardedTeacher(engine, tokens, student.sharded_model.paths.vocabulary)


def require_no_layerdrop(config: Any) -> None:
    """Refuse a model that drops layers at random, which several ranks cannot train."""
    for key, value in config.get_text_config().to_dict().items():
        if "layerdrop" in key and "encoder" not in key and value:
            raise LayoutRefused(
                f"The model's config sets {key}, so ranks would skip different layers and wait for each other forever. "
                "Train on one rank, or set it to 0 in a copy of the model."
            )


def _should_try_compiling(recipe: Recipe, sizing: Sizing, mesh: Mesh) -> bool:
    if recipe.train.compile == "auto":
        return compiling.may_pay(sizing.run_flops, mesh)
    return recipe.train.compile
