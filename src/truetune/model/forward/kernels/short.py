"""Attention for a row of short samples on a CPU, from plain matrix products.

torch's flash kernel computes hidden scores too, unless a whole run of 512 keys is hidden, and computes all scores again
in the backward pass. Here a block of queries meets only the keys that it sees, the heads of a group share one product,
and the softmax's result is kept. That is about half the work, and for short samples little memory.

The products are in fp32 for bf16 inputs too, since a product in bf16 would round the scores. What is kept for the
backward pass has the inputs' dtype.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from truetune.data.batching.batch import Segments
from truetune.model.forward import products
from truetune.model.forward.kernels.layer import Layer, Visibility
from truetune.private import torch as private_torch

BLOCK_QUERIES = 64  # The usual number of queries in a block.
MOST_KEPT = 4  # The most that a row keeps of the softmax's results, as a multiple of the size of its queries.
_CPU = torch.device("cpu")


class _Block(NamedTuple):
    """Consecutive queries of one sample, and the keys that they see."""

    queries: slice  # in the row
    keys: slice  # in the row's keys
    bias: torch.Tensor  # [queries, the last keys]. Every query sees the keys before those.


def serves(layer: Layer, visibility: Visibility, query: torch.Tensor) -> bool:
    """Return whether `attend` can compute this layer, and the row's samples are short enough for it."""
    if not (query.is_cpu and serves_dtype(layer.dtype) and layer.has_standard_softmax and not layer.dropout):
        return False
    mean_keys = visibility.cached("mean keys", partial(_mean_keys, visibility))
    return mean_keys <= MOST_KEPT * layer.size and _is_correct(layer.dtype)


def serves_dtype(dtype: torch.dtype) -> bool:
    """Return whether `attend` is meant for this dtype. torch's kernel keeps bf16 where it can multiply with AMX."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and "amx_bf16" not in products.bf16_instructions())


def attend(
    layer: Layer, visibility: Visibility, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Compute attention as `Kernel` describes it."""
    blocks = visibility.cached("short", partial(_blocks, visibility, BLOCK_QUERIES))
    return _Attention.apply(query.squeeze(0), key.squeeze(0), value.squeeze(0), blocks, layer.scale)[None]


def _cut(visibility: Visibility, prefix: int, length: int, size: int) -> list[tuple[range, range]]:
    """Cut a sample's queries into even blocks of about `size`. Return the positions of their queries and keys."""
    step = math.ceil((length - prefix) / max(1, round((length - prefix) / size)))
    blocks = [range(start, min(start + step, length)) for start in range(prefix, length, step)]
    return [(queries, range(visibility.first_key(queries.start), queries.stop)) for queries in blocks]


def _mean_keys(visibility: Visibility) -> float:
    """Return how many scores `attend` computes for each query and head."""
    segments = visibility.segments
    samples = zip(segments.prefix_lengths, segments.key_lengths, strict=True)
    blocks = (block for sample in samples for block in _cut(visibility, *sample, BLOCK_QUERIES))
    return sum(len(queries) * len(keys) for queries, keys in blocks) / sum(segments.lengths)


def _blocks(visibility: Visibility, size: int) -> list[_Block]:
    segments = visibility.segments
    blocks = []
    first_query = first_key = 0  # of the sample, in the row
    for prefix, length in zip(segments.prefix_lengths, segments.key_lengths, strict=True):
        for queries, keys in _cut(visibility, prefix, length, size):
            is_causal = visibility.first_key(queries[-1]) == keys.start
            bias = visibility.bias(queries, queries if is_causal else keys, _CPU, torch.float32)
            in_row = slice(first_query + queries.start - prefix, first_query + queries.stop - prefix)
            blocks.append(_Block(in_row, slice(first_key + keys.start, first_key + keys.stop), bias))
        first_query += length - prefix
        first_key += length
    return blocks


def _grouped(states: torch.Tensor, key_heads: int) -> torch.Tensor:
    """Return [key heads, heads in a group * tokens, size] for `states` [heads, tokens, size]."""
    return states.contiguous().view(key_heads, -1, states.shape[2])


