"""Which columns of a table a command needs, and in which roles."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from featboost.config import DataOptions
from featboost.errors import FeatboostError, Option
from featboost.samples.column_names import (
    FILE_HEADERS,
    PATIENT_HEADERS,
    match_header_patterns,
    split_label_column,
)
from featboost.samples.normalization import normalize_key
from featboost.samples.number_parsing import is_missing_number
from featboost.samples.schema import StudySchema, TableSet
from featboost.samples.table_reader import Table, open_table

if TYPE_CHECKING:
    from pandas import DataFrame

DEFAULT_LABEL_COLUMN = "label"
# The limit applies only to columns that no option names.
MAX_UNNAMED_COLUMNS = 200

_DEFAULTS = DataOptions()


@dataclass(frozen=True)
class ColumnRequest:
    """The column names that options give, and those that a model's or a store's schema prefers.

    `path_column` and `group_column` are None unless an option names them. With a `label_column` of
    None, no labels are read. `include_unnamed` adds every other column whose header is unique.
    """

    path_column: str | None = None
    group_column: str | None = None
    label_column: str | None = None
    other_columns: tuple[str, ...] = ()
    include_unnamed: bool = False
    sheet: str | None = None
    preferred_path_column: str | None = None
    preferred_group_column: str | None = None

    @classmethod
    def from_options(
        cls,
        options: DataOptions,
        columns: Collection[str] | None,
        schema: StudySchema | None = None,
    ) -> Self:
        """Request the columns of `options`, those of an earlier `schema`, and `columns` (None: all)."""
        schema = schema or StudySchema()
        is_path_named = options.path_column != _DEFAULTS.path_column
        is_group_named = options.group_column != _DEFAULTS.group_column
        return cls(
            path_column=options.path_column if is_path_named else None,
            group_column=options.group_column if is_group_named else None,
            label_column=options.label_column or DEFAULT_LABEL_COLUMN,
            other_columns=(*(columns or ()), *options.keep_columns, *schema.covariates),
            include_unnamed=columns is None,
            sheet=options.sheet,
            preferred_path_column=schema.path_column,
            preferred_group_column=schema.group_column,
        )

    @property
    def is_label_named(self) -> bool:
        return self.label_column not in (None, DEFAULT_LABEL_COLUMN)

    def open_table(self, source: str | DataFrame, is_sheet_required: bool = True) -> Table:
        """Open `source` at the worksheet and header row that have the requested columns."""
        names = [self.path_column, self.group_column, *self.other_columns]
        names += [self.preferred_path_column, self.preferred_group_column]
        if self.label_column and self.is_label_named:
            names += split_label_column(self.label_column)
        return open_table(source, list(filter(None, names)), self.sheet, is_sheet_required)

    def find_path_header(self, table: Table) -> str | None:
        """Return the header of the column of files, if `table` has one."""
        if self.path_column:
            return table.find_header(self.path_column)
        names = [self.preferred_path_column, _DEFAULTS.path_column]
        names += match_header_patterns(FILE_HEADERS, table.headers)
        return next(filter(None, map(table.find_header, filter(None, names))), None)

    def list_group_headers(self, table: Table) -> list[str]:
        """Return the headers that may hold patient ids, in order of precedence."""
        if self.group_column:
            return _find_headers(table, [self.group_column])
        names = [self.preferred_group_column, _DEFAULTS.group_column]
        return _find_headers(table, names + match_header_patterns(PATIENT_HEADERS, table.headers))

    def find_label_headers(self, table: Table) -> list[str]:
        """Return the label headers: several for "a|b", and none if `table` lacks any of them."""
        if not self.label_column:
            return []
        names = split_label_column(self.label_column, table.headers)
        headers = _find_headers(table, names)
        return headers if len(headers) == len(names) else []

    def find_named_headers(self, table: Table) -> list[str]:
        """Return the headers of the `other_columns` that `table` has."""
        return _find_headers(table, self.other_columns)

    def list_unnamed_headers(self, table: Table, used_headers: Collection[str | None]) -> list[str]:
        """Return the unique headers besides `used_headers`, if `include_unnamed` is set."""
        if not self.include_unnamed:
            return []
        counts = Counter(map(normalize_key, table.headers))
        headers = [
            header
            for header in table.headers
            if header and header not in used_headers and counts[normalize_key(header)] == 1
        ]
        return headers[:MAX_UNNAMED_COLUMNS]


def check_names_no_columns(options: DataOptions, source: str) -> None:
    """Reject a label or group column in `options`, for a `source` that comes with no table."""
    request = ColumnRequest.from_options(options, ())
    label_column = request.label_column if request.is_label_named else None
    for option, name in (("label_column", label_column), ("group_column", request.group_column)):
        if name:
            raise FeatboostError(
                f"{Option(option)}: {source} is not a table, so it has no column '{name}'.\n"
                "Give a manifest or a table of labels, or omit the option."
            )


def make_table_set(tables: Sequence[Table], root: str, schema: StudySchema) -> TableSet:
    """Return the record from which `tables` can be joined again as `schema` joined them."""
    return TableSet(
        digests={os.path.abspath(os.path.expanduser(t.name)): t.digest for t in tables},
        root=root,
        path_column=schema.path_column,
        group_column=schema.group_column,
        sheet=schema.sheet,
    )


def coalesce_columns(columns: Mapping[str, Iterable[str]], headers: Sequence[str]) -> list[str]:
    """Return each row's cell in the first of `headers` where it is not missing."""
    if len(headers) == 1:
        return list(columns[headers[0]])
    rows = zip(*(columns[header] for header in headers), strict=True)
    return [next((cell for cell in row if not is_missing_number(cell)), "") for row in rows]


def _find_headers(table: Table, names: Iterable[str | None]) -> list[str]:
    headers = map(table.find_header, filter(None, names))
    return list(dict.fromkeys(filter(None, headers)))
