"""What most prompts of the data have in common, so that `truetune chat` can write its own the same way."""

import json
from collections import Counter
from typing import Any

from truetune.data.chat.messages import Chat
from truetune.data.chat.template import Args

_MOST_KINDS = 200  # rows that each have their own system message would fill the memory


class PromptStats:
    def __init__(self) -> None:
        self._chats = self._texts = 0
        self._systems: Counter[str] = Counter()
        self._args: Counter[str] = Counter()

    def see_text(self) -> None:
        """A row that no template wrote."""
        self._texts += 1

    def see_chat(self, chat: Chat, args: Args) -> None:
        """`args` are those with which its prompt was written in the end."""
        self._chats += 1
        _count(self._args, json.dumps(dict(args), sort_keys=True, default=str))
        if chat.messages[0].role == "system":
            _count(self._systems, chat.messages[0].content)

    def as_json(self) -> dict[str, Any]:
        """Empty for tokenised rows, which tell nothing."""
        if not self._chats:
            return {"is_chat": False} if self._texts else {}
        system = next((text for text, rows in self._systems.items() if 2 * rows > self._chats), None)
        return {"is_chat": True, "system": system, "template_args": json.loads(self._args.most_common(1)[0][0])}


def _count(counter: Counter[str], text: str) -> None:
    if text in counter or len(counter) < _MOST_KINDS:
        counter[text] += 1
