"""Joining a table of files, a table of patients, or both, to the samples."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from featboost.config import DataOptions
from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.samples.column_names import (
    PATIENT_KEY_HEADERS,
    is_same_column,
    match_header_patterns,
    match_headers,
    split_label_column,
)
from featboost.samples.column_request import ColumnRequest, make_table_set
from featboost.samples.manifest_join import join_manifest
from featboost.samples.normalization import normalize_key, normalize_label
from featboost.samples.patient_join import join_patient_table
from featboost.samples.table import Samples, StringArray
from featboost.samples.table_reader import Table


def join_tables(
    samples: Samples,
    paths: Sequence[str],
    options: DataOptions,
    used_columns: Sequence[str] | None,
    *,
    is_label_optional: bool = False,
) -> Samples:
    """Join a table of files, a table of patients, or both in either order.

    Parameters
    ----------
    samples : Samples
    paths : sequence of str
        The paths of the tables.
    options : DataOptions
    used_columns : sequence of str or None
        The other columns to read. With None, all are read, and no labels are required.
    is_label_optional : bool
        If true, the caller checks that the label column was found.

    Returns
    -------
    Samples
        With the tables' labels, splits, ids and columns, and with their roles in `schema`.
    """
    if not paths:
        return samples
    request = ColumnRequest.from_options(
        options, used_columns, samples.training_schema or samples.schema
    )
    tables = [request.open_table(path, len(paths) == 1) for path in dict.fromkeys(paths)]
    joined = join_open_tables(samples, tables, request, options.root)
    if used_columns is not None and not is_label_optional:
        _check_has_labels(joined, tables, request)
    has_group_column = any(map(request.list_group_headers, tables))
    if request.group_column and not has_group_column and not _has_group_column(samples, request):
        raise tables[0].make_missing_column_error("group_column", request.group_column)
    sheet = next(filter(None, (table.sheet for table in tables)), None)
    joined = joined.update_schema(sheet=sheet or samples.schema.sheet)
    table_set = make_table_set(tables, samples.root, joined.schema)
    return joined.update_schema(table_sets=(*samples.schema.table_sets, table_set))


def join_open_tables(
    samples: Samples, tables: Sequence[Table], request: ColumnRequest, root: str | None
) -> Samples:
    """Join `tables`. The paths of a table of files are relative to `root`, or to the table."""
    file_tables = [table for table in tables if request.find_path_header(table)]
    patient_tables = [table for table in tables if table not in file_tables]
    if len(file_tables) > 1 or len(patient_tables) > 1:
        raise FeatboostError(
            f"Of {format_list(table.name for table in tables)}, {len(file_tables)} have a "
            f"'{request.path_column or 'path'}' column.\nGive one table of files and one table of "
            f"patients, and name the column of files with {Option('path_column')}."
        )
    if not file_tables:
        key_headers = _list_key_headers(patient_tables[0], request)
        if request.path_column or not key_headers:
            raise patient_tables[0].make_missing_column_error(
                *_get_missing_key(request, patient_tables[0])
            )
        return join_patient_table(samples, patient_tables[0], key_headers, request)
    (file_table,) = file_tables
    root = os.path.abspath(os.path.expanduser(root or os.path.dirname(file_table.name)))
    if not patient_tables:
        return join_manifest(samples, file_table, request, root)
    (patient_table,) = patient_tables
    file_key, key_headers = _find_join_headers(file_table, patient_table, request)
    samples = join_manifest(samples, file_table, replace(request, group_column=file_key), root)
    joined = join_patient_table(samples, patient_table, key_headers, request)
    _check_tables_agree(samples, joined, file_table, patient_table, request)
    return joined


def _get_missing_key(request: ColumnRequest, table: Table) -> tuple[str, str]:
    """Return the option and the column name that a table without any key lacks."""
    if request.group_column and not request.path_column and not request.list_group_headers(table):
        return "group_column", request.group_column
    return "path_column", request.path_column or "path"


def _list_key_headers(table: Table, request: ColumnRequest) -> list[str]:
    headers = request.list_group_headers(table)
    if not request.group_column:
        headers += match_header_patterns(PATIENT_KEY_HEADERS, table.headers)
    return list(dict.fromkeys(headers))


def _find_join_headers(
    file_table: Table, patient_table: Table, request: ColumnRequest
) -> tuple[str | None, list[str]]:
    """Return the patient column of `file_table`, and the candidate keys of `patient_table`."""
    key_headers = _list_key_headers(patient_table, request)
    for header in request.list_group_headers(patient_table):
        if file_key := file_table.find_header(header):
            return file_key, key_headers
    default_request = replace(request, group_column=None)
    key_headers = key_headers or _list_key_headers(patient_table, default_request)
    file_keys = request.list_group_headers(file_table) or default_request.list_group_headers(
        file_table
    )
    if file_keys and key_headers:
        return file_keys[0], key_headers
    role_headers = {"", "split", *map(normalize_key, request.find_label_headers(patient_table))}
    shared_headers = [
        header
        for header in patient_table.headers
        if normalize_key(header) not in role_headers and match_headers(header, file_table.headers)
    ]
    if len(shared_headers) == 1:
        return shared_headers[0], shared_headers
    if key_headers and not shared_headers:
        return None, key_headers  # The ids are in the files' paths or headers.
    raise FeatboostError(
        f"{file_table.name} and {patient_table.name} share "
        f"{format_list(sorted(shared_headers)) or 'no column'}, so their join column is unclear.\n"
        f"Give the patient id the same header in both, and name it with {Option('group_column')}."
    )


def _check_tables_agree(
    samples: Samples,
    joined: Samples,
    file_table: Table,
    patient_table: Table,
    request: ColumnRequest,
) -> None:
    """Reject a used column whose values differ between the two tables."""
    column_pairs: dict[str, tuple[StringArray, StringArray]] = {}
    if request.find_label_headers(file_table):
        column_pairs[str(request.label_column)] = samples.labels, joined.labels
    if file_table.find_header("split"):
        column_pairs["split"] = samples.splits, joined.splits
    for name in request.other_columns:
        file_header, patient_header = file_table.find_header(name), patient_table.find_header(name)
        if file_header and patient_header:
            column_pairs[name] = samples.columns[file_header], joined.columns[patient_header]
    for name, columns in column_pairs.items():
        for path, file_cell, patient_cell in zip(samples.paths, *columns, strict=True):
            keys = {normalize_key(normalize_label(cell)) for cell in (file_cell, patient_cell)}
            if len(keys - {""}) > 1:
                raise FeatboostError(
                    f"For {path}, {file_table.name} has the {name} '{file_cell}' and "
                    f"{patient_table.name} has '{patient_cell}'.\n"
                    "Correct one of them, or keep that column in one table only."
                )


def _has_group_column(samples: Samples, request: ColumnRequest) -> bool:
    """Return whether the samples' own manifest has supplied the requested group column."""
    return is_same_column(str(request.group_column), samples.schema.group_column)


