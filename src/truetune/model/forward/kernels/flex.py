"""FlexAttention over a whole row, for what flash attention cannot do: sinks, soft caps, chunks, dropout and fp32.

Uncompiled, FlexAttention builds the full score matrix. So each distinct layer is compiled once, for all lengths.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from truetune.data.batching.batch import send
from truetune.model.forward.kernels.layer import Layer, Visibility
from truetune.private import torch as private_torch

BLOCK = 128  # One block of the mask covers this many queries and keys.
_FEWEST_TOKENS = 2 * BLOCK  # The compiler would make separate graphs for a single block.
_SMALLEST_SIZE = 16  # The smallest head size that Triton's matrix products accept.

# torch's default tiles need more shared memory than consumer cards have, for large heads and for fp32.
SMALL_TILES = (
    ("BLOCK_M", 32),
    ("BLOCK_N", 16),
    ("BLOCK_M1", 16),
    ("BLOCK_N1", 16),
    ("BLOCK_M2", 16),
    ("BLOCK_N2", 16),
    ("num_stages", 1),
    ("num_warps", 4),
)
Tiles = tuple[tuple[str, int], ...]


class _Tables(NamedTuple):
    """A row's mask, for queries and keys that are padded to whole blocks."""

    first: torch.Tensor  # [queries]: the first key that each sees
    last: torch.Tensor  # [queries]: the last one
    blocks: tuple[torch.Tensor, ...]  # the eight tensors of a BlockMask, in the order of its constructor


def attend(
    layer: Layer,
    visibility: Visibility,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    tiles: Tiles = (),
) -> torch.Tensor:
    """Compute attention as `Kernel` describes it."""
    tables = visibility.cached("flex", partial(_tables, visibility, query.device))
    bits = draw_dropout(layer, query.shape[2], key.shape[2], query.device) if layer.dropout else None
    is_training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, sinks))
    states = [_padded(tensor) for tensor in (query, key, value)]
    fp32_sinks = None if sinks is None else sinks.to(torch.float32, copy=True)
    for tensor in (*states, tables.first, tables.last, *(bits or ())):
        private_torch.mark_dynamic(tensor, [0])
    for tensor in tables.blocks:
        private_torch.mark_dynamic(tensor, range(2, tensor.ndim))
    # Evaluation and frozen inputs use the training graph, so that no other one is ever compiled.
    with torch.enable_grad(), private_torch.without_function_modes():
        for tensor in (*states, fp32_sinks):
            if tensor is not None:
                tensor.requires_grad_()
        output = _compiled(layer, tiles)(*states, fp32_sinks, tables, bits)
    output = output if is_training else output.detach()
    return output[None, : query.shape[2], :, : layer.value_size].contiguous()


