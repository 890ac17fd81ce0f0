"""The result of one verification check, and the KL divergence that the numerical checks use."""

import math
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Check:
    """A measured value and its tolerance, `limit`. The fields are keys of probes.json and verification.json."""

    name: str
    value: float
    limit: float
    detail: str

    @property
    def passed(self) -> bool:
        """Return whether the value is within the limit. NaN on either side fails, and so does an infinite limit."""
        return self.value <= self.limit < math.inf

    def as_json(self) -> dict[str, Any]:
        """Return the entry for verification.json, with null for a number that is not finite."""
        value = self.value if math.isfinite(self.value) else None
        limit = self.limit if math.isfinite(self.limit) else None
        return {"name": self.name, "passed": self.passed, "value": value, "limit": limit, "detail": self.detail}


def divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return KL(reference || other) in nats, [positions], from log-probabilities [positions, outcomes]."""
    # The terms p * (q/p - 1 - log(q/p)) have the usual sum, but none is negative, so nothing cancels.
    gap = torch.where(reference == other, 0.0, other - reference)
    return torch.where(reference == -math.inf, other.exp(), reference.exp() * (gap.expm1() - gap)).sum(-1)
