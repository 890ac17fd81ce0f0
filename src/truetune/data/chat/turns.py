"""For each trained reply: the text that inference would prompt it with, and the text that it should generate.

The prompt is always the template's own rendering of the turns before, with its generation prompt. The reply is what
the finished chat adds to that, up to the token that stops generation.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message, split_reasoning
from truetune.data.chat.template import ANSWER, ANSWERED, ASKED, OPEN_THOUGHT, QUESTION, SWITCHES, Args, Template
from truetune.data.read.record import Empty, RowError

MAX_STEPS = 2_500_000  # of the template, for all the replies of one chat
MAX_CHARACTERS = 50_000_000  # in the prompts of one chat's samples
_FEW_REPLIES = 48
_SAMPLED = 3  # replies in a row, from which the cost of all is estimated
# A closing tag that follows a space, a quotation mark or a bracket is mentioned in a sentence, and closes nothing.
_MENTION = re.compile(f"[ `'\"(\\[]{END_THINK}")


class Turn(NamedTuple):
    number: int  # of the reply among the messages, from 0
    continues: bool  # whether its prompt begins with the prompt and the reply of the turn before
    added: str  # the rest of its prompt, or else all of it
    reply: str  # with its stop token
    stop: str
    images: int  # in the prompt
    args: Args  # with which the template wrote it


class TooLong(RowError):
    """A chat would take too long to prepare."""


def turns(template: Template, chat: Chat, args: Args, last_only: bool) -> Iterator[Turn]:
    trained = [number for number, message in enumerate(chat.messages) if message.is_trained]
    if not trained:
        raise Empty("the chat has no assistant message to train on")
    if trained[0] == 0 and not (last_only and len(trained) > 1):
        raise RowError("the chat begins with a reply, which no prompt could ask for; give it a weight of 0")
    trained = trained[-1:] if last_only else trained
    template = template.for_chat(len(chat.messages))
    spelt = [template.spell(message) for message in chat.messages]
    args = {**args, **chat.template_args}

    def write(number: int) -> tuple[str, str, str, Args]:
        message = chat.messages[number]
        try:
            prompt, written, mode = _Reply(template, message, spelt[:number], chat.tools).best(args)
            return prompt, *_stopped(template, written, message), mode
        except RowError as fault:
            raise RowError(f"message {number + 1}: {fault}") from None

    if len(trained) > _FEW_REPLIES:
        _require_affordable(template, trained, write)
    images = [0, *accumulate(len(message.images) for message in chat.messages)]
    start, before, characters = template.steps, "", 0
    for number in trained:
        prompt, reply, stop, mode = write(number)
        continues = bool(before) and prompt.startswith(before)
        added = prompt[len(before) :] if continues else prompt
        characters += len(added)
        require_few_characters(characters)
        if template.steps - start > 2 * MAX_STEPS:
            raise TooLong(f"the chat template is too slow for its {len(trained):,} replies")
        yield Turn(number, continues, added, reply, stop, images[number], mode)
        before = prompt + reply


def prompts(found: Iterable[Turn]) -> Iterator[str]:
    """Yield the whole prompt of each turn."""
    before = ""
    for turn in found:
        prompt = before + turn.added if turn.continues else turn.added
        yield prompt
        before = prompt + turn.reply


def require_few_characters(characters: int) -> None:
    """Limit the text of one chat's samples, which may each repeat all the turns before."""
    if characters > MAX_CHARACTERS:
        raise TooLong(f"its replies need samples of their own, with more than {MAX_CHARACTERS:,} characters in all")


def with_sampled_reasoning(template: Template, chat: Chat, args: Args) -> Chat:
    """Read a closing tag without an opening one as the end of the reasoning, where the prompt has the opening one."""
    if not any(map(_has_lone_tag, chat.messages)) or not template.opens_thought({**args, **chat.template_args}):
        return chat
    messages = tuple(split_reasoning(message) if _has_lone_tag(message) else message for message in chat.messages)
    if any(message.is_trained and not message.content.strip() and not message.calls for message in messages):
        raise Empty("a reply is empty after its reasoning")
    return replace(chat, messages=messages)


def holds_reasoning(reply: str, message: Message) -> bool:
    """Whether a written reply has the message's reasoning, if any. The content may hold the same words."""
    reasoning = message.reasoning.strip()
    return not reasoning or reply.count(reasoning) > message.content.count(reasoning)


def _has_lone_tag(message: Message) -> bool:
    text = message.content
    if message.role != "assistant" or text.count(END_THINK) != 1:
        return False
    return not _MENTION.search(text) and text.partition(END_THINK)[0].count("```") % 2 == 0


