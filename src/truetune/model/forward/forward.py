"""A micro-batch through the model's own forward pass, on the fast paths that the probes allowed."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from truetune.data.batching.batch import BatchFormat, MicroBatch
from truetune.data.batching.packing import Batching
from truetune.data.images.join import Positions
from truetune.model import structure
from truetune.model.forward import attention
from truetune.model.forward.head import Head, VocabularyPart, cross_entropy, weighted_sum
from truetune.model.forward.kernels.layer import Kernel
from truetune.model.structure import Model


@dataclass(frozen=True)
class FastPaths:
    """The defaults are plain transformers: one sample at a time, with the model's own attention and logits."""

    head: Head | None = None  # the chunked loss
    kernel: Kernel | None = None  # in the place of the model's own attention; needs `attention.install`
    packed: bool = False  # needs `kernel`
    by_position: bool = False  # the model is kept from looking for the samples in the row; needs `packed`
    shared: bool = False  # samples that begin alike share those positions; needs `by_position`
    pad: int | None = None  # instead of packing: the token that fills the rows of a batch
    vocabulary: VocabularyPart | None = None  # where ranks share the output layer; needs `head`
    across: attention.Across | None = None  # where ranks share a row; needs `packed`
    positions: Positions | None = None  # of images in a packed row; needs `by_position`

    @property
    def batching(self) -> Batching:
        return "packed" if self.packed else "single" if self.pad is None else "padded"

    @property
    def form(self) -> BatchFormat:
        return BatchFormat(self.pad, self.shared, positions=self.positions)


class Losses(NamedTuple):
    total: torch.Tensor  # the sum of the targets' cross-entropies, each times its weight
    each: torch.Tensor  # [targets]: the cross-entropies, unweighted and without a gradient
    balancing: torch.Tensor  # each sample's balancing loss times its number of targets, summed; or zero

    def detached(self) -> "Losses":
        return Losses(*(tensor.detach() for tensor in self))


def score(model: Model, paths: FastPaths, batch: MicroBatch, **options: Any) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Run the forward pass. Return `total` and `each` as `Losses` describes them, and the model's output."""
    if paths.head is None:
        output = call(model, paths, batch, **options)
        full = _scored(output.logits, batch).float()
        each = full.logsumexp(-1) - full.gather(1, batch.targets[:, None])[:, 0]  # see `head._exponentiate`
        return weighted_sum(each, batch.weights), each.detach(), output
    hidden, output = head_input(model, paths, batch, **options)
    layer = model.get_output_embeddings()
    total, each = cross_entropy(hidden, layer, paths.head, batch.targets, paths.vocabulary, batch.weights)
    return total, each, output


def logits(model: Model, paths: FastPaths, batch: MicroBatch) -> torch.Tensor:
    """[targets, vocabulary] in fp32, at the batch's scored places."""
    if paths.head is None:
        return _scored(call(model, paths, batch).logits, batch).float()
    return paths.head.finish(model.get_output_embeddings()(head_input(model, paths, batch)[0]).float())


def recompute_blocks(model: Model) -> None:
    """Activation checkpointing. Wraps each instance's `forward`, so the names of the tensors stay as they are."""
    for block in structure.blocks(model):
        block.forward = update_wrapper(partial(_checkpointed, block.forward), block.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Some models fill a cache although they are told not to. The second run needs it as the first found it.
    with _SharedTensors():
        again = {key: copy.deepcopy(value) for key, value in kwargs.items() if isinstance(value, Cache)}
    runs = iter([kwargs])
    return checkpoint(lambda *inputs: forward(*inputs, **next(runs, kwargs | again)), *args, use_reentrant=False)


class _SharedTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


def call(model: Model, paths: FastPaths, batch: MicroBatch, **options: Any) -> Any:
    # With a cache or an attention mask, transformers does not look for the boundaries in the positions.
    # Padding needs no mask, since no token of a causal model sees what comes after it.
    options |= {"position_ids": batch.position_ids} if paths.packed else {}
    options |= batch.images
    if structure.returns_router_logits(model):  # unasked, it would compute an aux_loss over a rank's part of a row
        options.setdefault("output_router_logits", False)
    by_position = paths.by_position or paths.across is not None
    with ExitStack() as stack:
        if by_position:  # looking waits for the device, and misreads a part of a row or a borrowed beginning
            mask = {"attention_mask": torch.ones_like(batch.input_ids)}
            if options.get("output_router_logits"):  # the model's own aux_loss would match it with a rank's routers
                inner = model.base_model.register_forward_pre_hook(lambda _, a, k: (a, k | mask), with_kwargs=True)
                stack.enter_context(inner)
            else:
                options |= mask
        if paths.kernel:
            row = attention.Row(batch.segments, paths.kernel, by_position or not paths.packed, paths.across)
            stack.enter_context(attention.packed_row(row))
        return model(input_ids=batch.input_ids, use_cache=False, return_dict=True, **options)


def head_input(model: Model, paths: FastPaths, batch: MicroBatch, **options: Any) -> tuple[torch.Tensor, Any]:
    """What the model feeds its output layer at the scored places, and its output. The layer gets no positions."""
    layer = model.get_output_embeddings()
    seen = []

    def divert(module: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        seen.append(args[0])
        return args[0][:, :0]

    with layer.register_forward_pre_hook(divert):
        output = call(model, paths, batch, **options)
    (hidden,) = seen
    return _scored(hidden, batch).to(layer.weight.dtype), output


def _scored(values: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Of [rows, tokens, width]."""
    return values.flatten(0, 1).index_select(0, batch.scored)
