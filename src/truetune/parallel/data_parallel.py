"""Data parallelism and mixed precision: FSDP2 or HSDP on several ranks, the same casts alone on one."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from truetune.model import structure
from truetune.model.forward import Objective
from truetune.model.substitute import slots_by_unit, substitute_in_forward
from truetune.parallel.mesh import Mesh


def compute_in(objective: Objective, mesh: Mesh, dtype: torch.dtype, round_frozen: bool) -> None:
    """Weights stay in fp32 and are cast as they are used. Those under adapters need no such master copy."""
    if dtype == torch.float32:
        return
    for parameter in objective.parameters():
        if round_frozen and not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    if mesh.weights is None:  # FSDP2 would do it, but would copy every frozen weight in every pass
        for unit, slots in slots_by_unit(objective).items():
            masters = [slot for slot in slots if getattr(slot.module, slot.attribute).dtype == torch.float32]
            substitute_in_forward(unit, masters, lambda _, parameter: parameter.to(dtype))


def shard(objective: Objective, mesh: Mesh, dtype: torch.dtype, reshard_after_forward: bool) -> None:
    """Each block is a unit. Everything else is the root's, which keeps tied embeddings in one group."""
    if mesh.weights is None:
        return
    # Inputs are left as the model made them: rotary tables may be fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in structure.blocks(objective):
        fully_shard(block, mesh=mesh.weights, mp_policy=policy, reshard_after_forward=reshard_after_forward)
    fully_shard(objective, mesh=mesh.weights, mp_policy=policy, reshard_after_forward=False)
    for unit in _units(objective):
        # The loss is already divided by the step's targets over all ranks, so gradients are summed, not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        # Without this, ranks that use different parameters would add up gradients that do not belong together.
        unit.set_reduce_scatter_unused_params(True, recurse=False)


def sync_replicas(objective: Objective, wanted: bool) -> None:
    """Whether the next backward pass also sums over HSDP's replicas. Once per step is enough."""
    if isinstance(objective, FSDPModule):
        objective.set_requires_all_reduce(wanted)


def release(objective: Objective) -> None:
    """After a pass without backward, gathered weights stay behind, and would hide the next update."""
    for unit in _units(objective):
        unit.reshard()


def _units(objective: nn.Module) -> list[FSDPModule]:
    return [module for module in objective.modules() if isinstance(module, FSDPModule)]
