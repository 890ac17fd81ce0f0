"""What a check is, and the measure that the numerical ones use."""

import math
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    detail: str

    @property
    def passed(self) -> bool:
        """NaN fails, on either side, and so does a limit that would admit anything."""
        return self.value <= self.limit < math.inf

    def as_json(self) -> dict[str, Any]:
        value, limit = (number if math.isfinite(number) else None for number in (self.value, self.limit))
        return {"name": self.name, "passed": self.passed, "value": value, "limit": limit, "detail": self.detail}


def divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL(reference, other) in nats at each position, from log-probabilities [positions, outcomes]."""
    # The terms p * (q/p - 1 - log(q/p)) have the usual sum, but none is negative, so nothing cancels.
    gap = torch.where(reference == other, 0.0, other - reference)
    return torch.where(reference == -math.inf, other.exp(), reference.exp() * (gap.expm1() - gap)).sum(-1)
