"""Validation prompts are written like those of training, unless the recipe says how else."""

from dataclasses import replace
from typing import Any

from truetune.data.read.sources import DataFile

_WHOLE_SHAPES = {"prompt", "context", "messages", "text", "input_ids"}  # columns beside which no template fits


def like_training(origin: DataFile, training: list[DataFile]) -> DataFile:
    """Gives a validation source each key that it lacks and on which all training sources agree."""
    missing = []
    if origin.system_prompt is None:
        missing.append("system_prompt")
    if not origin.is_apart:
        missing.append("is_apart")
    if not origin.prompt_template and _WHOLE_SHAPES.isdisjoint(origin.columns):
        missing.append("prompt_template")
    if not origin.columns and not origin.prompt_template:
        missing.append("columns")

    inherited: dict[str, Any] = {}
    notes = []
    for field in missing:
        values = [getattr(source, field) for source in training]
        if getattr(origin, field) in values:
            continue
        if all(value == values[0] for value in values):
            inherited[field] = values[0]
        elif field != "columns":
            notes.append(
                f"{origin.name} is read without a {field}, because the training sources have different ones. "
                "Give it the one that it should have."
            )
    return replace(origin, **inherited, inherited=tuple(inherited), notes=tuple(notes))
