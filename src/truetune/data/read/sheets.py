"""Read Excel workbooks. A cell is the text that the sheet displays, as it would be in a CSV file saved from it."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from truetune.data.read.cells import shown
from truetune.data.read.header import HEADER_WITHIN, Line, column_name, find_header, require_distinct
from truetune.data.read.layout import split_called
from truetune.data.read.record import IsHeader, Record, RowError
from truetune.data.read.sources import DataFile
from truetune.data.read.text import open_bytes
from truetune.errors import BadInput, join_names, one_line

MAX_UNPACKED_BYTES = 512 << 20
_MAX_RATIO = 100  # of unpacked to packed size. Real workbooks reach about 20.
_ALWAYS_FINE_BYTES = 16 << 20
_MAX_ROWS = 1 << 20  # Excel's own limit
_MAX_CELLS = 32 << 20  # counting the empty ones within a row, which cost time and no space
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")

Cells = list[str | RowError]  # a cell without a valid value is an error only if its column is used


def read_workbook(data_file: DataFile, is_header: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    """Yield the rows of each sheet that contains data, one sheet after another."""
    with _opened(data_file, with_values=True) as values, _opened(data_file, with_values=False) as formulas:
        sheets = [_Sheet(data_file, sheet, formulas[sheet.title], is_header) for sheet in values.worksheets]
        filled = [sheet for sheet in sheets if sheet.header.names]
        chosen = _choose_sheets(data_file, filled)
        others = [sheet.title for sheet in filled if sheet not in chosen]
        if others and not (data_file.subset or data_file.split):
            note(
                f"{data_file.name}: these sheets are not read: {join_names(others)}. To read one, name it in `subset`."
            )
        for sheet in chosen:
            yield from sheet.records(note, is_only=len(chosen) == 1)


def _choose_sheets(data_file: DataFile, sheets: list["_Sheet"]) -> list["_Sheet"]:
    """Return the sheet that the source names, or else the visible sheets with known columns.

    If the titles of those are split names, only the split for the source's purpose is returned.
    """
    titles = join_names((sheet.title for sheet in sheets), 10)
    wanted = data_file.subset or data_file.split
    if wanted:
        matching = [sheet for sheet in sheets if sheet.title.lower() == wanted.lower()]
        if not matching:
            raise BadInput(f"data.{data_file.purpose}: {data_file.path} has no sheet {wanted}, only {titles}.")
        return matching
    visible = [sheet for sheet in sheets if sheet.is_visible] or sheets
    usable = [sheet for sheet in visible if sheet.has_known_columns] or visible[:1]
    if len(usable) < 2 or not any(split_called(sheet.title) for sheet in usable):
        return usable
    matching = [sheet for sheet in usable if split_called(sheet.title) == data_file.purpose]
    if not matching:
        raise BadInput(
            f"data.{data_file.purpose}: {data_file.path} has the sheets {titles}. "
            f"Name one in data.{data_file.purpose}.subset."
        )
    return matching


@contextmanager
def _opened(data_file: DataFile, with_values: bool) -> Iterator[Any]:
    """Open a workbook with either its formulas or their stored results. openpyxl cannot return both at once."""
    with open_bytes(data_file.path) as file:
        with _as_bad_input(data_file), warnings.catch_warnings(action="ignore"):  # they are about styles and charts
            _require_modest_size(data_file, file)
            book = openpyxl.load_workbook(file, read_only=True, data_only=with_values, keep_links=False)
        with closing(book):
            yield book


@contextmanager
def _as_bad_input(data_file: DataFile) -> Iterator[None]:
    """Convert any exception to BadInput, because a damaged workbook raises errors of any type."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"{data_file.name} cannot be read as an Excel workbook: {one_line(error.__cause__ or error)}. "
            "Save it again as .xlsx without a password, or as CSV."
        ) from None


def _require_modest_size(data_file: DataFile, file: IO[bytes]) -> None:
    """Reject a zip bomb by its declared sizes. zipfile never unpacks more than those."""
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        packed = sum(member.compress_size for member in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, max(_ALWAYS_FINE_BYTES, _MAX_RATIO * packed))
    if unpacked > limit:
        raise BadInput(
            f"{data_file.name} unpacks to {unpacked >> 20:,} MiB, and the limit for a workbook of its size is "
            f"{limit >> 20:,} MiB. Save it as CSV."
        )


