"""Data parallelism and mixed precision: FSDP2 or HSDP on several ranks, the same casts alone on one."""

from collections.abc import Collection, Iterable, Mapping, Set
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from truetune.model import structure
from truetune.model.hooks import slots_by_unit, substitute_in_forward
from truetune.model.values import local
from truetune.parallel.mesh import Mesh


def round_frozen(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Weights under adapters need no master copy."""
    for parameter in parameters:
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def cast_in_forward(sharded_model: nn.Module, parameters: Set[nn.Parameter], dtype: torch.dtype) -> None:
    """For those that FSDP2 does not gather. It would do this on one rank too, but copy frozen weights in every pass."""
    cast = {parameter for parameter in parameters if parameter.dtype == torch.float32}
    for unit, slots in slots_by_unit(sharded_model).items():
        if masters := [slot for slot in slots if getattr(slot.module, slot.attribute) in cast]:
            substitute_in_forward(unit, masters, lambda _, parameter: parameter.to(dtype))


def shard(
    sharded_model: nn.Module,
    mesh: Mesh,
    apart: Mapping[nn.Module, DeviceMesh | None],
    dtype: torch.dtype,
    fp32: Set[nn.Parameter],
    reshard: bool,
    sometimes: Collection[nn.Module] = (),
) -> None:
    """Each block is a unit. Everything else is the root's, which keeps tied embeddings in one group.

    `apart` are modules of which fewer ranks hold the same weights. FSDP2 casts all that it gathers, so every rank
    holds `fp32` whole. `sometimes` are blocks that only some micro-batches run. A rank would wait for them forever.
    """
    if mesh.weights is None:
        return
    # Inputs are left as the model made them: rotary tables may be fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole = {
        *fp32,
        *(parameter for parameter in sharded_model.parameters() if not parameter.ndim),
    }  # it refuses scalars
    whole |= {parameter for module, own in apart.items() if own is None for parameter in module.parameters()}
    whole |= unshardable(sharded_model, mesh)
    unit = partial(fully_shard, mp_policy=policy, ignored_params=whole)
    blocks = [block for block in structure.blocks(sharded_model) if block not in sometimes]
    for module, own in apart.items():
        if own is not None:
            unit(module, mesh=own, reshard_after_forward=reshard, shard_placement_fn=partial(_evenly, own.shape[-1]))
    for module in (*blocks, sharded_model):
        unit(
            module,
            mesh=mesh.weights,
            reshard_after_forward=reshard and module is not sharded_model,
            shard_placement_fn=_across_a_ragged_cut,
        )
    for sharded in _units(sharded_model):
        # The loss is already divided by the step's targets over all ranks, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        # Without this, ranks that use different parameters would add up gradients that do not belong together.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
        # Where all weights fit gathered, they stay so until `release`, and are gathered once in a step.
        sharded.set_reshard_after_backward(reshard, recurse=False)


def unshardable(sharded_model: nn.Module, mesh: Mesh) -> set[nn.Parameter]:
    """Those with a ragged cut and no other dimension that FSDP2 could divide."""
    ragged = filter(_is_ragged, sharded_model.parameters())
    return {parameter for parameter in ragged if parameter.ndim < 2 or parameter.shape[1] % mesh.layout.shards}


def sync_replicas(sharded_model: nn.Module, wanted: bool) -> None:
    """Whether the next backward pass also sums over HSDP's replicas. Once per step is enough."""
    if isinstance(sharded_model, FSDPModule):
        sharded_model.set_requires_all_reduce(wanted)


def reduce_all_but(sharded_model: nn.Module, idle: Collection[nn.Module], is_last: bool) -> None:
    """Before the backward pass of one stage. The layers of the rank's other stages would each add up zeros."""
    if isinstance(sharded_model, FSDPModule):
        resting = {unit for layer in idle for unit in _units(layer)}
        for unit in _units(sharded_model):
            unit.set_requires_gradient_sync(unit not in resting, recurse=False)
            unit.set_requires_all_reduce(is_last, recurse=False)


def release(sharded_model: nn.Module) -> None:
    """Free the weights that are still gathered. They would hide the next update."""
    for unit in _units(sharded_model):
        unit.reshard()


def _is_ragged(parameter: nn.Parameter) -> bool:
    """Whether it is cut into unequal numbers of rows, as a vocabulary may be."""
    return (
        isinstance(parameter, DTensor)
        and bool(len(parameter) % parameter.device_mesh.size())
        and parameter.placements == (Shard(0),)
    )


def _across_a_ragged_cut(parameter: nn.Parameter) -> Shard:
    """Where FSDP2 divides such rows again, DTensor reckons with other parts than the ranks really hold."""
    return Shard(int(_is_ragged(parameter)))


def _evenly(ranks: int, parameter: nn.Parameter) -> Shard:
    """A rank may hold fewer experts than there are ranks to shard them over, and FSDP2 would pad."""
    shape = local(parameter).shape
    return Shard(next((dim for dim, size in enumerate(shape) if size % ranks == 0), 0))


def _units(sharded_model: nn.Module) -> list[FSDPModule]:
    return [module for module in sharded_model.modules() if isinstance(module, FSDPModule)]
