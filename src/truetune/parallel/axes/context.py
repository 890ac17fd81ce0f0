"""Context parallelism: a rank holds a part of the row, and for attention trades it for all of a few heads.

Attention thus sees whole samples, so packing, windows, sinks and the variable-length kernel work as on one rank.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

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
    """Takes [1, heads, own tokens, size] and gives [1, own tokens, heads, size]. Heads need not divide."""
    heads, tokens = query.shape[1:3]
    shares = [range(*ends) for ends in pairwise(heads * rank // axis.size for rank in range(axis.size + 1))]
    if not all(shares):
        raise NotImplementedError("one of its layers has fewer heads than there are ranks")
    own, counts = shares[axis.rank], [len(share) for share in shares]

    def whole_row(tensor: torch.Tensor) -> torch.Tensor:
        wanted = [_serving(share, heads // tensor.shape[1]) for share in shares]
        order = [head for some in wanted for head in some]
        sent = tensor[0] if order == list(range(tensor.shape[1])) else torch.stack([tensor[0, head] for head in order])
        received = axis.exchange(sent, [len(some) for some in wanted], [len(wanted[axis.rank])] * axis.size)
        return received.unflatten(0, (axis.size, -1)).transpose(0, 1).flatten(1, 2)[None]

    own_sinks = None if sinks is None else sinks[own.start : own.stop]
    output = attend(whole_row(query), whole_row(key), whole_row(value), own_sinks)
    by_rank = output[0].unflatten(0, (axis.size, tokens)).transpose(1, 2).flatten(0, 1)
    return axis.exchange(by_rank, [len(own)] * axis.size, counts).transpose(0, 1).contiguous()[None]


def _serving(queries: range, group: int) -> Sequence[int]:
    """The key heads that those query heads need: each once if they serve equally many, or else one per query head."""
    each = [head // group for head in queries]
    distinct = list(dict.fromkeys(each))
    return distinct if len({each.count(head) for head in distinct}) == 1 else each
