"""Data parallelism and mixed precision: FSDP2 or HSDP on several ranks, the same casts alone on one."""

from collections.abc import Sequence, Set

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from truetune.model import structure
from truetune.model.forward import Objective
from truetune.model.substitute import slots_by_unit, substitute_in_forward
from truetune.parallel.mesh import Mesh


def compute_in(
    objective: Objective, mesh: Mesh, dtype: torch.dtype, fp32: Set[nn.Parameter], round_frozen: bool
) -> None:
    """Weights stay in fp32 and are cast as they are used, except `fp32`. Those under adapters need no master copy."""
    if dtype == torch.float32:
        return
    for parameter in set(objective.parameters()) - fp32:
        if round_frozen and not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    if mesh.weights is None:  # FSDP2 would do it, but would copy every frozen weight in every pass
        cast = {parameter for parameter in objective.parameters() if parameter.dtype == torch.float32} - fp32
        for unit, slots in slots_by_unit(objective).items():
            masters = [slot for slot in slots if getattr(slot.module, slot.attribute) in cast]
            substitute_in_forward(unit, masters, lambda _, parameter: parameter.to(dtype))


def shard(objective: Objective, mesh: Mesh, dtype: torch.dtype, fp32: Set[nn.Parameter], reshard: bool) -> None:
    """Each block is a unit. Everything else is the root's, which keeps tied embeddings in one group.

    FSDP2 casts all that it gathers, so every rank holds `fp32` whole, and `sum_replicated` adds up their gradients.
    """
    if mesh.weights is None:
        return
    # Inputs are left as the model made them: rotary tables may be fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole = {*fp32, *(parameter for parameter in objective.parameters() if not parameter.ndim)}  # it refuses scalars
    for module in (*structure.blocks(objective), objective):
        frees = reshard and module is not objective
        fully_shard(module, mesh=mesh.weights, mp_policy=policy, reshard_after_forward=frees, ignored_params=whole)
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


def sum_replicated(parameters: Sequence[nn.Parameter], mesh: Mesh) -> None:
    """The gradients of those that are not sharded, in one collective."""
    gradients = [p.grad for p in parameters if p.grad is not None and not isinstance(p, DTensor)]
    if gradients and mesh.size > 1:
        total = mesh.sum(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, part in zip(gradients, total.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))


def release(objective: Objective) -> None:
    """After a pass without backward, gathered weights stay behind, and would hide the next update."""
    for unit in _units(objective):
        unit.reshard()


def _units(objective: nn.Module) -> list[FSDPModule]:
    return [module for module in objective.modules() if isinstance(module, FSDPModule)]
