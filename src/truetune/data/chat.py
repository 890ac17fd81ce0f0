"""Chats as samples: each reply follows the prompt that inference gives it, and ends with the token that stops it."""

import datetime
from typing import Any

import numpy as np
from jinja2 import TemplateError

from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput

ROLES = ("system", "user", "assistant", "tool")


class ChatRenderer:
    def __init__(self, tokenizer: Any, date: datetime.date | None) -> None:
        self._tokenizer = tokenizer
        self._date = date or datetime.date.today()
        self._stops: set[int] = set()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self._stops))

    def samples(self, messages: Any, tools: Any) -> list[Sample]:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            raise BadInput("the model has no chat template")
        if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
            raise BadInput("messages must be a list of objects")
        for turn in messages:
            if turn.get("role") not in ROLES or not isinstance(turn.get("content"), str):
                raise BadInput(f"each message needs a role ({', '.join(ROLES)}) and text as its content")
        pairs: list[tuple[list[int], list[int]]] = []
        for number, turn in enumerate(messages):
            if turn["role"] == "assistant":
                prompt = self._encode(messages[:number], tools, True)
                whole = self._encode(messages[: number + 1], tools, False)
                reply = whole[len(prompt) :]
                ends = [place for place, token in enumerate(reply) if token in self._tokenizer.added_tokens_decoder]
                if whole[: len(prompt)] != prompt or not ends:
                    raise BadInput(f"the chat template does not write message {number + 1} as prompt, reply, end token")
                reply = reply[: ends[-1] + 1]
                self._stops.add(reply[-1])
                labels = pairs.pop()[1] if pairs and prompt[: len(pairs[-1][0])] == pairs[-1][0] else []
                pairs.append((prompt + reply, labels + [IGNORE] * (len(prompt) - len(labels)) + reply))
        if not pairs:
            raise BadInput("the chat has no assistant message")
        return [Sample(np.array(ids, np.int32), np.array(labels, np.int32)) for ids, labels in pairs]

    def _encode(self, messages: list[Any], tools: Any, prompt: bool) -> list[int]:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=prompt, return_dict=False, strftime_now=self._date.strftime
            )
        except TemplateError as error:
            raise BadInput(f"the chat template refuses it: {error}") from None
