"""Finds the parts of a chat that its template leaves out.

Templates trim, escape and reformat what they write, so the search is made in a twin whose every text is a marker.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message
from truetune.data.chat.template import Args, Template
from truetune.data.chat.turns import Turn, holds_reasoning, turns
from truetune.data.read.record import RowError

_REMEMBERED = 4096
_REASONING = "a trained reply's reasoning"
_BESIDE_A_CALL = "the text beside a tool call"
_TOOLS = "the tools"
_MANY_REPLIES = 48
_MARKER = re.compile(r"zq(\d{1,9})qz", re.IGNORECASE)
# Keys of a message that hold what a model would read or write, but reach the text only if the template knows them.
_SUBSTANCE = re.compile(r"tools|functions|tool_?calls?|function_?calls?|thoughts?|think|refusal", re.IGNORECASE)
_INSTRUCTIONS = re.compile("instructions?$|system(_prompt|_message)?$")


class Omission(RowError):
    """The template leaves out a part of the chat."""


class Omissions:
    """Chats of the same structure lose the same parts, so each structure is tried once."""

    def __init__(self, template: Template, args: Args, train_on: str) -> None:
        self._template, self._args, self._train_on = template, args, train_on
        self._known: dict[Any, frozenset[str]] = {}

    def of(self, chat: Chat, found: Sequence[Turn]) -> set[str]:
        """Return what is missing from the chat's turns, `found`. Each is worded to follow "leaves out"."""
        messages = chat.messages[: found[-1].number + 1]
        missing = set(self._of_structure(Chat(messages, chat.tools, chat.template_args), found))
        if _TOOLS in missing and _lists_its_tools(chat):
            missing.remove(_TOOLS)
        for turn in found:
            # A later prompt may hold these too, but they are trained only in their own reply.
            message = messages[turn.number]
            if not holds_reasoning(turn.reply, message):
                missing.add(_REASONING)
            if message.calls and message.content.strip() not in turn.reply:
                missing.add(_BESIDE_A_CALL)
        for message in messages:
            for key, value in message.others.items():
                if value and not isinstance(value, int) and _SUBSTANCE.fullmatch(key) and not self._reads(key):
                    missing.add(f"a message's {key}")
        for key, value in chat.template_args.items():
            is_content = isinstance(value, list | dict) or (isinstance(value, str) and _INSTRUCTIONS.search(key))
            if value and is_content and key not in self._template.text:
                missing.add(f"the {key} in chat_template_kwargs")
        return missing

    def _reads(self, key: str) -> bool:
        return any(spelling in self._template.text for spelling in (f".{key}", f"'{key}'", f'"{key}"'))

    def _of_structure(self, chat: Chat, found: Sequence[Turn]) -> frozenset[str]:
        key = (*map(_outline, chat.messages), len(chat.tools or ()), repr(chat.template_args))
        if key in self._known:
            return self._known[key]
        try:
            # Rendering each reply of a long chat again would double its cost, and the last prompt holds all the others.
            missing = self._of_twin(chat, last_only=self._train_on != "replies" or len(found) > _MANY_REPLIES)
        except RowError:  # the template depends on what the texts say
            return _of_texts(chat, found)
        if len(self._known) < _REMEMBERED:
            self._known[key] = missing
        return missing

    def _of_twin(self, chat: Chat, last_only: bool) -> frozenset[str]:
        """Return what is missing from any reply, together with its prompt."""
        parts: list[str] = []  # what each marker stands for

        def mark(what: str) -> str:
            parts.append(what)
            return f"zq{len(parts) - 1}qz"

        tools = [_tool_twin(tool, mark) for tool in chat.tools] if chat.tools else None
        messages, marked = [], []
        for message in chat.messages:
            messages.append(_twin(message, mark))
            marked.append(len(parts))
        seen: set[int] = set()
        missing: set[str] = set()
        for turn in turns(self._template, Chat(tuple(messages), tools, chat.template_args), self._args, last_only):
            seen = (seen if turn.continues else set()) | set(map(int, _MARKER.findall(turn.added + turn.reply)))
            missing |= {parts[number] for number in range(marked[turn.number]) if number not in seen}
        if self._train_on != "all":
            # Inference leaves out the reasoning of earlier replies. To some templates, text before a call is reasoning.
            missing -= {_REASONING, _BESIDE_A_CALL} if self._template.writes_text_beside_calls else {_REASONING}
        return frozenset(missing)


def _lists_its_tools(chat: Chat) -> bool:
    """Whether the system message describes every tool itself, as it does in Hermes' data."""
    system = _words(chat.messages[0].content) if chat.messages[0].role == "system" else set()
    # A tool that is written as JSON has its description in JSON's escapes.
    spellings = ((text, json.dumps(text), repr(text)) for text in map(_described, chat.tools or ()))
    return bool(system) and all(any(_words(text) <= system for text in own) for own in spellings)


def _described(tool: dict[str, Any]) -> str:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return f"{function.get('name', '')} {function.get('description', '')}"


def _outline(message: Message) -> tuple[Any, ...]:
    texts = (bool(message.content.strip()), END_THINK in message.content, bool(message.reasoning), bool(message.inline))
    return (message.role, *texts, len(message.calls), message.is_trained)


def _named(message: Message) -> str:
    if message.calls:
        return _BESIDE_A_CALL
    return "an assistant message" if message.role == "assistant" else f"a {message.role} message"


def _twin(message: Message, mark: Callable[[str], str]) -> Message:
    content = mark(_named(message)) if message.content.strip() else ""
    if message.role == "assistant" and END_THINK in message.content:
        content = f"{mark(f'the text before {END_THINK} in a reply')} {END_THINK} {content}"
    reasoning = message.reasoning and mark(_REASONING)
    inline = message.inline and f"{THINK}{reasoning}{END_THINK}{content}"
    calls = tuple(replace(call, arguments={"zq": mark("a tool call")}) for call in message.calls)
    return replace(message, content=content, reasoning=reasoning, inline=inline, calls=calls, images=())


def _tool_twin(tool: dict[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _tool_twin(tool["function"], mark)}
    return {**tool, "name": mark(_TOOLS)}


def _of_texts(chat: Chat, found: Sequence[Turn]) -> frozenset[str]:
    """Search the chat's own turns instead. A text counts as written if most of its words are."""
    written = {word for turn in found for word in _words(turn.added + turn.reply)}
    parts = [(_named(message), message.content) for message in chat.messages]
    parts += [("a tool call", call.name) for message in chat.messages for call in message.calls]
    parts += [(_TOOLS, _described(tool)) for tool in chat.tools or ()]
    return frozenset(what for what, text in parts if 2 * len(_words(text) - written) > len(_words(text)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
