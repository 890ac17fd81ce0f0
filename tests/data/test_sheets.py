"""Excel workbooks give the text that their sheets show."""

import datetime
import zipfile

import openpyxl
import pytest

from tests.support.data import exchange, load, texts
from truetune import BadInput
from truetune.data.read.cells import shown

HEADER = ["question", "answer"]


def workbook(change=lambda book: None, **sheets):
    """Write a workbook with these sheets, and return its name. `change` edits it before it is saved."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save("d.xlsx")
    return "d.xlsx"


def rewritten(old, new):
    """Return the name of a copy of d.xlsx with edited sheet XML, as another program would have written it."""
    with zipfile.ZipFile("d.xlsx") as before, zipfile.ZipFile("e.xlsx", "w", zipfile.ZIP_DEFLATED) as after:
        assert old in before.read("xl/worksheets/sheet1.xml")
        for name in before.namelist():
            after.writestr(name, before.read(name).replace(old, new) if "worksheets" in name else before.read(name))
    return "e.xlsx"


def test_a_sheet_below_a_title_with_gaps_numbers_and_dates():
    rows = [["007", 4], [], ["a\nb", 0.1 + 0.2], [True, datetime.datetime(2024, 2, 1, 9, 30)], ["d", 7]]

    def pad(book):
        book["FAQ"]["C8"].number_format = "000"

    name = workbook(pad, FAQ=[["Our FAQ"], [], *([None, *row] for row in [HEADER, *rows])])
    expected = [("007", "4"), ("a\nb", "0.3"), ("TRUE", "2024-02-01 09:30:00"), ("d", "007")]
    assert texts(name) == [exchange(*pair) for pair in expected]
    assert "the header is in row 3" in load(name).remarks()[0]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (3.1, "0.00", "3.10"),
        (2.5, "0", "3"),
        (0.155, "0.0%", "15.5%"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "-$1,234.50"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (1234567, "00000\\-0000", "00123-4567"),
        (12345.678, "0.00E+00", "12345.678"),
        (12345678901234.0, "General", "12345678901234"),
        (datetime.datetime(2024, 2, 1), "mm-dd-yy", "2024-02-01"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_a_cell_is_the_text_that_it_shows(value, number_format, text):
    assert shown(value, number_format) == text


def test_every_sheet_with_known_columns_is_read_and_the_others_are_named():
    def hide(book):
        book["Old"].sheet_state = "hidden"

    sheets = {"About": [["Made in May"]], "A": [HEADER, "ab"], "Old": [HEADER, "xy"], "B": [HEADER, "cd"], "Empty": []}
    name = workbook(hide, **{title: map(list, rows) for title, rows in sheets.items()})
    assert texts(name) == [exchange("a", "b"), exchange("c", "d")]
    assert "not read: About, Old." in load(name).remarks()[0]
    assert texts({"path": name, "subset": "old"}) == [exchange("x", "y")]


def test_sheets_that_are_called_as_splits_are_not_mixed():
    name = workbook(Train=[HEADER, ["a", "b"]], Validation=[HEADER, ["c", "d"], ["e", "f"]])
    data = load(name, validation=name)
    assert (len(data.train), len(data.validation)) == (1, 2)
    with pytest.raises(BadInput, match=r"has the sheets Data, Test\. Name one"):
        load(workbook(Data=[HEADER, ["a", "b"]], Test=[HEADER, ["c", "d"]]))


def test_a_formula_is_its_result_and_a_cell_without_one_is_an_error_where_it_is_used():
    name = workbook(S=[[*HEADER, "extra"], ["q", "=1+1", "#N/A"]])
    with pytest.raises(BadInput, match="line 2: cell B2 of the sheet S contains a formula that was never calculated"):
        load(name)
    assert texts(rewritten(b"</f><v />", b"</f><v>2</v>")) == [exchange("q", "2")]
    with pytest.raises(BadInput, match="cell B2 of the sheet S shows the error #DIV/0!"):
        load(workbook(S=[HEADER, ["q", "#DIV/0!"]]))


def test_a_merged_cell_holds_for_each_of_its_rows():
    rows = [["system", *HEADER], ["s", "a", "b"], [None, "c", "d"], [None, "e", "f"]]
    name = workbook(lambda book: book["S"].merge_cells("A2:A3"), S=rows)
    assert texts(name) == [exchange("a", "b", "s"), exchange("c", "d", "s"), exchange("e", "f")]


def test_a_sheet_that_declares_too_few_rows_is_read_whole():
    workbook(S=[HEADER, ["a", "b"], ["c", "d"]])
    assert len(texts(rewritten(b'ref="A1:B3"', b'ref="A1"'))) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<sheetData>", b"<sheetData>" + b" " * (20 << 20), "unpacks to 20 MiB"),
        (b"<worksheet ", b'<!DOCTYPE w [<!ENTITY a "aa">]><worksheet ', "EntitiesForbidden"),
        (b"</sheetData>", b"", "cannot be read as an Excel workbook"),
    ],
    ids=["zip bomb", "entities", "broken"],
)
def test_a_workbook_that_is_oversized_or_broken_is_refused(old, new, message):
    workbook(S=[HEADER, ["a", "b"]])
    with pytest.raises(BadInput, match=message):
        load(rewritten(old, new))