class _Sheet:
    """One worksheet, with its header already located."""

    def __init__(self, data_file: DataFile, values: Any, formulas: Any, is_header: IsHeader) -> None:
        self._data_file = data_file
        self._values = values
        self._formulas = formulas
        self.title = values.title
        self.is_visible = values.sheet_state == "visible"
        for sheet in (values, formulas):
            sheet.reset_dimensions()  # some programs declare too few rows
        self._later_rows = self._rows()
        self._top = list(islice(self._later_rows, HEADER_WITHIN))
        lines = [Line(number, "", _names(cells)) for number, cells in self._top]
        self.header = find_header(lines or [Line(1, "", [])], is_header)
        self.has_known_columns = is_header(self.header.names)

    def records(self, note: Callable[[str], None], is_only: bool) -> Iterator[Record]:
        """Yield the rows below the header.

        Unless this is the only sheet that is read (`is_only`), rows are numbered across sheets, so they have no line.
        """
        header = self.header
        location = f"{self._data_file.name}, sheet {self.title}"
        require_distinct(header, location)
        if self._top[0][0] < header.number:
            note(f"{location}: the header is in row {header.number}. The rows above it are not read.")
        merged = self._merged_downwards()
        above: dict[int, tuple[int, str | RowError]] = {}  # by column: the last row of a merged cell, and its value
        for number, cells in chain(self._top, self._later_rows):
            if number <= header.number:
                continue
            if [name for name in _names(cells) if name] == header.names:
                note(f"{location}: row {number} repeats the header, and is not read as a row.")
                continue
            cells += [""] * (len(header.cells) - len(cells))
            for column, cell in enumerate(cells):
                if (number, column) in merged:
                    above[column] = merged[number, column], cell
                elif column in above and number <= above[column][0]:
                    cells[column] = above[column][1]
            row = {column_name(header, column): cell for column, cell in enumerate(cells) if cell}
            yield Record(dict.fromkeys(header.names, "") | row, number if is_only else None)

    def _rows(self) -> Iterator[tuple[int, Cells]]:
        """Yield the rows that are not empty, with their numbers."""
        rows = zip(self._values.iter_rows(), self._formulas.iter_rows(), strict=True)
        cell_count = 0
        with _as_bad_input(self._data_file):
            for number, (values, formulas) in enumerate(rows, 1):
                cell_count += len(values)
                if number > _MAX_ROWS or cell_count > _MAX_CELLS:
                    raise BadInput(
                        f"{self._data_file.name}: the sheet {self.title} is larger than the limit of "
                        f"{_MAX_ROWS:,} rows or {_MAX_CELLS:,} cells. Save it as CSV."
                    )
                cells = [self._cell(value, formula) for value, formula in zip(values, formulas, strict=True)]
                if any(isinstance(cell, RowError) or cell.strip() for cell in cells):
                    yield number, cells

    def _cell(self, cell: Any, formula: Any) -> str | RowError:
        if cell.data_type == "e":
            return RowError(f"cell {cell.coordinate} of the sheet {self.title} shows the error {cell.value}")
        if cell.value is not None:
            return shown(cell.value, cell.number_format)
        if formula.data_type == "f" and cell.data_type != "str":  # the type of a result that is empty text
            return RowError(
                f"cell {formula.coordinate} of the sheet {self.title} contains a formula that was never calculated. "
                "Open the workbook in a spreadsheet program and save it"
            )
        return ""

    def _merged_downwards(self) -> dict[tuple[int, int], int]:
        """Map the (first row, column) of each vertically merged cell to its last row.

        This reads the sheet's XML, because openpyxl skips merged cells in read-only mode.
        """
        with _as_bad_input(self._data_file), self._values._get_source() as file:
            ranges = [range_boundaries(match.decode()) for match in _MERGED.findall(file.read())]
        return {(top, left - 1): bottom for left, top, _, bottom in ranges if bottom > top}


def _names(cells: Cells) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]
