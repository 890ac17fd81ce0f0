"""The part of a recipe that decides the trained weights, as opposed to how fast they are reached."""

from typing import Any

from truetune.recipe.schema import Recipe, flatten

_NOT_MATHS = (
    "output",
    "data.packing",
    "data.allow_omissions",  # where it changes the samples, their digest shows that
    "data.ignore_columns",  # likewise
    "lora.optional",
    "vision.fetch",
    "train.micro_batch_tokens",
    "train.validate_every",
    "train.activation_checkpointing",
    "train.compile",
    "train.peak_tflops",
    "parallel",
    "checkpoint",
    "report",
    "trackers",
    "rehearsal",
    "env",
    "slurm",
)

# These were the defaults once. A recipe that spells them out has to find its run folder again.
_SAME_FOLDER = {"export.dtype": "source", "train.balancing_loss": 0}


def maths(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that shape the export, with their values."""
    return {key: value for key, value in flatten(recipe) if not {key, key.partition(".")[0]} & set(_NOT_MATHS)}


def chosen_maths(recipe: Recipe) -> dict[str, Any]:
    """Without the defaults, so that a key which a later release adds leaves it as it is."""
    tree, keys = recipe.model_dump(mode="json", exclude_defaults=True), maths(recipe).keys()
    chosen = {"lora": recipe.lora is not None}
    for name, value in tree.items():
        chosen |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    chosen = {key: value for key, value in chosen.items() if (key, value) not in _SAME_FOLDER.items()}
    return {key: value for key, value in chosen.items() if key in keys or key == "lora"}
