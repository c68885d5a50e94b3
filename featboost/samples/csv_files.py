"""Reading delimited text and DataFrames as rows, and writing CSV that is safe in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, TextIO

from featboost.errors import FeatboostError
from featboost.system import StrPath, write_atomically

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_ROWS = 5_000_000
MAX_TABLE_BYTES = 500_000_000

# One way to read a file's rows: as a worksheet, or as text with one delimiter.
type RowReader = Callable[[], Iterator[list[str]]]

# Readers may drop leading spaces, which would lose them or expose a formula behind them.
# Text that already has the escaping apostrophe gets one more, so that unescaping is exact.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?(e[-+]\d+)?\Z)'*[=+\-@\t\r ]")
# Testing the first character is much faster than the pattern.
_FORMULA_STARTS = frozenset("'=+-@\t\r ")
_LEADING_COMMENTS = re.compile(rb"\A(?:#.*\t.*\n)+")


def write_csv(path: StrPath, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a UTF-8 table atomically. Text that resembles a formula is escaped."""
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", newline="") as file,
    ):
        _write_rows(file, header, rows)


def format_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return the text that `write_csv` would write."""
    buffer = io.StringIO()
    _write_rows(buffer, header, rows)
    return buffer.getvalue()


def format_dataframe(frame: DataFrame) -> str:
    """Return a DataFrame as the text of a manifest."""
    rows = iter_dataframe_rows(frame)
    return format_csv(next(rows), rows)


def iter_dataframe_rows(frame: DataFrame) -> Iterator[list[str]]:
    """Yield the header and then the rows of `frame` as text. A named index is a column."""
    if any(frame.index.names):
        frame = frame.reset_index()
    yield list(map(str, frame.columns))
    for row in frame.astype(object).where(frame.notna(), "").to_numpy():
        yield list(map(str, row))


def read_delimited(name: str, content: bytes) -> dict[str, RowReader]:
    """Return a row reader for each delimiter that the UTF-8 text `content` may have."""
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS + 1:
        raise FeatboostError(
            f"{name} has more than the limit of {MAX_ROWS:,} rows for a table.\nSplit it."
        )
    # cBioPortal's comment rows are free text, in which a quotation mark opens no field.
    content = _LEADING_COMMENTS.sub(lambda match: match[0].replace(b'"', b""), content)

    def iter_rows(delimiter: str) -> Iterator[list[str]]:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")
        return csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)

    return {delimiter: partial(iter_rows, delimiter) for delimiter in ",;\t|"}


def check_table_size(name: str, byte_count: int) -> None:
    """Reject a table of more than `MAX_TABLE_BYTES`."""
    if byte_count > MAX_TABLE_BYTES:
        raise FeatboostError(
            f"{name} is larger than the limit of {MAX_TABLE_BYTES // 10**6} MB for a table.\n"
            "Remove the columns that are not needed, or split it."
        )


def unescape_formula(cell: str) -> str:
    """Return a cell's text as it was before `write_csv` escaped it."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _write_rows(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows(map(_escape_formulas, chain([header], rows)))


def _escape_formulas(row: Iterable[object]) -> list[object]:
    return [
        f"'{cell}"
        if isinstance(cell, str) and cell[:1] in _FORMULA_STARTS and _FORMULA.match(cell)
        else cell
        for cell in row
    ]
