"""Rows whose reply stands in a column that is not read: preference pairs, and chats that end in a question."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from truetune.data.chat.messages import Message
from truetune.data.chat.roles import is_reply
from truetune.data.read.record import Unusable
from truetune.data.rows.columns import IF_HARMLESS, ColumnMapping, normalised, snake_case
from truetune.data.rows.values import as_chat, as_number, is_absent, is_mode, last_text

_CHOSEN = re.compile(r"(?<!non_)(?<!not_)(?<![a-z])(chosen|preferred|winner|winning|accepted|better)(?![a-z])")
_SURELY_CHOSEN = re.compile("chosen|preferred")
_REJECTED = re.compile(r"(?<![a-z])(rejected|(dis|non_|not_|un)preferred|loser|losing|worse)(?![a-z])")
_REPLY = re.compile(
    r"(?<![a-z])(answer|response|output|completion|solution|reply|target|ground_?truth|gold|reference|expected|ideal|"
    r"assistant|generation|chosen)s?(?![a-z])"
)
_ABOUT_A_REPLY = re.compile(
    r"(?<![a-z])(id|model|name|time|date|at|by|len|length|token|count|type|format|lang|language|score|rating|reward|"
    r"reason|source|url)s?$"
)
_TRAINED = ("messages", "completion", "answers", "text", "input_ids", "endings")
_PROMPTS = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "query", "input", "text")


def require_no_preference(row: Mapping[str, Any], reading: ColumnMapping | None) -> None:
    """Refuses a row with a chosen and a rejected reply, unless the chosen one is what `reading` trains.

    `reading` is None for a row of no known shape.
    """
    names = _preference_columns(tuple(row))
    chosen, rejected = ([name for name in own if _holds_a_reply(row[name])] for own in names)
    if not (chosen and rejected):
        return
    if reading:
        if as_number(row[chosen[0]]) is not None:  # a vote or a number of something
            return
        trained = next(path for role, path in reading.paths.items() if role in _TRAINED)
        reply = last_text(row[trained[0]])
        if trained[0] in chosen or reply == last_text(row[chosen[0]]):
            return
        # Beside a question and its answer, a winner and a loser are most likely what the question is about.
        is_a_topic = "completion" in reading.paths and not _SURELY_CHOSEN.search(snake_case(chosen[0]))
        if is_a_topic and reply != last_text(row[rejected[0]]):
            return
        if reading.is_named and not _ends_in_a_prompt(row[trained[0]]):
            return
    raise Unusable(
        f"this is preference data, with the replies in {chosen[0]} and {rejected[0]}. To train on the chosen ones, set "
        f"data.columns to {_columns_for(row, chosen[0], [*names[0], *names[1]])}"
    )


def require_no_reply_aside(row: Mapping[str, Any], reading: ColumnMapping, messages: Sequence[Message]) -> None:
    """Refuses a chat that ends in a question while a column that is not read holds a reply."""
    if not messages or messages[-1].role == "assistant":
        return
    for name in reading.unused:
        names_a_reply = _REPLY.search(snake_case(name)) and not _ABOUT_A_REPLY.search(snake_case(name))
        logged = _logged_reply(name, row[name])
        if logged or (names_a_reply and not is_absent(row[name]) and row[name] not in ([], {})):
            roles = {"prompt": ".".join(reading.paths["messages"]), "completion": logged or name, **_companions(row)}
            raise Unusable(
                f"its chat ends without a reply, and the column {name} seems to hold it. To train that, set "
                f"data.columns to {_spelt(roles)}. {IF_HARMLESS}"
            )


def _logged_reply(path: str, value: Any) -> str | None:
    """Return the path to the message in a logged response of OpenAI's API."""
    if isinstance(value, dict) and "choices" in value:
        return _logged_reply(f"{path}.choices", value["choices"])
    first = value[0] if isinstance(value, list) and value else None
    return f"{path}.0.message" if isinstance(first, dict) and is_reply(first.get("message")) else None


@lru_cache(1024)
def _preference_columns(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    replies = [name for name in names if not _ABOUT_A_REPLY.search(snake_case(name))]
    chosen, rejected = ([name for name in replies if kind.search(snake_case(name))] for kind in (_CHOSEN, _REJECTED))
    return chosen, rejected


def _holds_a_reply(value: Any) -> bool:
    return not is_absent(value) and not isinstance(value, bool) and value != []


def _ends_in_a_prompt(value: Any) -> bool:
    chat = as_chat(value)
    return bool(chat and not is_reply(chat[-1]))


def _columns_for(row: Mapping[str, Any], chosen: str, replies: Sequence[str]) -> str:
    """The value of data.columns that trains the chosen reply."""
    by_name = {normalised(name): name for name in row if name not in replies and not is_absent(row[name])}
    prompts = [by_name[name] for name in _PROMPTS if name in by_name]
    chat = as_chat(row[chosen])
    if chat and not is_reply(chat[0]):
        return _spelt({"messages": chosen})
    if not prompts:
        return _spelt({"prompt": "COLUMN", "completion": chosen} if by_name else {"text": chosen})
    roles = {"prompt": prompts[0], "completion": chosen, **_companions(row)}
    if isinstance(row[prompts[0]], dict) and "messages" in row[prompts[0]]:  # OpenAI's layout
        roles["prompt"] += ".messages"
        if row[prompts[0]].get("tools"):
            roles["tools"] = f"{prompts[0]}.tools"
    contexts = [name for name in row if normalised(name) in ("context", "input") and name != prompts[0]]
    return _spelt(roles | ({"context": contexts[0]} if contexts else {}))


def _companions(row: Mapping[str, Any]) -> dict[str, str]:
    """Beside a named prompt only named columns are read, so advice has to name these too."""
    roles = {"system_prompt": "system", "reasoning_content": "reasoning", "functions": "tools"}
    found = {roles.get(normalised(name), normalised(name)): name for name in row if not is_mode(row[name])}
    return {role: found[role] for role in ("system", "reasoning", "tools") if role in found}


def _spelt(roles: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{role}: {column}" for role, column in roles.items()) + "}"
