"""Let validation sources inherit the prompt settings of the training sources."""

from dataclasses import replace
from typing import Any

from truetune.data.read.sources import DataFile

_ROLES_WITHOUT_TEMPLATE = {"prompt", "context", "messages", "text", "input_ids"}  # no prompt template fits beside these


def inherit_training_settings(data_file: DataFile, training: list[DataFile]) -> DataFile:
    """Return a validation file with each prompt setting that it lacks and that all training files agree on."""
    missing = []
    if data_file.system_prompt is None:
        missing.append("system_prompt")
    if not data_file.is_apart:
        missing.append("is_apart")
    if not data_file.prompt_template and _ROLES_WITHOUT_TEMPLATE.isdisjoint(data_file.columns):
        missing.append("prompt_template")
    if not data_file.columns and not data_file.prompt_template:
        missing.append("columns")

    inherited: dict[str, Any] = {}
    notes = []
    for field in missing:
        values = [getattr(source, field) for source in training]
        if getattr(data_file, field) in values:
            continue
        if all(value == values[0] for value in values):
            inherited[field] = values[0]
        elif field != "columns":
            key = "tokenise_apart" if field == "is_apart" else field
            notes.append(
                f"{data_file.name} is read without a {key}, because the training sources have different ones. "
                "Give it the one that it should have."
            )
    return replace(data_file, **inherited, inherited=tuple(inherited), notes=tuple(notes))
