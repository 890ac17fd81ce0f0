"""Comparing two ways to compute one module, on made-up values in fp32."""

from collections.abc import Callable, Sequence

import torch

from truetune.errors import one_line
from truetune.private import torch as private_torch

ROWS = 7
_LIMIT = 1e-4  # of a row's norm; rounding is 1e-7


class Values:
    """Random tensors, of which the probe wants gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.leaves: list[torch.Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def constant(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def leaf(self, *shape: int) -> torch.Tensor:
        self.leaves.append(self.constant(*shape).requires_grad_())
        return self.leaves[-1]

    def rows(self, width: int) -> torch.Tensor:
        """[1, ROWS, width], from tiny to huge, so that an epsilon and a clamp both show."""
        return self.leaf(1, ROWS, width) * torch.logspace(-5, 4, ROWS, device=self.device)[:, None]

    def fault(self, own: Callable[[], object], ours: Callable[[], object]) -> str | None:
        """How the results or their gradients differ, if they do. Both get the same dropout."""
        try:
            with torch.enable_grad():
                expected, found = (self._outputs(function) for function in (own, ours))
                upstream = [self.constant(*tensor.shape) for tensor in expected]
                expected, found = ([*outputs, *self._gradients(outputs, upstream)] for outputs in (expected, found))
        except Exception as error:
            return f"it fails with {one_line(error)}"
        if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
            return "it gives other shapes"
        first_error = (
            ((a - b).norm(dim=-1) <= _LIMIT * b.norm(dim=-1)).all() for a, b in zip(found, expected, strict=True)
        )
        return None if all(first_error) else "it gives other values"

    def _outputs(self, function: Callable[[], object]) -> list[torch.Tensor]:
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            return private_torch.leaves(function())

    def _gradients(self, outputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(outputs, self.leaves, upstream, retain_graph=True, materialize_grads=True)
