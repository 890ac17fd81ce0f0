"""From a job to a model that is ready for its first step. The order of the stages matters, so it is in one place."""

from dataclasses import dataclass
from typing import Any

import torch

from truetune.data.samples import Sample
from truetune.errors import BadInput, brief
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
    if mesh.size > 1:
        _require_every_block(blueprint.described.config)
    # Adapters come before sharding, or each rank would train its own.
    model, adapter_config = blueprint.build()
    mirror, flops = Mirror(model, live_values(model), device), count_flops(model)
    recipe = updated(recipe, memory.fit(recipe, model, blueprint.dtype, longest, mesh))
    objective = Objective(model)
    data_parallel.compute_in(objective, mesh, blueprint.dtype, round_frozen=bool(recipe.lora))
    if recipe.train.activation_checkpointing:
        recompute_blocks(model)
    data_parallel.shard(objective, mesh, blueprint.dtype, bool(recipe.parallel.reshard_after_forward))

    load.allocate(model, device)
    if recipe.model.init == "random":
        load.load_random(model, blueprint.base, blueprint.weights, recipe.seed, device)
    else:
        load.load_pretrained(model, blueprint.weights)
    load.load_adapters(model, recipe.seed)
    mesh.wait()

    budget = int(recipe.train.micro_batch_tokens)
    row = min(budget, max(int(samples.lengths.sum()) for samples in sets))
    probes = Probes(mirror, mesh.agree, terminal.note)
    objective.paths = probes.choose_paths(Reach(longest, max(longest, row)), recipe.data.packing, blueprint.dtype)
    if objective.paths.packed:
        attention.install(model)

    engine = Engine(objective, mesh, budget)
    if blueprint.dtype != torch.float32:
        _require_runs(engine, job.data.train[0], recipe.model.precision)
    optimizer = adamw(engine.parameters, recipe.optimizer, mesh, terminal.note)
    recipe = updated(recipe, {"data.packing": objective.paths.packed, "train.compile": False})
    return Trainer(recipe, engine, optimizer, mirror, flops, adapter_config)


def _require_runs(engine: Engine, sample: Sample, precision: str) -> None:
    """The probes run in fp32. A model that mixes fp32 buffers into its activations fails only now."""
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
