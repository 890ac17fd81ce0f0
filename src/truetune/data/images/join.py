"""The image inputs of several samples as those of one forward pass. A probe decides whether that is exact."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from truetune.data.images.vision_processor import Tensors
from truetune.data.samples import Ids, Sample

# From one sample's tokens and image inputs to its positions [axes, 1, tokens].
Positions = Callable[[torch.Tensor, Tensors], torch.Tensor]


def join(samples: Sequence[Sample], rows: Sequence[Ids], is_packed: bool, positions: Positions | None) -> Tensors:
    """`rows` are the samples' tokens as they are fed, and any filling after them."""
    own = {n: s.pictures.inputs(rows[n][: len(s)]) for n, s in enumerate(samples) if s.pictures is not None}
    if not own:
        return {}
    by_token, others = next(iter(own.values()))
    joined = {key: torch.cat(_alike([found[1][key] for found in own.values()])) for key in others}
    for key, example in by_token.items():
        parts = _alike([own[n][0][key] if n in own else example[:0] for n in range(len(rows))])
        parts = [
            torch.cat([p, p.new_zeros(len(row) - len(p), *p.shape[1:])]) for p, row in zip(parts, rows, strict=True)
        ]
        joined[key] = torch.cat(parts)[None] if is_packed else torch.stack(parts)
    if is_packed and positions:

        def of(number: int) -> torch.Tensor:
            ids = torch.from_numpy(np.array(rows[number], np.int64))[None]
            return positions(ids, {key: value[None] for key, value in own[number][0].items()} | own[number][1])

        found = {number: of(number) for number in own}
        axes = len(next(iter(found.values())))
        plain = (torch.arange(len(row)).expand(axes, 1, -1) for row in rows)
        joined["position_ids"] = torch.cat([found.get(n, text) for n, text in enumerate(plain)], -1)
    return joined


def _alike(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Filled with zeros to one shape, but for the first dimension, as processors fill a batch."""
    sizes = np.max([tensor.shape[1:] for tensor in tensors], 0).astype(int)
    gaps = [[gap for missing in (sizes - t.shape[1:])[::-1] for gap in (0, int(missing))] for t in tensors]
    return [functional.pad(tensor, gap) if any(gap) else tensor for tensor, gap in zip(tensors, gaps, strict=True)]
