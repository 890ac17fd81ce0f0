"""Limits on a recipe's size with its YAML aliases expanded. A few lines can expand to billions of values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truetune.errors import BadInput

MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 32


class TooLarge(BadInput):
    """A size limit is exceeded. The message names the limit, and the caller adds the file or flag."""


@dataclass
class Size:
    """The values and the characters that have been counted so far."""

    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int) -> None:
        """Add to the counts, and raise TooLarge if either is then over its limit."""
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES:
            raise TooLarge(f"It has more than {MAX_VALUES:,} values, counting its aliases.")
        if self.characters > MAX_CHARACTERS:
            raise TooLarge(f"It has more than {MAX_CHARACTERS:,} characters, counting its aliases.")


def require_depth(depth: int) -> None:
    """Raise TooLarge if a value at this depth is nested too deeply."""
    if depth > MAX_DEPTH:
        raise TooLarge(f"It is nested more than {MAX_DEPTH} levels deep, counting its aliases.")


def expand_aliases(tree: Mapping[str, Any]) -> dict[str, Any]:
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
