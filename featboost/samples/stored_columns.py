"""The table columns that a store keeps, and reading the others again from unchanged tables."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from featboost.config import PixelOptions, Recipe
from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.samples.clinical_tables import join_open_tables, join_tables
from featboost.samples.column_names import match_headers
from featboost.samples.column_request import ColumnRequest, check_names_no_columns
from featboost.samples.schema import TableSet
from featboost.samples.table import (
    MASK_COLUMN,
    GroupIdSource,
    Samples,
    StringArray,
    make_string_array,
)
from featboost.samples.table_reader import Table, compute_table_digest


def prepare_for_store(samples: Samples, recipe: Recipe, pixels: PixelOptions | None) -> Samples:
    """Return `samples` with only the columns that `recipe` names, and with the scales of `pixels`.

    Stores are shared, and the other columns of a clinical table may identify patients. `pixels` is
    None for imported features.
    """
    if not (recipe.labels.tables or samples.schema.path_column):
        check_names_no_columns(recipe.data, samples.source)
    keep_columns = recipe.data.keep_columns
    names = (*keep_columns, *recipe.labels.columns)
    samples = reload_columns(samples, names)
    absent_names = [name for name in keep_columns if find_column(samples, name) is None]
    if absent_names and recipe.labels.tables:
        # `run` joins its tables after extraction, so the store would otherwise lack their columns.
        joined = join_tables(samples, recipe.labels.tables, recipe.data, (), is_label_optional=True)
        samples = samples.assign_columns(joined.columns)
    for name in absent_names:
        get_column(samples, name, samples.source, "keep_columns")
    headers = {header for name in names for header in match_headers(name, samples.columns)}
    columns = {
        header: column
        for header, column in samples.columns.items()
        if header in headers or header == MASK_COLUMN
    }
    samples = replace(samples, columns=columns)
    has_slides = GroupIdSource.SLIDE in samples.ids
    has_slide_scale = pixels is not None and (has_slides or recipe.data.has_scale)
    return samples.update_schema(pixels=pixels, has_slide_scale=has_slide_scale)


def find_column(samples: Samples, name: str) -> StringArray | None:
    """Return the column of `samples` that `name` refers to, or None."""
    headers = match_headers(name, samples.columns)
    if len(headers) > 1:
        raise FeatboostError(
            f"More than one column matches '{name}': {format_list(map(repr, headers))}.\n"
            "Name one of them exactly."
        )
    return samples.columns[headers[0]] if headers else None


def get_column(samples: Samples, name: str, source: str, option: str | None = None) -> StringArray:
    """Return the column that `name` refers to. The error for an absent one names `option`."""
    column = find_column(samples, name)
    if column is None:
        prefix = f"{Option(option)}: " if option else ""
        hint = describe_available_columns(samples, name)
        raise FeatboostError(f"{prefix}{source} has no column '{name}'. {hint}")
    return column


def reload_columns(samples: Samples, names: Iterable[str]) -> Samples:
    """Add those of the columns `names` that `samples` lack, from tables that have not changed."""
    absent_names = tuple(name for name in names if not match_headers(name, samples.columns))
    columns: dict[str, StringArray] = {}
    for table_set in samples.schema.table_sets if absent_names else ():
        if _list_changed_tables(table_set):
            continue
        for header, column in _read_table_set(samples, table_set, absent_names).items():
            # Each table of a merged store covers some of its rows.
            columns[header] = np.where(column == "", columns.get(header, column), column)
    return samples.assign_columns(columns) if columns else samples


def list_column_names(samples: Samples) -> list[str]:
    """Return the headers of the samples' columns, and of the tables that can be read again."""
    headers = list(samples.columns)
    for table_set in samples.schema.table_sets:
        if not _list_changed_tables(table_set):
            tables = _open_tables(table_set, _make_request(table_set, ()))
            headers += [header for table in tables for header in table.headers if header]
    return headers


def describe_available_columns(samples: Samples, name: str) -> str:
    """Return the advice that follows an error about the absent column `name`."""
    table_sets = samples.schema.table_sets
    changed_paths = [path for table_set in table_sets for path in _list_changed_tables(table_set)]
    if changed_paths:
        return (
            f"It keeps only the columns that an option named, and {format_list(changed_paths)} has "
            f"changed or moved since.\nGive the table with {Option('labels')}, or make the store "
            f"again with {Option('keep_columns', name)}."
        )
    if not (headers := list_column_names(samples)):
        return f"Give it in a manifest, or in a table of {Option('labels')}."
    return suggest_name(name, headers)


def _list_changed_tables(table_set: TableSet) -> list[str]:
    return [
        path for path, digest in table_set.digests.items() if compute_table_digest(path) != digest
    ]


def _make_request(table_set: TableSet, names: Collection[str]) -> ColumnRequest:
    return ColumnRequest(
        other_columns=tuple(names),
        sheet=table_set.sheet,
        preferred_path_column=table_set.path_column,
        preferred_group_column=table_set.group_column,
    )


def _open_tables(table_set: TableSet, request: ColumnRequest) -> list[Table]:
    return [request.open_table(path, is_sheet_required=False) for path in table_set.digests]


def _read_table_set(
    samples: Samples, table_set: TableSet, names: Collection[str]
) -> dict[str, StringArray]:
    request = _make_request(table_set, names)
    tables = _open_tables(table_set, request)
    if not any(map(request.find_named_headers, tables)):
        return {}
    if samples.root != table_set.root or len(samples.schema.table_sets) > 1:
        # Merged stores can have equal relative paths under different roots.
        prefix = os.path.join(table_set.root, "")
        paths = (os.path.abspath(os.path.join(samples.root, path)) for path in samples.paths)
        relative_paths = (path.removeprefix(prefix).replace(os.sep, "/") for path in paths)
        samples = replace(samples, root=table_set.root, paths=make_string_array(relative_paths))
    joined = join_open_tables(replace(samples, columns={}), tables, request, table_set.root)
    return dict(joined.columns)
