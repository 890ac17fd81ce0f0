"""Training flags: keys in the data that say what is trained, such as `weight: 0` or `masked: true`.

A flag is obeyed or refused, never ignored. Every trainer spells these keys in its own way, so a key is recognised by
the words in its name and by its value.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from truetune.data.chat.roles import ROLES
from truetune.data.read.record import Empty, RowError
from truetune.data.rows.columns import IGNORE_COLUMNS_HINT
from truetune.data.rows.values import as_number, as_structure, is_absent


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_LOSS = _word_set("loss losses backprop")
_MASK = _word_set("mask masks masking")
_WEIGHT = _word_set("weight weights weighting")
_TRAINING = _word_set("train trained trainable training learn learnable supervise supervised")
_TOPICS = _LOSS | _MASK | _WEIGHT | _TRAINING | _word_set("masked unmasked untrained untrainable nontrainable")
# On a message these are switches too. As columns they are often labels.
_OMITTING = _word_set("ignore ignored skip exclude excluded")
_MESSAGE_TOPICS = _OMITTING | _word_set("target label grad gradient")
_NEGATIONS = _word_set(
    "no not non dont never without skip ignore ignored exclude excluded disable disabled drop zero "
    "masked untrained untrainable nontrainable"
)
_TARGET_MASKS = _LOSS | _TRAINING | _word_set("assistant response completion target label")  # where 1 marks a target
# These words do not change what a flag means.
_NEUTRAL = _word_set(
    "is be do should has have use used for in on of to from with this it me out include included apply enable enabled "
    "compute calc calculate need needs require requires flag scale factor multiplier coef coeff coefficient value "
    "sample example instance row message msg turn step token tokens per sft lm ce nll data importance "
    "assistant response completion reply answer output target label grad gradient "
    "keep ok good valid suitable eligible approved counts toward towards"
)
# These name a part of the chat other than complete replies.
_PROMPTS = _word_set("input inputs prompt prompts user human system instruction question source")
_PARTS = _word_set("eos eot end reasoning thinking think tool tools call calls function")
# These show that a key is more than an on/off switch.
_DETAILS = _word_set(
    "detail details span spans range ranges offset offsets index indices role roles start only last first history "
    "messages turns labels outputs responses completions replies class sampling seq sequence list char chars"
)
_VOCABULARY = _TOPICS | _NEGATIONS | _NEUTRAL | _PROMPTS | _PARTS | _DETAILS
_MEASURES = _word_set("kg kgs g grams mg lb lbs pounds oz tons id number count date time year")
_MEASURED_LOSS = _word_set("loss nll ce lm value")  # as data filters write it
_OTHER_MEANINGS = (("weight", "loss"), ("data", "loss"), ("training", "step"), ("train", "step"))
_UNMISTAKABLE = re.compile(
    r"(loss|train|training)_(mask|weight|scale)|^train_on(_|$)(?!time)|^roles?_to_train|trainable"
)
_PURPOSE = re.compile(r"_(for|to|in|from|towards?)_(train|training|loss)$")
# The keys below these belong to a tool.
_TOOL_KEYS = _word_set("tools functions function arguments args parameters properties schema")
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Flag(NamedTuple):
    """A key in the data, and whether it asks to train the message that it belongs to."""

    key: str
    is_trained: bool


class FlagError(RowError):
    """A key says what to train in a way that cannot be obeyed."""


def of_message(item: Mapping[str, Any], read: Iterable[str] = ()) -> Flag | None:
    """Return the flag of a message, a content part or a tool call, if any. The keys in `read` are its content."""
    flags = []
    for key in item.keys() - read:
        value = item[key]
        if _is_message_flag(str(key), value):
            flags.append(_parse_flag(str(key), value))
        else:
            flags += [_parse_flag(path, nested) for path, nested in _nested_flags(str(key), value)]
    return agreed(flags)


def agreed(flags: Iterable[Flag | None]) -> Flag | None:
    """Return one of the flags of one message, which must all say the same."""
    given = sorted(flag for flag in flags if flag)
    for other in given:
        if other.is_trained != given[0].is_trained:
            keys = " and ".join(dict.fromkeys((given[0].key, other.key)))
            raise FlagError(f"its flags disagree about whether it is trained ({keys})")
    return given[0] if given else None


def of_whole(message_flag: Flag | None, part_flags: Sequence[Flag | None], default: bool) -> Flag | None:
    """Combine a message's flag with those of its parts. A part without a flag follows the message, or `default`."""
    flag = next(filter(None, part_flags), None)
    if flag is None:
        return message_flag
    inherited = message_flag.is_trained if message_flag else default
    if len({part.is_trained if part else inherited for part in part_flags}) > 1:
        raise FlagError(
            f"the key {flag.key} leaves only a part of it to train, but a turn is trained whole or not at all"
        )
    return agreed([message_flag, flag])


def check_columns(row: Mapping[str, Any], unused: Iterable[str], trained: Sequence[bool]) -> None:
    """Raise if an unused column of the row says what to train. `trained` says whether each message is trained."""
    for name in unused:
        value = row.get(name)
        candidates = [(name, value)] if _is_column_flag(name, value) else _nested_flags(name, value)
        for key, flag_value in candidates:
            # A list of flags, one for each message, is fine if it matches what is trained anyway.
            if isinstance(flag_value, list) and [_asks_to_train(key, item) for item in flag_value] == list(trained):
                continue
            try:
                flag = _parse_flag(key, flag_value)
            except FlagError as error:
                raise FlagError(f"{error}. {IGNORE_COLUMNS_HINT}") from None
            if flag and not flag.is_trained:
                raise Empty(f"its column {key} says that it is not to be trained. {IGNORE_COLUMNS_HINT}")


