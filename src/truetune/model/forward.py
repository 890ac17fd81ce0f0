"""A micro-batch through the model's own forward pass, on the fast paths that the probes allowed."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from truetune.data.batch import MicroBatch
from truetune.model import attention, structure
from truetune.model.head import Head, cross_entropy
from truetune.model.structure import Model


@dataclass(frozen=True)
class Paths:
    """The defaults are plain transformers: one sample at a time, with the model's own attention and logits."""

    head: Head | None = None  # the chunked loss
    packed: bool = False  # needs `attention.install`
    varlen: bool = False


class Objective(nn.Module):
    """The supervised loss as a module, so that it runs while a sharded output layer is gathered."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.paths = Paths()

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum of the targets' cross-entropies, and each of them [targets] without a gradient."""
        if self.paths.head is None:
            losses = functional.cross_entropy(logits(self.model, self.paths, batch), batch.targets, reduction="none")
            return losses.sum(), losses.detach()
        hidden = _head_input(self.model, self.paths, batch)
        return cross_entropy(hidden, self.model.get_output_embeddings(), self.paths.head, batch.targets)


def logits(model: Model, paths: Paths, batch: MicroBatch) -> torch.Tensor:
    """[targets, vocabulary] in fp32, at the batch's scored places."""
    if paths.head is None:
        return _call(model, paths, batch).logits[0, batch.scored].float()
    return paths.head.finish(model.get_output_embeddings()(_head_input(model, paths, batch)).float())


def recompute_blocks(model: Model) -> None:
    """Activation checkpointing. Wraps each instance's `forward`, so the names of the tensors stay as they are."""
    for block in structure.blocks(model):
        block.forward = update_wrapper(partial(_checkpointed, block.forward), block.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _call(model: Model, paths: Paths, batch: MicroBatch) -> Any:
    # No cache and no attention mask: with either, transformers stops looking for the boundaries in the positions.
    positions = {"position_ids": batch.position_ids} if paths.packed else {}
    with attention.packed_row(batch.segments, paths.varlen) if paths.packed else nullcontext():
        return model(input_ids=batch.input_ids, use_cache=False, return_dict=True, **positions)


def _head_input(model: Model, paths: Paths, batch: MicroBatch) -> torch.Tensor:
    """What the model feeds its output layer at the scored places. The layer itself gets no positions to work on."""
    layer = model.get_output_embeddings()
    seen = []

    def divert(module: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        seen.append(args[0])
        return args[0][:, :0]

    with layer.register_forward_pre_hook(divert):
        _call(model, paths, batch)
    (hidden,) = seen
    return hidden[0, batch.scored].to(layer.weight.dtype)
