"""Rendering with a stock chat template, and finding out by trial what it wants and how it ends a reply."""

import copy
import datetime
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from truetune.data.chat.incremental import IncrementalProgram, Passes
from truetune.data.chat.messages import THINK, Call, Message
from truetune.data.chat.sandbox import Program, parse
from truetune.data.read.record import RowError
from truetune.errors import BadInput, one_line

# Texts for trial chats, which no template writes by itself.
ASKED, ANSWERED, THOUGHT = "Zqasked", "Zqanswered", "Zqthought"
QUESTION = Message("user", ASKED)
ANSWER = Message("assistant", ANSWERED)
_CALL = Message("assistant", "", calls=(Call("zqtool", {"zqkey": "zqvalue"}, "zqcall123"),))
_RESULT = Message("tool", "Zqresult", others={"name": "zqtool", "tool_call_id": "zqcall123"})
_TOOL = {"name": "zqtool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}

# The arguments by which templates switch between their prompts for thinking and for answering at once.
SWITCHES = ("enable_thinking", "thinking")
OPEN_THOUGHT = re.compile(f"{THINK}\\s*$")
_SHORT = 12  # messages, up to which a chat is rendered faster from its start

Args = Mapping[str, Any]


@dataclass(frozen=True)
class Ending:
    """How the template finishes its last reply."""

    stop: str  # the token at which generation stops
    trailer: str  # what the template writes after that, or in its place if it leaves the token out
    is_written: bool


class Template:
    def __init__(
        self,
        text: str,
        tokenizer: Any,
        date: datetime.date,
        stop_tokens: Collection[str],
        image_token: Callable[[], str] = str,
    ) -> None:
        """`stop_tokens` are those at which the model is known to stop. `image_token` gives the processor's."""
        self.text, self._image_token = text, image_token
        self._eos = tokenizer.eos_token
        self._stop_tokens = stop_tokens
        self._constants = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": date.strftime}
        self.controls = token_pattern(token.content for token in tokenizer.added_tokens_decoder.values())
        try:
            self._program = Program(parse(text))
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"The chat template is not valid Jinja: {one_line(error)}") from None
        self.steps = 0  # that its renderings have taken
        self._passes: dict[str, dict[int, Passes]] | None = None
        self._as_parts = self._as_json = False
        if not self._shows([QUESTION, ANSWER], ASKED, ANSWERED):
            self._as_parts = True  # templates for images take nothing else
            if not self._shows([QUESTION, ANSWER], ASKED, ANSWERED):
                self._as_parts = False
                self._trial([QUESTION, ANSWER])
                raise BadInput("The chat template does not write a question and its reply.")
        if not self._shows([QUESTION, _CALL], "zqvalue") or self._shows([QUESTION, _CALL], "{'zqkey'"):
            self._as_json = True  # some print the arguments as they come
            self._as_json = self._shows([QUESTION, _CALL], "zqvalue")
        self.ending = self._find_ending()

    def render(self, messages: Sequence[dict[str, Any]], tools: Any, args: Args, as_prompt: bool) -> str:
        """`messages` come from `spell`."""
        variables = {
            **self._constants,
            **args,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": as_prompt,
        }
        pieces: list[str] = []
        try:
            if self._passes is None or len(messages) <= _SHORT:
                self.steps += self._program.run(variables, pieces)
            else:
                earlier = self._passes.setdefault(repr((args, as_prompt)), {})
                self.steps += self._incremental.run(variables, pieces, earlier)
        except BadInput:
            raise
        except Exception as error:  # a template is a program, and fails in any way on a chat that it does not expect
            raise RowError(f"the chat template refuses it: {' '.join(str(error).split())[:300]}") from None
        return "".join(pieces)

    def for_chat(self, length: int) -> "Template":
        """Return a template for the renderings of one chat, which reuses what it has written for earlier messages."""
        if length <= _SHORT:
            return self
        _ = self._incremental, self.takes_reasoning  # so that the copies do not each work these out
        own = copy.copy(self)
        own._passes = {}
        return own

    def spell(self, message: Message) -> dict[str, Any]:
        """The message as this template wants it."""
        content, reasoning = message.content, message.reasoning
        if message.inline and not self.takes_reasoning:
            content, reasoning = self.inline(message.inline), ""
        spelt = {**message.others, "role": message.role}
        pieces = [content[start:end] for start, end in pairwise([0, *(at for at, _ in message.images), len(content)])]
        if message.images and self._writes_images:
            parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})]
            spelt["content"] = [part for part in parts[1:] if part.get("text") != ""]
        else:
            content = self._image_token().join(pieces) if message.images else content
            spelt["content"] = [{"type": "text", "text": content}] if self._as_parts else content
        if reasoning:
            spelt["reasoning_content"] = spelt["thinking"] = reasoning
        if message.calls:
            spelt["tool_calls"] = [self._spell_call(call) for call in message.calls]
        return spelt

    def inline(self, content: str) -> str:
        """A reply that was sampled from a thinking model lacks the tag that its prompt gave."""
        return THINK + content if THINK not in content and "think>" in self.text else content

    def opens_thought(self, args: Args) -> bool:
        """Whether its prompt can end with the opening tag, so that a model writes only the closing one."""
        modes = (args, {**dict.fromkeys(SWITCHES, True), **args})
        return any(OPEN_THOUGHT.search(self.render([self.spell(QUESTION)], None, mode, True)) for mode in modes)

    @cached_property
    def _incremental(self) -> IncrementalProgram:
        return IncrementalProgram(self.text)

    @cached_property
    def _writes_images(self) -> bool:
        """Whether it has a text of its own for an image part."""
        parts = [{"type": "image"}, {"type": "text", "text": ASKED}]
        try:
            one, other = (self.render([{"role": "user", "content": own}], None, {}, True) for own in (parts, parts[1:]))
        except RowError:
            return False
        return one != other and "{'type'" not in one

    @cached_property
    def writes_calls(self) -> bool:
        return self._shows([QUESTION, _CALL], "zqvalue")

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        return self._shows([QUESTION, replace(_CALL, content=ANSWERED)], ANSWERED)

    @cached_property
    def takes_reasoning(self) -> bool:
        """Whether it has a field for reasoning."""
        return self._shows([QUESTION, Message("assistant", ANSWERED, THOUGHT)], THOUGHT, args={"enable_thinking": True})

    @cached_property
    def stop_after_call(self) -> str | None:
        """For a template that leaves the stop token out: the one that opens a tool's result."""
        try:
            call, result = (self._write(chat, {}) for chat in ([QUESTION, _CALL], [QUESTION, _CALL, _RESULT]))
        except RowError:
            return None
        found = self.controls.match(result.partition("zqvalue")[2].removeprefix(call.partition("zqvalue")[2]).lstrip())
        return found[0] if found else None

    def _find_ending(self) -> Ending:
        last = self._trial([QUESTION, ANSWER]).rpartition(ANSWERED)[2]
        middle = (
            self._trial([QUESTION, ANSWER, Message("user", "Zqagain")]).partition(ANSWERED)[2].partition("Zqagain")[0]
        )
        if tokens := list(self.controls.finditer(last)):
            # A reply may close with several tokens. Those written only at the very end close the chat instead,
            # and words between them mean that the next turn's header has begun.
            shared = len(os.path.commonprefix([last, middle]))  # noqa: RUF071
            closing = [token for token in tokens if token.end() <= shared]
            stop = closing[-1] if closing and not self.controls.sub("", last[tokens[0].end() :]).strip() else tokens[0]
            known = (token for token in tokens if token[0] in self._stop_tokens and token.start() < stop.start())
            stop = next(known, stop)
            if not re.search(r"<\|?[\w/]+\|?>", self.controls.sub("", last[: stop.start()])):
                return Ending(stop[0], last[stop.end() :], is_written=True)
        elif not last.strip() and (opener := self.controls.match(middle.lstrip())):
            return Ending(opener[0], last, is_written=False)  # the next role's token stops generation
        elif self._eos and not last.strip() and not middle.lstrip().startswith(("<", "[")):
            return Ending(self._eos, last, is_written=False)  # plain text, where nothing else could
        raise BadInput(
            f"The chat template ends a reply with {(last.strip() or middle.strip())[:60]!r}, which is not a token of "
            "this tokenizer, so generation would never stop. Use the model's own template, "
            "or data.chat_template: plain."
        )

    def _spell_call(self, call: Call) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False, default=str) if self._as_json else call.arguments
        identity = {} if call.id is None else {"id": call.id}
        return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _write(self, messages: Sequence[Message], args: Args) -> str:
        tools = [{"type": "function", "function": _TOOL}] if any(message.calls for message in messages) else None
        return self.render([self.spell(message) for message in messages], tools, args, as_prompt=False)

    def _shows(self, messages: Sequence[Message], *texts: str, args: Args | None = None) -> bool:
        try:
            written = self._write(messages, args or {})
        except RowError:
            return False
        return all(text in written for text in texts) and "{'type': 'text'" not in written

    def _trial(self, messages: Sequence[Message]) -> str:
        try:
            return self._write(messages, {})
        except RowError as fault:
            raise BadInput(f"A simple chat was tried, but {fault}") from None


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds any of `tokens` in a text, the longest first. Those that are only white space control nothing."""
    ordered = sorted({token for token in tokens if token.strip()}, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
