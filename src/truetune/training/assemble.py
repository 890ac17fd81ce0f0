"""From a job to a model that is ready for its first step. The order of the stages matters, so it is in one place."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from truetune.data.samples import Sample
from truetune.errors import BadInput, RunFailed, brief, some
from truetune.model import attention, audit, load
from truetune.model.forward import Paths
from truetune.model.fused import fusion
from truetune.model.mirror import Mirror
from truetune.model.probes import SHARING_IS_OFF, Probes, Reach
from truetune.model.stand_in import stand_in_values
from truetune.model.structure import Model
from truetune.observe.flops import Flops, count_flops
from truetune.observe.terminal import Terminal
from truetune.parallel.engine import Engine
from truetune.parallel.gathered import live_values
from truetune.parallel.mesh import Mesh
from truetune.parallel.objective import Plan
from truetune.parallel.placement import Placed, Settings, place
from truetune.parallel.proof import Proof
from truetune.recipe.schema import Recipe, updated
from truetune.training import memory
from truetune.training.blueprint import Blueprint
from truetune.training.job import Job
from truetune.training.optimizer import adamw
from truetune.verification.witness import check_training, observe

_TRIAL_TOKENS = 8
_CHECKED_TOKENS = 128


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe  # every value resolved
    engine: Engine
    optimizer: torch.optim.Optimizer
    mirror: Mirror
    flops: Flops
    adapter_config: Any  # peft's; None in a full fine-tune


def assemble(job: Job, mesh: Mesh, terminal: Terminal) -> Trainer:
    blueprint, train = job.model, job.data.train
    if mesh.size > 1:
        _require_every_block(blueprint.described.config)
    skeleton, adapter_config = blueprint.build()
    fusion.fuse_experts(skeleton, mesh.device, terminal.note)
    sets = [samples for samples in (train, job.data.validation) if samples]
    longest = max(int(samples.lengths.max()) for samples in sets)
    step_tokens = int(train.lengths[job.plan.samples(1)].sum())
    recipe = updated(job.recipe, memory.fit(job.recipe, skeleton, blueprint.dtype, longest, step_tokens, mesh))
    budget = int(recipe.train.micro_batch_tokens)
    reach = Reach(longest, max(longest, min(budget, max(int(samples.lengths.sum()) for samples in sets))))

    # How a model is split depends on its fast paths, so a split one is probed before it has any weights.
    plan = _prove(job, skeleton, reach, mesh, terminal.note) if mesh.layout.splits_the_model else Plan()
    model = copy.deepcopy(skeleton)
    fusion.fuse(model, mesh.device, terminal.note)  # not the mirror, which is what it is compared with
    placed = place_model(blueprint, recipe, model, plan, mesh)
    objective = placed.objective
    _load(model, blueprint, _uncast(blueprint), mesh)
    mirror = Mirror(skeleton, live_values(model, mesh), mesh.device)
    if not mesh.layout.splits_the_model:
        with mirror.unchanged():
            objective.paths = _choose_paths(blueprint, Probes(mirror, mesh.agree, terminal.note), reach)
    if objective.paths.packed:
        attention.install(model)

    trial = Sample(train[0].input_ids[:_TRIAL_TOKENS], train[0].input_ids[:_TRIAL_TOKENS])
    engine = Engine(placed, mesh, budget, trial)
    draws = _random_state(mesh.device)
    _require_trains(engine, trial, recipe.model.precision)
    mixes_types, has_dropout = mesh.any(placed.mixed.was_needed, not torch.equal(draws, _random_state(mesh.device)))
    placed.mixed.is_on = mixes_types or bool(blueprint.fp32)
    if has_dropout and objective.paths.shared:
        objective.paths = replace(objective.paths, shared=False)
        terminal.note(f"{SHARING_IS_OFF}: each sample has to get its own dropout.")
    if mesh.layout.splits_the_model:
        _require_own_results(engine, mirror, job)
    optimizer = adamw(engine.parameters, recipe.optimizer, mesh, terminal.note)
    recipe = updated(recipe, {"data.packing": objective.paths.packed, "train.compile": False})
    return Trainer(recipe, engine, optimizer, mirror, count_flops(skeleton), adapter_config)


def place_model(blueprint: Blueprint, recipe: Recipe, model: Model, plan: Plan, mesh: Mesh) -> Placed:
    """`recipe` has its memory settings resolved."""
    recompute, reshard = recipe.train.activation_checkpointing, recipe.parallel.reshard_after_forward
    settings = Settings(blueprint.dtype, _uncast(blueprint), bool(recipe.lora), bool(recompute), bool(reshard))
    return place(model, blueprint.balance, plan, mesh, settings)


def _uncast(blueprint: Blueprint) -> frozenset[str]:
    return frozenset(blueprint.fp32 if blueprint.dtype != torch.float32 else ())


def _choose_paths(blueprint: Blueprint, probes: Probes, reach: Reach) -> Paths:
    paths = probes.choose_paths(reach, blueprint.recipe.data.packing, blueprint.dtype)
    if blueprint.balance:
        probes.require_balance(paths, blueprint.balance, reach)
    return paths


def _prove(job: Job, skeleton: Model, reach: Reach, mesh: Mesh, note: Callable[[str], None]) -> Plan:
    mirror, train = Mirror(skeleton, stand_in_values(skeleton, mesh.device), mesh.device), job.data.train
    mirror.model.requires_grad_()  # so that no fast path takes a made-up weight for a constant
    probes = Probes(mirror, mesh.agree, note)
    paths = _choose_paths(job.model, probes, reach)
    proof = Proof(job.model.base, mirror, skeleton, job.model.balance, mesh, probes)
    plan = proof.plan(replace(paths, varlen=False), reach, train.targets.sum() / train.lengths.sum(), note)
    return replace(plan, paths=paths)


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
    load.load_adapters(model, recipe.seed)
    own = audit.loaded_fault(model, blueprint.base, fp32)
    if fault := mesh.agree(own and f"The load audit failed on rank {mesh.rank}: {own}."):
        raise RunFailed(fault)


def _require_trains(engine: Engine, sample: Sample, precision: str) -> None:
    """The probes only evaluate, and in fp32. This also shows whether the model mixes types."""
    try:
        engine.forward_backward([engine.objective.collate([sample])] * engine.mesh.pipeline.size, sample.targets)
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except RuntimeError as error:
        cures = ["model.precision fp32"] * (precision != "fp32") + ["one rank"] * (engine.mesh.size > 1)
        hint = f" Try {' or '.join(cures)}." if cures else ""
        raise BadInput(f"The model fails in a trial pass, forward and backward.{hint} {brief(error)}") from None
    for parameter in engine.parameters:
        parameter.grad = None


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])


def _require_every_block(config: Any) -> None:
    for key, value in config.get_text_config().to_dict().items():
        if "layerdrop" in key and "encoder" not in key and value:
            raise BadInput(
                f"The model's config sets {key}, so ranks would skip different layers and wait for each other forever. "
                "Train on one rank, or set it to 0 in a copy of the model."
            )
