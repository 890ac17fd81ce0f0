"""Which parts of a chat its template leaves out, found by rendering a twin whose every text is a unique marker."""

from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message
from truetune.data.chat.template import Args, Template
from truetune.data.chat.turns import turns
from truetune.data.read.record import RowFault

_REMEMBERED = 4096


class DroppedParts:
    """Chats of the same structure lose the same parts, so each structure is tried once."""

    def __init__(self, template: Template, args: Args, last_only: bool) -> None:
        self._template, self._args, self._last_only = template, args, last_only
        self._known: dict[Any, frozenset[str]] = {}

    def of(self, chat: Chat) -> frozenset[str]:
        outline = [
            (m.role, bool(m.content), bool(m.reasoning), bool(m.inline), len(m.calls), m.is_trained)
            for m in chat.messages
        ]
        key = (*outline, bool(chat.tools), repr(chat.template_args))
        if (found := self._known.get(key)) is None:
            found = self._try(chat)
            if len(self._known) < _REMEMBERED:
                self._known[key] = found
        return found

    def _try(self, chat: Chat) -> frozenset[str]:
        markers: dict[str, str] = {}
        trained = [number for number, message in enumerate(chat.messages) if message.is_trained]
        trained = trained[-1:] if self._last_only else trained

        def mark(what: str | None) -> str:
            marker = f"zq{len(markers)}qz"
            markers[marker] = what or ""
            return marker

        def twin(number: int, message: Message) -> Message:
            what = "the text beside a tool call" if message.calls else f"a {message.role} message"
            content = mark(what.replace("a assistant", "an assistant")) if message.content else ""
            # Inference leaves earlier reasoning out as well.
            reasoning = mark("reasoning" if number in trained else None) if message.reasoning else ""
            inline = message.inline and f"{THINK}{reasoning}{END_THINK}{content}"
            calls = tuple(replace(call, arguments={"zq": mark("a tool call")}) for call in message.calls)
            return replace(message, content=content, reasoning=reasoning, inline=inline, calls=calls, images=())

        def tool_twin(tool: dict[str, Any]) -> dict[str, Any]:
            if isinstance(tool.get("function"), dict):
                return {**tool, "function": tool_twin(tool["function"])}
            return {**tool, "name": mark("the tools")}

        messages = tuple(twin(number, message) for number, message in enumerate(chat.messages[: trained[-1] + 1]))
        tools = [tool_twin(chat.tools[0])] if chat.tools else None
        seen: set[str] = set()
        try:
            for turn in turns(self._template, Chat(messages, tools, chat.template_args), self._args, self._last_only):
                seen |= {marker for marker in markers.keys() - seen if marker in turn.prompt or marker in turn.reply}
        except RowFault:
            return frozenset({"parts that could not be checked"})
        return frozenset(what for marker, what in markers.items() if what and marker not in seen)