def _check_has_labels(samples: Samples, tables: Collection[Table], request: ColumnRequest) -> None:
    """Reject tables without labels, unless they are given for other columns, ids or splits."""
    label_column = str(request.label_column)
    if any(map(request.find_label_headers, tables)) and samples.schema.label_column:
        return
    unused_headers = []
    for table in tables:
        used_headers = {"", request.find_path_header(table), table.find_header("split")}
        used_headers |= {*_list_key_headers(table, request), *request.find_named_headers(table)}
        # An empty label column, as in the export of an unlabelled store, is not a misnamed one.
        used_headers.update(request.find_label_headers(table))
        unused_headers += [header for header in table.headers if header not in used_headers]
    if request.is_label_named:
        if is_same_column(label_column, samples.schema.label_column) or all(
            match_headers(name, samples.columns) for name in split_label_column(label_column)
        ):
            return
    elif not unused_headers or any(map(request.find_named_headers, tables)):
        return
    hint = suggest_name(label_column, unused_headers) if request.is_label_named else ""
    if not hint.startswith("Did"):
        hint = f"Its other columns are {format_list(map(repr, unused_headers), 30) or 'none'}."
    raise FeatboostError(
        f"{' with '.join(table.name for table in tables)} has no labels in a column "
        f"'{label_column}'. {hint}\nName the label column with {Option('label_column')}. To take "
        "only groups or splits from a table, give one with no other columns."
    )
