"""The worksheets of an Excel or OpenDocument workbook, as rows of text."""

import io
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from string import ascii_uppercase
from typing import TYPE_CHECKING
from xml.parsers import expat

from featboost.errors import FeatboostError
from featboost.samples.csv_files import RowReader, check_table_size

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_MAX_EMPTY_CELLS = 2_000_000
_MAX_EMPTY_CELLS_PER_VALUE = 20


# A run joins its tables before and after extraction, and a large workbook takes seconds to parse.
@lru_cache(maxsize=2)
def read_workbook(name: str, content: bytes) -> dict[str, RowReader]:
    """Return a row reader for each worksheet of the workbook `name`, whose bytes are `content`."""
    import python_calamine

    with _translate_errors(name):
        if zipfile.is_zipfile(io.BytesIO(content)):
            _check_extents(name, zipfile.ZipFile(io.BytesIO(content)))
        workbook = python_calamine.load_workbook(io.BytesIO(content))
    loaded_sheets: dict[str, list[list[object]]] = {}

    def iter_rows(sheet_name: str) -> Iterator[list[str]]:
        if sheet_name not in loaded_sheets:
            with _translate_errors(name):
                loaded_sheets[sheet_name] = _load_cells(workbook, sheet_name)
        return (list(map(_format_cell, row)) for row in loaded_sheets[sheet_name])

    return {sheet_name: partial(iter_rows, sheet_name) for sheet_name in workbook.sheet_names}


@contextmanager
def _translate_errors(name: str) -> Generator[None]:
    from python_calamine import CalamineError

    try:
        yield
    except FeatboostError:
        raise
    except (
        CalamineError,
        EOFError,
        LookupError,
        RuntimeError,
        ValueError,
        expat.ExpatError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FeatboostError(
            f"{name} cannot be opened as a workbook ({error}).\n"
            "Save it again as .xlsx, with no password and no stray cells, or as CSV."
        ) from error


def _load_cells(workbook: CalamineWorkbook, sheet_name: str) -> list[list[object]]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # OpenDocument.
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        merged_ranges = []
    rows: list[list[object]] = [list(row) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged over several rows has its value in the first of them only.
    for (top, left), (bottom, _) in merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _format_cell(cell: object) -> str:
    """Return a cell as the spreadsheet's CSV export would write it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _check_extents(name: str, archive: zipfile.ZipFile) -> None:
    """Reject a stray distant cell: calamine allocates the whole rectangle, up to 3 GB."""
    check_table_size(name, sum(member.file_size for member in archive.infolist()))
    for member_name in archive.namelist():
        is_worksheet = "worksheets/" in member_name and member_name.endswith(".xml")
        if not (is_worksheet or member_name == "content.xml"):
            continue
        extent = _Extent()
        parser = expat.ParserCreate()
        parser.StartElementHandler = extent.add_xlsx_tag if is_worksheet else extent.add_ods_tag
        parser.Parse(archive.read(member_name), True)
        max_area = max(_MAX_EMPTY_CELLS, _MAX_EMPTY_CELLS_PER_VALUE * extent.value_count)
        if extent.row_count * extent.column_count > max_area:
            raise FeatboostError(
                f"{name} has stray cells far outside its table, as far as row "
                f"{extent.row_count:,} and column {extent.column_count:,}.\n"
                "Delete them (Ctrl+End selects the last cell), or save the table as CSV."
            )


class _Extent:
    """The bounding rectangle of the cells that have a value, accumulated from XML start tags."""

    def __init__(self) -> None:
        self.row_count = self.column_count = self.value_count = 0
        self._row = self._column = 0
        self._reference = ""
        self._column_numbers: dict[str, int] = {}

    def add_xlsx_tag(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                self._reference = attributes.get("r", "A1")
            case "v" | "is":
                digits = self._reference.lstrip(ascii_uppercase)
                self._row = int(digits)
                self._column = self._parse_column(self._reference.removesuffix(digits))
                self._add_value()

    def add_ods_tag(self, tag: str, attributes: dict[str, str]) -> None:
        match tag:
            case "table:table":
                self._row = 0
            case "table:table-row":
                self._row += int(attributes.get("table:number-rows-repeated", 1))
                self._column = 0
            case "table:table-cell":
                self._column += int(attributes.get("table:number-columns-repeated", 1))
                if "office:value-type" in attributes:
                    self._add_value()

    def _parse_column(self, letters: str) -> int:
        if letters not in self._column_numbers:
            digits = (ascii_uppercase.index(letter) + 1 for letter in reversed(letters))
            self._column_numbers[letters] = sum(
                digit * 26**power for power, digit in enumerate(digits)
            )
        return self._column_numbers[letters]

    def _add_value(self) -> None:
        self.row_count = max(self.row_count, self._row)
        self.column_count = max(self.column_count, self._column)
        self.value_count += 1
