"""One forward pass over shapes alone: which weights it uses, where gradients go, and what it keeps for them."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from truetune.data.batching.batch import collate
from truetune.data.samples import Sample
from truetune.model import structure
from truetune.model.forward import attention, forward
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.kernels.layer import Layer, Visibility
from truetune.model.structure import Model
from truetune.private import torch as private_torch

_MOST_CALLS = 10_000  # a layer that loops over its tokens is tried again on a few
_FEW_TOKENS = 16
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ShapeTrace:
    """Bytes are for each token of a sample of the surveyed length."""

    used: dict[str, bool] = field(default_factory=dict)  # by parameter: whether a gradient passes through it
    blocks: list[float] = field(default_factory=list)  # what each keeps for the backward pass
    outside: float = 0.0  # the same of all else, without the loss


def trace_shapes(meta_model: Model, dtype: torch.dtype, tokens: int) -> ShapeTrace | None:
    """None for a model whose code needs values to run. Its fused modules count as they would in training."""
    for paths in (FastPaths(kernel=_fused_kernel, packed=True, by_position=True), FastPaths()):
        for length in (tokens, _FEW_TOKENS):
            try:
                return _run(copy.deepcopy(meta_model).train(), paths, dtype, length)
            except _TooLongError:
                continue
            except Exception:
                break
    return None


def _run(model: Model, paths: FastPaths, dtype: torch.dtype, tokens: int) -> ShapeTrace:
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.data = parameter.data.to(dtype)
    if paths.kernel:
        attention.install(model)
    trace, blocks = _Trace(model), structure.blocks(model)
    for block in blocks:
        block.forward = partial(trace.block, block, block.forward)
    ids = np.full(tokens, 3, np.int32)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(trace.keep, lambda tensor: tensor))
        stack.enter_context(trace)
        forward.head_input(model, paths, collate([Sample(ids, ids)], _CPU))
    in_blocks = [trace.kept.get(block, 0) / tokens for block in blocks]
    named = model.named_parameters(remove_duplicate=False)
    used = {name: trace.used[id(p)] is not False for name, p in named if id(p) in trace.used}
    return ShapeTrace(used, in_blocks, trace.kept.get(None, 0) / tokens)


class _TooLongError(Exception):
    pass


class _Trace(TorchFunctionMode):
    """Positions and masks keep their values, for code that looks at them, until they meet a weight."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.used: dict[int, bool | None] = {}  # None until it has met an activation
        self.kept: dict[nn.Module | None, int] = {}
        self._weights = {id(p.untyped_storage()): (p.untyped_storage(), id(p)) for p in model.parameters()}
        self._storages = {key: storage for key, (storage, _) in self._weights.items()}
        self._examples: dict[object, tuple[nn.Module, Any]] = {}
        self._running: nn.Module | None = None
        self._calls = 0

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(storage := tensor.untyped_storage()) not in self._storages:
            self._storages[id(storage)] = storage
            self.kept[self._running] = self.kept.get(self._running, 0) + storage.nbytes()
        return tensor.detach()

    def block(self, block: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only the first of each kind runs."""
        inputs = [(tensor.shape, tensor.requires_grad) for tensor in private_torch.leaves((args, kwargs))]
        kind = repr((inputs, [(name, p.shape, p.requires_grad) for name, p in block.named_parameters()]))
        if kind not in self._examples:
            self._running = block
            self._examples[kind] = block, run(*args, **kwargs)
            self._running = None
        example, output = self._examples[kind]
        self.kept[block] = self.kept.get(example, 0)
        pairs = zip(block.parameters(), example.parameters(), strict=True)
        self.used |= {id(own): self.used[id(other)] for own, other in pairs if id(other) in self.used}
        return output

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (calls := self._calls + 1) > _MOST_CALLS:
            raise _TooLongError
        self._calls, kwargs = calls, kwargs or {}
        if function is torch.Tensor.to and not args[0].is_meta:
            return args[0].to(function(args[0].new_empty(0), *args[1:], **kwargs).dtype)
        tensors = private_torch.leaves((args, kwargs))
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        owners = [self._weights.get(id(tensor.untyped_storage()), (None, None))[1] for tensor in tensors]
        others = [tensor.requires_grad for tensor, owner in zip(tensors, owners, strict=True) if owner is None]
        for owner in filter(None, owners) if getattr(function, "__name__", "") != "__get__" else ():
            self.used[owner] = (self.used.get(owner) or any(others)) if others else self.used.get(owner)
        args, kwargs = private_torch.mapped(lambda tensor: tensor.to("meta"), (args, kwargs))
        name = getattr(function, "__name__", "")
        if name == "scaled_dot_product_attention":
            return _Attention.apply(*[*args, *map(kwargs.get, ("query", "key", "value"))][:3])
        return _Grouped.apply(*args[:2]) if "grouped_mm" in name else function(*args, **kwargs)


def _fused_kernel(
    layer: Layer,
    visibility: Visibility,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Keep what any of our kernels keeps. With sinks, that includes the output before it is rescaled."""
    output = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
    if sinks is not None:
        output = output * sinks.to(output.dtype)[:, None]
    return output.contiguous()


class _Attention(torch.autograd.Function):
    """Keeps what a fused kernel keeps. On shapes alone torch would take its quadratic one."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, output)
        return output


class _Grouped(torch.autograd.Function):
    """On shapes alone torch takes only bf16."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        return inputs.new_empty(len(inputs), stack.shape[-1])
