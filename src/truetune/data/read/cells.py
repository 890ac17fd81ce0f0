"""A spreadsheet's cell as text. Excel stores 007 as the number 7 with a format, and 15% as 0.15."""

import datetime
import decimal
import re
from typing import Any

_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^\w"\\\[#?.,%@/])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*0+)(?:\.(0+))?(%?)({_LITERAL})")
_DIGIT_GROUPS = re.compile(r"0+(?:\\?[- ]0+)+")  # as for postcodes and telephone numbers
_SPELT = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")


def shown(value: Any, number_format: str) -> str:
    """Dates are written as in ISO 8601, because how a sheet shows them depends on the reader's country."""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
        return re.sub("\r\n?", "\n", text)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in number_format.lower():
        return str(value.date())
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _number(value: float, number_format: str) -> str:
    """Obeys zeros, decimals, thousands, percent and a currency. Under any other format it is the plain number."""
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel has 15 digits
    for_positive = number_format.partition(";")[0]
    if _DIGIT_GROUPS.fullmatch(for_positive) and plain.isdecimal() and len(plain) <= for_positive.count("0"):
        digits = iter(plain.zfill(for_positive.count("0")))
        return re.sub("0", lambda _: next(digits), for_positive.replace("\\", ""))
    found = _NUMBER_FORMAT.fullmatch(for_positive)
    if not found:
        return plain
    before, whole, decimals, percent, after = found.groups("")
    size = abs(decimal.Decimal(plain)) * (100 if percent else 1)
    width = whole.count("0") + (len(decimals) + 1 if decimals else 0)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        text = format(size, f"0{width}{',' if ',' in whole else ''}.{len(decimals)}f")
    return f"{'-' if value < 0 else ''}{_spelt(before)}{text}{percent}{_spelt(after)}".strip()


def _spelt(literal: str) -> str:
    """The text that a part of a number format puts beside the digits."""
    return _SPELT.sub(lambda found: "".join(found.groups("")), literal)
