"""Gated MLPs. The activation is computed again for the backward pass, so one wide tensor less is kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.forward.fused.probe import Values
from truetune.model.hooks import slots_of, substituted

_SHAPES = {"gate_proj": (8, 12), "up_proj": (8, 12), "down_proj": (12, 8)}


class Gated(FusedModule):
    @staticmethod
    def suits(module: Any) -> bool:
        children = dict(module.named_children())
        if not _SHAPES.keys() <= children.keys() or not hasattr(module, "act_fn"):
            return False
        return all(name.partition(".")[0] in _SHAPES for name in module.state_dict())

    def of_tensor(self, inputs: torch.Tensor) -> torch.Tensor:
        """The layers are called as modules, so that their hooks and adapters stay."""
        mlp = self.module
        gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
        return mlp.down_proj(_Gate.apply(gate, up, mlp.act_fn) if gate.dtype == up.dtype else mlp.act_fn(gate) * up)

    def fault(self, values: Values) -> str | None:
        for name, shape in _SHAPES.items():
            setattr(self.module, name, nn.Linear(*shape, device="meta"))
        inputs = values.rows(_SHAPES["up_proj"][0])
        with substituted(slots_of(self.module), lambda _, parameter: values.leaf(*parameter.shape)):
            return values.fault(lambda: self.own(inputs), lambda: self.of_tensor(inputs))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, activate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activate, active = activate, activate(gate)
        return active * up if active is gate else active.mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            active = ctx.activate(gate := gate.detach().requires_grad_())
        (to_gate,) = torch.autograd.grad(active, gate, upstream * up)
        return to_gate, upstream * active if active is gate else active.detach().mul_(upstream), None
