"""Refusing an option that is given two values. The command line's parser would take the last, without a word."""

from collections.abc import Sequence
from typing import Any

from truetune.errors import BadInput


def require_single_values(command: Any, words: Sequence[str]) -> None:
    """`command` is one of the app's, and `words` are what follows its name."""
    options = [option for option in command.params if option.param_type_name == "option" and not option.is_flag]
    by_spelling = {spelling: option for option in options for spelling in option.opts}
    values: dict[str, str | None] = {}
    rest = iter(words)
    for word in rest:
        spelling, equals, text = word.partition("=")
        option = by_spelling.get(spelling)
        if option is None:
            continue
        value = text if equals else next(rest, None)
        if not option.multiple and values.setdefault(option.name, value) != value:
            raise BadInput(f"{spelling} is given twice, with different values. Remove one of them.")
