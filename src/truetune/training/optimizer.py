"""AdamW or Adam on the fp32 master weights."""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from truetune.errors import brief
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


def adam(
    parameters: Sequence[nn.Parameter], options: Optimizer, mesh: Mesh, note: Callable[[str], None]
) -> torch.optim.Adam:
    """The loop sets the learning rate."""
    if fault := mesh.agree(_fused_fault(options, mesh.device)):
        note(f"Fused AdamW is off: {fault}.")
    return _build(parameters, options, 0.0, fused=not fault)


def allocate_moments(optimizer: torch.optim.Optimizer, step: int) -> None:
    """Every parameter has a gradient in every step, so all have taken the same number."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            taken = torch.tensor(float(step), device=parameter.device if group["fused"] else "cpu")
            optimizer.state[parameter] = {"step": taken, **{moment: torch.zeros_like(parameter) for moment in MOMENTS}}


def _build(parameters: Sequence[nn.Parameter], options: Optimizer, lr: float, fused: bool) -> torch.optim.Adam:
    kinds: dict[object, list[nn.Parameter]] = {}  # one kernel call takes the tensors of one mesh
    for parameter in parameters:
        kinds.setdefault(parameter.device_mesh if isinstance(parameter, DTensor) else None, []).append(parameter)
    groups = [{"params": members} for members in kinds.values() or [[]]]  # a stage may train nothing
    kind = torch.optim.AdamW if options.name == "adamw" else torch.optim.Adam
    return kind(groups, lr, options.betas, options.eps, options.weight_decay, fused=fused or None)


def _fused_fault(options: Optimizer, device: torch.device) -> str | None:
    """Three steps of the fused kernel against the plain one, on a size that no vector width divides."""
    gradients = torch.randn(3, 1031, generator=torch.Generator().manual_seed(0)).to(device)

    def moved(fused: bool) -> torch.Tensor:
        parameter = nn.Parameter(torch.zeros_like(gradients[0]))
        optimizer = _build([parameter], options, 1e-2, fused)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
        return parameter.detach()

    plain = moved(False)
    try:
        error = (moved(True) - plain).norm() / plain.norm()
    except RuntimeError as failure:
        return brief(failure)
    return None if error <= 1e-4 else f"its update is off by {error:.1e} of the plain one"
