"""Lets fp32 tensors meet 16-bit ones in a model whose code expects a single type."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from truetune.model.forward.compiled import Compiled
from truetune.private import torch as private_torch

# Where the time goes. These stay in 16 bits unless their own weight is one of the fp32 tensors.
_HEAVY = ("linear", "addmm", "conv1d", "grouped_mm", "_grouped_mm", "scaled_dot_product_attention")


class MixedTypes(TorchFunctionMode):
    """Repeats in one type an operation that torch refuses for its two. One that works is never touched.

    The compiler cannot try and repeat. It gets the casts that uncompiled passes have needed, as explicit ones.
    """

    def __init__(self, narrow: torch.dtype, compiled: Compiled | None = None) -> None:
        super().__init__()
        self.is_on = True
        self.casts: dict[str, torch.dtype] = {}  # by `_signature`
        self._narrow, self._compiled = narrow, compiled
        self._is_entered = False

    def cover(self, module: nn.Module) -> None:
        """Wraps this instance's `forward`, so that a recomputation is covered too."""
        forward = module.forward

        @wraps(forward)
        def covered(*args: Any, **kwargs: Any) -> Any:
            # Tracing through this mode is slow, so compiled blocks that need no cast run without it.
            if self._is_entered or not self.is_on or (self._compiled and self._compiled.is_on and not self.casts):
                return forward(*args, **kwargs)
            self._is_entered = True
            try:
                with self:
                    return forward(*args, **kwargs)
            finally:
                self._is_entered = False

        module.forward = covered

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            dtype = self.casts.get(_signature(function, args, kwargs))
            return function(*args, **kwargs) if dtype is None else _call_in(dtype, function, args, kwargs)
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            private_torch.reraise_if_fatal(error)
            floats = [leaf for leaf in private_torch.leaves((args, kwargs)) if leaf.is_floating_point()]
            if {tensor.dtype for tensor in floats} != {torch.float32, self._narrow}:
                raise
        name = getattr(function, "__name__", "")
        has_wide_weight = any(t.dtype == torch.float32 and private_torch.is_of_parameter(t) for t in floats)
        has_wide_weight |= name in ("linear", "conv1d") and floats[1].dtype == torch.float32
        if name.endswith("_") or "out" in kwargs:  # it writes into a tensor, which has to stay the same object
            dtype = kwargs.get("out", floats[0]).dtype
        else:
            dtype = self._narrow if name in _HEAVY and not has_wide_weight else torch.float32
        self.casts[_signature(function, args, kwargs)] = dtype
        return _call_in(dtype, function, args, kwargs)


def _signature(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
    """Name the operation and the types of its tensors."""
    types = [str(tensor.dtype) for tensor in private_torch.leaves((args, kwargs))]
    return " ".join([getattr(function, "__name__", ""), *types])


def _call_in(dtype: torch.dtype, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = private_torch.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
    return function(*args, **kwargs)
