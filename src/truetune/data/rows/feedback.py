"""Feedback data, as for KTO: a column says of each row whether it is wanted."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from truetune.data.chat.messages import Message
from truetune.data.read import formats
from truetune.data.read.record import IsHeader, RowError
from truetune.data.read.sources import DataFile
from truetune.data.rows.columns import IF_HARMLESS, ColumnMapping, normalised, snake_case
from truetune.data.rows.values import as_number, is_absent, last_text

_PREFIX = "((is|was|user|human|kto)_)?"
_PRAISE = re.compile(
    _PREFIX + "(kto_tag|desirable|desired|wanted|good|correct|accepted|approved|thumbs?(_up)?|preferred|"
    "chosen|feedback|reward|keep|included?)"
)
_BLAME = re.compile(
    _PREFIX + "(undesirable|undesired|unwanted|bad|incorrect|wrong|rejected|thumbs?_down|disliked|unhelpful|"
    "skip|excluded?|ignored?|discard(ed)?)"
)
# Beside a reply these judge it. Beside plain text they are mostly its class.
_JUDGEMENT = re.compile(_PREFIX + "(label|rating|score|vote|verdict|preference|quality|success|passed|liked|helpful)")
_GOOD = "true|yes|good|desirable|wanted|chosen|accepted|approved|correct|(thumbs_?)?up|liked?|helpful|positive|pass|👍"
_OUTSPOKEN = "false|bad|undesirable|unwanted|rejected|incorrect|wrong|thumbs_?down|disliked?|unhelpful|👎"  # no topics
_BAD = f"{_OUTSPOKEN}|down|negative|fail|no"
_ALSO_CLASSES = ("down", "negative")  # as a label, these are a direction or a sentiment
_SHORT_ANSWER = re.compile("true|false|yes|no|positive|negative|[01]")
_CLASS_NAME = re.compile(r"[\w -]{1,32}")


class Verdicts:
    """Finds the rows of one source that are marked as unwanted, as in data for KTO."""

    def __init__(self, origin: DataFile, is_header: IsHeader) -> None:
        self._origin, self._is_header = origin, is_header
        self._holds_verdicts: dict[str, bool] = {}

    def require_wanted(self, row: Mapping[str, Any], reading: ColumnMapping) -> None:
        has_reply = not reading.paths.keys().isdisjoint(("messages", "completion", "answers"))
        for name in reading.unused:
            value = row[name]
            if has_reply and isinstance(value, dict):
                is_unwanted = _is_condemned(value)
            else:
                is_unwanted = _says_no(name, value, has_reply) and self._judges(name, reading)
            if is_unwanted:
                raise RowError(
                    f"this is feedback data, and its column {name} marks it as unwanted ({str(value)[:80]}). "
                    f"Training would imitate it. {IF_HARMLESS}"
                )

    def _judges(self, name: str, reading: ColumnMapping) -> bool:
        """One row cannot tell whether 0 is a verdict or a topic, so the whole source is consulted."""
        if name not in self._holds_verdicts:
            column = (reading.paths.get("completion") or reading.paths.get("messages") or ("",))[0]
            rows = (row for row, _ in formats.records(self._origin, self._is_header, lambda _: None))
            marked = (row for row in rows if isinstance(row, dict) and not is_absent(row.get(name)))
            marks = ((row[name], str(last_text(row.get(column)))) for row in marked)
            self._holds_verdicts[name] = _are_verdicts(marks, is_label=normalised(name) == "label")
        return self._holds_verdicts[name]


def require_wanted_replies(messages: Iterable[Message]) -> None:
    """Refuse a chat that would train a reply which carries a verdict against itself."""
    for number, message in enumerate(messages, 1):
        for key, value in message.others.items() if message.is_trained else ():
            if _is_condemned(value if isinstance(value, dict) else {key: value}):
                raise RowError(
                    f"message {number}: its {key} marks it as unwanted ({str(value)[:80]}). Training would imitate "
                    "it. With `weight: 0` it is only context"
                )


def _are_verdicts(marks: Iterable[tuple[Any, str]], is_label: bool) -> bool:
    """Judge a column by its values, each with the reply of its row.

    It holds classes or grades if it has values beyond yes and no, or if it only says again what the reply says.
    """
    repeats_the_reply, has_classes, is_outspoken = True, False, False
    pairs: Counter[tuple[bool | None, str]] = Counter()
    for value, reply in marks:
        verdict = _verdict(value)
        has_classes = has_classes or verdict is None
        is_outspoken = is_outspoken or _is_outspoken(value)
        is_repeat = str(value) == reply or bool(_SHORT_ANSWER.fullmatch(_word(reply)) and verdict == _verdict(reply))
        repeats_the_reply = repeats_the_reply and is_repeat
        if len(pairs) <= 2:
            pairs[verdict, reply] += 1
    # Every 0 has one short reply, such as ham, and every 1 has another, such as spam.
    verdicts, replies = {verdict for verdict, _ in pairs}, {reply for _, reply in pairs}
    are_names = len(pairs) == len(verdicts) == len(replies) == 2 and all(map(_CLASS_NAME.fullmatch, replies))
    numbers_the_reply = is_label and are_names and pairs.total() > 2
    return not repeats_the_reply and (is_outspoken or not (has_classes or numbers_the_reply))


def _is_condemned(details: Mapping[str, Any]) -> bool:
    """Within an object such as `metadata`, a number may be anything, so only plain words count."""
    return any(
        (value is True or _is_outspoken(value)) and _says_no(str(key), value, has_reply=True)
        for key, value in details.items()
    )


def _says_no(name: str, value: Any, has_reply: bool) -> bool:
    wanted = _wanted_value(name, has_reply)
    if wanted is None or _verdict(value) in (None, wanted):
        return False
    return not (normalised(name) == "label" and normalised(str(value)) in _ALSO_CLASSES)


@lru_cache(1024)
def _wanted_value(name: str, has_reply: bool) -> bool | None:
    """The verdict that a wanted row has in a column of this name. None if it is no column for verdicts."""
    plain = snake_case(name)
    if _PRAISE.fullmatch(plain) or (has_reply and _JUDGEMENT.fullmatch(plain)):
        return True
    return False if _BLAME.fullmatch(plain) else None


def _is_outspoken(value: Any) -> bool:
    return value is False or bool(re.fullmatch(_OUTSPOKEN, _word(value)))


def _verdict(value: Any) -> bool | None:
    number = as_number(value)
    if number in (-1, 0, 1):
        return number == 1
    if re.fullmatch(_GOOD, _word(value)):
        return True
    return False if re.fullmatch(_BAD, _word(value)) else None


def _word(value: Any) -> str:
    return normalised(value).rstrip(".") if isinstance(value, str) and len(value) < 20 else ""