def _operands(key: torch.Tensor, value: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scaled keys and the values in fp32."""
    return key.float() * scale, value.float()


class _Attention(torch.autograd.Function):
    """Takes [heads, tokens, size], and returns [tokens, heads, value size]."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: list[_Block], scale: float
    ) -> torch.Tensor:
        heads, tokens, _ = query.shape
        saved = [key.contiguous(), value.contiguous()]
        key, value = _operands(saved[0], saved[1], scale)
        output = query.new_empty(tokens, heads, value.shape[2])
        for block in blocks:
            queries = _grouped(query[:, block.queries], len(key))
            scores = torch.bmm(queries.float(), key[:, block.keys].mT)
            rows, columns = block.bias.shape
            scores.view(heads, rows, -1)[:, :, -columns:].add_(block.bias)
            weights = torch.softmax(scores, -1, out=scores)
            output[block.queries] = torch.bmm(weights, value[:, block.keys]).view(heads, rows, -1).transpose(0, 1)
            if any(ctx.needs_input_grad):
                saved += [queries, weights.to(query.dtype)]
        ctx.save_for_backward(*saved)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        key, value, *saved = ctx.saved_tensors
        key, value = _operands(key, value, ctx.scale)
        tokens, heads, _ = grad_output.shape
        size = key.shape[2]
        grad_query = grad_output.new_empty(tokens, heads, size).transpose(0, 1)  # in the projection's layout
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        for block, kept_queries, kept_weights in zip(ctx.blocks, saved[::2], saved[1::2], strict=True):
            queries, weights = kept_queries.float(), kept_weights.float()
            if kept_weights.dtype != weights.dtype:
                # Unless the rounded weights add up to 1, what all keys have in common gets into the queries' gradient.
                weights /= weights.sum(-1, keepdim=True)
            grad_block = _grouped(grad_output[block.queries].transpose(0, 1), len(key)).float()
            grad_value[:, block.keys].add_(torch.bmm(weights.mT, grad_block))
            grad_scores = torch.bmm(grad_block, value[:, block.keys].mT)
            private_torch.softmax_backward_in_place(grad_scores, weights)
            grad_query[:, block.queries] = torch.bmm(grad_scores, key[:, block.keys]).view(heads, -1, size)
            grad_key[:, block.keys].add_(torch.bmm(grad_scores.mT, queries), alpha=ctx.scale)
        return grad_query, grad_key.to(grad_query.dtype), grad_value.to(grad_query.dtype), None, None


@cache
@torch.no_grad()
def _is_correct(dtype: torch.dtype) -> bool:
    """Return whether the output and the gradients are the formula's, for grouped heads, a prefix and a window."""
    prefix, length, scale = 2, 19, 0.3
    visibility = Visibility(Segments.of([np.arange(length)], [prefix], _CPU), window=9)
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, length - prefix, 8), (2, length, 8), (2, length, 6), (length - prefix, 4, 6)]
    *inputs, grad_output = (torch.randn(shape, generator=generator).to(dtype).float() for shape in shapes)
    # The first call may come from any pass, whose hooks on saved tensors must not see these.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        query, key, value = (tensor.requires_grad_() for tensor in inputs)
        scores = scale * query @ key.repeat_interleave(2, 0).mT
        weights = (scores + visibility.bias(range(prefix, length), range(length), _CPU, scores.dtype)).softmax(-1)
        exact = (weights @ value.repeat_interleave(2, 0)).transpose(0, 1)
        expected = [exact, *torch.autograd.grad(exact, inputs, grad_output)]
        try:
            output = _Attention.apply(*(tensor.to(dtype) for tensor in inputs), _blocks(visibility, 6), scale)
            actual = [output, *torch.autograd.grad(output, inputs, grad_output.to(dtype))]
        except (AttributeError, RuntimeError):
            return False
    limit = max(1e-5, torch.finfo(dtype).eps)
    return all((ours - theirs).norm() <= limit * theirs.norm() for ours, theirs in zip(actual, expected, strict=True))
