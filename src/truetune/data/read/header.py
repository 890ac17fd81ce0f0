"""Find the header line of a table, which may be below a title."""

from collections.abc import Sequence
from typing import NamedTuple

from truetune.data.read.record import IsHeader
from truetune.errors import BadInput

HEADER_WITHIN = 30  # lines


class Line(NamedTuple):
    """One way to split a line near the top of a table."""

    number: int  # from 1
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """Return the cells that are not empty."""
        return [cell for cell in self.cells if cell]


def find_header(lines: Sequence[Line], is_header: IsHeader) -> Line:
    """Return the first line with usable column names.

    If there is none, return the first line with several cells, so that an error can show them.
    """
    filled = [line for line in lines if line.names] or lines

    def could_be_data(line: Line) -> bool:
        """Return whether the line has a known name, such as `text`, but is below a line that is at least as wide."""
        above = [other for other in filled if other.number < line.number and other.delimiter == line.delimiter]
        has_known_word = any(is_header([name]) for name in line.cells)
        return has_known_word and any(len(other.names) >= len(line.names) for other in above)

    def wide(candidates: Sequence[Line]) -> list[Line]:
        return [line for line in candidates if len(line.names) > 1]

    known = [line for line in filled if is_header(line.names) and not could_be_data(line)]
    # A title that is a single known word, such as "Text", loses to a real header below it.
    candidates = wide(known) or known or wide(filled) or filled
    return max(candidates, key=lambda line: (-line.number, len(line.cells)))


def require_distinct(header: Line, location: str) -> None:
    """Raise BadInput if two columns have the same name. `location` starts the message."""
    if len(set(header.names)) < len(header.names):
        raise BadInput(f"{location}: two columns are called {max(header.names, key=header.names.count)}.")


def column_name(header: Line, index: int) -> str:
    """Return the name of the column at `index`. An unnamed column gets one, so that it can be listed as unused."""
    name = header.cells[index] if index < len(header.cells) else ""
    return name or f"(column {index + 1})"
