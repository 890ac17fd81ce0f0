"""Cells as the text or the structure that their author meant."""

import datetime
import decimal
import math
from typing import Any

from truetune.data.read.json_rows import Decimal, parse
from truetune.data.read.record import RowFault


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


def kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return names.get(type(value), "a number")
