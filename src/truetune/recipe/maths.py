"""The part of a recipe that decides the trained weights, as opposed to how fast they are reached."""

from typing import Any

from truetune.recipe.schema import Recipe, flatten

_NOT_MATHS = (
    "output",
    "data.packing",
    "train.micro_batch_tokens",
    "train.validate_every",
    "train.activation_checkpointing",
    "train.compile",
    "train.peak_tflops",
    "parallel",
    "checkpoint",
    "env",
    "slurm",
)


def maths(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that shape the export, with their values."""
    return {key: value for key, value in flatten(recipe) if not {key, key.partition(".")[0]} & set(_NOT_MATHS)}
