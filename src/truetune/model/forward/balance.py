"""The balancing loss of a mixture of experts, taken within each sample so that no layout can change it."""

from dataclasses import dataclass

import numpy as np
import torch

from truetune.data.batching.batch import MicroBatch, send


@dataclass(frozen=True)
class Balance:
    weight: float
    chosen: int  # experts for each token


def membership(batch: MicroBatch) -> torch.Tensor:
    """[samples, rows, tokens]: 1 where a token is that sample's, be it borrowed."""
    ids = batch.input_ids
    member = np.zeros((len(batch.places), ids.numel()), np.bool_)
    for row, places in zip(member, (places - batch.first_place for places in batch.places), strict=True):
        row[places[(places >= 0) & (places < len(row))]] = True
    return send(member, ids.device, torch.bool).view(-1, *ids.shape).float()


def tally(logits: torch.Tensor, member: torch.Tensor, balance: Balance) -> torch.Tensor:
    """[samples, 2, experts] of one router: the tokens sent to each expert, and the sum of its probabilities."""
    probabilities = logits.reshape(member[0].numel(), logits.shape[-1]).float().softmax(-1)
    sent = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(balance.chosen).indices, 1.0)
    return (member.flatten(1) @ torch.cat([sent, probabilities], 1)).unflatten(1, (2, -1))


def losses(total: torch.Tensor, balance: Balance) -> torch.Tensor:
    """From the sum of all routers' tallies: for each sample, what transformers calls `aux_loss` when it gets it alone.

    That is experts * sum(share of tokens sent to an expert * its mean probability), with all layers pooled.
    """
    sent, likely = total.unbind(1)
    return sent.shape[1] * (sent * likely).sum(1) / (sent.detach().sum(1) / balance.chosen).square()


def weighted_loss(total: torch.Tensor, batch: MicroBatch, balance: Balance) -> torch.Tensor:
    """Each sample's times its number of targets, summed."""
    return losses(total, balance) @ send(np.array(batch.counts), total.device, total.dtype)
