"""Splitting a chat into turns: for each trained reply, the prompt that inference would use and the text to generate.

The prompt is always the template's own rendering of the earlier messages, with its generation prompt. The reply is what
the finished chat adds to that, up to and including the token that stops generation.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from truetune.data.chat.messages import END_THINK, THINK, Chat, Message, split_reasoning
from truetune.data.chat.template import (
    ANSWER,
    ANSWER_TEXT,
    OPEN_THINK_TAG,
    QUESTION,
    QUESTION_TEXT,
    THINKING_SWITCHES,
    Args,
    Template,
)
from truetune.data.read.record import Empty, RowError

MAX_STEPS = 2_500_000  # the template's sandbox steps, for all the replies of one chat
MAX_CHARACTERS = 50_000_000  # in the prompts of one chat's samples
_FEW_REPLIES = 48  # with more, the cost of a chat is estimated before it is rendered
_ESTIMATE_REPLIES = 3  # consecutive replies from which that cost is estimated
# A closing tag that follows a space, a quotation mark or a bracket is mentioned in a sentence, and closes nothing.
_MENTION = re.compile(f"[ `'\"(\\[]{END_THINK}")


class Turn(NamedTuple):
    """One trained reply and its prompt, as text."""

    number: int  # the reply's index among the messages
    continues: bool  # whether its prompt begins with the prompt and the reply of the turn before
    added: str  # what the prompt adds to those if it continues them, and otherwise the full prompt
    reply: str  # ends with `stop`
    stop: str  # the token that stops generation
    images: int  # the number of images in the prompt
    args: Args  # the template arguments that it was rendered with


class TooLong(RowError):
    """A chat would take too long to prepare."""


def turns(template: Template, chat: Chat, args: Args, last_only: bool) -> Iterator[Turn]:
    """Yield a turn for each trained reply of the chat, or only for the last with `last_only`."""
    trained = [number for number, message in enumerate(chat.messages) if message.is_trained]
    if not trained:
        raise Empty("the chat has no assistant message to train on")
    if trained[0] == 0 and not (last_only and len(trained) > 1):
        raise RowError("the chat begins with a reply, which no prompt could ask for; give it a weight of 0")
    trained = trained[-1:] if last_only else trained
    template = template.for_chat(len(chat.messages))
    message_dicts = [template.to_dict(message) for message in chat.messages]
    args = {**args, **chat.template_args}

    def render_turn(number: int) -> tuple[str, str, str, Args]:
        """Return the prompt, the reply, the stop token and the template arguments for message `number`."""
        message = chat.messages[number]
        try:
            renderer = _ReplyRenderer(template, message, message_dicts[:number], chat.tools)
            prompt, written, turn_args = renderer.best(args)
            reply, stop = _with_stop_token(template, written, message)
            return prompt, reply, stop, turn_args
        except RowError as error:
            raise RowError(f"message {number + 1}: {error}") from None

    if len(trained) > _FEW_REPLIES:
        _require_affordable(template, trained, render_turn)
    images_before = [0, *accumulate(len(message.images) for message in chat.messages)]
    steps_at_start = template.steps
    previous_text = ""
    characters = 0
    for number in trained:
        prompt, reply, stop, turn_args = render_turn(number)
        continues = bool(previous_text) and prompt.startswith(previous_text)
        added = prompt[len(previous_text) :] if continues else prompt
        characters += len(added)
        require_few_characters(characters)
        if template.steps - steps_at_start > 2 * MAX_STEPS:
            raise TooLong(f"the chat template is too slow for its {len(trained):,} replies")
        yield Turn(number, continues, added, reply, stop, images_before[number], turn_args)
        previous_text = prompt + reply


def prompts(chat_turns: Iterable[Turn]) -> Iterator[str]:
    """Yield the full prompt of each turn."""
    before = ""
    for turn in chat_turns:
        prompt = before + turn.added if turn.continues else turn.added
        yield prompt
        before = prompt + turn.reply


def require_few_characters(characters: int) -> None:
    """Raise TooLong if a chat's samples, which may each repeat all earlier turns, have too much text."""
    if characters > MAX_CHARACTERS:
        raise TooLong(f"its replies need samples of their own, with more than {MAX_CHARACTERS:,} characters in all")


