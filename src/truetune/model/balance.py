"""The balancing loss of a mixture of experts, taken within each sample so that no layout can change it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truetune.data.batch import MicroBatch


@dataclass(frozen=True)
class Balance:
    weight: float
    chosen: int  # experts for each token


def balancing_losses(output: Any, batch: MicroBatch, chosen: int) -> torch.Tensor:
    """For each sample, what transformers calls `aux_loss` when it gets that sample alone.

    That is experts * sum(share of tokens sent to an expert * its mean probability), with all layers pooled.
    """
    layers: Sequence[torch.Tensor] = getattr(output, "router_logits", None) or ()
    if not layers:
        raise NotImplementedError("its forward pass returns no router_logits")
    sent = likely = torch.zeros((), device=batch.input_ids.device)  # become [places, experts]
    for logits in layers:
        probabilities = logits.reshape(batch.input_ids.numel(), logits.shape[-1]).float().softmax(-1)
        sent = sent + torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1.0)
        likely = likely + probabilities
    products = [sent[start:end].mean(0) @ likely[start:end].mean(0) for start, end in batch.spans]
    return torch.stack(products) * (sent.shape[1] / len(layers) ** 2)
