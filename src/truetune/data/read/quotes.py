"""Infer what the quotation marks in a CSV or TSV file mean, from the raw text of its records."""

import re
from collections.abc import Iterable, Sequence

from truetune.errors import BadInput

_QUOTED = r'"(?:[^"]++|"")*+"'
_TSV_CELL = re.compile(rf"(?:^|(?<=\t))(?:({_QUOTED})(?=\t|$)|([^\t\n]++))")
_BRACKETED = re.compile(r"\w\([^()\n]*\)|\[[^\[\]\n]*\]|\{[^{}\n]*\}")
_THOUSANDS = re.compile(r"(?<![\w.])\d{1,3}(?:,\d{3})+\b")


def is_unquoted_tsv(name: str, records: Iterable[tuple[int, str]]) -> bool:
    """Return whether the quotation marks of a TSV file are all text. `records` are its rows, each with its first line.

    Many programs write TSV without quoting. Read that way, "Keep off" keeps its marks, and otherwise it loses them.
    """
    needs_quoting = None  # the first line with a cell that only makes sense as a quoted one
    cannot_be_quoted = None  # the first line with a cell whose opening quotation mark must be text
    has_literal_quote = False
    for line, text in records:
        if '"' not in text:
            continue
        for quoted, bare in _TSV_CELL.findall(text):
            if not needs_quoting and re.search('["\t\n]', quoted[1:-1]):
                needs_quoting = line
            if not cannot_be_quoted and bare.startswith('"'):
                cannot_be_quoted = line
            if '"' in bare:
                has_literal_quote = True
        if needs_quoting and cannot_be_quoted:
            raise BadInput(
                f"{name} is written in two ways: line {needs_quoting} puts a cell in quotation marks, and on line "
                f"{cannot_be_quoted} a cell begins with one that is text. Put that cell in two more, and double those "
                "inside it."
            )
    return has_literal_quote and not needs_quoting


def has_bare_quote(record: str, delimiter: str) -> bool:
    """Return whether a quotation mark stands in a cell that is not quoted."""
    return '"' in re.sub(rf"(?:^|{re.escape(delimiter)}) *{_QUOTED}", "", record)


def joins_rows(lines: Sequence[str], delimiter: str, widths: range, is_padded: bool) -> bool:
    """Return whether each line of a record would be a whole row by itself, as it is after a stray quotation mark.

    `widths` are the numbers of cells that a row may have. `is_padded` says that a space follows each delimiter.
    """
    escaped = re.escape(delimiter)
    if widths.start < 2 or re.fullmatch(rf"{_QUOTED}(?:{escaped} *{_QUOTED})*+\n?", "".join(lines)):
        return False
    # In prose a space follows a comma, and in a table it does not.
    separator = re.compile(escaped if is_padded or delimiter == "\t" else f"{escaped}(?! )")

    def is_row(line: str) -> bool:
        cells = separator.split(line)
        filled = [cell for cell in cells if cell.strip(' "\n')]
        return len(cells) in widths and (len(filled) > 1 or delimiter == "\t")

    first, *others = (line for line in lines if line.strip())
    # The commas of 1,000 and of f(x,y) are no sign of a row.
    simplified = (_BRACKETED.sub("0", _THOUSANDS.sub("0", line)) for line in others)
    return is_row(first) and all(map(is_row, others)) and any(map(is_row, simplified))
