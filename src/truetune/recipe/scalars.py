"""Scalars by the rules of YAML 1.2.

`1e-5` is a number. `no` is not a boolean, `010` is not octal, and `1:30` is not base 60.
"""

import re
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any

PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_MAX_NUMBER_LENGTH = 100


def alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the members of a union, without their constraints."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def unquoted(value: Any, annotation: Any) -> Any:
    """Convert a quoted number or boolean, unless the type `annotation` accepts text."""
    if not isinstance(value, str | list | tuple):
        return value
    accepted_types = {typing.get_origin(member) or member for member in alternatives(annotation)}
    if tuple in accepted_types and not isinstance(value, str):  # a pair of numbers
        return type(value)(map(as_scalar, value))
    return value if accepted_types & {str, list} else as_scalar(value)


def as_scalar(value: Any) -> Any:
    """Return the finite number or the boolean that a text spells, and any other value as it is."""
    if not isinstance(value, str) or len(value) > _MAX_NUMBER_LENGTH:
        return value
    text = value.strip()
    if re.fullmatch(PATTERNS["bool"], text):
        return text.lower() == "true"
    if re.fullmatch(PATTERNS["int"], text):
        return int(text)
    if re.fullmatch(PATTERNS["float"], text) and not text[-1].isalpha():
        return float(text)
    return value
