"""The learning rate: a pure function of the recipe and the step."""

import math
from dataclasses import dataclass
from fractions import Fraction

from truetune.errors import BadInput, count
from truetune.recipe.schema import Optimizer

WSD_DECAY_SHARE = 0.2  # the default cooldown of the `wsd` schedule, as a fraction of the steps after warm-up


@dataclass(frozen=True)
class Earlier:
    """The schedule that a run has been trained with so far."""

    optimizer: Optimizer  # resolved
    steps: int
    asked_warmup: int | str | None  # what the recipe gave as warmup_steps, if the run has recorded it


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """Return the learning rate of `step`, which counts from 1, in a run of `steps` steps.

    By default no step has a rate of zero: warm-up starts above it, and decay ends above it.
    """
    peak = optimizer.lr
    warmup = optimizer.warmup_steps
    start = optimizer.start_lr
    floor = optimizer.min_lr
    assert peak is not None and warmup != "auto", "the recipe is not resolved"
    taken = step - 1
    end = optimizer.decay_steps or steps
    if step <= warmup:
        return peak * step / warmup if start is None else start + (peak - start) * taken / warmup
    if taken > end:
        return floor
    progress = (taken - warmup) / (end - warmup)
    match optimizer.schedule:
        case "constant":
            return peak
        case "inverse_sqrt":
            return max(floor, peak * math.sqrt(max(warmup, 1) / max(taken, 1)))
        case "linear":
            factor = 1 - progress
        case "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        case "wsd":
            factor = min(1.0, (end - taken) / (optimizer.cooldown_steps or WSD_DECAY_SHARE * (end - warmup)))
    return floor + (peak - floor) * factor


def warmup_steps(optimizer: Optimizer, steps: int, earlier: Earlier | None) -> int:
    """Return the number of warm-up steps. If the recipe gives both a fraction and a number, the smaller one applies.

    A resumed run keeps the number that followed from its original length, as long as the recipe asks for the same.
    """
    given = optimizer.warmup_steps
    fraction = optimizer.warmup_fraction
    if given != "auto" and fraction is None:
        return given
    if earlier and earlier.optimizer.warmup_fraction == fraction and earlier.asked_warmup in (given, None):
        derived = int(earlier.optimizer.warmup_steps)
    elif fraction is None:
        derived = min(100, steps // 20)
    else:
        derived = int(Fraction(str(fraction)) * steps)
    return derived if given == "auto" else min(derived, given)


def asked_warmup(optimizer: Optimizer, earlier: Earlier | None) -> int | str | None:
    """Return the unresolved optimizer.warmup_steps to store in run.json.

    A run's own recipe.yaml has the resolved number, so a resume from that file keeps what was stored before.
    """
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
    warmup = int(optimizer.warmup_steps)
    end = optimizer.decay_steps or steps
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
    """Return a note if the run ends before its schedule does."""
    if int(optimizer.warmup_steps) > steps:
        return f"The run ends at step {steps:,}, before warm-up reaches optimizer.lr."
    if (optimizer.decay_steps or 0) > steps:
        rate = learning_rate(optimizer, steps, steps)
        return f"The run ends at step {steps:,} with a rate of {rate:.3g}, before optimizer.decay_steps is reached."
    return None
