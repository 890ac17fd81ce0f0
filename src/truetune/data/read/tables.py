"""CSV and TSV. Every cell is text: nothing is turned into a number, a date or a null."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from truetune.data.read.header import HEADER_WITHIN, Line, column_name, find_header, require_distinct
from truetune.data.read.quotes import has_bare_mark, is_unquoted_tsv, joins_rows
from truetune.data.read.record import MAX_ROW_CHARACTERS, TOO_LARGE, IsHeader, Record, RowError
from truetune.data.read.sources import DataFile
from truetune.data.read.text import lines, open_text
from truetune.errors import BadInput, count

_DELIMITERS = ",;\t|"
_PROOFS = 5  # of careful quoting, after which a cell that only looks like rows is believed
_OVERSIZED = "\0\n"  # stands for a line that is too long to hold


class _Written(NamedTuple):
    """One record of the file."""

    line: int  # where it begins
    lines: list[str]
    cells: list[str] | RowError


def read_table(origin: DataFile, is_header: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    """`is_header` recognises usable column names, and so finds the delimiter and the header below a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(origin) as file:
        top = [text if isinstance(text, str) else "" for _, text in islice(lines(file, origin), HEADER_WITHIN)]
    if not any(text.strip() for text in top):
        return
    splittings = [_split(number, text, delimiter) for number, text in enumerate(top, 1) for delimiter in _DELIMITERS]
    header = find_header(splittings, is_header)
    if any(re.sub(f"[{_DELIMITERS}\\s]|^sep=", "", text) for text in top[: header.number - 1]):
        note(f"{origin.name}: the header is on line {header.number}. What stands above it is not read.")
    require_distinct(header, f"{origin.name} line {header.number}")

    table = _Table(origin, header, top[header.number - 1])
    for line, _, cells in table.records():
        if isinstance(cells, RowError):
            yield Record(cells, line)
        elif [cell.strip() for cell in cells] == header.cells:
            note(f"{origin.name} line {line} repeats the header, and is not read as a row.")
        elif any(cell.strip() for cell in cells):
            yield Record(table.row(cells), line)


def _split(number: int, text: str, delimiter: str) -> Line:
    cells = next(csv.reader([text.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    return Line(number, delimiter, [cell.strip() for cell in cells])


class _Table:
    """The lines below a header."""

    def __init__(self, origin: DataFile, header: Line, as_written: str) -> None:
        self._origin, self._header, self._delimiter = origin, header, header.delimiter
        later_cells = as_written.split(header.delimiter)[1:]
        self._is_padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in later_cells)
        self._has_quoted_header = '"' in as_written
        self._width = max((place for place, name in enumerate(header.cells, 1) if name), default=0)

    def records(self) -> Iterator[_Written]:
        """The whole file is read in one dialect."""
        is_unquoted = (
            self._delimiter == "\t"
            and not self._has_quoted_header
            and is_unquoted_tsv(self._origin.name, self._as_far_as_readable())
        )
        return self._records(is_unquoted)

    def row(self, cells: Sequence[str]) -> dict[str, str] | RowError:
        if not self._fits(cells):
            cure = f"put a cell that holds {self._delimiter!r} or a line break in quotation marks"
            return RowError(f"the row has {count(len(cells), 'cell')} but the header {self._width}; {cure}")
        named = enumerate(zip(self._header.cells, cells, strict=False))
        return {column_name(self._header, place): cell for place, (name, cell) in named if name or cell.strip()}

    def _fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self._width and not any(cell.strip() for cell in cells[self._width :])

    def _as_far_as_readable(self) -> Iterator[tuple[int, str]]:
        """A fault is reported when reading reaches it, which under a limit on rows it may never do."""
        with suppress(BadInput):
            for record in self._records(is_unquoted=False):
                text = "".join(record.lines)
                yield record.line, text.replace("\t ", "\t") if self._is_padded else text

    def _records(self, is_unquoted: bool) -> Iterator[_Written]:
        for record in self._parsed(is_unquoted):
            if len(record.lines) > 1:
                self._require_one_row(record)
            yield record

    def _parsed(self, is_unquoted: bool) -> Iterator[_Written]:
        taken: list[str] = []

        def texts() -> Iterator[str]:
            with open_text(self._origin) as file:
                for _, text in islice(lines(file, self._origin), self._header.number, None):
                    taken.append(_OVERSIZED if isinstance(text, RowError) else text)
                    yield taken[-1]

        reader = csv.reader(
            texts(),
            delimiter=self._delimiter,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=self._is_padded,
            strict=True,
        )
        line = self._header.number + 1
        while True:
            cells: list[str] | RowError
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = RowError(f"a quotation mark is not closed or not doubled ({error})")
            if sum(map(len, taken)) > MAX_ROW_CHARACTERS or _OVERSIZED in taken:
                cells = RowError(TOO_LARGE)
            yield _Written(line, taken.copy(), cells)
            line += len(taken)
            taken.clear()

    def _joins_rows(self, record: _Written) -> bool:
        widths = range(self._width, len(self._header.cells) + 1)
        return joins_rows(record.lines, self._delimiter, widths, self._is_padded)

    @cached_property
    def _is_quoted_with_care(self) -> bool:
        """Whether a program wrote the file, which leaves no stray marks. It shows in the cells that need quoting."""
        proofs = 0
        with suppress(BadInput):
            for record in self._parsed(is_unquoted=False):
                if isinstance(record.cells, RowError) or has_bare_mark("".join(record.lines), self._delimiter):
                    return False
                has_lines = len(record.lines) > 1 and not self._joins_rows(record)
                proofs += has_lines or any('"' in cell for cell in record.cells)
        return proofs >= _PROOFS

    def _require_one_row(self, record: _Written) -> None:
        """A doubtful record of several lines is never just dropped: nobody knows how many rows it has swallowed."""
        cure = "Put a cell that begins with a quotation mark in two more, and double those inside it."
        if isinstance(record.cells, RowError):
            cause = str(record.cells)
        elif self._joins_rows(record) and not self._is_quoted_with_care:
            cause = "a quotation mark joins several rows"
            cure += " If these lines really are one row, put each of its cells in quotation marks."
        elif not self._fits(record.cells) and any(cell.strip() for cell in record.cells):
            cause = f"a quotation mark leaves the row with {count(len(record.cells), 'cell')} instead of {self._width}"
        else:
            return
        last = record.line + len(record.lines) - 1
        raise BadInput(
            f"{self._origin.name} line {record.line}: {cause}, in a cell that runs on to line {last}. {cure}"
        )