def with_sampled_reasoning(template: Template, chat: Chat, args: Args) -> Chat:
    """Return the chat with the text before a lone closing think tag moved to the reply's reasoning.

    This applies only if the template's prompt can end with the opening tag, which a sampled reply then lacks.
    """
    if not any(map(_has_lone_tag, chat.messages)) or not template.opens_think_tag({**args, **chat.template_args}):
        return chat
    messages = tuple(split_reasoning(message) if _has_lone_tag(message) else message for message in chat.messages)
    if any(message.is_trained and not message.content.strip() and not message.calls for message in messages):
        raise Empty("a reply is empty after its reasoning")
    return replace(chat, messages=messages)


def contains_reasoning(reply: str, message: Message) -> bool:
    """Return whether a rendered reply contains the message's reasoning, beyond any copy of it in the content."""
    reasoning = message.reasoning.strip()
    return not reasoning or reply.count(reasoning) > message.content.count(reasoning)


def _has_lone_tag(message: Message) -> bool:
    """Return whether a reply has exactly one closing think tag, and it is neither mentioned in prose nor in code."""
    text = message.content
    if message.role != "assistant" or text.count(END_THINK) != 1:
        return False
    return not _MENTION.search(text) and text.partition(END_THINK)[0].count("```") % 2 == 0


