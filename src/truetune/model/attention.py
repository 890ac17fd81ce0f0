"""Attention over a packed row, one sample at a time, offered through transformers' registries.

The model builds its masks as always. Our entry in the mask registry keeps the model's rule instead of turning it
into a matrix, so windows and chunks are the model's own, and nothing grows with the square of the row.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from truetune.data.batch import Segments
from truetune.model import varlen
from truetune.model.structure import Model

NAME = "truetune"
# Takes attention over a whole row, and its query, key, value and sinks on this rank's part. Gives the result there.
Across = Callable[..., torch.Tensor]

# Not all models pass unknown arguments on to their layers, but all pass the mask. So the row's boundaries are set
# here for the duration of the model's forward pass, and travel on from there inside the mask.
_row: ContextVar[tuple[Segments, bool, Across | None]] = ContextVar("packed_row")


def install(model: Model) -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, Mask)
    model.set_attn_implementation(NAME)


@contextmanager
def packed_row(segments: Segments, use_varlen: bool, across: Across | None = None) -> Iterator[None]:
    token = _row.set((segments, use_varlen, across))
    try:
        yield
    finally:
        _row.reset(token)


class Mask:
    """One kind of layer's rule for one row."""

    def __init__(
        self,
        mask_function: Callable[..., torch.Tensor],
        local_size: int | None = None,
        use_vmap: bool = False,
        **_: Any,
    ) -> None:
        if use_vmap:
            raise NotImplementedError("the model adds rules of its own to the causal mask")
        self.segments, self.use_varlen, self.across = _row.get()
        self._rule = mask_function
        self._reach = local_size or math.inf  # a sample up to this length is plainly causal

    @property
    def is_causal(self) -> bool:
        return self.segments.longest <= self._reach

    @cached_property
    def window(self) -> int | None:
        """The size of the sliding window, if that is what the rule is."""
        start, end = max(self.segments.spans, key=lambda span: span[1] - span[0])
        size = int(self._reach)
        queries = self._places(start, end)[[size, -1], None]
        keys = self._places(start, end)[None]
        return size if torch.equal(self._allows(queries, keys), (keys <= queries) & (keys > queries - size)) else None

    @cached_property
    def matrices(self) -> list[torch.Tensor | None]:
        """For each sample, [queries, keys] of who may see whom, or None where it is plainly causal."""
        places = [self._places(start, end) if end - start > self._reach else None for start, end in self.segments.spans]
        return [None if own is None else self._allows(own[:, None], own[None]) for own in places]

    def _places(self, start: int, end: int) -> torch.Tensor:
        """A rule that was made for a part of the row knows of no samples, so each begins at 0."""
        return torch.arange(end - start, device=self.segments.bounds.device) + (0 if self.across else start)

    def _allows(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        first = queries.new_zeros(1, 1)
        return self._rule(first, first, queries, keys)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """`query` is [1, heads, tokens, size], `key` and `value` may have fewer heads. Returns [1, tokens, heads, size].

    `s_aux` holds one attention sink per head. Whatever else could change the result is refused.
    """
    mask = attention_mask
    if not isinstance(mask, Mask):
        raise NotImplementedError("the model builds its attention mask itself")
    for name, other in others.items():
        if isinstance(other, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"its attention takes {name}")
    query, key = query.to(value.dtype), key.to(value.dtype)  # a norm that is kept in fp32 widens them
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    whole_row = partial(_attend, mask, dropout, scale, softcap)
    return (partial(mask.across, whole_row) if mask.across else whole_row)(query, key, value, s_aux), None


def _attend(
    mask: Mask,
    dropout: float,
    scale: float,
    softcap: float | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    s_aux: torch.Tensor | None,
) -> torch.Tensor:
    is_plain = softcap is None and s_aux is None
    if (
        mask.use_varlen
        and is_plain
        and not dropout
        and varlen.accepts(query, value)
        and (mask.is_causal or mask.window)
    ):
        return varlen.attend(query, key, value, mask.segments, scale, None if mask.is_causal else mask.window)

    # Only the CPU kernel takes grouped heads in every case without falling back to a quadratic one.
    if (groups := query.shape[1] // key.shape[1]) > 1 and not (is_plain and query.is_cpu):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    pieces = (tensor.split(list(mask.segments.lengths), dim=2) for tensor in (query, key, value))
    outputs = []
    for q, k, v, allowed in zip(*pieces, mask.matrices, strict=True):
        if is_plain:
            output = functional.scaled_dot_product_attention(
                q, k, v, allowed, dropout, is_causal=allowed is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        else:
            output = functional.dropout(_weights(q, k, allowed, scale, softcap, s_aux), dropout).to(v.dtype) @ v
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _weights(
    query: torch.Tensor,
    key: torch.Tensor,
    allowed: torch.Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attention weights [1, heads, tokens, tokens] in fp32, with what the fused kernels cannot do."""
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if allowed is None:
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    scores = scores.masked_fill(~allowed, -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]
