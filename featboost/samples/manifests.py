"""Samples from a manifest: a table with a row for each file."""

import os
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from featboost.config import DataOptions
from featboost.errors import FeatboostError, format_list
from featboost.samples.column_request import ColumnRequest, coalesce_columns, make_table_set
from featboost.samples.manifest_paths import expand_directories, resolve_paths
from featboost.samples.normalization import (
    fill_training_split,
    is_duplicate_group,
    normalize_column,
    normalize_key,
    normalize_text,
    parse_group_ids,
    parse_labels,
    parse_split,
)
from featboost.samples.schema import StudySchema
from featboost.samples.table import GroupIdSource, Samples, make_string_array
from featboost.samples.table_reader import Table

if TYPE_CHECKING:
    from pandas import DataFrame


def read_manifest(
    source: str | DataFrame,
    options: DataOptions,
    *,
    needs_labels: bool = True,
    columns: Collection[str] | None = None,
    training_schema: StudySchema | None = None,
) -> Samples:
    """Return the files that a manifest lists, in its order. Each must exist.

    Parameters
    ----------
    source : str or DataFrame
        The absolute path of a CSV, TSV or workbook file, or a DataFrame.
    options : DataOptions
    needs_labels : bool
        If false, another table may hold the label column and the group column.
    columns : collection of str, optional
        The other columns to read, where the manifest has them. The default is all.
    training_schema : StudySchema, optional
        A model's schema, whose column names take precedence over the standard ones.

    Returns
    -------
    Samples
    """
    request = ColumnRequest.from_options(
        options, None if columns is None else (*columns, "mpp"), training_schema
    )
    table = request.open_table(source, is_sheet_required=needs_labels)
    if needs_labels and request.is_label_named and not request.find_label_headers(table):
        raise table.make_missing_column_error("label_column", str(request.label_column))
    if needs_labels and request.group_column and not request.list_group_headers(table):
        raise table.make_missing_column_error("group_column", request.group_column)
    default_root = os.path.dirname(source) if isinstance(source, str) else os.getcwd()
    root = os.path.abspath(os.path.expanduser(options.root or default_root))
    samples, typed_paths, row_numbers = parse_manifest(table, request, root)
    paths, directory_rows = resolve_paths(root, samples.paths, typed_paths, row_numbers, table.name)
    samples = replace(samples, paths=make_string_array(paths))
    samples = expand_directories(samples, directory_rows, table.name)
    if table.digest:
        samples = samples.update_schema(table_sets=(make_table_set([table], root, samples.schema),))
    return samples


def parse_manifest(
    table: Table, request: ColumnRequest, root: str
) -> tuple[Samples, list[str], list[int]]:
    """Return the samples, the paths as typed and the row numbers. No file is accessed."""
    path_header = request.find_path_header(table)
    if path_header is None:
        raise table.make_missing_column_error("path_column", request.path_column or "path")
    label_headers = request.find_label_headers(table)
    group_header, *other_id_headers = request.list_group_headers(table) or (None,)
    # A column called "group" may hold sites or study arms, which do not keep a patient together.
    patient_header = None
    if group_header and normalize_key(group_header) == "group" and other_id_headers:
        patient_header = other_id_headers[0]
    split_header = table.find_header("split")
    role_headers = list(
        filter(None, [path_header, group_header, patient_header, split_header, *label_headers])
    )
    other_headers = request.find_named_headers(table)
    other_headers += request.list_unnamed_headers(table, set(role_headers) - {patient_header})
    row_numbers, columns = table.read_columns([*role_headers, *other_headers])

    typed_paths = columns[path_header]
    if empty_rows := [
        n for n, path in zip(row_numbers, typed_paths, strict=True) if not path.strip()
    ]:
        raise FeatboostError(
            f"{table.name} has no {path_header} in row {format_list(empty_rows)}.\n"
            "Fill it in, or delete the row."
        )
    blanks = [""] * len(row_numbers)
    labels = coalesce_columns(columns, label_headers) if label_headers else blanks
    samples = Samples.from_paths(
        root,
        (posixpath.normpath(path.strip().replace("\\", "/")) for path in typed_paths),
        labels=parse_labels(labels, table.name),
        splits=parse_splits(columns[split_header], row_numbers, table.name)
        if split_header
        else blanks,
    )
    has_labels = bool(samples.classes)
    schema = StudySchema(
        label_source="column" if has_labels else "none",
        label_column="|".join(label_headers) if has_labels else None,
        path_column=path_header,
        group_column=group_header,
        sheet=table.sheet,
    )
    other_columns = {
        header: make_string_array(map(normalize_text, columns[header])) for header in other_headers
    }
    samples = replace(samples, columns=other_columns, schema=schema)
    if group_header:
        samples = assign_group_column(samples, columns[group_header], GroupIdSource.MANIFEST)
    if patient_header:
        patient_ids = parse_group_ids(columns[patient_header])
        samples = samples.assign_ids(GroupIdSource.PATIENT_COLUMN, patient_ids)
    return samples, typed_paths, row_numbers


def assign_group_column(samples: Samples, cells: Sequence[str], source: GroupIdSource) -> Samples:
    """Assign a table's group ids to `source`, except those that name sets of near-duplicates."""
    group_ids = parse_group_ids(cells)
    duplicate_ids = set(filter(is_duplicate_group, set(group_ids)))
    samples = samples.assign_ids(source, ("" if i in duplicate_ids else i for i in group_ids))
    if not duplicate_ids:
        return samples
    return samples.assign_ids(
        GroupIdSource.NEAR_DUPLICATES, (i if i in duplicate_ids else "" for i in group_ids)
    )


def parse_splits(cells: Sequence[str], row_numbers: Sequence[int], table_name: str) -> list[str]:
    """Return "train", "valid", "test" or "" for each cell of a split column."""
    values = normalize_column(cells)
    splits = {cell: parse_split(cell) or "" for cell in dict.fromkeys(cells)}
    if invalid_cells := [cell for cell, split in splits.items() if values[cell] and not split]:
        locations = [
            f"'{cell}' (row {row_numbers[cells.index(cell)]})" for cell in invalid_cells[:10]
        ]
        raise FeatboostError(
            f"{table_name} has unknown splits: {format_list(locations)}.\n"
            "Use train, valid or test, or rename the split column to ignore it."
        )
    return fill_training_split([splits[cell] for cell in cells])
