"""The learning rate: a pure function of the recipe and the step."""

import math
from dataclasses import dataclass
from fractions import Fraction

from truetune.errors import BadInput, count
from truetune.recipe.schema import Optimizer

WSD_DECAY_SHARE = 0.2


@dataclass(frozen=True)
class Earlier:
    """The schedule that a run has been trained with so far."""

    optimizer: Optimizer  # resolved
    steps: int
    asked_warmup: int | str | None  # what the recipe gave as warmup_steps, if the run has recorded it


def warmup_steps(optimizer: Optimizer, steps: int, earlier: Earlier | None) -> int:
    """Return the steps of warm-up. With a fraction, a number of steps is its limit.

    What followed from the run's length at its first start holds, as long as the recipe asks for the same.
    """
    given, fraction = optimizer.warmup_steps, optimizer.warmup_fraction
    if given != "auto" and fraction is None:
        return given
    if earlier and earlier.optimizer.warmup_fraction == fraction and earlier.asked_warmup in (given, None):
        share = int(earlier.optimizer.warmup_steps)
    else:
        share = min(100, steps // 20) if fraction is None else int(Fraction(str(fraction)) * steps)
    return share if given == "auto" else min(share, given)


def asked_warmup(optimizer: Optimizer, earlier: Earlier | None) -> int | str | None:
    """Return what the run records of the recipe's warm-up. Its own recipe.yaml asks for nothing new."""
    if earlier and optimizer.warmup_steps == earlier.optimizer.warmup_steps:
        return earlier.asked_warmup
    return optimizer.warmup_steps


def require_consistent(optimizer: Optimizer, steps: int, earlier: Earlier | None, is_length_given: bool) -> None:
    """Refuse a resolved schedule that would not give the rates that its keys describe.

    Where the recipe gives the number of steps, a run may end within its warm-up, as a short trial does.
    """
    for key in ("start_lr", "min_lr"):
        if (getattr(optimizer, key) or 0) > (optimizer.lr or 0):
            raise BadInput(f"optimizer.{key} is {getattr(optimizer, key):g}, above optimizer.lr of {optimizer.lr:g}.")
    if earlier and (earlier.optimizer, earlier.steps) == (optimizer, steps):
        return  # a run that has begun can always be finished
    warmup, end = int(optimizer.warmup_steps), optimizer.decay_steps or steps
    if optimizer.decay_steps and end <= warmup:
        raise BadInput(
            f"optimizer.decay_steps counts from the start, so it must be above the {warmup} steps of warm-up."
        )
    if warmup > end and not is_length_given:
        raise BadInput(
            f"optimizer.warmup_steps is {warmup:,}, but the run has {count(steps, 'step')}, so the rate would never "
            "reach optimizer.lr. Shorten the warm-up, give it as optimizer.warmup_fraction, or train for longer."
        )
    left = max(0, end - warmup)
    if (optimizer.cooldown_steps or 0) > left:
        length = f"optimizer.decay_steps is {end:,}" if optimizer.decay_steps else f"the run has {count(end, 'step')}"
        raise BadInput(
            f"optimizer.cooldown_steps is {optimizer.cooldown_steps:,}, but {length}, which leaves {left:,} "
            "after warm-up. Shorten the cooldown, or remove the key to cool down for a fifth of those."
        )
    if steps > end and optimizer.lr and not learning_rate(optimizer, steps, steps):
        raise BadInput(
            f"optimizer.decay_steps is {end:,}, but the run has {count(steps, 'step')}, so the rest would have a rate "
            "of 0 and train nothing. Remove optimizer.decay_steps, set optimizer.min_lr, or end the run earlier."
        )


def remark(optimizer: Optimizer, steps: int) -> str | None:
    """Return a note for a run that is only the first part of its schedule."""
    if int(optimizer.warmup_steps) > steps:
        return f"The run ends at step {steps:,}, before warm-up reaches optimizer.lr."
    if (optimizer.decay_steps or 0) > steps:
        rate = learning_rate(optimizer, steps, steps)
        return f"The run ends at step {steps:,} with a rate of {rate:.3g}, before optimizer.decay_steps is reached."
    return None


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
