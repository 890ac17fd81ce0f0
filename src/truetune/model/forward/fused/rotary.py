"""Rotary positions without the rotated copy. Models call a function for them, which one instance gets another of."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch

from truetune.model.forward.fused.fused_module import FusedModule
from truetune.model.forward.fused.probe import ROWS, Values

_NAME = "apply_rotary_pos_emb"


class Rotary(FusedModule):
    @staticmethod
    def suits(module: Any) -> bool:
        inner = inspect.unwrap(type(module).forward)
        return isinstance(inner, FunctionType) and _NAME in inner.__code__.co_names and _NAME in inner.__globals__

    def fast(self, *args: Any, **kwargs: Any) -> Any:
        return _rebound(type(self.module).forward)(self.module, *args, **kwargs)

    def fault(self, values: Values) -> str | None:
        own = inspect.unwrap(type(self.module).forward).__globals__[_NAME]
        states = [values.leaf(2, ROWS, heads, 8).transpose(1, 2) for heads in (4, 3)]
        inputs = (*states, values.constant(2, ROWS, 8), values.constant(2, ROWS, 8))
        return values.fault(lambda: own(*inputs), lambda: _rotate(own, *inputs))


@cache
def _rebound(function: Any) -> Callable[..., Any]:
    """A copy, decorators and all, that finds our function under that name. The original stays as it is."""
    if not isinstance(function, FunctionType):
        return function
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = cells and tuple(CellType(_rebound(inner)) if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = names | {_NAME: partial(_rotate, names[_NAME])}
    twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or [getattr(argument, "ndim", None) for argument in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    if len({(tensor.dtype, tensor.shape[-2:]) for tensor in args}) > 1 or cos.requires_grad or sin.requires_grad:
        return own(*args)
    return _Rotation.apply(query, cos[:, None], sin[:, None]), _Rotation.apply(key, cos[:, None], sin[:, None])


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(states, cos, first, second, -1)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(upstream, cos, second, first, 1), None, None


def _turned(
    states: torch.Tensor, cos: torch.Tensor, first: torch.Tensor, second: torch.Tensor, sign: int
) -> torch.Tensor:
    result = states * cos
    (left, right), (to_left, to_right) = states.chunk(2, -1), result.chunk(2, -1)
    to_left.addcmul_(right, first, value=sign)
    to_right.addcmul_(left, second, value=-sign)
    return result
