"""Convert a cell to the text, number or structure that its author meant."""

import ast
import datetime
import decimal
import json
import math
import re
import warnings
from typing import Any

from truetune.data.chat.roles import ROLES, written_role
from truetune.data.read.json_rows import Decimal, parse
from truetune.data.read.record import RowError

_TRUTHS = {"true": 1.0, "false": 0.0}
_WRITTEN_CHAT = re.compile(r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["']""", re.DOTALL)
_LIST_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_KNOWN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
# numpy writes no comma between the objects of an array. The strings are matched so that they are passed over.
_NUMPY_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")|(?<=\})\s+(?=\{)""")
_MODES = ("on", "off", "true", "false", "yes", "no", "none", "auto", "low", "medium", "high", "enabled", "disabled")
_CONTENT_KEYS = ("content", "value", "parts", "tool_calls", "function_call")


def is_absent(value: Any) -> bool:
    """Return whether a value is null or stands for null: pandas writes NaN, and CSV an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """Return a value as text. A number keeps its spelling, and an absent value is empty. `what` names it in errors."""
    if isinstance(value, str):
        return value
    if is_absent(value):
        return ""
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):  # a column of whole numbers with one gap is stored as floats
        return repr(value).removesuffix(".0")
    if isinstance(value, int | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise RowError(f"{what} must be text, not {type_name(value)}")


def as_structure(value: Any, expected: type, what: str) -> Any:
    """Return a value as the `expected` list or dict, parsing it if it is a JSON string.

    A list may also be written as a Python literal. `what` names the value in errors.
    """
    if isinstance(value, str) and value.startswith(("[{'", "[['")):
        value = _parse_literal(value) or value
    if isinstance(value, str):
        try:
            value = parse(value)
        except RowError as error:
            raise RowError(f"{what} must be {type_name(expected())}, but is text that is {error}") from None
    if not isinstance(value, expected):
        raise RowError(f"{what} must be {type_name(expected())}, not {type_name(value)}")
    return value


def as_number(value: Any) -> float | None:
    """Return a number or a boolean as a float, also if it is written as text. Return None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _TRUTHS:
        return _TRUTHS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_mode(value: Any) -> bool:
    """Return whether a cell contains a setting, such as `on` or `high`, rather than text."""
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in _MODES)


def as_chat(value: Any) -> list[Any] | None:
    """Return the messages in a cell, or None if it has none. They may be written as JSON, or as pandas does in CSV."""
    value = _parse_if_chat(value)
    items = value if isinstance(value, list) else [value]
    first = _parse_if_chat(items[0]) if items else None
    if not isinstance(first, dict) or first.keys().isdisjoint(_CONTENT_KEYS):
        return None
    if "role" in first:
        return items
    # An email or a range has a `from` too.
    if "from" in first and any(written_role(_parse_if_chat(item)) in ROLES for item in items):
        return items
    return None


def last_text(value: Any) -> Any:
    """Return the content of a chat's last message. Any other value is returned as it is."""
    chat = as_chat(value)
    return chat[-1].get("content", chat[-1].get("value")) if chat and isinstance(chat[-1], dict) else value


def is_broken_chat(value: Any) -> bool:
    """Return whether a text starts like a list of messages, but cannot be parsed."""
    looks_like_chat = isinstance(value, str) and _LIST_OPENING.match(value) and _KNOWN_ROLE.search(value)
    return bool(looks_like_chat) and _parse_literal(value) is None


def _parse_if_chat(value: Any) -> Any:
    """Parse a text that looks like messages. Any other value is returned as it is."""
    return _parse_literal(value) if isinstance(value, str) and _WRITTEN_CHAT.match(value) else value


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal. Return None if the text is neither."""
    try:
        return parse(text)
    except RowError:
        pass
    text = _NUMPY_GAP.sub(lambda match: match[1] or ", ", text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return parse(json.dumps(ast.literal_eval(text.strip())))
    except (RowError, SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def type_name(value: Any) -> str:
    """Return the type of a value as error messages name it, such as "a list"."""
    names = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return names.get(type(value), "a number")
