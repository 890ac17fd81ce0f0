"""Near-ties in a router's choice of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

CLOSE_CALL = 1e-4  # of the largest score
MAX_ROUTER_TIES = 4096


class RouterTies(TorchFunctionMode):
    """Breaks near-ties in `topk` as another pass did, or records how this one breaks them.

    Where two experts score alike, rounding picks one, and the logits move far more than rounding explains. Calls are
    matched by their scores, so packing does not matter. A choice that is not close is never touched.
    """

    def __init__(self, recorded: Sequence[Any] | None = None) -> None:
        super().__init__()
        self.seen: list[Any] = []  # the contenders in ascending order, the score at the cut, and the loser
        self._recorded: dict[tuple[int, ...], list[tuple[float, int]]] = {}
        for contenders, score, loser in recorded or ():
            self._recorded.setdefault(tuple(contenders), []).append((score, loser))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        call = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        scores, k = call["input"], call["k"]
        is_routing = call.get("largest", True) and call.get("dim", -1) in (-1, scores.ndim - 1)
        if not (is_routing and scores.dtype == torch.float32 and 0 < k < scores.shape[-1]):
            return result
        best, contenders = scores.detach().reshape(-1, scores.shape[-1]).topk(k + 1)
        margin, chosen = CLOSE_CALL * best.abs().amax(-1), result.indices.reshape(-1, k).clone()
        for row in (best[:, -2] - best[:, -1] < margin).nonzero()[:MAX_ROUTER_TIES, 0].tolist():
            ranked, score = contenders[row].tolist(), best[row, -1].item()
            earlier = [(abs(score - at), loser) for at, loser in self._recorded.get(tuple(sorted(ranked)), ())]
            if earlier and min(earlier)[0] < margin[row] and min(earlier)[1] in ranked[-2:]:
                chosen[row] = chosen.new_tensor([expert for expert in ranked if expert != min(earlier)[1]])
            if len(self.seen) < MAX_ROUTER_TIES:
                self.seen.append([sorted(ranked), score, (set(ranked) - set(chosen[row].tolist()) or {-1}).pop()])
        indices = chosen.view_as(result.indices)
        return result if indices.equal(result.indices) else type(result)((scores.gather(-1, indices), indices))
