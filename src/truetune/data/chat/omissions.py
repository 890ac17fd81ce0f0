"""Finding the parts of a chat that its template leaves out.

Templates trim, escape and reformat what they write, so the chat's own texts cannot be searched for reliably. Instead, a
copy of the chat is rendered in which every text is replaced by a unique marker.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message
from truetune.data.chat.template import Args, Template
from truetune.data.chat.turns import Turn, contains_reasoning, turns
from truetune.data.read.record import RowError

_MAX_CACHED = 4096
_REASONING = "a trained reply's reasoning"
_BESIDE_A_CALL = "the text beside a tool call"
_TOOLS = "the tools"
_MANY_REPLIES = 48
_MARKER = re.compile(r"zq(\d{1,9})qz", re.IGNORECASE)
# Keys of a message that contain what a model would read or write, but reach the text only if the template knows them.
_CONTENT_KEYS = re.compile(r"tools|functions|tool_?calls?|function_?calls?|thoughts?|think|refusal", re.IGNORECASE)
_INSTRUCTIONS = re.compile("instructions?$|system(_prompt|_message)?$")


class Omission(RowError):
    """The template leaves out a part of the chat."""


class Omissions:
    """Checks chats against one template. Chats of the same structure lose the same parts, so results are cached."""

    def __init__(self, template: Template, args: Args, train_on: str) -> None:
        self._template = template
        self._args = args
        self._train_on = train_on
        self._cache: dict[Any, frozenset[str]] = {}

    def of(self, chat: Chat, chat_turns: Sequence[Turn]) -> set[str]:
        """Return the parts of `chat` that are missing from its rendered turns.

        Each is worded to follow "leaves out".
        """
        messages = chat.messages[: chat_turns[-1].number + 1]
        missing = set(self._missing_for_structure(Chat(messages, chat.tools, chat.template_args), chat_turns))
        if _TOOLS in missing and _lists_its_tools(chat):
            missing.remove(_TOOLS)
        for turn in chat_turns:
            # A later prompt may contain these too, but they are trained only in their own reply.
            message = messages[turn.number]
            if not contains_reasoning(turn.reply, message):
                missing.add(_REASONING)
            if message.calls and message.content.strip() not in turn.reply:
                missing.add(_BESIDE_A_CALL)
        for message in messages:
            for key, value in message.others.items():
                if (
                    value
                    and not isinstance(value, int)
                    and _CONTENT_KEYS.fullmatch(key)
                    and not self._template_reads(key)
                ):
                    missing.add(f"a message's {key}")
        for key, value in chat.template_args.items():
            is_content = isinstance(value, list | dict) or (isinstance(value, str) and _INSTRUCTIONS.search(key))
            if value and is_content and key not in self._template.text:
                missing.add(f"the {key} in chat_template_kwargs")
        return missing

    def _template_reads(self, key: str) -> bool:
        return any(spelling in self._template.text for spelling in (f".{key}", f"'{key}'", f'"{key}"'))

    def _missing_for_structure(self, chat: Chat, chat_turns: Sequence[Turn]) -> frozenset[str]:
        """Return the parts that the template leaves out of any chat with this structure."""
        key = (*map(_structure, chat.messages), len(chat.tools or ()), repr(chat.template_args))
        if key in self._cache:
            return self._cache[key]
        try:
            # Rendering each reply of a long chat again would double its cost. The last prompt contains the others.
            last_only = self._train_on != "replies" or len(chat_turns) > _MANY_REPLIES
            missing = self._missing_markers(chat, last_only)
        except RowError:  # the template depends on what the texts say
            return _missing_texts(chat, chat_turns)
        if len(self._cache) < _MAX_CACHED:
            self._cache[key] = missing
        return missing

    def _missing_markers(self, chat: Chat, last_only: bool) -> frozenset[str]:
        """Render a marked copy of the chat, and return the parts that some reply and its prompt lack."""
        parts: list[str] = []  # what each marker stands for

        def mark(part_name: str) -> str:
            parts.append(part_name)
            return f"zq{len(parts) - 1}qz"

        tools = [_marked_tool(tool, mark) for tool in chat.tools] if chat.tools else None
        messages = []
        marker_counts = []  # the number of markers up to and including each message
        for message in chat.messages:
            messages.append(_marked_message(message, mark))
            marker_counts.append(len(parts))
        seen: set[int] = set()
        missing: set[str] = set()
        for turn in turns(self._template, Chat(tuple(messages), tools, chat.template_args), self._args, last_only):
            if not turn.continues:
                seen.clear()
            seen.update(map(int, _MARKER.findall(turn.added + turn.reply)))
            missing |= {parts[number] for number in range(marker_counts[turn.number]) if number not in seen}
        if self._train_on != "all":
            # Inference leaves out the reasoning of earlier replies. To some templates, text before a call is reasoning.
            missing -= {_REASONING, _BESIDE_A_CALL} if self._template.writes_text_beside_calls else {_REASONING}
        return frozenset(missing)


def _lists_its_tools(chat: Chat) -> bool:
    """Return whether the system message describes every tool itself, as it does in Hermes' data."""
    system_words = _words(chat.messages[0].content) if chat.messages[0].role == "system" else set()
    if not system_words:
        return False
    for tool in chat.tools or ():
        text = _tool_text(tool)
        # A tool that is written as JSON has its description in JSON's escapes.
        spellings = (text, json.dumps(text), repr(text))
        if not any(_words(spelling) <= system_words for spelling in spellings):
            return False
    return True


def _tool_text(tool: dict[str, Any]) -> str:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return f"{function.get('name', '')} {function.get('description', '')}"


def _structure(message: Message) -> tuple[Any, ...]:
    """Return the properties of a message that can affect what a template leaves out, for the cache key."""
    texts = (bool(message.content.strip()), END_THINK in message.content, bool(message.reasoning), bool(message.inline))
    return (message.role, *texts, len(message.calls), message.is_trained)


def _part_name(message: Message) -> str:
    """Return what an error calls the content of this message."""
    if message.calls:
        return _BESIDE_A_CALL
    return "an assistant message" if message.role == "assistant" else f"a {message.role} message"


def _marked_message(message: Message, mark: Callable[[str], str]) -> Message:
    """Return a copy of the message in which each text is a marker. `mark` returns a new marker for a named part."""
    content = mark(_part_name(message)) if message.content.strip() else ""
    if message.role == "assistant" and END_THINK in message.content:
        content = f"{mark(f'the text before {END_THINK} in a reply')} {END_THINK} {content}"
    reasoning = mark(_REASONING) if message.reasoning else ""
    inline = f"{THINK}{reasoning}{END_THINK}{content}" if message.inline else message.inline
    calls = tuple(replace(call, arguments={"zq": mark("a tool call")}) for call in message.calls)
    return replace(message, content=content, reasoning=reasoning, inline=inline, calls=calls, images=())


def _marked_tool(tool: dict[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _marked_tool(tool["function"], mark)}
    return {**tool, "name": mark(_TOOLS)}


def _missing_texts(chat: Chat, chat_turns: Sequence[Turn]) -> frozenset[str]:
    """Return the missing parts by searching for the real texts. One counts as written if half of its words are."""
    written = {word for turn in chat_turns for word in _words(turn.added + turn.reply)}
    parts = [(_part_name(message), message.content) for message in chat.messages]
    parts += [("a tool call", call.name) for message in chat.messages for call in message.calls]
    parts += [(_TOOLS, _tool_text(tool)) for tool in chat.tools or ()]
    return frozenset(part_name for part_name, text in parts if 2 * len(_words(text) - written) > len(_words(text)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
