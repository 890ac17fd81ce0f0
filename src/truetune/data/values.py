"""Cells as the text or the structure that their author meant."""

import ast
import datetime
import decimal
import json
import math
import re
import warnings
from typing import Any

from truetune.data.read.json_rows import Decimal, parse
from truetune.data.read.record import RowFault

_TRUTHS = {"true": 1.0, "false": 0.0}
_WRITTEN_CHAT = re.compile(r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["']""", re.DOTALL)
_CHAT_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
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
    raise RowFault(f"{what} must be text, not {kind(value)}")


def as_structure(value: Any, expected: type, what: str) -> Any:
    """A list or an object, which may be written out as a JSON string."""
    if isinstance(value, str):
        try:
            value = parse(value)
        except RowFault as fault:
            raise RowFault(f"{what} must be {kind(expected())}, but is text that is {fault}") from None
    if not isinstance(value, expected):
        raise RowFault(f"{what} must be {kind(expected())}, not {kind(value)}")
    return value


def as_number(value: Any) -> float | None:
    """A number or a truth value, also where a table has made text of it. None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _TRUTHS:
        return _TRUTHS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_chat(value: Any) -> list[Any] | None:
    """The messages in a cell, or None if it holds none. They may be written out as JSON, or as pandas does in CSV."""
    if isinstance(value, str):
        value = _literal(value) if _WRITTEN_CHAT.match(value) else None
    items = value if isinstance(value, list) else [value]
    first = _literal(items[0]) if items and isinstance(items[0], str) and _WRITTEN_CHAT.match(items[0]) else None
    return items if items and _is_message(first or items[0]) else None


def is_broken_chat(value: Any) -> bool:
    """Whether a text opens like a list of messages, and then cannot be parsed."""
    return isinstance(value, str) and bool(_CHAT_OPENING.match(value)) and _literal(value) is None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and any(k in value for k in _CONTENT_KEYS)


def _literal(text: str) -> Any:
    """The value that JSON or Python's `repr` spells, or None."""
    try:
        return parse(text)
    except RowFault:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return parse(json.dumps(ast.literal_eval(text.strip())))
    except (RowFault, SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return names.get(type(value), "a number")