def _require_affordable(template: Template, trained: list[int], render_turn: Callable[[int], object]) -> None:
    """Refuse a long chat at once, if a few of its replies show that all of them would take too many steps."""
    # Later replies cost no less than an early one. Where each costs as much as the turns before it, the one in the
    # middle costs the average.
    for first in (len(trained) // 16, len(trained) // 2):
        render_turn(trained[first])
        start = template.steps
        for number in trained[first + 1 : first + 1 + _ESTIMATE_REPLIES]:
            render_turn(number)
            if template.steps - start > MAX_STEPS * _ESTIMATE_REPLIES / len(trained):
                raise TooLong(
                    f"the chat template writes all the earlier turns again for each of its {len(trained):,} replies, "
                    f"which would take more than the limit of {MAX_STEPS:,} steps"
                )


class _ReplyRenderer:
    """Finds the text that a model has to generate for one message, given the messages before it.

    There are three methods, tried from the most faithful to the least. Each returns the text, or None if it does not
    apply to the template.
    """

    def __init__(self, template: Template, message: Message, history: Sequence[dict[str, Any]], tools: Any) -> None:
        self._template = template
        self._message = message
        self._history = history
        self._tools = tools

    def best(self, args: Args) -> tuple[str, str, Args]:
        """Return the prompt, the reply and the template arguments of the first method that keeps the full message.

        If there is none, return those of the first that keeps everything but the reasoning.
        """
        message = self._message
        modes = [args]
        switches = [name for name in THINKING_SWITCHES if name in self._template.text]
        if switches and args.keys().isdisjoint(switches):
            # The user has not chosen a thinking mode, so also try the one that suits this reply.
            modes.append({**args, **dict.fromkeys(switches, bool(message.reasoning))})
        without_reasoning = None
        for method in (self._from_full_chat, self._from_short_chat, self._after_opener):
            for mode_args in modes:
                prompt = self._template.render(self._history, self._tools, mode_args, as_prompt=True)
                written = method(prompt, mode_args, message)
                if written is not None and message.inline and not contains_reasoning(written, message):
                    written = self._verbatim(method, prompt, mode_args)
                if written is None or not _contains_answer(written, message):
                    continue
                if contains_reasoning(written, message):
                    return prompt, written, mode_args
                if without_reasoning is None:
                    without_reasoning = prompt, written, mode_args
        if without_reasoning:
            return without_reasoning
        if message.calls and not self._template.writes_calls:
            raise RowError("the chat template does not write tool calls")
        if END_THINK in message.content:
            raise RowError(f"the reply mentions {END_THINK}, which the chat template takes for the end of reasoning")
        what = "tool call" if message.calls else "reply"
        raise RowError(f"the chat template does not write this {what} as a continuation of its prompt")

    def _from_full_chat(self, prompt: str, mode_args: Args, message: Message) -> str | None:
        """Return what the chat with the reply adds to the prompt. This is the usual case."""
        finished = self._render_with_reply(self._history, message, mode_args)
        return self._close_reasoning(prompt, finished[len(prompt) :], message) if finished.startswith(prompt) else None

    def _from_short_chat(self, prompt: str, mode_args: Args, message: Message) -> str | None:
        """Return the reply as it is rendered after a single test question.

        This is for a template that moves text, such as the system prompt, once the reply is there.
        """
        question = [self._template.to_dict(QUESTION)]
        short_prompt = self._template.render(question, None, mode_args, as_prompt=True)
        finished = self._render_with_reply(question, message, mode_args, with_tools=False)
        prompt_ending = short_prompt.partition(QUESTION_TEXT)[2].strip() or "\0"  # an empty one must not match
        if finished.startswith(short_prompt) and prompt.rstrip().endswith(prompt_ending):
            return self._close_reasoning(prompt, finished[len(short_prompt) :], message)
        return None

    def _after_opener(self, prompt: str, mode_args: Args, message: Message) -> str | None:
        """Return the reply for a prompt that ends in an opener: text that finished turns lack, such as a think tag."""
        question = [self._template.to_dict(QUESTION)]
        short_prompt = self._template.render(question, None, mode_args, as_prompt=True)
        short_chat = self._render_with_reply(question, ANSWER, mode_args, with_tools=False)
        shared = len(os.path.commonprefix([short_prompt, short_chat]))  # noqa: RUF071
        tag_start = short_prompt.rfind("<", 0, shared)
        if tag_start > short_prompt.rfind(">", 0, shared):
            shared = tag_start  # do not split inside a tag: <think> and </think> begin alike
        opener = short_prompt[shared:]
        if not opener or QUESTION_TEXT in opener or not prompt.endswith(opener):
            return None
        finished = self._render_with_reply(self._history, message, mode_args)
        header = prompt.removesuffix(opener)
        if not finished.startswith(header):
            return None
        written = finished[len(header) :]
        if OPEN_THINK_TAG.search(opener):
            template_tags = max(0, written.count(END_THINK) - message.content.count(END_THINK))
            return self._close_reasoning(prompt, written.split(END_THINK, template_tags)[-1].lstrip("\n"), message)
        return None if message.reasoning and message.reasoning.strip() in written else written

    def _verbatim(self, method: Any, prompt: str, mode_args: Args) -> str | None:
        """Return the reply with its inline reasoning exactly as the data has it.

        Some templates cut the reasoning out of every finished reply, but the model still has to generate it.
        """
        written = method(prompt, mode_args, replace(self._message, content=ANSWER_TEXT, reasoning="", inline=None))
        if written is None or END_THINK in written or prompt.rstrip().endswith(END_THINK):
            return None
        return written.replace(ANSWER_TEXT, self._template.inline(self._message.inline or ""))

    def _close_reasoning(self, prompt: str, written: str, message: Message) -> str:
        """Return `written`. If the prompt's think block is still open, first add the reasoning and close it."""
        if not OPEN_THINK_TAG.search(prompt[-64:]) or written.count(END_THINK) > message.content.count(END_THINK):
            return written
        gap = "\n" if prompt.endswith("\n") else ""
        return f"{message.reasoning}{gap}{END_THINK}{gap * 2}{written}"

    def _render_with_reply(
        self, history: Sequence[dict[str, Any]], message: Message, mode_args: Args, with_tools: bool = True
    ) -> str:
        tools = self._tools if with_tools else None
        return self._template.render([*history, self._template.to_dict(message)], tools, mode_args, as_prompt=False)


def _contains_answer(written: str, message: Message) -> bool:
    """Return whether a rendered reply contains the message's tool calls, or its content if it has no calls."""
    if not all(call.name in written for call in message.calls):
        return False
    if not message.calls and message.content.strip() not in written:
        return False
    return END_THINK not in message.content or _keeps_mention(written, message)


def _keeps_mention(written: str, message: Message) -> bool:
    """Return whether the template kept a closing think tag in the content as text, without opening a block for it."""
    before, content, _ = written.partition(message.content.strip())
    return bool(content) and before.count(THINK) <= before.count(END_THINK)


def _with_stop_token(template: Template, written: str, message: Message) -> tuple[str, str]:
    """Return the reply up to and including its stop token, and that token."""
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
