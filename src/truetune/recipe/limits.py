"""How large a recipe may become when its aliases are written out. A few lines can stand for billions of values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truetune.errors import BadInput

MOST_VALUES = 100_000
MOST_CHARACTERS = 4_000_000
DEEPEST = 32


class TooLarge(BadInput):
    """The message says what is too large, and its catcher adds where that stands."""


@dataclass
class Size:
    """The values and the characters that have been counted so far."""

    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > MOST_VALUES:
            raise TooLarge(f"It has more than {MOST_VALUES:,} values, counting its aliases.")
        if self.characters > MOST_CHARACTERS:
            raise TooLarge(f"It has more than {MOST_CHARACTERS:,} characters, counting its aliases.")


def require_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise TooLarge(f"It is nested more than {DEEPEST} levels deep, counting its aliases.")


def written_out(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which no two places share a list or a mapping, so that an override changes only one."""
    size = Size()

    def copy(value: Any, depth: int) -> Any:
        require_depth(depth)
        size.add(1, len(value) if isinstance(value, str | bytes) else 0)
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [copy(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        return value

    return copy(tree, 0)
