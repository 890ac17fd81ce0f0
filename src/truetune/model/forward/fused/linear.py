"""A linear layer and its adapter as one autograd function, which adds the update in place."""

from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.model.forward import products
from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.forward.fused.probe import Values
from truetune.model.hooks import slots_of, substituted

_WIDTH, _RANK = 12, 3


class Linear(FusedModule):
    """Only for the sake of `products`."""

    @staticmethod
    def suits(module: Any) -> bool:
        return type(module) in (nn.Linear, Conv1D)

    def of_tensor(self, inputs: torch.Tensor) -> torch.Tensor | None:
        is_worthwhile = inputs.ndim > 1 and products.is_faster(inputs.flatten(0, -2), self.module.weight)
        return _apply(self.module, inputs) if is_worthwhile else None

    def fault(self, values: Values) -> str | None:
        return _fault(self, self.module, values, lambda inputs: _apply(self.module, inputs))


class Adapted(FusedModule):
    @staticmethod
    def suits(module: Any) -> bool:
        is_plain = type(module) is lora.Linear and Linear.suits(module.base_layer)
        return is_plain and not hasattr(module.lora_B["default"], "dropout")

    def of_tensor(self, inputs: torch.Tensor) -> torch.Tensor | None:
        layer = self.module
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        if inputs.ndim < 2 or not inputs.dtype == layer.base_layer.weight.dtype == down.dtype == up.dtype:
            return None
        dropped = layer.lora_dropout["default"](inputs)
        rows = None if dropped is inputs else dropped.flatten(0, -2)
        return _apply(layer.base_layer, inputs, rows, down, up, layer.scaling["default"])

    def fault(self, values: Values) -> str | None:
        return _fault(self, self.module.base_layer, values, self.of_tensor)


def _apply(layer: Any, inputs: torch.Tensor, *adapter: Any) -> torch.Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    outputs = _Product.apply(inputs.flatten(0, -2), weight, layer.bias, *(adapter or (None, None, None, 1.0)))
    return outputs.view(*inputs.shape[:-1], len(weight))


def _fault(form: FusedModule, base: Any, values: Values, ours: Any) -> str | None:
    base.nf = wide = 2 * _WIDTH
    shapes = {"bias": (wide,), "lora_A": (_RANK, _WIDTH), "lora_B": (wide, _RANK)}
    matrix = (_WIDTH, wide) if isinstance(base, Conv1D) else (wide, _WIDTH)

    def small(name: str, _: torch.Tensor) -> torch.Tensor:
        return values.leaf(*next((shape for word, shape in shapes.items() if word in name), matrix))

    inputs = values.leaf(2, 3, _WIDTH)
    with substituted(slots_of(form.module), small):
        return values.fault(lambda: form.own(inputs), lambda: ours(inputs))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dropped: torch.Tensor | None,
        down: torch.Tensor | None,
        up: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        """`dropped` is what the adapter reads, where that is not `inputs`."""
        outputs, low = products.linear(inputs, weight, bias), None
        if down is not None and up is not None:
            low = ((inputs if dropped is None else dropped) @ down.T).mul_(scale)
            outputs.addmm_(low, up.T)
        is_needed = ctx.needs_input_grad[1] or (low is not None and dropped is None)
        ctx.save_for_backward(inputs if is_needed else None, weight, dropped, down, up, low)
        ctx.scale = scale
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, dropped, down, up, low = ctx.saved_tensors
        wanted, upstream = ctx.needs_input_grad, upstream.contiguous()
        to_inputs = products.linear(upstream, weight.T) if wanted[0] else None
        to_weight = products.outer(upstream, inputs) if wanted[1] else None
        to_bias = upstream.sum(0) if wanted[2] else None
        to_dropped = to_down = to_up = None
        if low is not None:
            to_low = (upstream @ up).mul_(ctx.scale)
            to_down, to_up = to_low.T @ (inputs if dropped is None else dropped), upstream.T @ low
            if wanted[3]:
                to_dropped = to_low @ down
            elif dropped is None and to_inputs is not None:
                to_inputs.addmm_(to_low, down)
        return to_inputs, to_weight, to_bias, to_dropped, to_down, to_up, None
