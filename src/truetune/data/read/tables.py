"""CSV and TSV. Every cell is text: nothing is turned into a number, a date or a null."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from truetune.data.read.record import MAX_ROW_CHARACTERS, TOO_LARGE, Record, RowFault
from truetune.data.read.sources import Origin
from truetune.data.read.text import lines, open_text
from truetune.errors import BadInput, count

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines


def read_table(
    origin: Origin, is_header: Callable[[Sequence[str]], bool], note: Callable[[str], None]
) -> Iterator[Record]:
    """`is_header` recognises usable column names, and so finds the delimiter and the header below a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(origin) as file:
        top = [text if isinstance(text, str) else "" for _, text in islice(lines(file, origin), _HEADER_WITHIN)]
    if not any(text.strip() for text in top):
        return
    skipped, delimiter, header = _find_header(top, is_header)
    if any(re.sub(f"[{_DELIMITERS}\\s]|^sep=", "", text) for text in top[:skipped]):
        note(f"{origin.name}: the header is on line {skipped + 1}. What stands above it is not read.")
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise BadInput(f"{origin.name} line {skipped + 1}: two columns are called {max(names, key=names.count)}.")
    is_padded = all(cell.startswith(" ") for cell in top[skipped].split(delimiter)[1:]) and len(header) > 1

    with open_text(origin) as file:
        for line, cells in _cells(origin, islice(lines(file, origin), skipped + 1, None), delimiter, is_padded):
            if isinstance(cells, RowFault):
                yield Record(cells, line)
            elif [cell.strip() for cell in cells] == header:
                note(f"{origin.name} line {line} repeats the header, and is not read as a row.")
            elif any(cell.strip() for cell in cells):
                yield Record(_row(header, cells, delimiter), line)


def _find_header(top: Sequence[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str, list[str]]:
    """The first line that is one, or else the first that is split most: its names then show up in an error."""
    readings = []
    for number, text in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
            readings.append((number, delimiter, [cell.strip() for cell in cells]))
    filled = [reading for reading in readings if any(reading[2])] or readings

    def width(reading: tuple[int, str, list[str]]) -> int:
        return sum(map(bool, reading[2]))

    def could_be_data(reading: tuple[int, str, list[str]]) -> bool:
        """One known word, such as `text`, below a line that is split alike."""
        above = [other for other in filled if other[0] < reading[0] and other[1] == reading[1]]
        return any(is_header([name]) for name in reading[2]) and any(width(other) >= width(reading) for other in above)

    known = [r for r in filled if is_header([name for name in r[2] if name]) and not could_be_data(r)]
    # A title that is a single known word, such as "Text", loses to a real header below it.
    candidates = [r for r in known if width(r) > 1] or known or [r for r in filled if width(r) > 1] or filled
    return max(candidates, key=lambda reading: (-reading[0], len(reading[2])))


def _cells(
    origin: Origin, numbered: Iterator[tuple[int, str | RowFault]], delimiter: str, is_padded: bool
) -> Iterator[tuple[int, list[str] | RowFault]]:
    """Each record with the line on which it begins."""
    taken: list[tuple[int, str]] = []

    def texts() -> Iterator[str]:
        for number, text in numbered:
            # The reader would carry on inside a quoted cell, so an oversized line becomes a marker.
            taken.append((number, "\0\n" if isinstance(text, RowFault) else text))
            yield taken[-1][1]

    reader = csv.reader(texts(), delimiter=delimiter, strict=True, skipinitialspace=is_padded)
    while True:
        taken.clear()
        cells: list[str] | RowFault
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = RowFault(f"a quotation mark is not closed or not doubled ({error})")
            if delimiter == "\t" and len(taken) == 1:  # most programs write TSV without quoting
                cells = next(csv.reader(io.StringIO(taken[0][1]), delimiter="\t", quoting=csv.QUOTE_NONE))
        if sum(len(text) for _, text in taken) > MAX_ROW_CHARACTERS or any(text == "\0\n" for _, text in taken):
            cells = RowFault(TOO_LARGE)
        # No row is just dropped here: it is not known where this one ends, and how many others it has swallowed.
        tabs = {text.count("\t") for _, text in taken if text.strip()}
        is_rows = delimiter == "\t" and isinstance(cells, list) and tabs == {len(cells) - 1} != {0}
        if len(taken) > 1 and (is_rows or isinstance(cells, RowFault)):
            cause = "a quotation mark joins several rows" if is_rows else cells
            raise BadInput(
                f"{origin.name} line {taken[0][0]}: {cause}, in a cell that runs on to line {taken[-1][0]}. "
                "Put a cell that begins with a quotation mark in two more, and double those inside it."
            )
        yield taken[0][0], cells


def _row(header: Sequence[str], cells: Sequence[str], delimiter: str) -> dict[str, str] | RowFault:
    width = max((place for place, name in enumerate(header, 1) if name), default=0)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        cure = f"; put a cell that holds {delimiter!r} or a line break in quotation marks"
        return RowFault(f"the row has {count(len(cells), 'cell')} but the header {width}{cure}")
    named = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"(column {number})": cell for number, (name, cell) in named if name or cell.strip()}
