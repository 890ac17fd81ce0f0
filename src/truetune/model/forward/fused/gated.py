"""Fused gated MLPs. The backward pass recomputes the activation, which saves keeping one wide tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from truetune.model.forward.fused.equivalence import FusionCheck
from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.hooks import slots_of, substituted

# The layers of a gated MLP, with the (in, out) features that the check gives them.
_SHAPES = {"gate_proj": (8, 12), "up_proj": (8, 12), "down_proj": (12, 8)}


class GatedMLP(FusedModule):
    """An MLP that computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""

    @staticmethod
    def matches(module: Any) -> bool:
        children = dict(module.named_children())
        if not _SHAPES.keys() <= children.keys() or not hasattr(module, "act_fn"):
            return False
        return all(name.partition(".")[0] in _SHAPES for name in module.state_dict())

    def forward_tensor(self, inputs: torch.Tensor) -> torch.Tensor:
        """Run the MLP. Its layers are called as modules, so that their hooks and adapters still apply."""
        mlp = self.module
        gate = mlp.gate_proj(inputs)
        up = mlp.up_proj(inputs)
        if gate.dtype != up.dtype:
            return mlp.down_proj(mlp.act_fn(gate) * up)
        return mlp.down_proj(_Gate.apply(gate, up, mlp.act_fn))

    def check(self, checker: FusionCheck) -> str | None:
        for name, shape in _SHAPES.items():
            setattr(self.module, name, nn.Linear(*shape, device="meta"))
        inputs = checker.rows(_SHAPES["up_proj"][0])
        with substituted(slots_of(self.module), lambda _, parameter: checker.leaf(*parameter.shape)):
            return checker.compare(lambda: self.stock_forward(inputs), lambda: self.forward_tensor(inputs))


class _Gate(torch.autograd.Function):
    """Computes `activate(gate) * up`, and saves only `gate` and `up` for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, activate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activate = activate
        activated = activate(gate)
        # An identity activation returns its input, which must not be overwritten.
        return activated * up if activated is gate else activated.mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activated = ctx.activate(gate)
        (grad_gate,) = torch.autograd.grad(activated, gate, grad_output * up)
        grad_up = grad_output * activated if activated is gate else activated.detach().mul_(grad_output)
        return grad_gate, grad_up, None
