"""Attention over a packed row, one sample at a time, offered through transformers' registries.

The model builds its masks as always. Our entry in the mask registry keeps the model's rule instead of turning it
into a matrix, so windows and chunks are the model's own, and nothing grows with the square of the row.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from truetune.data.batch import Segments
from truetune.model import varlen
from truetune.model.compiled import never_compiled
from truetune.model.structure import Model

NAME = "truetune"
# Takes attention over a whole row, and its query, key, value and sinks on this rank's part. Gives the result there.
Across = Callable[..., torch.Tensor]

_SMALL_MASK = 1 << 20  # pairs of a query and a key


class Row(NamedTuple):
    segments: Segments
    use_varlen: bool
    by_position: bool  # the model's rule knows of no samples, so it is asked about positions and not places
    across: Across | None


# Not all models pass unknown arguments on to their layers, but all pass the mask. So the row's boundaries are set
# here for the duration of the model's forward pass, and travel on from there inside the mask.
_row: ContextVar[Row] = ContextVar("packed_row")


def install(model: Model) -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, Mask)
    # A vision tower attends within each image by itself.
    parts = [name for name in model.config.sub_configs if name != "vision_config"]
    model.set_attn_implementation(
        dict.fromkeys(["", *parts], NAME) if "vision_config" in model.config.sub_configs else NAME
    )


@contextmanager
def packed_row(row: Row) -> Iterator[None]:
    token = _row.set(row)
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
        self.segments, self.use_varlen, self._by_position, self.across = _row.get()
        self._rule = mask_function
        self._reach = local_size or math.inf  # a sample up to this length is plainly causal
        self._biases: dict[torch.dtype, list[torch.Tensor | None]] = {}

    @property
    def is_causal(self) -> bool:
        return max(self.segments.key_lengths) <= self._reach

    @cached_property
    def window(self) -> int | None:
        """The size of the sliding window, if that is what the rule is. Asked on the host where the rule allows it."""
        lengths, size = self.segments.key_lengths, int(self._reach)
        device = torch.device("cpu") if self._by_position else self.segments.bounds.device
        keys = self._places(lengths.index(max(lengths)), device)[None]
        queries = torch.stack([keys[:, size], keys[:, -1]])
        try:
            is_window = torch.equal(self._allows(queries, keys), (keys <= queries) & (keys > queries - size))
        except RuntimeError:  # it looks into a tensor on the device, as a window has no need to
            return None
        return size if is_window else None

    def biases(self, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor | None]:
        """For each sample, [own queries, keys] to add to the scores, or None where a causal kernel does as well."""
        if dtype not in self._biases:
            self._biases[dtype] = [self._bias(number, dtype, device) for number in range(len(self.segments.lengths))]
        return self._biases[dtype]

    def _bias(self, number: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        past, own = self.segments.pasts[number], self.segments.lengths[number]
        is_causal = past + own <= self._reach
        if is_causal and (not past or (past <= own and own * (past + own) > _SMALL_MASK)):
            return None
        keys = self._places(number, device)[None]
        allowed = keys <= keys.T[past:] if is_causal else self._allows(keys.T[past:], keys)
        return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -math.inf)

    def _places(self, number: int, device: torch.device) -> torch.Tensor:
        """What the rule calls that sample's tokens."""
        start = 0 if self._by_position else sum(self.segments.lengths[:number])
        return torch.arange(start, start + self.segments.pasts[number] + self.segments.lengths[number], device=device)

    def _allows(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        first = queries.new_zeros(1, 1)
        return self._rule(first, first, queries, keys)


@never_compiled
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
    is_plain, segments = softcap is None and s_aux is None, mask.segments
    key, value = segments.seen(key), segments.seen(value)
    if (
        mask.use_varlen
        and is_plain
        and not dropout
        and varlen.accepts(query, value)
        and (mask.is_causal or mask.window)
    ):
        return varlen.attend(query, key, value, segments, scale, None if mask.is_causal else mask.window)

    # Only the CPU kernel takes grouped heads in every case without falling back to a quadratic one.
    if (groups := query.shape[1] // key.shape[1]) > 1 and not (is_plain and query.is_cpu):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    queries, keys = list(segments.lengths), segments.key_lengths
    pieces = (_split(query, queries), _split(key, keys), _split(value, keys), mask.biases(query.dtype, query.device))
    outputs = []
    for q, k, v, bias in zip(*pieces, strict=True):
        # A causal kernel wants a query for every key.
        q = functional.pad(q, (0, 0, idle, 0)) if (idle := (k.shape[2] - q.shape[2]) * (bias is None)) else q
        if is_plain:
            output = functional.scaled_dot_product_attention(
                q, k, v, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        else:
            output = functional.dropout(_weights(q, k, bias, scale, softcap, s_aux), dropout).to(v.dtype) @ v
        outputs.append((output[:, :, idle:] if idle else output).transpose(1, 2))
    return torch.cat(outputs, dim=1) if outputs[1:] else outputs[0].contiguous()


def _split(states: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
    """With the tokens outermost, so that the gradients are joined in the layout that the projections have."""
    return [piece.transpose(1, 2) for piece in states.transpose(1, 2).split(lengths, 1)] if lengths[1:] else [states]


def _weights(
    query: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attention weights [1, heads, tokens, tokens] in fp32, with what the fused kernels cannot do."""
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + (scores.new_full(scores.shape[-2:], -math.inf).triu_(1) if bias is None else bias)
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]
