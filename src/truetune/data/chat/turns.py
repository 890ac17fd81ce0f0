"""For each trained reply: the text that inference would prompt it with, and the text that it should generate.

The prompt is always the template's own rendering of the turns before, with its generation prompt. The reply is what
the finished chat adds to that, up to the token that stops generation.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message
from truetune.data.chat.template import ANSWER, ANSWERED, ASKED, QUESTION, Args, Template
from truetune.data.read.record import Empty, RowFault

# The arguments by which templates switch between their prompts for thinking and for answering at once.
_SWITCHES = ("enable_thinking", "thinking")
_OPEN_THOUGHT = re.compile(f"{THINK}\\s*$")


class Turn(NamedTuple):
    prompt: str
    reply: str  # with its stop token
    stop: str
    images: int  # in the prompt
    args: Args  # with which the template wrote it


def turns(template: Template, chat: Chat, args: Args, last_only: bool) -> Iterator[Turn]:
    trained = [number for number, message in enumerate(chat.messages) if message.is_trained]
    if not trained:
        raise Empty("the chat has no assistant message to train on")
    if trained[0] == 0 and not (last_only and len(trained) > 1):
        raise RowFault("the chat begins with a reply, which no prompt could ask for; give it a weight of 0")
    spelt = [template.spell(message) for message in chat.messages]
    args = {**args, **chat.template_args}
    for number in trained[-1:] if last_only else trained:
        try:
            prompt, written, mode = _Reply(template, chat.messages[number], spelt[:number], chat.tools).best(args)
            images = sum(len(message.images) for message in chat.messages[:number])
            yield Turn(prompt, *_stopped(template, written, chat.messages[number]), images, mode)
        except RowFault as fault:
            raise RowFault(f"message {number + 1}: {fault}") from None


class _Reply:
    """The ways to write one reply after its prompt, from the most faithful to the least."""

    def __init__(self, template: Template, message: Message, before: Sequence[dict[str, Any]], tools: Any) -> None:
        self._template, self._message, self._before, self._tools = template, message, before, tools

    def best(self, args: Args) -> tuple[str, str, Args]:
        """The first that holds the whole message; failing that, the first that holds all but its reasoning."""
        message = self._message
        modes = [args]
        if (switches := [name for name in _SWITCHES if name in self._template.text]) and args.keys().isdisjoint(
            switches
        ):
            modes.append({**args, **dict.fromkeys(switches, bool(message.reasoning))})
        without_reasoning = None
        for way in (self._as_written, self._written_alone, self._after_opener):
            for mode in modes:
                prompt = self._template.render(self._before, self._tools, mode, as_prompt=True)
                written = way(prompt, mode, message)
                if written is not None and message.inline and message.reasoning.strip() not in written:
                    written = self._verbatim(way, prompt, mode)
                if written is None or not all(call.name in written for call in message.calls):
                    continue
                if not message.calls and message.content.strip() not in written:
                    continue
                if message.reasoning.strip() in written:
                    return prompt, written, mode
                without_reasoning = without_reasoning or (prompt, written, mode)
        if without_reasoning:
            return without_reasoning
        if message.calls and not self._template.writes_calls:
            raise RowFault("the chat template does not write tool calls")
        what = "tool call" if message.calls else "reply"
        raise RowFault(f"the chat template does not write this {what} as a continuation of its prompt")

    def _as_written(self, prompt: str, mode: Args, message: Message) -> str | None:
        finished = self._finished(self._before, message, mode)
        return self._closed(prompt, finished[len(prompt) :], message) if finished.startswith(prompt) else None

    def _written_alone(self, prompt: str, mode: Args, message: Message) -> str | None:
        """For a template that moves things, such as the system prompt, once the reply is there."""
        question = [self._template.spell(QUESTION)]
        asked, finished = (
            self._template.render(question, None, mode, True),
            self._finished(question, message, mode, False),
        )
        fits = finished.startswith(asked) and prompt.rstrip().endswith(asked.partition(ASKED)[2].strip() or "\0")
        return self._closed(prompt, finished[len(asked) :], message) if fits else None

    def _after_opener(self, prompt: str, mode: Args, message: Message) -> str | None:
        """For a generation prompt that ends in something which finished turns lack, such as an opened thought."""
        question = [self._template.spell(QUESTION)]
        asked, answered = (
            self._template.render(question, None, mode, True),
            self._finished(question, ANSWER, mode, False),
        )
        shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
        if (tag := asked.rfind("<", 0, shared)) > asked.rfind(">", 0, shared):
            shared = tag  # <think> and </think> begin alike
        opener = asked[shared:]
        if not opener or ASKED in opener or not prompt.endswith(opener):
            return None
        finished, header = self._finished(self._before, message, mode), prompt.removesuffix(opener)
        if not finished.startswith(header):
            return None
        written = finished[len(header) :]
        if _OPEN_THOUGHT.search(opener):
            return self._closed(prompt, written.rpartition(END_THINK)[2].lstrip("\n"), message)
        return None if message.reasoning and message.reasoning.strip() in written else written

    def _verbatim(self, way: Any, prompt: str, mode: Args) -> str | None:
        """Some templates cut reasoning out of every finished reply. The model still has to generate it."""
        written = way(prompt, mode, replace(self._message, content=ANSWERED, reasoning="", inline=None))
        if written is None or END_THINK in written or prompt.rstrip().endswith(END_THINK):
            return None
        return written.replace(ANSWERED, self._template.inline(self._message.inline or ""))

    def _closed(self, prompt: str, written: str, message: Message) -> str:
        """A thought that the prompt opens gets the reasoning, if any, and is closed before the answer."""
        if not _OPEN_THOUGHT.search(prompt[-64:]) or END_THINK in written:
            return written
        gap = "\n" if prompt.endswith("\n") else ""
        return f"{message.reasoning}{gap}{END_THINK}{gap * 2}{written}"

    def _finished(self, before: Sequence[dict[str, Any]], message: Message, mode: Args, with_tools: bool = True) -> str:
        tools = self._tools if with_tools else None
        return self._template.render([*before, self._template.spell(message)], tools, mode, as_prompt=False)


def _stopped(template: Template, written: str, message: Message) -> tuple[str, str]:
    """The reply up to and with its stop token, and that token."""
    ending = template.ending
    reply = written.removesuffix(ending.trailer)
    stop: str | None = ending.stop
    if not ending.is_written:
        stop = template.stop_after_call if message.calls else stop
        reply += stop or ""
    elif message.calls and not reply.endswith(ending.stop):  # a call may have a stop token of its own
        reply = reply.rstrip()
        stop = next((token[0] for token in template.controls.finditer(reply) if token.end() == len(reply)), None)
    if stop is None or not reply.endswith(stop):
        raise RowFault("the chat template does not end it with a token that could stop generation")
    if stop in message.content or stop in message.reasoning:
        raise RowFault(f"the reply spells {stop}, so generation would stop in the middle of it")
    return reply, stop
