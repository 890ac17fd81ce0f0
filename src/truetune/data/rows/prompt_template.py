"""The syntax of `data.prompt_template`: `{name}` is a field, and a doubled brace stands for one."""

import re
from collections.abc import Callable

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def fields(template: str) -> list[str]:
    """Return the names of a template's fields, in order and without repeats."""
    return list(dict.fromkeys(match[1] for match in _FIELD.finditer(template) if match[1]))


def fill(template: str, value: Callable[[str], str]) -> str:
    """Return the template with each field replaced by `value(name)`, and each doubled brace by a single one."""
    return _FIELD.sub(lambda match: value(match[1]) if match[1] else match[0][0], template)
