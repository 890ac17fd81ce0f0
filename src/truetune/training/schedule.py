"""The learning rate: a pure function of the recipe and the step."""

import math

from truetune.recipe.schema import Optimizer

WSD_DECAY_SHARE = 0.2


def default_warmup(steps: int) -> int:
    return min(100, steps // 20)


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """`step` counts from 1. No step has a rate of zero: warm-up starts above it, and decay ends above it."""
    peak, warmup = optimizer.lr, optimizer.warmup_steps
    assert peak is not None and warmup != "auto", "the recipe is not resolved"
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    match optimizer.schedule:
        case "constant":
            return peak
        case "linear":
            return peak * (1 - done)
        case "cosine":
            return peak * (1 + math.cos(math.pi * done)) / 2
        case "wsd":
            return peak * min(1.0, (1 - done) / WSD_DECAY_SHARE)
