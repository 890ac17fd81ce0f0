"""Predicting the size of a template operation's result, for operations that can make it far larger than their input."""

import re
from collections.abc import Sequence
from typing import Any

_ITEM_SIZE = 16  # what an item of a container counts for, in characters
_BIT_SIZE = 64  # what a bit of an integer counts for, so that numbers stay small enough for arithmetic to be fast

# Filters and methods whose arguments give a length for the result, and those whose arguments recur all through it.
_PADDING = ("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice")
_SPREADING = ("indent", "expandtabs", "translate", "tojson", "wordwrap", "urlize")
AMPLIFIERS = frozenset({*_PADDING, *_SPREADING, "replace", "join", "format", "format_map", "round", "lipsum", "sum"})

_FORMAT_SPECIFICATION = re.compile(r"%(?:\([^()]*\))?([-+#0-9 .*]*)|\{[^{}:]*:?([^{}]{0,40}\{?)")


def size(value: Any) -> int:
    """Return the rough length of a value as text."""
    total = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, dict | list | tuple):
            total += _ITEM_SIZE * len(item)
            pending += item
            if isinstance(item, dict):
                pending += item.values()
    return total


def of_product(left: Any, right: Any) -> int:
    """Predict the size of `left * right`."""
    if isinstance(left, int) and isinstance(right, int):
        return _BIT_SIZE * (left.bit_length() + right.bit_length())
    if isinstance(left, int):
        return left * size(right)
    return right * size(left) if isinstance(right, int) else 0


def of_power(base: Any, exponent: Any) -> int:
    """Predict the size of `base ** exponent`."""
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        return _BIT_SIZE * base.bit_length() * exponent
    return 0


def of_format(text: Any, arguments: Any) -> int:
    """Predict the size of `text % arguments` or of `text.format(*arguments)`."""
    if not isinstance(text, str):
        return 0
    total = len(text)
    arguments_size = size(arguments)
    for field in _FORMAT_SPECIFICATION.finditer(text):
        specification = field[1] or field[2] or ""
        total += arguments_size + sum(int(digits[:20]) for digits in re.findall(r"\d+", specification))
        if "*" in specification or "{" in specification:  # an argument gives the width
            total += _width(arguments)
    return total


def of_call(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """Predict the size of the result of one of `AMPLIFIERS`. `subject` is what is filtered, or the method's owner."""
    if name in ("format", "format_map"):
        return of_format(subject, arguments)
    if name == "replace" and len(arguments) > 1:
        return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
    if name == "join":
        # The filter takes the items first, and the method takes the separator first.
        return max((_length(subject) * _length(argument) for argument in arguments), default=0)
    if name == "sum":
        joins_lists = any(isinstance(argument, list | tuple) for argument in arguments)
        return _length(subject) * size(subject) if joins_lists else 0
    if name == "round":
        return of_power(10, _width(arguments))
    if name == "lipsum":
        return 1000 * _width(arguments) ** 2
    if name == "wordwrap":
        arguments = [argument for argument in arguments if isinstance(argument, str)]
    width = _width(arguments)
    if name in _PADDING:
        return _ITEM_SIZE * width
    return size(subject) * width if width > 1 else 0


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else 0


def _width(value: Any) -> int:
    """Return the largest number, or the length of the longest text, in a value."""
    if isinstance(value, int):
        return abs(value)
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return _width(list(value.values()))
    return max(map(_width, value), default=0) if isinstance(value, list | tuple) else 0
