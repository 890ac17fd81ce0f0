"""Cells as the text or the structure that their author meant."""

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
    """Null, or what stands for it: pandas writes NaN, and CSV an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """A number is the text that spells it. An absent value is empty."""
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
    raise RowError(f"{what} must be text, not {kind(value)}")


def as_structure(value: Any, expected: type, what: str) -> Any:
    """A list or an object, which may be written out as a JSON string. A list may also be in Python's spelling."""
    if isinstance(value, str) and value.startswith(("[{'", "[['")):
        value = _literal(value) or value
    if isinstance(value, str):
        try:
            value = parse(value)
        except RowError as fault:
            raise RowError(f"{what} must be {kind(expected())}, but is text that is {fault}") from None
    if not isinstance(value, expected):
        raise RowError(f"{what} must be {kind(expected())}, not {kind(value)}")
    return value


def as_number(value: Any) -> float | None:
    """A number or a truth value, also where a table has made text of it. None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _TRUTHS:
        return _TRUTHS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_mode(value: Any) -> bool:
    """Whether a cell holds a setting, such as `on` or `high`, and no text."""
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in _MODES)


def as_chat(value: Any) -> list[Any] | None:
    """The messages in a cell, or None if it holds none. They may be written out as JSON, or as pandas does in CSV."""
    value = _if_written(value)
    items = value if isinstance(value, list) else [value]
    first = _if_written(items[0]) if items else None
    if not isinstance(first, dict) or first.keys().isdisjoint(_CONTENT_KEYS):
        return None
    # An email or a range has a `from` too.
    has_role = "role" in first or ("from" in first and any(written_role(_if_written(i)) in ROLES for i in items))
    return items if has_role else None


def last_text(value: Any) -> Any:
    """Return the content of a chat's last message. Any other value is returned as it is."""
    chat = as_chat(value)
    return chat[-1].get("content", chat[-1].get("value")) if chat and isinstance(chat[-1], dict) else value


def is_broken_chat(value: Any) -> bool:
    """Whether a text opens like a list of messages, and then cannot be parsed."""
    is_meant = isinstance(value, str) and _LIST_OPENING.match(value) and _KNOWN_ROLE.search(value)
    return bool(is_meant) and _literal(value) is None


def _if_written(value: Any) -> Any:
    """Parse a text that may spell messages."""
    return _literal(value) if isinstance(value, str) and _WRITTEN_CHAT.match(value) else value


def _literal(text: str) -> Any:
    """The value that JSON or Python's `repr` spells, or None."""
    try:
        return parse(text)
    except RowError:
        pass
    text = _NUMPY_GAP.sub(lambda found: found[1] or ", ", text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return parse(json.dumps(ast.literal_eval(text.strip())))
    except (RowError, SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return names.get(type(value), "a number")
