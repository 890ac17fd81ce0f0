"""Attention within each sample of a micro-batch, offered through transformers' registries.

The model builds its masks as always. Our entry in the mask registry reads the model's rule instead of turning it
into a matrix, so windows and chunks are the model's own, and nothing grows with the square of the row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from truetune.data.batching.batch import Segments
from truetune.model.forward.compiled import never_compiled
from truetune.model.forward.kernels.layer import Kernel, Layer, Visibility
from truetune.model.structure import Model

NAME = "truetune"
# Takes attention over a whole row, and its query, key, value and sinks on this rank's part. Gives the result there.
Across = Callable[..., torch.Tensor]


class Row(NamedTuple):
    segments: Segments
    kernel: Kernel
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
        self.row = _row.get()
        self._rule, self._size = mask_function, local_size

    @cached_property
    def visibility(self) -> Visibility:
        """Tell a sliding window from chunks, by what the rule lets a few queries see."""
        segments, size = self.row.segments, self._size
        longest = max(segments.key_lengths)
        if not size or longest <= size:
            return Visibility(segments)
        # Only places within the row may be asked about, since a rule may look them up in a tensor.
        start = 0 if self.row.by_position else sum(segments.lengths[: segments.key_lengths.index(longest)])
        queries, keys = torch.tensor([[size], [longest - 1]]), torch.arange(longest)[None]
        allowed = self._allows(start + queries, start + keys)
        options = [Visibility(segments, window=size)]
        if self.row.by_position:  # otherwise the model counts its chunks from the start of the row
            options.append(Visibility(segments, chunk=size))
        for option in options:
            if allowed.equal((option.first_key(queries) <= keys) & (keys <= queries)):
                return option
        raise NotImplementedError("its mask is neither a sliding window nor chunks within a sample")

    def _allows(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Ask the rule on the host if it can answer there, so that nothing waits for the device."""
        first = queries.new_zeros(1, 1)
        try:
            return self._rule(first, first, queries, keys)
        except RuntimeError:  # it reads a tensor on the device
            on_device = (tensor.to(self.row.segments.bounds.device) for tensor in (first, first, queries, keys))
            return self._rule(*on_device).cpu()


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
    """Return [rows, tokens, heads, size] for `query` [rows, heads, tokens, size].

    `key` and `value` may have fewer heads. `s_aux` holds one attention sink per head.
    Whatever else could change the result is refused.
    """
    mask = attention_mask
    if not isinstance(mask, Mask):
        raise NotImplementedError("the model builds its attention mask itself")
    for name, other in others.items():
        if isinstance(other, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"its attention takes {name}")
    query, key = query.to(value.dtype), key.to(value.dtype)  # a norm that is kept in fp32 widens them
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    whole_row = partial(_attend, mask, float(dropout), float(scale), softcap)
    if mask.row.across:
        return mask.row.across(whole_row, query, key, value, s_aux), None
    if len(query) == 1:
        return whole_row(query, key, value, s_aux), None
    # The rows of a padded batch go to the kernel end to end, each as one sample.
    q, k, v = (states.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for states in (query, key, value))
    return whole_row(q, k, v, s_aux).view(len(query), query.shape[2], query.shape[1], -1), None


def _attend(
    mask: Mask,
    dropout: float,
    scale: float,
    cap: float | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    _, heads, _, size = query.shape
    layer = Layer(query.dtype, heads, key.shape[1], size, value.shape[3], scale, cap, sinks is not None, dropout)
    segments = mask.row.segments
    return mask.row.kernel(layer, mask.visibility, query, segments.seen(key), segments.seen(value), sinks)