def draw_dropout(layer: Layer, queries: int, keys: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random bits for each query [queries, heads] and each key [keys], from the device's generator."""
    draw = partial(torch.randint, -(2**31), 2**31 - 1, dtype=torch.int32, device=device)
    return draw((_padded_length(queries), layer.heads)), draw((_padded_length(keys),))


def survives_dropout(query_bits: torch.Tensor, key_bits: torch.Tensor, rate: float) -> torch.Tensor:
    """Return whether dropout keeps the weight of a query and a key. It hashes their bits, so no mask is stored."""
    mixed = (query_bits ^ key_bits) * 0x7FEB352D
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x2C1B3C6D
    return mixed >= min(int(rate * 2**32) - 2**31, 2**31 - 1)


def _padded_length(tokens: int) -> int:
    """Round a number of tokens up to whole blocks, and to at least two of them."""
    return max(_FEWEST_TOKENS, tokens + -tokens % BLOCK)


def _padded(states: torch.Tensor) -> torch.Tensor:
    """Copy [1, heads, tokens, size] into a new [padded tokens, heads, size]. A view would be compiled with its base."""
    _, heads, tokens, size = states.shape
    padded = states.new_zeros(_padded_length(tokens), heads, max(size, _SMALLEST_SIZE))
    padded[:tokens, :, :size] = states.squeeze(0).transpose(0, 1)
    return padded


def _tables(visibility: Visibility, device: torch.device) -> _Tables:
    """Build the mask on the host, from the samples' lengths alone. A padding query sees the row's first key."""
    segments = visibility.segments
    positions = np.concatenate(
        [np.arange(*ends) for ends in zip(segments.prefix_lengths, segments.key_lengths, strict=True)]
    )
    starts = np.repeat(np.cumsum([0, *segments.key_lengths[:-1]]), segments.lengths)
    padding = (0, _padded_length(len(positions)) - len(positions))
    first = np.pad(starts + visibility.first_key(positions), padding)
    last = np.pad(starts + positions, padding)

    # Classify each pair of a query block and a key block as fully visible, partly visible or hidden.
    key_blocks = _padded_length(sum(segments.key_lengths)) // BLOCK
    lowest = np.arange(key_blocks) * BLOCK
    highest = lowest + BLOCK - 1
    firsts = first.reshape(-1, BLOCK)
    lasts = last.reshape(-1, BLOCK)
    is_full = (firsts.max(1)[:, None] <= lowest) & (highest <= lasts.min(1)[:, None])
    is_real = (np.arange(len(first)) < len(positions)).reshape(-1, BLOCK)
    earliest = np.where(is_real, firsts, lowest[-1] + BLOCK).min(1)
    is_touched = (earliest[:, None] <= highest) & (lowest <= lasts.max(1)[:, None])
    is_touched[~is_real.all(1), 0] = True
    is_partial = is_touched & ~is_full

    blocks = []
    for listed in (is_partial, is_full, is_partial.T, is_full.T):
        blocks += [listed.sum(1), np.argsort(~listed, axis=1, kind="stable")]
    sent = [send(np.ascontiguousarray(table[None, None]), device, torch.int32) for table in blocks]
    return _Tables(send(first, device, torch.int32), send(last, device, torch.int32), tuple(sent))


@cache
def _compiled(layer: Layer, tiles: Tiles) -> Callable[..., torch.Tensor]:
    """Return `_attend` compiled for one layer's settings."""
    # Each layer gets its own code object. torch limits the number of graphs per code object, and turns numbers that
    # change between its calls into graph inputs.
    code = _attend.__code__.replace(co_name=f"attend_{_compiled.cache_info().currsize}")
    function = torch.compile(FunctionType(code, globals()), fullgraph=True)
    return partial(function, layer, dict(tiles, BACKEND="TRITON"))


def _attend(
    layer: Layer,
    options: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    tables: _Tables,
    bits: tuple[torch.Tensor, torch.Tensor] | None,
) -> torch.Tensor:
    """Return the attention output. It and `query`, `key` and `value` are [padded tokens, heads, size]."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is disabled")

    def is_seen(_: torch.Tensor, __: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return (tables.first[q] <= k) & (k <= tables.last[q])

    def capped(score: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return score if layer.cap is None else torch.tanh(score / layer.cap) * layer.cap

    def dropped(score: torch.Tensor, _: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> Any:
        assert bits is not None
        return torch.where(survives_dropout(bits[0][q, h], bits[1][k], layer.dropout), capped(score), -math.inf)

    mask = BlockMask((query.shape[0], key.shape[0]), *tables.blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=is_seen)  # type: ignore[misc, arg-type]

    def run(score_mod: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output [tokens, heads, size] and the log-sum-exp of the scores [tokens, heads]."""
        q, k, v = query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]
        output, aux = flex_attention(
            q,
            k,
            v,
            score_mod,
            mask,
            layer.scale,
            enable_gqa=True,
            kernel_options=options,
            return_aux=AuxRequest(lse=True),
        )
        assert aux.lse is not None
        return output[0].transpose(0, 1), aux.lse[0].T

    output, log_sum_exp = run(lambda score, b, h, q, k: capped(score))
    if sinks is None and bits is None:
        return output
    # Sinks add to the softmax's denominator, and dropout takes terms from its numerator. Both only rescale an output.
    denominator = log_sum_exp if sinks is None else torch.logaddexp(log_sum_exp, sinks)
    if bits is not None:
        kept, log_sum_exp = run(dropped)
        output = kept + 0 * output  # inductor cannot compile the backward pass of a call whose output is unused
    factor = torch.exp(log_sum_exp - denominator) / (1 - layer.dropout)
    return (output * factor[..., None]).to(output.dtype)
