"""Opening a CSV file, a workbook or a DataFrame, locating its header and reading its columns."""

import csv
import os
import re
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.samples.column_names import (
    FILE_HEADERS,
    PATIENT_HEADERS,
    match_headers,
    normalize_header,
    strip_entity_prefix,
)
from featboost.samples.csv_files import (
    RowReader,
    check_table_size,
    iter_dataframe_rows,
    read_delimited,
    unescape_formula,
)
from featboost.samples.normalization import normalize_key, normalize_text
from featboost.samples.workbooks import WORKBOOK_SUFFIXES, read_workbook

if TYPE_CHECKING:
    from pandas import DataFrame

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", *WORKBOOK_SUFFIXES)
DATAFRAME_NAME = "the DataFrame"

# Titles and comments may precede the header.
_MAX_HEADER_ROW = 50
_KEY_HEADER = re.compile("|".join(("path", "group", *FILE_HEADERS, *PATIENT_HEADERS)))


class TableContent(NamedTuple):
    """The cells of some columns by header, and each row's one-based number in the file."""

    row_numbers: list[int]
    columns: dict[str, list[str]]


@dataclass(frozen=True)
class Table:
    """A table whose header has been located. `digest` is the hash of its file, if it has one."""

    name: str
    headers: list[str]
    header_index: int
    iter_rows: RowReader
    sheet: str | None = None
    digest: str = ""

    def find_header(self, name: str) -> str | None:
        """Return the header that `name` refers to, or None. Raise if several columns match."""
        matches = match_headers(name, self.headers)
        if len(matches) > 1:
            raise FeatboostError(
                f"{self.name} has more than one '{name}' column: {format_list(map(repr, matches))}.\n"
                "Keep only one, or give them distinct headers."
            )
        return matches[0] if matches else None

    def make_missing_column_error(self, option: str, name: str) -> FeatboostError:
        """Return the error for the absent column `name`, which `option` selects."""
        headers = [header for header in self.headers if header]
        header_list = format_list((repr(header[:60]) for header in headers), 30)
        return FeatboostError(
            f"{self.name} has no '{name}' column, only {header_list}.\n"
            f"Add it to the header, or name the column to use with {Option(option)}."
        )

    def read_columns(self, headers: Iterable[str]) -> TableContent:
        """Return the columns with these `headers`, without empty rows or repeated headers."""
        indices = {header: self.headers.index(header) for header in headers}
        content = TableContent([], {header: [] for header in indices})
        targets = [(index, content.columns[header]) for header, index in indices.items()]
        width = len(self.headers)
        with _translate_errors(self.name):
            rows = islice(enumerate(self.iter_rows(), start=1), self.header_index, None)
            _, header_row = next(rows)
            for row_number, row in rows:
                if not "".join(row).strip() or row == header_row:
                    continue
                if len(row) != width:
                    self._check_row_width(row, row_number)
                    row += [""] * (width - len(row))
                content.row_numbers.append(row_number)
                for index, cells in targets:
                    cells.append(unescape_formula(row[index]))
        if not content.row_numbers:
            raise FeatboostError(
                f"{self.name} has a header but no rows.\nAdd a row for each file or patient."
            )
        return content

    def _check_row_width(self, row: list[str], row_number: int) -> None:
        if _count_values(row[len(self.headers) :]):
            raise FeatboostError(
                f"{self.name} has {len(row)} cells in row {row_number}, but {len(self.headers)} in "
                "its header.\nPut quotes around any value that contains the delimiter."
            )


class _HeaderCandidate(NamedTuple):
    """A row that may be the header. `score` counts the key and expected columns that it names."""

    score: int
    value_count: int
    row_index: int
    headers: list[str]


def open_table(
    source: str | DataFrame,
    expected_columns: Collection[str] = (),
    sheet: str | None = None,
    is_sheet_required: bool = True,
) -> Table:
    """Open a table, and locate its delimiter or worksheet and its header.

    Parameters
    ----------
    source : str or DataFrame
        The path of a delimited UTF-8 file or of a workbook, or a DataFrame.
    expected_columns : collection of str
        The column names that options give. They identify the header row and the worksheet.
    sheet : str, optional
        The worksheet of a workbook.
    is_sheet_required : bool
        If false, `sheet` may be meant for another table, so a lone worksheet is used anyway.

    Returns
    -------
    Table
    """
    if not isinstance(source, str):
        iter_rows = partial(iter_dataframe_rows, source)
        return Table(DATAFRAME_NAME, _parse_header(next(iter_rows())), 0, iter_rows)
    is_workbook = source.lower().endswith(WORKBOOK_SUFFIXES)
    expected_keys = set(map(strip_entity_prefix, expected_columns))
    with _translate_errors(source):
        content = _read_bytes(source)
        if is_workbook:
            readers = _select_sheet(
                source, read_workbook(source, content), sheet, is_sheet_required
            )
        else:
            readers = read_delimited(source, content)
            expected_keys |= {"label", "split"}
        candidates = {key: _find_header(reader, expected_keys) for key, reader in readers.items()}
    best_key = max(candidates, key=lambda key: candidates[key][:2], default=None)
    if best_key is None or not candidates[best_key].value_count:
        raise FeatboostError(
            f"{source} is empty.\nIt needs a header, and a row for each file or patient."
        )
    best = candidates[best_key]
    if is_workbook:
        _check_unique_sheet(source, candidates, best)
    sheet_name = best_key if is_workbook and (sheet or len(readers) > 1) else None
    digest = xxhash.xxh3_128_hexdigest(content)
    return Table(source, best.headers, best.row_index, readers[best_key], sheet_name, digest)


