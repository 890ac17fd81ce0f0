"""Statistics of the training prompts, so that `truetune chat` can build its prompts the same way."""

import json
from collections import Counter
from typing import Any

from truetune.data.chat.messages import Chat
from truetune.data.chat.template import Args

_MAX_DISTINCT = 200  # rows that each have their own system message would fill the memory


class PromptStats:
    """Counts the system messages and template arguments of the rows as they are rendered."""

    def __init__(self) -> None:
        self._chats = 0
        self._texts = 0
        self._systems: Counter[str] = Counter()
        self._args: Counter[str] = Counter()

    def see_text(self) -> None:
        """Count a row that uses no chat template."""
        self._texts += 1

    def see_chat(self, chat: Chat, args: Args) -> None:
        """Count a chat. `args` are the template arguments with which its last prompt was rendered."""
        self._chats += 1
        _count(self._args, json.dumps(dict(args), sort_keys=True, default=str))
        if chat.messages[0].role == "system":
            _count(self._systems, chat.messages[0].content)

    def as_json(self) -> dict[str, Any]:
        """Return the most common template arguments, and the system message if more than half of the chats have it.

        The result is empty for pre-tokenised rows, which reveal nothing about their prompts.
        """
        if not self._chats:
            return {"is_chat": False} if self._texts else {}
        system = next((text for text, rows in self._systems.items() if 2 * rows > self._chats), None)
        args, _ = self._args.most_common(1)[0]
        return {"is_chat": True, "system": system, "template_args": json.loads(args)}


def _count(counter: Counter[str], text: str) -> None:
    """Count `text`, unless it is new and the counter is full."""
    if text in counter or len(counter) < _MAX_DISTINCT:
        counter[text] += 1
