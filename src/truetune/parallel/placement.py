"""From a skeleton and a plan to this rank's part of the model, still without storage. The order matters."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from truetune.model import structure
from truetune.model.forward.balance import Balance
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.forward import recompute_blocks
from truetune.model.forward.mixed import MixedTypes
from truetune.model.structure import Model
from truetune.parallel.axes import data_parallel, pipeline, shard_spec
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import ParallelPlan, ShardedModel


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype  # of the computation
    fp32: Collection[str]  # the tensors that are not cast to it
    round_frozen: bool
    recompute: bool
    reshard: bool
    compiled: Compiled | None = None
    sometimes: Collection[str] = ()  # the blocks that only some micro-batches run


@dataclass(frozen=True)
class Placed:
    sharded_model: ShardedModel
    mixed: MixedTypes
    stages: dict[nn.Parameter, int]  # how many pipeline ranks hold each


def parallelize(model: Model, balance: Balance | None, plan: ParallelPlan, mesh: Mesh, settings: Settings) -> Placed:
    """`model` has its adapters already, or each rank would train its own. No collective is used."""
    dtype, mixed = settings.dtype, MixedTypes(settings.dtype, settings.compiled)

    def kept() -> set[nn.Parameter]:
        return {p for name, p in model.named_parameters() if structure.plain_name(name) in settings.fp32}

    if settings.round_frozen:
        data_parallel.round_frozen(set(model.parameters()) - kept(), dtype)
    is_wide = not kept().isdisjoint(structure.embedding(model).parameters()) if plan.stages else False
    experts = list(structure.expert_modules(model).values()) if plan.experts else []
    sharded_model = ShardedModel(model, balance, plan, mesh, torch.float32 if is_wide else dtype)
    held_by = pipeline.holders(model, plan.stages, mesh.pipeline.size) if plan.stages else {}
    if plan.stages:
        pipeline.drop_foreign(model, held_by, mesh.pipeline.rank, mesh.device)
    shard_spec.distribute(model, sharded_model.cuts, settings.fp32)
    for block in structure.blocks(model):
        if settings.compiled:
            settings.compiled.cover(block)
    sharded_model.use_pieces()

    experts = [module for module in experts if any(True for _ in module.parameters())]
    expert_weights = plan.experts.weights if plan.experts else None
    if dtype != torch.float32:
        unmanaged = [sharded_model] if mesh.weights is None else experts if expert_weights is None else []
        own = {p for module in unmanaged for p in module.parameters()} | data_parallel.unshardable(sharded_model, mesh)
        data_parallel.cast_in_forward(sharded_model, own - kept(), dtype)
        for unit in (sharded_model, *structure.blocks(model)):
            mixed.cover(unit)
    if settings.recompute:
        recompute_blocks(model)
    seeing = {model.get_submodule(name) for name in settings.sometimes}
    data_parallel.shard(
        sharded_model, mesh, dict.fromkeys(experts, expert_weights), dtype, kept(), settings.reshard, seeing
    )
    stages = {p: len(held_by.get(structure.plain_name(name), [0])) for name, p in model.named_parameters()}
    return Placed(sharded_model, mixed, stages)
