"""The interface between an objective and the training loop.

The chunked loss forms its gradient during the forward pass, so no other loss can backpropagate through it. An objective
returns a weight for each target instead, and the engine backpropagates `sum(weight * cross-entropy) / divisor`. That is
the gradient of any loss of the targets' log-probabilities, if `weight / divisor` is `-d loss / d log-probability`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from truetune.data.samples import Sample, Samples


@dataclass(frozen=True)
class Weighting:
    """An objective's result for one step or one validation set."""

    # What the summed loss is divided by, such as the number of targets or of preference pairs.
    # It is also the weight of a validation set in the overall validation loss.
    divisor: int
    # One [targets] tensor for each sample, of any sign. None keeps the samples' own weights, which default to 1.
    weights: Sequence[torch.Tensor] | None = None
    # The loss to report. None reports the weighted cross-entropy, divided by `divisor`.
    loss: float | None = None
    # Means to log beside the loss.
    metrics: Mapping[str, float] = field(default_factory=dict)


class Logprobs(Protocol):
    """The forward pass that the engine offers to an objective."""

    def __call__(self, samples: Iterable[Sample], adapters: bool = True) -> list[torch.Tensor]:
        """Return each sample's log-probabilities, [targets] in fp32 on the CPU, without gradients or dropout.

        With `adapters=False` they are those of the model without LoRA. Every rank must make the same calls.
        """


class Objective(Protocol):
    """A training loss, expressed as a weight for each target."""

    @property
    def allows_dropout(self) -> bool:
        """Return whether the training pass may use dropout.

        It may not if the weights depend on `logprobs`, which runs without dropout.
        """

    def weigh(self, samples: Samples, logprobs: Logprobs) -> Weighting:
        """Return the weights for a step or a validation set. Every rank must call this, and get the same result."""
