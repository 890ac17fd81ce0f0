"""The records that every reader yields, the errors for invalid rows, and the limits on a row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

IsHeader = Callable[[Sequence[str]], bool]  # whether a row with these columns can be read


class RowError(Exception):
    """A row is invalid. The message is a clause, to which the caller adds the file and the line."""


class SampleTooLong(RowError):
    """A sample has more tokens than data.max_length."""


class Empty(RowError):
    """A row has nothing to train on."""


class UnusableSource(RowError):
    """A row shows that its whole source cannot be trained as it is, so dropping rows would not fix it."""


class Record(NamedTuple):
    """One row or passage of a data file, with its line number."""

    value: Any  # a row as written, a Passage, or the RowError that stands in for a row that cannot be read
    line: int | None = None  # where it begins, in formats that have lines


class Passage(NamedTuple):
    """A chunk of a plain text document. The flags say whether it begins or ends the document."""

    text: str
    is_first: bool = True
    is_last: bool = True
