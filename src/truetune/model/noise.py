"""Simulated rounding errors, which set the tolerance when two ways to compute a model are compared."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from truetune.model import structure

# A difference counts when it is this many times the measured effect of rounding.
NOISE_FACTOR = 20


@contextmanager
def noisy(
    model: nn.Module, dtype: torch.dtype, device: torch.device, fused: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Add about as much noise to every layer's output as computing it in `dtype` would, within the context.

    `fused` lists the modules that compute their result without calling their submodules.
    """
    generator = torch.Generator(device).manual_seed(0)
    linear_layers = set(structure.linear_layers(model).values())

    def add_rounding_noise(module: nn.Module, args: Any, output: Any) -> Any:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return None
        if isinstance(module, nn.Identity | nn.Dropout) and any(output is argument for argument in args):
            return None  # it has rounded nothing, and a copy would be kept for the backward pass
        amplitude = torch.finfo(dtype).eps / 2
        if module in linear_layers:  # summed in fp32, where the error grows with the root of the number of terms
            amplitude += torch.finfo(torch.float32).eps * args[0].shape[-1] ** 0.5 / 8
        amplitude = max(amplitude, torch.finfo(torch.float32).eps)  # anything less would itself be rounded away
        return _AddNoise.apply(output, amplitude, generator)

    leaves = [module for module in model.modules() if not any(True for _ in module.children())]
    with hooked(add_rounding_noise, [*leaves, *fused]):
        yield


class _AddNoise(torch.autograd.Function):
    """Adds noise to a tensor, and fresh noise to its gradient, as rounding does. Saves no tensor for backward."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, amplitude: float, generator: torch.Generator) -> torch.Tensor:
        ctx.noise = amplitude, generator
        return _add_noise(values, amplitude, generator)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _add_noise(grad_output, *ctx.noise), None, None


def _add_noise(values: torch.Tensor, amplitude: float, generator: torch.Generator) -> torch.Tensor:
    """Return `values`, each with a uniform relative error of at most `amplitude`."""
    return torch.empty_like(values).uniform_(-amplitude, amplitude, generator=generator).mul_(values).add_(values)


@contextmanager
def hooked(hook: Callable[[nn.Module, Any, Any], Any], modules: Iterable[nn.Module]) -> Iterator[None]:
    """Register a forward hook on each of `modules` for the duration of the context."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield
