"""From a job to a model that is ready for its first step. The order of the stages matters, so it is in one place."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from truetune.data.samples import Sample, Samples
from truetune.errors import BadInput, RunFailed, join_names, one_line
from truetune.estimate import devices, footprint
from truetune.estimate.flops import Flops
from truetune.estimate.sizing import Sizing
from truetune.model.checks.block_usage import blocks_that_text_skips
from truetune.model.checks.fast_paths import SHARING_IS_OFF, FastPathChecks, MaxLengths
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.checks.stand_in import stand_in_values
from truetune.model.forward import attention
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.fused import fusion
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.forward.mixed import MixedTypes
from truetune.model.loading import audit, load
from truetune.model.spec import ModelSpec
from truetune.model.structure import Model
from truetune.monitor.terminal import Terminal
from truetune.objectives.protocol import Objective
from truetune.objectives.sft import Sft
from truetune.parallel.engine import Engine
from truetune.parallel.gathered import live_values
from truetune.parallel.mesh import Mesh
from truetune.parallel.placement import Placed, Settings, parallelize
from truetune.parallel.plan_check import PlanCheck
from truetune.parallel.refusal import LayoutRefused
from truetune.parallel.sharded_model import ParallelPlan
from truetune.private import torch as private_torch
from truetune.recipe.schema import Recipe, updated
from truetune.standalone.precision import full_precision
from truetune.training import compiling, memory
from truetune.training.job import Job
from truetune.training.optimizer import adam
from truetune.training.prefetch import Prefetcher
from truetune.verification.recording import check_training, record_outputs

_TRIAL_TOKENS = 8
_CHECKED_TOKENS = 128


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe  # every value resolved
    engine: Engine
    objective: Objective
    optimizer: torch.optim.Optimizer
    reference_model: ReferenceModel
    prefetcher: Prefetcher
    flops: Flops
    peak_tflops: float | None  # not in the recipe, which may be used again on another device
    adapter_config: Any  # peft's; None in a full fine-tune
    savings: memory.Savings
    planned: Mapping[str, int]  # bytes of this rank's memory, by what they hold
    verifier_room: int | None  # the bytes of weights that the verifier may keep on a GPU


@full_precision()
def build_trainer(job: Job, mesh: Mesh, terminal: Terminal) -> Trainer:
    memory.expand_segments(mesh.device)
    memory.tune_for_loading(mesh.device)
    spec, train = job.model, job.data.train
    if mesh.size > 1:
        _require_every_block(spec.info.config)
    meta_model, adapter_config = spec.build()
    fusion.keep_experts_grouped(meta_model, mesh.device)
    fusion.fuse_experts(meta_model, mesh.device, terminal.note)
    model = copy.deepcopy(meta_model)
    fusion.fuse(model, mesh.device, terminal.note)  # not the mirror, which is what it is compared with
    fusion.loop_over_experts(model, mesh.device, spec.dtype)
    sizing = Sizing.of(model, spec.dtype, job.data, job.plan)
    memory_settings = _fitted(job.recipe, sizing, mesh, terminal.note)
    recipe, budget, longest = job.recipe, memory_settings.tokens, job.data.longest
    most = max(int(samples.lengths.sum()) for samples in (train, job.data.validation) if samples)
    max_lengths = MaxLengths(longest, max(longest, min(budget, most)), _examples(job.data.with_images))
    is_auto = recipe.train.compile == "auto"
    compiled = Compiled() if (compiling.may_pay(sizing.run_flops, mesh) if is_auto else recipe.train.compile) else None

    # How a model is split depends on its fast paths, so a split one is probed before it has any weights.
    plan = _prove(job, meta_model, max_lengths, mesh, terminal.note) if mesh.layout.splits_the_model else ParallelPlan()
    sometimes = blocks_that_text_skips(copy.deepcopy(spec.base), mesh.device) if max_lengths.images else []
    placed = place_model(spec, memory_settings, model, plan, mesh, compiled, sometimes)
    sharded_model = placed.sharded_model
    _load(model, spec, _uncast(spec), mesh)
    reference_model = ReferenceModel(meta_model, live_values(model, mesh), mesh.device)
    if not mesh.layout.splits_the_model:
        probed = partial(_probe, spec, max_lengths, mesh, terminal.note)
        sharded_model.paths = memory.on_host_if_short(probed, reference_model, mesh, terminal.note)
    kernels = sharded_model.paths.kernel
    if isinstance(kernels, Kernels):
        attention.install(model)
        kernels.forget_layers()

    first = train[0].input_ids[:_TRIAL_TOKENS]
    trial = max_lengths.images[0] if max_lengths.images else Sample(first, first)
    engine = Engine(placed, mesh, budget, trial)
    _learn_from_trial(engine, placed.mixed, spec, trial, terminal.note)
    if isinstance(kernels, Kernels) and mesh.device.type == "cuda":  # the trial has shown it the real layers
        for remark in dict.fromkeys(chain(*mesh.all_gather_object(kernels.choose(mesh.device)))):
            terminal.note(remark)
    if mesh.layout.splits_the_model:
        _require_own_results(engine, reference_model, job)
    if compiled:
        batches = engine.share(train.select(job.plan.samples(1))).batches
        compiling.switch_on(compiled, engine, batches, spec.dtype, is_auto, terminal.note)
    optimizer = adam(engine.parameters, recipe.optimizer, mesh, terminal.note)
    chosen = {"data.packing": sharded_model.paths.packed, "train.compile": bool(compiled and compiled.is_on)}
    resolved = updated(recipe, memory_settings.as_keys() | chosen)
    prefetcher = Prefetcher(train, job.plan, engine)
    peak = recipe.train.peak_tflops or devices.peak_of(mesh.device, recipe.model.precision)
    filled = sizing.work.filled(mesh.layout, memory_settings)
    planned = footprint.footprint(sizing.memory_profile, mesh.layout, memory_settings, mesh.device.type, filled)
    return Trainer(
        recipe=resolved,
        engine=engine,
        objective=Sft(),
        optimizer=optimizer,
        reference_model=reference_model,
        prefetcher=prefetcher,
        flops=sizing.flops,
        peak_tflops=peak,
        adapter_config=adapter_config,
        savings=memory.Savings(engine, compiled, recipe.train, resolved.train, longest, terminal.note),
        planned=planned,
        verifier_room=footprint.verifier_room(sizing.memory_profile, planned, memory_settings)
        if mesh.device.type == "cuda"
        else None,
    )


def place_model(
    spec: ModelSpec,
    memory_settings: footprint.MemorySettings,
    model: Model,
    plan: ParallelPlan,
    mesh: Mesh,
    compiled: Compiled | None = None,
    sometimes: Collection[str] = (),
) -> Placed:
    """Split and shard a meta model as the plan and the memory settings say."""
    has_lora = bool(spec.recipe.lora)
    settings = Settings(
        spec.dtype, _uncast(spec), has_lora, memory_settings.recompute, memory_settings.reshard, compiled, sometimes
    )
    return parallelize(model, spec.balance, plan, mesh, settings)


def _examples(samples: Samples | None) -> list[Sample]:
    """The shortest with images, and the shortest whose images differ from those in shape or else in number."""
    if not samples:
        return []
    ordered = samples.select(samples.lengths.argsort(kind="stable"))
    others = (np.flatnonzero(ordered.index[key] != ordered.index[key][0]) for key in ("shape", "patches", "digest"))
    return [ordered[0], *(ordered[found[0]] for found in islice(filter(len, others), 1))]


def _fitted(recipe: Recipe, sizing: Sizing, mesh: Mesh, note: Callable[[str], None]) -> footprint.MemorySettings:
    """Return the memory settings for the device, the same on every rank."""
    room, kind = min(mesh.all_gather_object(memory.available(mesh.device))), mesh.device.type
    memory_settings = mesh.on_rank_zero(
        lambda: footprint.fit(recipe, sizing.memory_profile, mesh.layout, sizing.work, kind, room)
    )
    recipe = updated(recipe, memory_settings.as_keys())
    least = footprint.footprint(
        sizing.memory_profile, mesh.layout, replace(memory_settings, tokens=sizing.work.longest), kind
    )
    needed = sum(least.values())
    if needed > room or (kind == "cuda" and not footprint.fits_with_margin(least, kind, room)):
        margin = "" if needed > room else ", which leaves little for fragmentation"
        note(
            f"A rank will need about {needed / 1e9:.3g} GB, and has {room / 1e9:.3g} GB{margin}. "
            f"{memory.advice(recipe, sizing.work.longest)}"
        )
    return memory_settings


def _uncast(spec: ModelSpec) -> frozenset[str]:
    return frozenset(spec.fp32 if spec.dtype != torch.float32 else ())


def _choose_paths(spec: ModelSpec, probes: FastPathChecks, max_lengths: MaxLengths) -> FastPaths:
    paths = probes.choose_paths(max_lengths, spec.recipe.data.packing)
    if spec.balance:
        probes.require_balance(paths, spec.balance, max_lengths)
    return paths


def _probe(
    spec: ModelSpec, max_lengths: MaxLengths, mesh: Mesh, note: Callable[[str], None], reference_model: ReferenceModel
) -> FastPaths:
    with reference_model.unchanged():
        return _choose_paths(
            spec, FastPathChecks(reference_model, mesh.first_error, note, memory.can_recover(mesh)), max_lengths
        )


def _prove(
    job: Job, meta_model: Model, max_lengths: MaxLengths, mesh: Mesh, note: Callable[[str], None]
) -> ParallelPlan:
    reference_model, train = (
        ReferenceModel(meta_model, stand_in_values(meta_model, mesh.device), mesh.device),
        job.data.train,
    )
    reference_model.model.requires_grad_()  # so that no fast path takes a made-up weight for a constant
    probes = FastPathChecks(reference_model, mesh.first_error, note)
    paths = _choose_paths(job.model, probes, max_lengths)
    proof = PlanCheck(job.model.base, reference_model, meta_model, job.model.balance, mesh, probes)
    return proof.plan(paths, max_lengths, train.targets.sum() / train.lengths.sum(), note)


def _require_own_results(engine: Engine, reference_model: ReferenceModel, job: Job) -> None:
    """With the real weights in their places, before the first step is paid for."""
    train, model, mesh = job.data.train, job.model, engine.mesh
    stored = audit.misplaced(model.base, reference_model.values, model.weights, mesh.is_rank_zero)
    if job.recipe.model.init == "pretrained" and (names := mesh.first_error(join_names(stored))):
        raise RunFailed(f"Under {mesh.layout} the ranks' parts do not make up the checkpoint's {names}.")
    sample = train.select(abs(train.lengths - _CHECKED_TOKENS).argsort()[:1])
    with reference_model.unchanged():
        check = check_training(record_outputs(engine, reference_model, sample), reference_model, model.dtype)
    own = f"its losses are off by {check.value:.1e}, and rounding explains {check.limit:.1e}"
    if fault := engine.mesh.first_error(None if check.passed else own):
        raise RunFailed(f"Under {engine.mesh.layout} the loaded model is not the plain one: {fault}.")


def _load(model: Model, spec: ModelSpec, fp32: Collection[str], mesh: Mesh) -> None:
    """Each rank fills its own slices, and audits them."""
    recipe, refusal = spec.recipe, None
    load.allocate(model, mesh.device)
    try:
        if recipe.model.init == "random":
            load.load_random(model, spec.base, spec.weights, recipe.seed, mesh.device)
        else:
            load.load_pretrained(model, spec.weights)
    except BadInput as error:
        refusal = str(error)
    if refusal := mesh.first_error(refusal):
        raise BadInput(refusal)
    if recipe.lora:
        load.load_adapters(model, recipe.seed, recipe.lora.init)
    own = audit.loaded_fault(model, spec.base, fp32)
    if fault := mesh.first_error(own and f"The load audit failed on rank {mesh.rank}: {own}."):
        raise RunFailed(fault)


def _learn_from_trial(
    engine: Engine, mixed: MixedTypes, spec: ModelSpec, sample: Sample, note: Callable[[str], None]
) -> None:
    """The probes only evaluate, and in fp32. A real pass shows whether the model trains, mixes types, or drops out."""
    mesh, sharded_model, draws = engine.mesh, engine.sharded_model, _random_state(engine.mesh.device)
    try:
        engine.forward_backward([sharded_model.collate([sample])] * mesh.pipeline.size, sample.targets)
    except RuntimeError as error:
        private_torch.reraise_if_fatal(error)
        cures = ["model.precision fp32"] * (spec.dtype != torch.float32) + ["one rank"] * (mesh.size > 1)
        hint = f" Try {' or '.join(cures)}." if cures else ""
        raise BadInput(f"The model fails in a trial pass, forward and backward.{hint} {one_line(error)}") from None
    engine.forget_gradients()
    was_needed, engine.has_dropout = mesh.any(bool(mixed.casts), not torch.equal(draws, _random_state(mesh.device)))
    mixed.is_on = was_needed or bool(_uncast(spec))
    if engine.has_dropout and sharded_model.paths.shared:
        sharded_model.paths = replace(sharded_model.paths, shared=False)
        note(f"{SHARING_IS_OFF}: each sample has to get its own dropout.")


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])


def _require_every_block(config: Any) -> None:
    for key, value in config.get_text_config().to_dict().items():
        if "layerdrop" in key and "encoder" not in key and value:
            raise LayoutRefused(
                f"The model's config sets {key}, so ranks would skip different layers and wait for each other forever. "
                "Train on one rank, or set it to 0 in a copy of the model."
            )
