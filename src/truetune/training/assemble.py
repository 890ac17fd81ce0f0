"""From a job to a model that is ready for its first step. The order of the stages matters, so it is in one place."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from truetune.data.samples import Sample
from truetune.errors import BadInput, RunFailed, brief
from truetune.model import attention, audit, load, structure
from truetune.model.forward import Objective, recompute_blocks
from truetune.model.mirror import Mirror
from truetune.model.mixed import MixedTypes
from truetune.model.probes import Probes, Reach
from truetune.model.structure import Model
from truetune.model.values import live_values
from truetune.observe.flops import Flops, count_flops
from truetune.observe.terminal import Terminal
from truetune.parallel import data_parallel
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe, updated
from truetune.training import memory
from truetune.training.blueprint import Blueprint
from truetune.training.job import Job
from truetune.training.optimizer import adamw


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe  # every value resolved
    engine: Engine
    optimizer: torch.optim.Optimizer
    mirror: Mirror
    flops: Flops
    adapter_config: Any  # peft's; None in a full fine-tune


def assemble(job: Job, mesh: Mesh, terminal: Terminal) -> Trainer:
    recipe, device = job.recipe, mesh.device
    sets = [samples for samples in (job.data.train, job.data.validation) if samples]
    longest = max(int(samples.lengths.max()) for samples in sets)

    blueprint = job.model
    if mesh.size > 1:
        _require_every_block(blueprint.described.config)
    # Adapters come before sharding, or each rank would train its own.
    model, adapter_config = blueprint.build()
    mirror, flops = Mirror(model, live_values(model), device), count_flops(model)
    recipe = updated(recipe, memory.fit(recipe, model, blueprint.dtype, longest, mesh))
    objective, mixed = Objective(model, blueprint.balance), MixedTypes(blueprint.dtype)
    kept = blueprint.fp32 if blueprint.dtype != torch.float32 else ()
    fp32 = {p for name, p in model.named_parameters() if structure.plain_name(name) in kept}
    data_parallel.compute_in(objective, mesh, blueprint.dtype, fp32, round_frozen=bool(recipe.lora))
    if blueprint.dtype != torch.float32:
        for unit in (objective, *structure.blocks(model)):
            mixed.cover(unit)
    if recipe.train.activation_checkpointing:
        recompute_blocks(model)
    data_parallel.shard(objective, mesh, blueprint.dtype, fp32, bool(recipe.parallel.reshard_after_forward))
    _load(model, blueprint, kept, mesh)

    budget = int(recipe.train.micro_batch_tokens)
    row = min(budget, max(int(samples.lengths.sum()) for samples in sets))
    probes, reach = Probes(mirror, mesh.agree, terminal.note), Reach(longest, max(longest, row))
    with mirror.unchanged():
        objective.paths = probes.choose_paths(reach, recipe.data.packing, blueprint.dtype)
        if objective.balance:
            probes.require_balance(objective.paths, objective.balance, reach)
    if objective.paths.packed:
        attention.install(model)

    engine = Engine(objective, mesh, budget)
    if blueprint.dtype != torch.float32:
        _require_runs(engine, job.data.train[0], recipe.model.precision)
        mixed.is_on = mesh.any(mixed.was_needed)[0] or bool(fp32)
    optimizer = adamw(engine.parameters, recipe.optimizer, mesh, terminal.note)
    recipe = updated(recipe, {"data.packing": objective.paths.packed, "train.compile": False})
    return Trainer(recipe, engine, optimizer, mirror, flops, adapter_config)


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


def _require_runs(engine: Engine, sample: Sample, precision: str) -> None:
    """The probes run in fp32. This shows whether the model mixes types, and whether it works then."""
    try:
        engine.target_losses([Sample(sample.input_ids[:8], sample.input_ids[:8])])
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except RuntimeError as error:
        raise BadInput(f"The model fails in {precision}. Set model.precision to fp32. {brief(error)}") from None


def _require_every_block(config: Any) -> None:
    for key, value in config.get_text_config().to_dict().items():
        if "layerdrop" in key and "encoder" not in key and value:
            raise BadInput(
                f"The model's config sets {key}, so ranks would skip different layers and wait for each other forever. "
                "Train on one rank, or set it to 0 in a copy of the model."
            )
