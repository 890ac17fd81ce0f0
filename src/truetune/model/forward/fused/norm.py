"""RMS norms, which models spell out as six operations that each keep a tensor."""

from typing import Any

import torch
from torch.nn import functional

from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.forward.fused.probe import Values
from truetune.model.hooks import slots_of, substituted


class Norm(FusedModule):
    OFFSET = 0.0  # added to the weight

    @staticmethod
    def suits(module: Any) -> bool:
        return _epsilon(module) is not None and {k: t.ndim for k, t in module.state_dict().items()} == {"weight": 1}

    def of_tensor(self, inputs: torch.Tensor) -> torch.Tensor | None:
        weight, epsilon = self.module.weight, _epsilon(self.module)
        if inputs.dtype != weight.dtype or inputs.shape[-1:] != weight.shape or not inputs.numel():
            return None
        if inputs.is_cuda and not self.OFFSET:
            return functional.rms_norm(inputs, weight.shape, weight, epsilon)
        return _Norm.apply(inputs, weight.float() + self.OFFSET if self.OFFSET else weight.float(), epsilon)

    def fault(self, values: Values) -> str | None:
        inputs = values.rows(len(self.module.weight))
        with substituted(slots_of(self.module), lambda _, weight: values.leaf(len(weight))):
            return values.fault(lambda: self.own(inputs), lambda: self.of_tensor(inputs))


class OffsetNorm(Norm):
    OFFSET = 1.0


def _epsilon(module: Any) -> float | None:
    values = (getattr(module, name, None) for name in ("variance_epsilon", "eps", "epsilon"))
    return next((value for value in values if isinstance(value, float)), None)


class _Norm(torch.autograd.Function):
    """In fp32. Its gradient is that of a layer norm about a mean of 0, without the part that comes from the mean."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        factor = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        factor = factor.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, factor)
        return (inputs * factor).mul_(weight).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, factor = ctx.saved_tensors
        upstream, factor = upstream.float().contiguous(), factor.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        to_inputs, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, inputs.float(), weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
        )
        return to_inputs.add_((upstream @ weight)[..., None] * (factor / len(weight))), to_weight, None
