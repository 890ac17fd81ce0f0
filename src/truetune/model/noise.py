"""The yardstick for any comparison of two ways to compute a model: how far rounding alone moves the result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from truetune.model import structure

# A difference counts when it is this many times the measured effect of rounding.
NOISE_FACTOR = 20


@contextmanager
def noisy(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Disturb the output of every layer of an fp32 model about as much as computing it in `dtype` would."""
    generator = torch.Generator(device).manual_seed(0)
    products = set(structure.linear_layers(model).values())

    def disturb(module: nn.Module, args: Any, output: Any) -> Any:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return None
        size = torch.finfo(dtype).eps / 2
        if module in products:  # summed in fp32, where the error grows with the root of the number of terms
            size += torch.finfo(torch.float32).eps * args[0].shape[-1] ** 0.5 / 8
        size = max(size, torch.finfo(torch.float32).eps)  # anything less would itself be rounded away
        return output + output * torch.empty_like(output).uniform_(-size, size, generator=generator)

    with hooked(disturb, [module for module in model.modules() if not any(True for _ in module.children())]):
        yield


@contextmanager
def hooked(hook: Callable[[nn.Module, Any, Any], Any], modules: Iterable[nn.Module]) -> Iterator[None]:
    """A temporary forward hook."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield
