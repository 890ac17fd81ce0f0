"""Chats in one form, whichever dialect they were written in."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune.data.read.record import Empty, RowFault
from truetune.data.values import as_structure, as_text, is_absent

MAX_MESSAGES = 4000
THINK, END_THINK = "<think>", "</think>"

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IMAGE = ("image", "image_url", "url", "path", "bytes", "index")
_WEIGHTS = ("weight", "train", "training", "loss")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_WEIGHTS, *_REASONING}
_INLINE = re.compile(f"\\s*(?:{THINK})?(.*?){END_THINK}(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    is_trained: bool = False
    inline: str | None = None  # the content as written, where the reasoning was part of it
    others: dict[str, Any] = field(default_factory=dict)  # such as `name`, for the template
    images: tuple[tuple[int, Any], ...] = ()  # where in the content each stands, and what the row says of it


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tools: list[Any] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()  # where the paths of its images start

    @property
    def images(self) -> int:
        return sum(len(message.images) for message in self.messages)


def read_messages(value: Any) -> list[Message]:
    """OpenAI's messages or ShareGPT's conversations."""
    items = as_structure(value, list, "the chat")
    if len(items) > MAX_MESSAGES:
        raise RowFault(f"the chat has {len(items):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            message = _message(
                as_structure(item, dict, "it"), is_followed_by_call=any(map(_is_call, items[number : number + 1]))
            )
        except RowFault as fault:
            raise type(fault)(f"message {number}: {fault}") from None
        if _is_call(item) and messages and messages[-1].role == "assistant":  # one turn, written in several parts
            message = replace(messages[-1], calls=messages.pop().calls + message.calls)
        messages.append(message)
    return messages


def read_tools(value: Any) -> list[Any] | None:
    if is_absent(value):
        return None
    return [as_structure(tool, dict, "each tool") for tool in as_structure(value, list, "tools")] or None


def reply(content: str, reasoning: str = "", calls: tuple[Call, ...] = (), is_trained: bool = True) -> Message:
    """An assistant's message. Reasoning that is written into the content is moved to its own field."""
    message = Message("assistant", content, reasoning, calls, is_trained)
    if END_THINK in content and not reasoning and (found := _INLINE.fullmatch(content)):
        message = replace(message, reasoning=found[1].strip("\n"), content=found[2].lstrip("\n"), inline=content)
    if any(tag in text for tag in (THINK, END_THINK) for text in (message.reasoning, message.content)):
        raise RowFault(f"its {THINK} and {END_THINK} tags do not form one block at the start of the reply")
    if is_trained and not message.content.strip() and not calls:
        raise Empty("the reply is empty or null")
    return message if message.reasoning.strip() or not message.reasoning else replace(message, reasoning="")


def _is_call(item: Any) -> bool:
    """Whether the message is a tool call under a role of its own."""
    return isinstance(item, dict) and str(item.get("role") or item.get("from")).strip().lower() in _CALL_ROLES


def _message(item: dict[str, Any], is_followed_by_call: bool) -> Message:
    written = item.get("role") or item.get("from")
    if not isinstance(written, str):
        raise RowFault(f"it has no role, only {', '.join(item) or 'nothing'}")
    if (role := _ROLES.get(written := written.strip().lower())) is None:
        raise RowFault(f"the role {written[:40]!r} is unknown; use system, user, assistant or tool")
    value = item["value"] if item.get("content") is None and "value" in item else item.get("content")
    others = {key: other for key, other in item.items() if key not in _READ and other is not None}
    if role != "assistant":
        if role == "tool" and isinstance(value, dict | list) and not _is_parts(value):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if value is None:
            raise RowFault(f"the {role} message is null")
        content, _, images = _content(value)
        return Message(role, content, others=others, images=images)

    calls = item.get("tool_calls") or item.get("function_call")
    if written in _CALL_ROLES:
        calls, value = value, ""
    content, reasoning, images = _content(value)
    if images:
        raise RowFault("a reply holds an image, which no model could be trained to write")
    reasoning = next((as_text(item[key], key) for key in _REASONING if item.get(key)), reasoning)
    weights = {key: item[key] for key in _WEIGHTS if item.get(key) is not None}
    if wrong := [key for key, weight in weights.items() if weight not in (0, 1)]:
        raise RowFault(f"its {wrong[0]} must be 0 or 1, not {weights[wrong[0]]!r}")
    is_trained = all(weights.values())
    message = reply(content, reasoning, _calls(calls) if calls else (), is_trained and not is_followed_by_call)
    return replace(message, others=others, is_trained=is_trained) if others or is_followed_by_call else message


def _is_parts(value: Any) -> bool:
    kinds = ("text", "image", "image_url")
    return bool(value) and isinstance(value, list) and all(type(p) is dict and p.get("type") in kinds for p in value)


def _content(value: Any) -> tuple[str, str, tuple[tuple[int, Any], ...]]:
    """The text, the reasoning and the images in a string or a list of parts."""
    if not isinstance(value, list):
        return as_text(value, "its content"), "", ()
    content, reasoning, images = "", "", []
    for part in value:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            content += part
        elif kind in ("text", "input_text", "output_text") and "text" in part:
            content += as_text(part["text"], "a part's text")
        elif kind in ("thinking", "reasoning"):
            reasoning += as_text(part.get(kind) or part.get("text"), "a part's reasoning")
        elif kind in ("image", "image_url", "input_image"):
            images.append((len(content), next((part[key] for key in _IMAGE if part.get(key) is not None), None)))
        else:
            raise RowFault(f"it has a content part of type {kind}, and only text and images can be trained")
    return content, reasoning, tuple(images)


def _calls(value: Any) -> tuple[Call, ...]:
    is_one = isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))
    calls = []
    for item in [value] if is_one else as_structure(value, list, "tool_calls"):
        call = as_structure(item, dict, "a tool call")
        function = as_structure(call.get("function", call), dict, "a tool call's function")
        if not isinstance(name := function.get("name"), str) or not name:
            raise RowFault("a tool call has no name")
        arguments = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
        if arguments is None and (odd := function.keys() - {"name", "id", "type", "index", *_ARGUMENTS}):
            raise RowFault(f"the call of {name} has no arguments, but has {', '.join(sorted(odd))}")
        arguments = {} if is_absent(arguments) else as_structure(arguments, dict, f"the arguments of {name}")
        calls.append(Call(name, arguments, call.get("id")))
    return tuple(calls)