def _nested_flags(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the flags in an object such as `metadata`, each with its path. In a table the object is JSON text."""
    if isinstance(value, str) and value.startswith('{"'):
        with suppress(RowError):
            value = as_structure(value, dict, path)
    if not isinstance(value, dict) or path.rpartition(".")[2].lower() in _TOOL_KEYS:
        return
    for key, inner in value.items():
        number = _number(inner)
        is_physical_weight = _words(str(key)) == ("weight",) and number is not None and number > 1
        if _is_column_flag(str(key), inner) and not is_physical_weight:
            yield f"{path}.{key}", inner
        else:
            yield from _nested_flags(f"{path}.{key}", inner)


def _is_message_flag(key: str, value: Any) -> bool:
    """Return whether a key of a message is a training flag.

    A message has few keys, so any that mentions training counts, unless it is a measurement or contains free text.
    """
    words = _words(key)
    if _TOPICS.isdisjoint(words):
        if _MESSAGE_TOPICS.isdisjoint(words) or not _VOCABULARY.issuperset(words):
            return False
        # A `label` of 0 may be a class, but a `skip` of 1 is a switch.
        return isinstance(value, bool) or (not _OMITTING.isdisjoint(words) and _number(value) in (0, 1))
    if _is_blank(value):
        return False
    return _VOCABULARY.issuperset(words) or not (_is_free_text(value) or words[-1] in _MEASURES)


def _is_column_flag(key: str, value: Any) -> bool:
    """Return whether a column is a training flag.

    A column may be about anything, so this is stricter than for a message: `weight_kg` and `train_station` do not
    count.
    """
    words = _words(key)
    if _TOPICS.isdisjoint(words) or _is_blank(value) or words in _OTHER_MEANINGS:
        return False
    if _UNMISTAKABLE.search("_".join(words)):
        return True
    if _is_free_text(value):
        # NeMo's `mask` names the roles that are not trained. That only matters if it names the assistant.
        return words == ("mask",) and any(ROLES.get(role) == "assistant" for role in _words(value))
    number = _number(value)
    if _MEASURED_LOSS.issuperset(words) and number not in (None, 0, 1):
        return False
    if _VOCABULARY.issuperset(words):
        is_numbered = _TOPICS.intersection(words) <= _TRAINING and number is not None and not isinstance(value, bool)
        # `train: 4711` and `train_index: 0` are identifiers, not flags.
        return not (is_numbered and ((number or 0) > 1 or not _DETAILS.isdisjoint(words)))
    if number in (0, 1) and _PURPOSE.search("_".join(words)):
        return True
    if words[-1] in _MASK | _WEIGHT and isinstance(value, list):
        return all(_number(item) is not None for item in value)
    return words[-1] in _WEIGHT and number is not None and 0 <= number < 1


def _parse_flag(key: str, value: Any) -> Flag | None:
    """Return the flag that a key and its value express, or raise FlagError if it cannot be obeyed.

    Return None for a key that asks for what happens anyway, such as `train_on_inputs: false`.
    """
    words = _words(key.rpartition(".")[2])
    is_trained = _asks_to_train(key, value)
    if is_trained is None:
        if _number(value) is not None and _asks_to_train(key, True) is not None:
            raise FlagError(f"its {key} must be 0 or 1, not {value!r}")
        raise FlagError(f"its {key} says what to train, in a form that truetune cannot obey")
    if _PROMPTS.isdisjoint(words) and _PARTS.isdisjoint(words):
        return Flag(key, is_trained)
    # Prompts are never trained, and the parts of a reply always are.
    if is_trained != _PROMPTS.isdisjoint(words):
        raise FlagError(f"its {key} asks for other targets than whole replies")
    return None


def _asks_to_train(key: str, value: Any) -> bool | None:
    """Return whether the key asks for training, or None if that is not certain."""
    words = _words(key.rpartition(".")[2])
    number = _number(value)
    if number not in (0, 1) or not _VOCABULARY.issuperset(words) or not _DETAILS.isdisjoint(words):
        return None
    is_negated = sum(word in _NEGATIONS for word in words) % 2 == 1
    # A 1 in `loss_mask` trains, and `mask_loss: true` does not. A bare `mask: 1` has both meanings in the field.
    if not _MASK.isdisjoint(words) and not (words[-1] in _MASK and _TARGET_MASKS.intersection(words)):
        if not isinstance(value, bool):
            return None
        is_negated = not is_negated
    return bool(number) != is_negated


def _number(value: Any) -> float | None:
    """Return a number or a boolean as a number, even if a table stored it as text. Otherwise return None."""
    return as_number(_SWITCHES.get(value.strip().lower(), value) if isinstance(value, str) else value)


def _is_blank(value: Any) -> bool:
    """Return whether a value is empty. An object of nulls is, since Parquet fills missing keys with nulls."""
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    return is_absent(value) or value == []


def _is_free_text(value: Any) -> bool:
    return isinstance(value, str) and _number(value) is None and not value.lstrip().startswith("[")


@lru_cache(4096)
def _words(key: str) -> tuple[str, ...]:
    """Split a key in snake_case or camelCase into lower-case words."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key))
