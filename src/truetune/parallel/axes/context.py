"""Context parallelism in the style of DeepSpeed-Ulysses.

Each rank has a slice of the tokens. For attention, an all-to-all exchanges that for all tokens of a few heads.
Attention thus sees complete samples, so packing, windows, sinks and the variable-length kernel work as on one rank.
"""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import torch

from truetune.parallel.axis import Axis


def attend_by_heads(
    axis: Axis,
    attend: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Run `attend` on all tokens of this rank's heads. Every rank of `axis` must call this.

    `query`, `key` and `value` are [1, heads, local tokens, head size], and the result is [1, local tokens, heads, head
    size]. The number of ranks need not divide the number of heads.
    """
    heads, tokens = query.shape[1:3]
    boundaries = [heads * rank // axis.size for rank in range(axis.size + 1)]
    heads_by_rank = [range(start, stop) for start, stop in pairwise(boundaries)]
    if not all(heads_by_rank):
        raise NotImplementedError("one of its layers has fewer heads than there are ranks")
    local_heads = heads_by_rank[axis.rank]

    def gather_tokens(tensor: torch.Tensor) -> torch.Tensor:
        """Turn [1, heads, local tokens, head size] into [1, local heads, tokens, head size]."""
        needed = [_needed_heads(rank_heads, heads // tensor.shape[1]) for rank_heads in heads_by_rank]
        order = list(chain.from_iterable(needed))
        is_in_order = order == list(range(tensor.shape[1]))
        sent = tensor[0] if is_in_order else torch.stack([tensor[0, head] for head in order])
        counts = [len(rank_heads) for rank_heads in needed]
        received = axis.exchange(sent, counts, [counts[axis.rank]] * axis.size)
        return received.unflatten(0, (axis.size, -1)).transpose(0, 1).flatten(1, 2)[None]

    local_sinks = None if sinks is None else sinks[local_heads.start : local_heads.stop]
    output = attend(gather_tokens(query), gather_tokens(key), gather_tokens(value), local_sinks)
    by_rank = output[0].unflatten(0, (axis.size, tokens)).transpose(1, 2).flatten(0, 1)
    head_counts = [len(rank_heads) for rank_heads in heads_by_rank]
    return axis.exchange(by_rank, [len(local_heads)] * axis.size, head_counts).transpose(0, 1).contiguous()[None]


def _needed_heads(query_heads: range, group_size: int) -> Sequence[int]:
    """Return the key-value heads that the query heads need, if each is shared by `group_size` query heads.

    List each once if all are used equally often. Otherwise list one for each query head.
    """
    per_query = [head // group_size for head in query_heads]
    distinct = list(dict.fromkeys(per_query))
    return distinct if len({per_query.count(head) for head in distinct}) == 1 else per_query
