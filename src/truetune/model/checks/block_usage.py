"""Blocks that FSDP2 cannot gather on their own: those read from outside, and those that not every pass runs."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from truetune.model import structure
from truetune.model.structure import Model
from truetune.private import torch as private_torch

_PRODUCTS = (nn.functional.linear, nn.functional.embedding)


def blocks_read_from_outside(model: Model, device: torch.device) -> list[str]:
    """Their names, from one pass over a few tokens with weights of zero. Uses up `model`, which is a skeleton."""
    trace = _traced(model, device)
    return [name for name, module in model.named_modules() if module in trace.strays]


def blocks_that_text_skips(model: Model, device: torch.device) -> list[str]:
    """The same of those that run only for an image: the tower's, and any layers that attend to it."""
    idle = set(structure.blocks(model)) - _traced(model, device).called
    return [name for name, module in model.named_modules() if module in idle]


def _traced(model: Model, device: torch.device) -> "_Trace":
    blocks = structure.blocks(model)
    trace = _Trace({id(p): block for block in blocks for p in block.parameters()}, device)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda block, _: trace.running.add(block)))
            stack.enter_context(block.register_forward_pre_hook(lambda block, _: trace.called.add(block)))
            stack.enter_context(block.register_forward_hook(lambda block, *_: trace.running.discard(block)))
        with torch.no_grad(), trace, suppress(Exception):  # the probes report a forward pass that fails
            model.eval()(input_ids=torch.arange(3, 7, device=device)[None], use_cache=False, return_dict=True)
    return trace


class _Trace(TorchFunctionMode):
    def __init__(self, owners: dict[int, nn.Module], device: torch.device) -> None:
        super().__init__()
        self.running: set[nn.Module] = set()
        self.called: set[nn.Module] = set()
        self.strays: set[nn.Module] = set()
        self._owners, self._device = owners, device

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = [leaf for leaf in private_torch.leaves((args, kwargs)) if leaf.is_meta]

        result = self._without_weights(function, args, kwargs or {}) if used else function(*args, **(kwargs or {}))
        # Outside its block a sharded weight has the master's type, so even asking for that would go wrong.
        self.strays |= {block for t in used if (block := self._owners.get(id(t))) and block not in self.running}
        return result

    def _without_weights(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Works out only the shapes where it can, since a large model's products would take minutes."""

        def real(tensor: torch.Tensor) -> torch.Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self._device) if tensor.is_meta else tensor

        if function in _PRODUCTS:
            args, kwargs = private_torch.mapped(lambda tensor: tensor.to("meta"), (args, kwargs))
            return real(function(*args, **kwargs))
        if getattr(function, "__self__", None) in (torch.Tensor.dtype, torch.Tensor.shape):
            return function(*args)
        args, kwargs = private_torch.mapped(real, (args, kwargs))
        return function(*args, **kwargs)
