"""Finding the line of a table that names its columns, which may stand below a title."""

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
        return [cell for cell in self.cells if cell]


def find_header(lines: Sequence[Line], is_header: IsHeader) -> Line:
    """The first line with usable names. Failing that, the first with several cells, so that an error shows them."""
    filled = [line for line in lines if line.names] or lines

    def could_be_data(line: Line) -> bool:
        """The line has one known word, such as `text`, and stands below a line that is split alike."""
        above = [other for other in filled if other.number < line.number and other.delimiter == line.delimiter]
        has_known_word = any(is_header([name]) for name in line.cells)
        return has_known_word and any(len(other.names) >= len(line.names) for other in above)

    def wide(candidates: Sequence[Line]) -> list[Line]:
        return [line for line in candidates if len(line.names) > 1]

    known = [line for line in filled if is_header(line.names) and not could_be_data(line)]
    # A title that is a single known word, such as "Text", loses to a real header below it.
    return max(wide(known) or known or wide(filled) or filled, key=lambda line: (-line.number, len(line.cells)))


def require_distinct(header: Line, place: str) -> None:
    if len(set(header.names)) < len(header.names):
        raise BadInput(f"{place}: two columns are called {max(header.names, key=header.names.count)}.")


def column_name(header: Line, place: int) -> str:
    """`place` counts from 0. A column without a name gets one, so that it is listed as not used."""
    name = header.cells[place] if place < len(header.cells) else ""
    return name or f"(column {place + 1})"
