"""Feedback data, as for KTO: a column says of each row whether it is wanted."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from truetune.data.columns import Reading, normalised, snake_case
from truetune.data.read import formats
from truetune.data.read.record import IsHeader, RowFault
from truetune.data.read.sources import Origin
from truetune.data.values import as_number, is_absent

_PREFIX = "((is|was|user|human|kto)_)?"
_PRAISE = re.compile(
    _PREFIX + "(kto_tag|desirable|desired|wanted|good|correct|accepted|approved|thumbs?(_up)?|liked|helpful|preferred|"
    "chosen|feedback|reward|keep)"
)
_BLAME = re.compile(
    _PREFIX + "(undesirable|undesired|unwanted|bad|incorrect|wrong|rejected|thumbs?_down|disliked|unhelpful)"
)
# Beside a reply these judge it. Beside plain text they are mostly its class.
_JUDGEMENT = re.compile(_PREFIX + "(label|rating|score|vote|verdict|preference|quality|success|passed)")
_GOOD = "true|yes|good|desirable|wanted|chosen|accepted|approved|correct|(thumbs_?)?up|liked?|helpful|positive|pass|👍"
_OUTSPOKEN = "false|bad|undesirable|unwanted|rejected|incorrect|wrong|thumbs_?down|disliked?|unhelpful|👎"  # no topics
_BAD = f"{_OUTSPOKEN}|down|negative|fail|no"
_ALSO_CLASSES = ("down", "negative")  # as a label, these are a direction or a sentiment


class Verdicts:
    """Finds the rows of one source that are marked as unwanted, as in data for KTO."""

    def __init__(self, origin: Origin, is_header: IsHeader) -> None:
        self._origin, self._is_header = origin, is_header
        self._holds_verdicts: dict[str, bool] = {}

    def require_wanted(self, row: Mapping[str, Any], reading: Reading) -> None:
        has_reply = not reading.paths.keys().isdisjoint(("messages", "completion", "answers"))
        for name in reading.unused:
            wanted = _wanted_value(name, has_reply)
            if wanted is None or _verdict(row[name]) in (None, wanted):
                continue
            if normalised(name) == "label" and normalised(str(row[name])) in _ALSO_CLASSES:
                continue
            if name not in self._holds_verdicts:
                self._holds_verdicts[name] = self._judges(name, reading)
            if self._holds_verdicts[name]:
                raise RowFault(
                    f"this is feedback data, and its column {name} marks it as unwanted ({row[name]}). Training would "
                    "imitate it. Remove such rows, or rename the column if it means something else"
                )

    def _judges(self, name: str, reading: Reading) -> bool:
        """One row cannot tell whether 0 is a verdict or a topic, so the whole source is consulted.

        A column with values beyond yes and no holds classes or grades. So does one that only repeats the reply.
        """
        reply = reading.paths.get("completion", ("",))[0]
        repeats_the_reply, has_classes, is_outspoken = True, False, False
        for row, _ in formats.records(self._origin, self._is_header, lambda _: None):
            if not isinstance(row, dict) or is_absent(row.get(name)):
                continue
            verdict = _verdict(row[name])
            has_classes = has_classes or verdict is None
            is_outspoken = is_outspoken or bool(re.fullmatch(_OUTSPOKEN, normalised(str(row[name]))))
            repeats_the_reply = repeats_the_reply and verdict == _verdict(row.get(reply))
        return not repeats_the_reply and (is_outspoken or not has_classes)


@lru_cache(1024)
def _wanted_value(name: str, has_reply: bool) -> bool | None:
    """The verdict that a wanted row has in a column of this name. None if it is no column for verdicts."""
    plain = snake_case(name)
    if _PRAISE.fullmatch(plain) or (has_reply and _JUDGEMENT.fullmatch(plain)):
        return True
    return False if _BLAME.fullmatch(plain) else None


def _verdict(value: Any) -> bool | None:
    number = as_number(value)
    if number in (-1, 0, 1):
        return number == 1
    word = normalised(value).rstrip(".") if isinstance(value, str) and len(value) < 20 else ""
    if re.fullmatch(_GOOD, word):
        return True
    return False if re.fullmatch(_BAD, word) else None
