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
from truetune.errors import BadInput, RunFailed, brief, some
from truetune.estimate import devices, footprint
from truetune.estimate.flops import Flops
from truetune.estimate.sizing import Sizing
from truetune.model.checks.block_usage import blocks_that_text_skips
from truetune.model.checks.fast_paths import SHARING_IS_OFF, Probes, Reach
from truetune.model.checks.reference_model import Mirror
from truetune.model.checks.stand_in import stand_in_values
from truetune.model.forward import attention
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.forward import Paths
from truetune.model.forward.fused import fusion
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.forward.mixed import MixedTypes
from truetune.model.loading import audit, load
from truetune.model.spec import Blueprint
from truetune.model.structure import Model
from truetune.monitor.terminal import Terminal
from truetune.objectives.protocol import Objective
from truetune.objectives.sft import Sft
from truetune.parallel.engine import Engine
from truetune.parallel.gathered import live_values
from truetune.parallel.mesh import Mesh
from truetune.parallel.placement import Placed, Settings, place
from truetune.parallel.plan_check import Proof
from truetune.parallel.refusal import LayoutRefused
from truetune.parallel.sharded_model import Plan
from truetune.private import torch as private_torch
from truetune.recipe.schema import Recipe, updated
from truetune.standalone.precision import full_precision
from truetune.training import compiling, memory
from truetune.training.job import Job
from truetune.training.optimizer import adam
from truetune.training.prefetch import Feed
from truetune.verification.recording import check_training, observe

_TRIAL_TOKENS = 8
_CHECKED_TOKENS = 128


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe  # every value resolved
    engine: Engine
    objective: Objective
    optimizer: torch.optim.Optimizer
    mirror: Mirror
    feed: Feed
    flops: Flops
    peak_tflops: float | None  # not in the recipe, which may be used again on another device
    adapter_config: Any  # peft's; None in a full fine-tune
    savings: memory.Savings
    planned: Mapping[str, int]  # bytes of this rank's memory, by what they hold
    verifier_room: int | None  # the bytes of weights that the verifier may keep on a GPU


@full_precision()
def assemble(job: Job, mesh: Mesh, terminal: Terminal) -> Trainer:
    memory.expand_segments(mesh.device)
    memory.tune_for_loading(mesh.device)
    blueprint, train = job.model, job.data.train
    if mesh.size > 1:
        _require_every_block(blueprint.described.config)
    skeleton, adapter_config = blueprint.build()
    fusion.keep_experts_grouped(skeleton, mesh.device)
    fusion.fuse_experts(skeleton, mesh.device, terminal.note)
    model = copy.deepcopy(skeleton)
    fusion.fuse(model, mesh.device, terminal.note)  # not the mirror, which is what it is compared with
    fusion.loop_over_experts(model, mesh.device, blueprint.dtype)
    sizing = Sizing.of(model, blueprint.dtype, job.data, job.plan)
    knobs = _fitted(job.recipe, sizing, mesh, terminal.note)
    recipe, budget, longest = job.recipe, knobs.tokens, job.data.longest
    most = max(int(samples.lengths.sum()) for samples in (train, job.data.validation) if samples)
    reach = Reach(longest, max(longest, min(budget, most)), _examples(job.data.with_images))
    is_auto = recipe.train.compile == "auto"
    compiled = Compiled() if (compiling.may_pay(sizing.run_flops, mesh) if is_auto else recipe.train.compile) else None

    # How a model is split depends on its fast paths, so a split one is probed before it has any weights.
    plan = _prove(job, skeleton, reach, mesh, terminal.note) if mesh.layout.splits_the_model else Plan()
    sometimes = blocks_that_text_skips(copy.deepcopy(blueprint.base), mesh.device) if reach.images else []
    placed = place_model(blueprint, knobs, model, plan, mesh, compiled, sometimes)
    objective = placed.objective
    _load(model, blueprint, _uncast(blueprint), mesh)
    mirror = Mirror(skeleton, live_values(model, mesh), mesh.device)
    if not mesh.layout.splits_the_model:
        probed = partial(_probe, blueprint, reach, mesh, terminal.note)
        objective.paths = memory.on_host_if_short(probed, mirror, mesh, terminal.note)
    kernels = objective.paths.kernel
    if isinstance(kernels, Kernels):
        attention.install(model)
        kernels.forget_layers()

    first = train[0].input_ids[:_TRIAL_TOKENS]
    trial = reach.images[0] if reach.images else Sample(first, first)
    engine = Engine(placed, mesh, budget, trial)
    _learn_from_trial(engine, placed.mixed, blueprint, trial, terminal.note)
    if isinstance(kernels, Kernels) and mesh.device.type == "cuda":  # the trial has shown it the real layers
        for remark in dict.fromkeys(chain(*mesh.collect(kernels.choose(mesh.device)))):
            terminal.note(remark)
    if mesh.layout.splits_the_model:
        _require_own_results(engine, mirror, job)
    if compiled:
        batches = engine.share(train.select(job.plan.samples(1))).batches
        compiling.switch_on(compiled, engine, batches, blueprint.dtype, is_auto, terminal.note)
    optimizer = adam(engine.parameters, recipe.optimizer, mesh, terminal.note)
    chosen = {"data.packing": objective.paths.packed, "train.compile": bool(compiled and compiled.is_on)}
    resolved = updated(recipe, knobs.as_keys() | chosen)
    feed = Feed(train, job.plan, engine)
    peak = recipe.train.peak_tflops or devices.peak_of(mesh.device, recipe.model.precision)
    filled = sizing.work.filled(mesh.layout, knobs)
    planned = footprint.footprint(sizing.demand, mesh.layout, knobs, mesh.device.type, filled)
    return Trainer(
        recipe=resolved,
        engine=engine,
        objective=Sft(),
        optimizer=optimizer,
        mirror=mirror,
        feed=feed,
        flops=sizing.flops,
        peak_tflops=peak,
        adapter_config=adapter_config,
        savings=memory.Savings(engine, compiled, recipe.train, resolved.train, longest, terminal.note),
        planned=planned,
        verifier_room=footprint.verifier_room(sizing.demand, planned, knobs) if mesh.device.type == "cuda" else None,
    )


