"""`torch.compile` for each block, behind a switch. One graph serves all blocks of a kind and all lengths."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """For code that depends on a row's boundaries, or talks to other ranks."""
    return torch.compiler.disable(function)


class Compiled:
    def __init__(self) -> None:
        self.is_on = False

    def cover(self, block: nn.Module) -> None:
        """Before anything else wraps its `forward`. Passes without gradients are too few to be compiled for."""
        forward = block.forward
        compiled = torch.compile(forward, dynamic=True)

        @wraps(forward)
        def covered(*args: Any, **kwargs: Any) -> Any:
            return (compiled if self.is_on and torch.is_grad_enabled() else forward)(*args, **kwargs)

        block.forward = covered
