"""The load-balancing loss of a mixture of experts, computed per sample so that no layout can change it."""

from dataclasses import dataclass

import numpy as np
import torch

from truetune.data.batching.batch import MicroBatch, send


@dataclass(frozen=True)
class Balance:
    """The settings of the load-balancing loss."""

    weight: float  # Its coefficient in the training loss.
    chosen: int  # The number of experts that each token is routed to.


def membership(batch: MicroBatch) -> torch.Tensor:
    """Return [samples, rows, tokens], which is 1 where a token belongs to a sample, its shared prefix included."""
    ids = batch.input_ids
    member = np.zeros((len(batch.token_indices), ids.numel()), np.bool_)
    for row, token_indices in zip(member, batch.token_indices, strict=True):
        local = token_indices - batch.first_token_index
        row[local[(local >= 0) & (local < len(row))]] = True
    return send(member, ids.device, torch.bool).view(-1, *ids.shape).float()


def tally(logits: torch.Tensor, member: torch.Tensor, balance: Balance) -> torch.Tensor:
    """Return [samples, 2, experts]: the number of tokens routed to each expert, and the sum of its probabilities.

    `logits` [rows * tokens, experts] are those of one router, and `member` is the result of `membership`.
    """
    probabilities = logits.reshape(member[0].numel(), logits.shape[-1]).float().softmax(-1)
    routed = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(balance.chosen).indices, 1.0)
    return (member.flatten(1) @ torch.cat([routed, probabilities], 1)).unflatten(1, (2, -1))


def losses(total: torch.Tensor, balance: Balance) -> torch.Tensor:
    """Return [samples]: the `aux_loss` that transformers computes for each sample on its own.

    `total` is the sum of `tally` over all routers. The loss is
    `experts * sum(fraction of tokens routed to an expert * its mean probability)`, with all layers pooled.
    """
    routed, probabilities = total.unbind(1)
    return routed.shape[1] * (routed * probabilities).sum(1) / (routed.detach().sum(1) / balance.chosen).square()


def weighted_loss(total: torch.Tensor, batch: MicroBatch, balance: Balance) -> torch.Tensor:
    """Return the sum over the samples of balancing loss * number of targets. `total` is as in `losses`."""
    return losses(total, balance) @ send(np.array(batch.target_counts), total.device, total.dtype)