def place_model(
    blueprint: Blueprint,
    knobs: footprint.Knobs,
    model: Model,
    plan: Plan,
    mesh: Mesh,
    compiled: Compiled | None = None,
    sometimes: Collection[str] = (),
) -> Placed:
    """Split and shard a meta model as the plan and the memory settings say."""
    has_lora = bool(blueprint.recipe.lora)
    settings = Settings(
        blueprint.dtype, _uncast(blueprint), has_lora, knobs.recompute, knobs.reshard, compiled, sometimes
    )
    return place(model, blueprint.balance, plan, mesh, settings)


def _examples(samples: Samples | None) -> list[Sample]:
    """The shortest with images, and the shortest whose images differ from those in shape or else in number."""
    if not samples:
        return []
    ordered = samples.select(samples.lengths.argsort(kind="stable"))
    others = (np.flatnonzero(ordered.index[key] != ordered.index[key][0]) for key in ("shape", "patches", "digest"))
    return [ordered[0], *(ordered[found[0]] for found in islice(filter(len, others), 1))]


def _fitted(recipe: Recipe, sizing: Sizing, mesh: Mesh, note: Callable[[str], None]) -> footprint.Knobs:
    """Return the memory settings for the device, the same on every rank."""
    room, kind = min(mesh.collect(memory.available(mesh.device))), mesh.device.type
    knobs = mesh.on_leader(lambda: footprint.fit(recipe, sizing.demand, mesh.layout, sizing.work, kind, room))
    recipe = updated(recipe, knobs.as_keys())
    least = footprint.footprint(sizing.demand, mesh.layout, replace(knobs, tokens=sizing.work.longest), kind)
    needed = sum(least.values())
    if needed > room or (kind == "cuda" and not footprint.fits_with_margin(least, kind, room)):
        margin = "" if needed > room else ", which leaves little for fragmentation"
        note(
            f"A rank will need about {needed / 1e9:.3g} GB, and has {room / 1e9:.3g} GB{margin}. "
            f"{memory.advice(recipe, sizing.work.longest)}"
        )
    return knobs


def _uncast(blueprint: Blueprint) -> frozenset[str]:
    return frozenset(blueprint.fp32 if blueprint.dtype != torch.float32 else ())


