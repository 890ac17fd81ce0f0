"""The part of a recipe that decides the trained weights, as opposed to how fast they are reached."""

from typing import Any

from truetune.recipe.schema import Recipe, flatten, is_operational

# These were the defaults once. A recipe that spells them out has to find its run folder again.
_SAME_FOLDER = {"export.dtype": "source", "train.balancing_loss": 0}


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the dotted keys that affect the export, with their values."""
    return {key: value for key, value in flatten(recipe) if not is_operational(key)}


def chosen_training_settings(recipe: Recipe) -> dict[str, Any]:
    """Without the defaults, so that a key which a later release adds leaves it as it is."""
    tree, keys = recipe.model_dump(mode="json", exclude_defaults=True), training_settings(recipe).keys()
    chosen = {"lora": recipe.lora is not None}
    for name, value in tree.items():
        chosen |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    chosen = {key: value for key, value in chosen.items() if (key, value) not in _SAME_FOLDER.items()}
    return {key: value for key, value in chosen.items() if key in keys or key == "lora"}
