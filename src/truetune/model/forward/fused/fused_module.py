"""What all faster forms have in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from truetune.model.forward.fused.probe import Values


class FusedModule(ABC):
    """Takes the place of one module's `forward`. Any call that the probe did not cover goes to the module's own."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler does better with the plain code.
        result = None if torch.compiler.is_compiling() else self.fast(*args, **kwargs)
        return self.own(*args, **kwargs) if result is None else result

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def fast(self, *args: Any, **kwargs: Any) -> Any:
        return self.of_tensor(args[0]) if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor) else None

    def of_tensor(self, inputs: torch.Tensor) -> torch.Tensor | None:
        return None

    @staticmethod
    @abstractmethod
    def suits(module: Any) -> bool:
        """Whether it is worth a probe."""

    @abstractmethod
    def fault(self, values: Values) -> str | None:
        """May change the module, so it is asked of a copy."""