def compute_table_digest(path: str) -> str | None:
    """Return the `Table.digest` of the file at `path`, or None if it cannot be read."""
    with suppress(OSError, FeatboostError):
        return xxhash.xxh3_128_hexdigest(_read_bytes(path))
    return None


def _read_bytes(path: str) -> bytes:
    file = Path(os.path.expanduser(path))
    check_table_size(path, file.stat().st_size)
    return file.read_bytes()


@contextmanager
def _translate_errors(name: str) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise FeatboostError(f"{name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FeatboostError(
            f"{name} is not UTF-8 text.\nSave it as 'CSV UTF-8', or as an .xlsx workbook."
        ) from error
    except csv.Error as error:
        raise FeatboostError(
            f"{name} is not a well-formed table: {error}.\n"
            "Look for a quote that is never closed, or for text after a closing quote."
        ) from error


def _select_sheet(
    name: str, readers: dict[str, RowReader], sheet: str | None, is_required: bool
) -> dict[str, RowReader]:
    if sheet is None:
        return readers
    for sheet_name, reader in readers.items():
        if normalize_key(sheet_name) == normalize_key(sheet):
            return {sheet_name: reader}
    if len(readers) == 1 and not is_required:
        return readers
    raise FeatboostError(
        f"{Option('sheet', sheet)}: {name} has no such worksheet. {suggest_name(sheet, readers)}"
    )


def _check_unique_sheet(
    name: str, candidates: Mapping[str, _HeaderCandidate], best: _HeaderCandidate
) -> None:
    sheets = [
        sheet
        for sheet, candidate in candidates.items()
        if candidate.score == best.score and candidate.value_count
    ]
    if len(sheets) > 1:
        raise FeatboostError(
            f"{name} has a matching table on several sheets: {format_list(sheets)}.\n"
            f"Name the worksheet to use with {Option('sheet')}."
        )


def _find_header(iter_rows: RowReader, expected_keys: set[str]) -> _HeaderCandidate:
    """Return the first of the rows that name the most known columns."""
    rows: list[list[str]] = []
    # Quotes look malformed under the wrong delimiter. Under the right one, the error recurs later.
    with suppress(csv.Error):
        rows.extend(islice(iter_rows(), _MAX_HEADER_ROW))
    candidates = [_score_row(row, index, expected_keys) for index, row in enumerate(rows or [[]])]
    best_score = max(candidate.score for candidate in candidates)
    candidates = [candidate for candidate in candidates if candidate.score == best_score]
    if uncommented := [c for c in candidates if c.headers and rows[c.row_index][0][:1] != "#"]:
        candidates = uncommented
    # A title has fewer cells than the header. The header lacks one if the table has an index.
    max_count = max(candidate.value_count for candidate in candidates)
    min_count = max(max_count - 1, min(max_count, 2))
    return next(candidate for candidate in candidates if candidate.value_count >= min_count)


def _score_row(row: list[str], row_index: int, expected_keys: set[str]) -> _HeaderCandidate:
    headers = _parse_header(row)
    matched_keys = expected_keys.intersection(map(strip_entity_prefix, set(headers)))
    has_key = any(_KEY_HEADER.fullmatch(normalize_header(header)) for header in set(headers))
    # The key counts double: a row of display names may match an expected name, but has no key.
    score = len(matched_keys) + 2 * has_key
    return _HeaderCandidate(score, _count_values(row), row_index, headers)


def _parse_header(row: list[str]) -> list[str]:
    headers = [normalize_text(unescape_formula(cell)) for cell in row]
    if headers:
        # NumPy and awk scripts write the header as a comment.
        headers[0] = headers[0].removeprefix("#").strip() or headers[0]
    return headers


def _count_values(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())
