"""From a job to a model that is ready for its first step. The order of the stages matters, so it is in one place."""

from dataclasses import dataclass
from typing import Any

import torch

from truetune.model import attention, load
from truetune.model.forward import Objective, recompute_blocks
from truetune.model.mirror import Mirror
from truetune.model.probes import Probes, Reach
from truetune.model.values import live_values
from truetune.observe.flops import Flops, count_flops
from truetune.observe.terminal import Terminal
from truetune.parallel import data_parallel
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe, updated
from truetune.training import memory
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
    # Adapters come before sharding, or each rank would train its own.
    model, adapter_config = blueprint.build()
    mirror, flops = Mirror(model, live_values(model), device), count_flops(model)
    recipe = updated(recipe, memory.fit(recipe, model, blueprint.dtype, longest, mesh))
    objective = Objective(model)
    data_parallel.compute_in(objective, mesh, blueprint.dtype)
    if recipe.train.activation_checkpointing:
        recompute_blocks(model)
    data_parallel.shard(objective, mesh, blueprint.dtype, bool(recipe.parallel.reshard_after_forward))

    load.allocate(model, device)
    if recipe.model.init == "random":
        load.load_random(model, blueprint.base, blueprint.weights, recipe.seed, device)
    else:
        load.load_pretrained(model, blueprint.weights)
    load.load_adapters(model, recipe.seed)

    budget = int(recipe.train.micro_batch_tokens)
    row = min(budget, max(int(samples.lengths.sum()) for samples in sets))
    probes = Probes(mirror, mesh.agree, terminal.note)
    objective.paths = probes.choose_paths(Reach(longest, max(longest, row)), recipe.data.packing, blueprint.dtype)
    if objective.paths.packed:
        attention.install(model)

    engine = Engine(objective, mesh, budget)
    optimizer = adamw(engine.parameters, recipe.optimizer, mesh, terminal.note)
    recipe = updated(recipe, {"data.packing": objective.paths.packed, "train.compile": False})
    return Trainer(recipe, engine, optimizer, mirror, flops, adapter_config)
