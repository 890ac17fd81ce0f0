"""Finds out which config fields a model reads."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from .loading import without_hub_kernels

_MENTION = re.compile(r"""config(?:\.|,\s*["'])(\w+)""")  # as an attribute, or in a call of getattr
_INITIALISING = "_init_weights"  # what it reads does not matter, since every weight is loaded


@contextmanager
def recorded_reads() -> Iterator[set[str]]:
    """Collect the attributes that any config is asked for, also those that it does not have."""
    names: set[str] = set()
    original = PreTrainedConfig.__getattribute__

    def read(config: Any, name: str) -> Any:
        if sys._getframe(1).f_code.co_name != _INITIALISING:
            names.add(name)
        return original(config, name)

    PreTrainedConfig.__getattribute__ = read
    try:
        yield names
    finally:
        PreTrainedConfig.__getattribute__ = original


def mentioned(model: torch.nn.Module) -> set[str]:
    """Return the fields that the model's methods name. A short pass misses those of a branch for long inputs."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    classes -= set(PreTrainedModel.__mro__)
    names: set[str] = set()
    for cls in classes:
        if cls.__module__.startswith(("torch.", "peft.", "transformers.generation.")):
            continue
        for name, member in vars(cls).items():
            if name != _INITIALISING and (inspect.isfunction(member) or isinstance(member, staticmethod)):
                with suppress(OSError, TypeError):  # it has no source file
                    names.update(_MENTION.findall(inspect.getsource(member)))
    return names


def build(cls: Any, config: Any) -> dict[str, Any]:
    """Construct a model without weights, and its key-value cache. Return their state in a form that can be compared."""
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False), without_hub_kernels():
        parts = dict(cls(config).named_modules())
    with suppress(Exception):  # the model has a cache of its own
        parts |= {f"cache {number}": layer for number, layer in enumerate(DynamicCache(config=config).layers)}
    return {name: _comparable_state(part) for name, part in parts.items()}


def _comparable_state(part: Any) -> dict[str, Any]:
    """Return the class and the simple attributes of a module or cache layer, with tensors as hashes."""
    state: dict[str, Any] = {"class": type(part)}
    buffers = dict(part.named_buffers(recurse=False)) if isinstance(part, torch.nn.Module) else {}
    for key, value in (vars(part) | buffers).items():
        if isinstance(value, int | float | None):
            state[key] = value
        elif isinstance(value, str | tuple | list):
            state[key] = repr(value)
        elif isinstance(value, torch.Tensor) and not value.is_meta:
            state[key] = hash(value.detach().double().numpy().tobytes())
    return state
