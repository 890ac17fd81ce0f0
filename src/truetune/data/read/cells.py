"""Format a spreadsheet cell as text. Excel stores 007 as the number 7 with a format, and 15% as 0.15."""

import datetime
import decimal
import re
from typing import Any

_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^\w"\\\[#?.,%@/])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*0+)(?:\.(0+))?(%?)({_LITERAL})")
_DIGIT_GROUPS = re.compile(r"0+(?:\\?[- ]0+)+")  # as for postcodes and telephone numbers
_LITERAL_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")


def shown(value: Any, number_format: str) -> str:
    """Return the text that a cell displays. Dates use ISO 8601, because their display depends on the locale."""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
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
    """Format a number with the zeros, decimals, thousands separators, percent sign and currency of its format.

    Any other number format is ignored.
    """
    unformatted = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel has 15 digits
    for_positive = number_format.partition(";")[0]
    if (
        _DIGIT_GROUPS.fullmatch(for_positive)
        and unformatted.isdecimal()
        and len(unformatted) <= for_positive.count("0")
    ):
        digits = iter(unformatted.zfill(for_positive.count("0")))
        return re.sub("0", lambda _: next(digits), for_positive.replace("\\", ""))
    match = _NUMBER_FORMAT.fullmatch(for_positive)
    if not match:
        return unformatted
    before, integer_part, decimals, percent, after = match.groups("")
    magnitude = abs(decimal.Decimal(unformatted)) * (100 if percent else 1)
    width = integer_part.count("0") + (len(decimals) + 1 if decimals else 0)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        text = format(magnitude, f"0{width}{',' if ',' in integer_part else ''}.{len(decimals)}f")
    return f"{'-' if value < 0 else ''}{_literal_text(before)}{text}{percent}{_literal_text(after)}".strip()


def _literal_text(literal: str) -> str:
    """Return the text that a part of a number format puts beside the digits."""
    return _LITERAL_PIECE.sub(lambda match: "".join(match.groups("")), literal)