def _require_affordable(template: Template, trained: list[int], write: Callable[[int], object]) -> None:
    """Refuse a long chat at once, if a few of its replies show that all of them would take too many steps."""
    # Later replies cost no less than an early one. Where each costs as much as the turns before it, the one in the
    # middle costs the average.
    for first in (len(trained) // 16, len(trained) // 2):
        write(trained[first])
        start = template.steps
        for number in trained[first + 1 : first + 1 + _SAMPLED]:
            write(number)
            if template.steps - start > MAX_STEPS * _SAMPLED / len(trained):
                raise TooLong(
                    f"the chat template writes all the earlier turns again for each of its {len(trained):,} replies, "
                    f"which would take more than the limit of {MAX_STEPS:,} steps"
                )


class _Reply:
    """The ways to write one reply after its prompt, from the most faithful to the least."""

    def __init__(self, template: Template, message: Message, before: Sequence[dict[str, Any]], tools: Any) -> None:
        self._template, self._message, self._before, self._tools = template, message, before, tools

    def best(self, args: Args) -> tuple[str, str, Args]:
        """The first that holds the whole message; failing that, the first that holds all but its reasoning."""
        message = self._message
        modes = [args]
        if (switches := [name for name in SWITCHES if name in self._template.text]) and args.keys().isdisjoint(
            switches
        ):
            modes.append({**args, **dict.fromkeys(switches, bool(message.reasoning))})
        without_reasoning = None
        for way in (self._as_written, self._written_alone, self._after_opener):
            for mode in modes:
                prompt = self._template.render(self._before, self._tools, mode, as_prompt=True)
                written = way(prompt, mode, message)
                if written is not None and message.inline and not holds_reasoning(written, message):
                    written = self._verbatim(way, prompt, mode)
                if written is None or not all(call.name in written for call in message.calls):
                    continue
                if not message.calls and message.content.strip() not in written:
                    continue
                if END_THINK in message.content and not _keeps_mention(written, message):
                    continue
                if holds_reasoning(written, message):
                    return prompt, written, mode
                without_reasoning = without_reasoning or (prompt, written, mode)
        if without_reasoning:
            return without_reasoning
        if message.calls and not self._template.writes_calls:
            raise RowError("the chat template does not write tool calls")
        if END_THINK in message.content:
            raise RowError(f"the reply mentions {END_THINK}, which the chat template takes for the end of reasoning")
        what = "tool call" if message.calls else "reply"
        raise RowError(f"the chat template does not write this {what} as a continuation of its prompt")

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
        if OPEN_THOUGHT.search(opener):
            own_tags = max(0, written.count(END_THINK) - message.content.count(END_THINK))
            return self._closed(prompt, written.split(END_THINK, own_tags)[-1].lstrip("\n"), message)
        return None if message.reasoning and message.reasoning.strip() in written else written

    def _verbatim(self, way: Any, prompt: str, mode: Args) -> str | None:
        """Some templates cut reasoning out of every finished reply. The model still has to generate it."""
        written = way(prompt, mode, replace(self._message, content=ANSWERED, reasoning="", inline=None))
        if written is None or END_THINK in written or prompt.rstrip().endswith(END_THINK):
            return None
        return written.replace(ANSWERED, self._template.inline(self._message.inline or ""))

    def _closed(self, prompt: str, written: str, message: Message) -> str:
        """A thought that the prompt opens gets the reasoning, if any, and is closed before the answer."""
        if not OPEN_THOUGHT.search(prompt[-64:]) or written.count(END_THINK) > message.content.count(END_THINK):
            return written
        gap = "\n" if prompt.endswith("\n") else ""
        return f"{message.reasoning}{gap}{END_THINK}{gap * 2}{written}"

    def _finished(self, before: Sequence[dict[str, Any]], message: Message, mode: Args, with_tools: bool = True) -> str:
        tools = self._tools if with_tools else None
        return self._template.render([*before, self._template.spell(message)], tools, mode, as_prompt=False)


def _keeps_mention(written: str, message: Message) -> bool:
    """Whether the template has left a closing tag in the content as text, without opening a thought for it."""
    before, content, _ = written.partition(message.content.strip())
    return bool(content) and before.count(THINK) <= before.count(END_THINK)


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
        raise RowError("the chat template does not end it with a token that could stop generation")
    if stop in message.content or stop in message.reasoning:
        raise RowError(f"the reply spells {stop}, so generation would stop in the middle of it")
    return reply, stop
