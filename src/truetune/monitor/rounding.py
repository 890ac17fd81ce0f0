"""Describes what rounding to the export's dtype loses, for the terminal and the report."""

import math
from collections.abc import Mapping
from typing import Any

# An export must keep this share of the change that training made in the model's outputs.
MIN_KEPT_SHARE = 0.95
_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def describe(rounding: Mapping[str, Any]) -> str | None:
    """Return one line about the `rounding` of verification.json, or None if nothing was rounded or rejected."""
    name = _NAMES.get(rounding.get("dtype", ""), "the export's dtype")
    if rejected := rounding.get("rejected"):
        # Round down, so that 94.97% is not shown as 95.0%.
        rejected = {dtype: math.floor(1000 * share) / 1000 for dtype, share in rejected.items()}
        reasons = [f"{_NAMES.get(dtype, dtype)} keeps only {share:.1%}" for dtype, share in rejected.items()]
        reasons[0] += " of the learned change"
        if rounding["overflows_fp16"]:
            reasons.append("fp16 could overflow")
        cost = f"Serving it in bf16 would lose {1 - rejected['bfloat16']:.1%} of that change."
        return f"The export is in {name}, since {' and '.join(reasons)}. {cost}"
    if rounding["survives"] is None or not rounding["mean_kl"]:
        return None
    return (
        f"Rounding to {name} keeps {rounding['survives']:.1%} of the learned change, "
        f"and moves predictions by a mean KL of {rounding['mean_kl']:.2g} nats."
    )


def loses_training(rounding: Mapping[str, Any]) -> bool:
    """Return whether the export's dtype keeps too little of the learned change. `auto` never picks such a dtype."""
    return rounding["survives"] is not None and rounding["survives"] < MIN_KEPT_SHARE
