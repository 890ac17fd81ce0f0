"""What an export's type costs, in words for the terminal and the report."""

import math
from collections.abc import Mapping
from typing import Any

ENOUGH = 0.95  # of the change that training made in the outputs, for an export to keep
_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def describe(rounding: Mapping[str, Any]) -> str | None:
    """Return one line about the `rounding` of verification.json, or None if nothing was rounded or rejected."""
    name = _NAMES.get(rounding.get("dtype", ""), "the export's type")
    if rejected := rounding.get("rejected"):
        rejected = {other: math.floor(1000 * share) / 1000 for other, share in rejected.items()}  # 94.97% is not 95.0%
        reasons = [f"{_NAMES.get(other, other)} keeps only {share:.1%}" for other, share in rejected.items()]
        reasons[0] += " of the learned change"
        reasons += ["fp16 could overflow"] * rounding["overflows_fp16"]
        cost = f"Serving it in bf16 would lose {1 - rejected['bfloat16']:.1%} of that change."
        return f"The export is in {name}, since {' and '.join(reasons)}. {cost}"
    if rounding["survives"] is None or not rounding["mean_kl"]:
        return None
    return (
        f"Rounding to {name} keeps {rounding['survives']:.1%} of the learned change, "
        f"and moves predictions by a mean KL of {rounding['mean_kl']:.2g} nats."
    )


def loses_training(rounding: Mapping[str, Any]) -> bool:
    """Return whether a type that `auto` has not chosen keeps too little."""
    return rounding["survives"] is not None and rounding["survives"] < ENOUGH
