"""What every reader yields."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

IsHeader = Callable[[Sequence[str]], bool]  # whether a row with these columns can be read


class RowError(Exception):
    """What is wrong with one record. The message is a clause: whoever catches it adds the place."""


class Overlong(RowError):
    """A sample has more tokens than data.max_length."""


class Empty(RowError):
    """A row has nothing to train on."""


class Unusable(RowError):
    """A row shows that its source is of a kind that cannot be trained as it is. Leaving rows out is no cure."""


class Record(NamedTuple):
    value: Any  # a row as written, a Passage, or the RowFault that stands in for a row that cannot be read
    line: int | None = None  # where it begins, in formats that have lines


class Passage(NamedTuple):
    """A stretch of a plain text file."""

    text: str
    is_first: bool = True
    is_last: bool = True
