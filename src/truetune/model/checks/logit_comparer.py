"""What every probe measures with: random samples, their logits on the mirror, and how far rounding moves those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from truetune.data.batching.batch import collate
from truetune.data.samples import IGNORE, Sample
from truetune.errors import one_line
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward.forward import FastPaths
from truetune.model.loading.source import vocabulary
from truetune.model.noise import NOISE_FACTOR
from truetune.private import torch as private_torch

SCORED = 12  # tokens at the end of a sample


@dataclass(frozen=True)
class Baseline:
    """The model's own logits for a sample, and how far from them a result may be."""

    sample: Sample
    logits: torch.Tensor
    limit: float

    def excess(self, logits: torch.Tensor, what: str) -> str | None:
        return excess(logits, self.logits, self.limit, what)


class LogitComparer:
    """Every rank uses it alike. `first_error` turns one rank's objection into that of all."""

    def __init__(
        self,
        reference_model: ReferenceModel,
        first_error: Callable[[str | None], str | None],
        can_recover: bool = False,
    ) -> None:
        """With `can_recover`, a probe that runs out of GPU memory objects instead of raising."""
        self.reference_model, self.first_error, self._can_recover = reference_model, first_error, can_recover
        self._random = np.random.default_rng(0)

    def attempt(self, probe: Callable[[], str | None]) -> str | None:
        """The probe's objection. A model that breaks on a fast path objects too."""
        try:
            fault = probe()
        except NotImplementedError as error:
            fault = str(error)
        except torch.OutOfMemoryError:
            if not self._can_recover:
                raise
            fault = "the GPU has no room to check it"
        except Exception as error:
            private_torch.reraise_if_fatal(error)
            fault = f"the model fails with {one_line(error)}"
        return self.first_error(fault)

    def limit(self, paths: FastPaths, sample: Sample, exact: torch.Tensor) -> float:
        with self.reference_model.noisy(torch.float32):
            return NOISE_FACTOR * _distance(self.logits(paths, [sample]), exact)

    def logits(self, paths: FastPaths, samples: Sequence[Sample]) -> torch.Tensor:
        return self.reference_model.logits(paths, collate(samples, self.reference_model.device, paths.form))

    def sample(self, length: int, scored: int = SCORED) -> Sample:
        """Random tokens from the middle of the vocabulary, away from control tokens. Only its end is scored."""
        size = vocabulary(self.reference_model.model.config)
        ids = self._random.integers(size // 8, max(size // 2, 2), length, dtype=np.int32)
        labels = np.where(np.arange(length) >= length - scored, ids, IGNORE).astype(np.int32)
        return Sample(ids, labels)

    def sibling(self, sample: Sample) -> Sample:
        """It begins alike, up to the middle of the scored tokens."""
        ending = self.sample(min(SCORED, len(sample)) // 2).input_ids
        ids = np.concatenate([sample.input_ids[: -len(ending)], ending])
        return Sample(ids, np.where(sample.labels == IGNORE, sample.labels, ids))


def excess(logits: torch.Tensor, reference: torch.Tensor, limit: float, what: str) -> str | None:
    distance = _distance(logits, reference) if logits.shape == reference.shape else math.inf
    return None if distance <= limit else f"{what} (off by {distance:.1e}; rounding explains {limit:.1e})"


def _distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest spread of the difference at any position. A shift of all logits changes no probability."""
    return torch.where(logits == reference, 0.0, logits - reference).std(-1).max().item()
