"""The learning rate: a pure function of the recipe and the step."""

import math
from fractions import Fraction

from truetune.errors import BadInput
from truetune.recipe.schema import Optimizer

WSD_DECAY_SHARE = 0.2


def warmup_steps(optimizer: Optimizer, steps: int, earlier: Optimizer | None) -> int:
    """With a fraction, a number of steps is its limit. What followed from the run's length at its first start stays."""
    given, fraction = optimizer.warmup_steps, optimizer.warmup_fraction
    if given != "auto" and fraction is None:
        return given
    if earlier and earlier.warmup_fraction == fraction:
        share = int(earlier.warmup_steps)
    else:
        share = min(100, steps // 20) if fraction is None else int(Fraction(str(fraction)) * steps)
    return share if given == "auto" else min(share, given)


def require_consistent(optimizer: Optimizer) -> None:
    """`optimizer` is resolved."""
    for key in ("start_lr", "min_lr"):
        if (getattr(optimizer, key) or 0) > (optimizer.lr or 0):
            raise BadInput(f"optimizer.{key} is {getattr(optimizer, key):g}, above optimizer.lr of {optimizer.lr:g}.")
    if optimizer.decay_steps and optimizer.decay_steps <= int(optimizer.warmup_steps):
        raise BadInput(
            f"optimizer.decay_steps counts from the start, so it must be above the {optimizer.warmup_steps} steps of "
            "warm-up."
        )


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """`step` counts from 1. By default no step has a rate of zero: warm-up starts above it, and decay ends above it."""
    peak, warmup, start, floor = optimizer.lr, optimizer.warmup_steps, optimizer.start_lr, optimizer.min_lr
    assert peak is not None and warmup != "auto", "the recipe is not resolved"
    taken, end = step - 1, optimizer.decay_steps or steps
    if step <= warmup:
        return peak * step / warmup if start is None else start + (peak - start) * taken / warmup
    if taken > end:
        return floor
    done = (taken - warmup) / (end - warmup)
    match optimizer.schedule:
        case "constant":
            return peak
        case "inverse_sqrt":
            return max(floor, peak * math.sqrt(max(warmup, 1) / max(taken, 1)))
        case "linear":
            height = 1 - done
        case "cosine":
            height = (1 + math.cos(math.pi * done)) / 2
        case "wsd":
            height = min(1.0, (end - taken) / (optimizer.cooldown_steps or WSD_DECAY_SHARE * (end - warmup)))
    return floor + (peak - floor) * height
