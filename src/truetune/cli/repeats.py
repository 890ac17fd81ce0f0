"""Refuses an option that is given two different values. The parser would silently use the last one."""

from collections.abc import Sequence
from typing import Any

from truetune.errors import BadInput


def require_single_values(command: Any, arguments: Sequence[str]) -> None:
    """Raise BadInput if `arguments` give two values to an option of the click `command` that accepts only one."""
    options = [option for option in command.params if option.param_type_name == "option" and not option.is_flag]
    by_spelling = {spelling: option for option in options for spelling in option.opts}
    values: dict[str, str | None] = {}
    remaining = iter(arguments)
    for argument in remaining:
        spelling, equals, text = argument.partition("=")
        option = by_spelling.get(spelling)
        if option is None:
            continue
        value = text if equals else next(remaining, None)
        if not option.multiple and values.setdefault(option.name, value) != value:
            raise BadInput(f"{spelling} is given twice, with different values. Remove one of them.")
