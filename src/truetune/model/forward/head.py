"""The output layer and the cross-entropy in one piece: on target positions only, a chunk of them at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from truetune.model.forward import products

# Logits per chunk. Large enough for efficient products; in fp32, 64 MiB on a CPU and 512 MiB on a GPU.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class Head:
    """What the model does to its output layer's result x: `scale * x`, or `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: torch.Tensor) -> torch.Tensor:
        """Logits from the layer's fp32 output, in place."""
        if self.cap is not None:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return raw if self.scale == 1 else raw.mul_(self.scale)


@dataclass(frozen=True)
class VocabularyPart:
    """The rows of the output layer that this rank holds."""

    start: int
    widest: int  # of all ranks' parts
    gather: Callable[[torch.Tensor], torch.Tensor]  # all ranks' tensors, one after the other


def cross_entropy(
    hidden: torch.Tensor,
    layer: torch.nn.Linear,
    head: Head,
    targets: torch.Tensor,
    part: VocabularyPart | None = None,
    target_weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weighted sum of the targets' cross-entropies, and each of them, unweighted and without a gradient.

    `hidden` is [targets, width]. `targets` and `target_weights` are [targets], and no weights stand for ones.
    With `part`, this is a collective, and the sum and its gradients are this rank's share. All ranks must scale
    their shares alike.
    """
    with_gradients = torch.is_grad_enabled()
    return _ChunkedLoss.apply(hidden, layer.weight, layer.bias, targets, target_weights, head, part, with_gradients)


def weighted_sum(losses: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Return the sum of `losses * weights`, both [targets]. No weights stand for ones."""
    return losses.sum() if weights is None else (losses * weights).sum()


class _ChunkedLoss(torch.autograd.Function):
    """Forms the gradients in the forward pass, while a chunk's logits exist, so none is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        target_weights: torch.Tensor | None,
        head: Head,
        part: VocabularyPart | None,
        with_gradients: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = [with_gradients and needed for needed in ctx.needs_input_grad[:3]]
        to_hidden = torch.empty_like(hidden) if wanted[0] else None
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        to_bias = torch.zeros(len(weight), device=weight.device) if wanted[2] else None
        losses = torch.empty(len(targets), device=hidden.device)
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // (part.widest if part else len(weight)))
        targets = targets[:, None] - (part.start if part else 0)
        is_own = (targets >= 0) & (targets < len(weight))
        for start in range(0, len(targets) or 1, rows):  # a rank without targets has the same collectives
            chunk = slice(start, start + rows)
            inputs = hidden[chunk]
            chosen = targets[chunk].clamp(0, len(weight) - 1) if part else targets[chunk]
            logits = head.finish(products.linear(inputs, weight, bias).float())
            slope = (logits / head.cap).square_().neg_().add_(1) if head.cap and any(wanted) else None
            losses[chunk], factor = _exponentiate(logits, chosen, is_own[chunk], part)
            if not any(wanted):
                continue
            # The gradient by the logits is the softmax, less 1 at the target.
            factor = factor[:, None]
            at_target = torch.expm1(-losses[chunk, None])
            if target_weights is not None:  # applied to these two columns, so that the logits need no further pass
                factor = factor * target_weights[chunk, None]
                at_target = at_target * target_weights[chunk, None]
            delta = logits.mul_(factor)
            delta.scatter_(1, chosen, at_target.where(is_own[chunk], delta.gather(1, chosen)))
            delta = (delta if slope is None else delta.mul_(slope)).to(weight.dtype)
            if to_hidden is not None:
                to_hidden[chunk] = products.linear(delta, weight.T)
            if to_weight is not None:
                products.add_outer(to_weight, delta, inputs)
            if to_bias is not None:
                to_bias += delta.sum(0, dtype=torch.float32)
            del logits, delta
        ctx.gradients = (to_hidden, to_weight, to_bias)
        ctx.scale = head.scale
        ctx.dtype = weight.dtype
        ctx.mark_non_differentiable(losses)
        return weighted_sum(losses * is_own[:, 0], target_weights), losses

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        factor = upstream * ctx.scale
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second pass must fail
        # In fp32: a factor rounded to bf16 would be a bias on the whole gradient.
        scaled = [None if tensor is None else tensor.float().mul_(factor).to(ctx.dtype) for tensor in gradients]
        return (*scaled, None, None, None, None, None)


def _exponentiate(
    logits: torch.Tensor, chosen: torch.Tensor, is_own: torch.Tensor, part: VocabularyPart | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """In place. Returns each target's loss, and the factor that turns its row into probabilities.

    Not `log_softmax`: on a CPU its sum loses the many small terms, which moves a real model's gradients by 1e-4.
    """
    at_target, top = logits.gather(1, chosen).where(is_own, 0.0), logits.amax(-1, keepdim=True)
    own = torch.cat([at_target, top, logits.sub_(top).exp_().sum(-1, keepdim=True)], 1)[None]
    at_targets, tops, sums = (part.gather(own) if part else own).unbind(-1)
    highest = tops.amax(0)
    total = (sums * (tops - highest).exp()).sum(0)
    return total.log() + (highest - at_targets.sum(0)), (top[:, 0] - highest).exp() / total
