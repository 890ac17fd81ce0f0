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
def noisy(
    model: nn.Module, dtype: torch.dtype, device: torch.device, fused: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Disturb the output of every layer of a model about as much as computing it in `dtype` would.

    `fused` are modules that compute their result without calling the layers inside them.
    """
    generator = torch.Generator(device).manual_seed(0)
    products = set(structure.linear_layers(model).values())

    def disturb(module: nn.Module, args: Any, output: Any) -> Any:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return None
        if isinstance(module, nn.Identity | nn.Dropout) and any(output is given for given in args):
            return None  # it has rounded nothing, and a copy would be kept for the backward pass
        size = torch.finfo(dtype).eps / 2
        if module in products:  # summed in fp32, where the error grows with the root of the number of terms
            size += torch.finfo(torch.float32).eps * args[0].shape[-1] ** 0.5 / 8
        size = max(size, torch.finfo(torch.float32).eps)  # anything less would itself be rounded away
        return _Disturbed.apply(output, size, generator)

    leaves = [module for module in model.modules() if not any(True for _ in module.children())]
    with hooked(disturb, [*leaves, *fused]):
        yield


class _Disturbed(torch.autograd.Function):
    """Disturbs the gradient with new noise, as rounding does, so that nothing is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
        ctx.noise = size, generator
        return _disturb(values, size, generator)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _disturb(upstream, *ctx.noise), None, None


def _disturb(values: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(values).uniform_(-size, size, generator=generator).mul_(values).add_(values)


@contextmanager
def hooked(hook: Callable[[nn.Module, Any, Any], Any], modules: Iterable[nn.Module]) -> Iterator[None]:
    """A temporary forward hook."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield
