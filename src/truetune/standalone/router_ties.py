"""Records and replays how a mixture-of-experts router breaks near-ties between experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TIE_MARGIN = 1e-4  # scores tie if they differ by less than this fraction of the largest
MAX_ROUTER_TIES = 4096


class RouterTies(TorchFunctionMode):
    """Records how `topk` breaks near-ties, and breaks those in `recorded` as an earlier pass did.

    Where two experts score almost equally, rounding picks one, and the logits then change by far more than rounding
    error. Ties are matched by their experts and scores, so packing does not matter. A clear choice is never changed.
    """

    def __init__(self, recorded: Sequence[Any] | None = None) -> None:
        super().__init__()
        # For each tie: the top k + 1 experts in ascending order, the lowest of their scores, and the one left out.
        self.seen: list[Any] = []
        self._recorded: dict[tuple[int, ...], list[tuple[float, int]]] = {}
        for candidates, score, loser in recorded or ():
            self._recorded.setdefault(tuple(candidates), []).append((score, loser))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        call = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        scores = call["input"]
        k = call["k"]
        is_routing = call.get("largest", True) and call.get("dim", -1) in (-1, scores.ndim - 1)
        if not (is_routing and scores.dtype == torch.float32 and 0 < k < scores.shape[-1]):
            return result
        best, candidates = scores.detach().reshape(-1, scores.shape[-1]).topk(k + 1)
        margin = _TIE_MARGIN * best.abs().amax(-1)
        chosen = result.indices.reshape(-1, k).clone()
        tied_rows = (best[:, -2] - best[:, -1] < margin).nonzero()[:MAX_ROUTER_TIES, 0].tolist()
        for row in tied_rows:
            ranked = candidates[row].tolist()
            score = best[row, -1].item()
            if earlier := self._recorded.get(tuple(sorted(ranked))):
                distance, loser = min((abs(score - earlier_score), expert) for earlier_score, expert in earlier)
                if distance < margin[row] and loser in ranked[-2:]:
                    chosen[row] = chosen.new_tensor([expert for expert in ranked if expert != loser])
            if len(self.seen) < MAX_ROUTER_TIES:
                left_out = set(ranked) - set(chosen[row].tolist())
                self.seen.append([sorted(ranked), score, left_out.pop() if left_out else -1])
        indices = chosen.view_as(result.indices)
        if indices.equal(result.indices):
            return result
        return type(result)((scores.gather(-1, indices), indices))