def _choose_paths(blueprint: Blueprint, probes: Probes, reach: Reach) -> Paths:
    paths = probes.choose_paths(reach, blueprint.recipe.data.packing)
    if blueprint.balance:
        probes.require_balance(paths, blueprint.balance, reach)
    return paths


def _probe(blueprint: Blueprint, reach: Reach, mesh: Mesh, note: Callable[[str], None], mirror: Mirror) -> Paths:
    with mirror.unchanged():
        return _choose_paths(blueprint, Probes(mirror, mesh.agree, note, memory.can_recover(mesh)), reach)


def _prove(job: Job, skeleton: Model, reach: Reach, mesh: Mesh, note: Callable[[str], None]) -> Plan:
    mirror, train = Mirror(skeleton, stand_in_values(skeleton, mesh.device), mesh.device), job.data.train
    mirror.model.requires_grad_()  # so that no fast path takes a made-up weight for a constant
    probes = Probes(mirror, mesh.agree, note)
    paths = _choose_paths(job.model, probes, reach)
    proof = Proof(job.model.base, mirror, skeleton, job.model.balance, mesh, probes)
    return proof.plan(paths, reach, train.targets.sum() / train.lengths.sum(), note)


def _require_own_results(engine: Engine, mirror: Mirror, job: Job) -> None:
    """With the real weights in their places, before the first step is paid for."""
    train, model, mesh = job.data.train, job.model, engine.mesh
    stored = audit.misplaced(model.base, mirror.values, model.weights, mesh.is_leader)
    if job.recipe.model.init == "pretrained" and (names := mesh.agree(some(stored))):
        raise RunFailed(f"Under {mesh.layout} the ranks' parts do not make up the checkpoint's {names}.")
    sample = train.select(abs(train.lengths - _CHECKED_TOKENS).argsort()[:1])
    with mirror.unchanged():
        check = check_training(observe(engine, mirror, sample), mirror, model.dtype)
    own = f"its losses are off by {check.value:.1e}, and rounding explains {check.limit:.1e}"
    if fault := engine.mesh.agree(None if check.passed else own):
        raise RunFailed(f"Under {engine.mesh.layout} the loaded model is not the plain one: {fault}.")


def _load(model: Model, blueprint: Blueprint, fp32: Collection[str], mesh: Mesh) -> None:
    """Each rank fills its own slices, and audits them."""
    recipe, refusal = blueprint.recipe, None
    load.allocate(model, mesh.device)
    try:
        if recipe.model.init == "random":
            load.load_random(model, blueprint.base, blueprint.weights, recipe.seed, mesh.device)
        else:
            load.load_pretrained(model, blueprint.weights)
    except BadInput as error:
        refusal = str(error)
    if refusal := mesh.agree(refusal):
        raise BadInput(refusal)
    if recipe.lora:
        load.load_adapters(model, recipe.seed, recipe.lora.init)
    own = audit.loaded_fault(model, blueprint.base, fp32)
    if fault := mesh.agree(own and f"The load audit failed on rank {mesh.rank}: {own}."):
        raise RunFailed(fault)


def _learn_from_trial(
    engine: Engine, mixed: MixedTypes, blueprint: Blueprint, sample: Sample, note: Callable[[str], None]
) -> None:
    """The probes only evaluate, and in fp32. A real pass shows whether the model trains, mixes types, or drops out."""
    mesh, objective, draws = engine.mesh, engine.objective, _random_state(engine.mesh.device)
    try:
        engine.forward_backward([objective.collate([sample])] * mesh.pipeline.size, sample.targets)
    except RuntimeError as error:
        private_torch.raise_if_of_the_machine(error)
        cures = ["model.precision fp32"] * (blueprint.dtype != torch.float32) + ["one rank"] * (mesh.size > 1)
        hint = f" Try {' or '.join(cures)}." if cures else ""
        raise BadInput(f"The model fails in a trial pass, forward and backward.{hint} {brief(error)}") from None
    engine.forget_gradients()
    was_needed, engine.has_dropout = mesh.any(bool(mixed.casts), not torch.equal(draws, _random_state(mesh.device)))
    mixed.is_on = was_needed or bool(_uncast(blueprint))
    if engine.has_dropout and objective.paths.shared:
        objective.paths = replace(objective.paths, shared=False)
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
