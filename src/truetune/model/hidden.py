"""The hidden states that go into a module and come out of it, however it is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Change = Callable[[torch.Tensor], torch.Tensor]


def among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else kwargs[_key(kwargs)]


def on_input(module: nn.Module, change: Change) -> RemovableHandle:
    """Runs before the hooks that are there already."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        changed = change(among(args, kwargs))
        return ((changed, *args[1:]), kwargs) if args else (args, kwargs | {_key(kwargs): changed})

    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def on_output(module: nn.Module, change: Change) -> RemovableHandle:
    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        return change(output) if isinstance(output, torch.Tensor) else (change(output[0]), *output[1:])

    return module.register_forward_hook(hook)


def _key(kwargs: dict[str, Any]) -> str:
    if "hidden_states" in kwargs:
        return "hidden_states"
    return next(key for key, value in kwargs.items() if isinstance(value, torch.Tensor) and value.is_floating_point())
