"""Joining a table of files to samples that already exist, such as the rows of a store."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.images.formats import strip_suffix
from featboost.samples.column_request import ColumnRequest
from featboost.samples.filename_ids import MIN_DISTINCT_IDS
from featboost.samples.manifest_paths import describe_repeated_paths
from featboost.samples.manifests import parse_manifest
from featboost.samples.normalization import normalize_id, normalize_text
from featboost.samples.table import GroupIdSource, IndexArray, Samples, StringArray
from featboost.samples.table_reader import Table

UNMATCHED = -1

FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy", ".npz")


def join_manifest(samples: Samples, table: Table, request: ColumnRequest, root: str) -> Samples:
    """Replace the labels and splits of `samples` by those of `table`, and add its ids and columns.

    The table's paths are relative to `root`. Samples that it does not list lose their label.
    """
    manifest, _, _ = parse_manifest(table, request, root)
    if message := describe_repeated_paths(manifest.paths.tolist(), root, table.name):
        raise FeatboostError(message)
    rows = _match_paths(samples, manifest, table.name)
    if GroupIdSource.VOLUME in samples.ids and (rows == UNMATCHED).any():
        volume_rows = _match_paths(replace(samples, paths=samples.names), manifest, table.name)
        rows = np.where(rows == UNMATCHED, volume_rows, rows)
    if (rows == UNMATCHED).all():
        raise FeatboostError(
            f"{table.name} names none of the images: it has {manifest.paths[0]} where they have "
            f"{samples.paths[0]}.\nCheck {Option('path_column')}."
        )

    if manifest.classes:
        if _is_id_level(samples.classes, len(manifest.classes)) and not samples.schema.label_column:
            samples = samples.assign_ids(GroupIdSource.DIRECTORY, samples.labels)
        samples = replace(samples, labels=gather_cells(manifest.labels, rows))
        samples = samples.update_schema(
            label_source="column", label_column=manifest.schema.label_column
        )
    else:
        samples = replace(samples, labels=np.where(rows == UNMATCHED, "", samples.labels))
    if manifest.splits.any():
        samples = replace(samples, splits=gather_cells(manifest.splits, rows))
    for source, ids in manifest.ids.items():
        joined_source = GroupIdSource.LABELS if source is GroupIdSource.MANIFEST else source
        samples = samples.assign_ids(joined_source, gather_cells(ids, rows))
    if len(unused_paths := np.delete(manifest.paths, rows[rows != UNMATCHED])):
        samples = samples.add_note(
            f"With no image: {format_count(len(unused_paths), 'row')} of {table.name}, "
            f"{format_list(unused_paths, 3)}."
        )
    samples = samples.update_schema(
        path_column=manifest.schema.path_column,
        group_column=manifest.schema.group_column or samples.schema.group_column,
    )
    return samples.assign_columns(
        {header: gather_cells(column, rows) for header, column in manifest.columns.items()}
    )


def gather_cells(column: StringArray, rows: IndexArray) -> StringArray:
    """Return `column[rows]`, with "" where a row is `UNMATCHED`."""
    return np.where(rows == UNMATCHED, "", column[rows])


def _is_id_level(directory_names: Collection[str], class_count: int) -> bool:
    """Return whether top-level directories, so far read as classes, are patients or slides."""
    has_many_names = len(directory_names) >= max(MIN_DISTINCT_IDS, 3 * class_count)
    return has_many_names and all(any(map(str.isdigit, name)) for name in directory_names)


def _match_paths(samples: Samples, manifest: Samples, table_name: str) -> IndexArray:
    """Return the manifest row of each sample's file, or `UNMATCHED`.

    A manifest may have been written on another machine or for a parent directory. Failing an exact
    match, a row matches by its path's suffix, then as a directory, then as a normalized id.
    """
    paths = list(map(normalize_text, samples.paths))
    names = list(map(normalize_text, manifest.paths))
    root, manifest_root = normalize_text(samples.root), normalize_text(manifest.root)
    rows_by_name = {name: row for row, name in enumerate(names)}
    rows_by_name |= {
        os.path.normpath(os.path.join(manifest_root, name)): row for row, name in enumerate(names)
    }

    def find_row(path: str) -> int:
        absolute_path = os.path.normpath(os.path.join(root, path))
        return rows_by_name.get(absolute_path, rows_by_name.get(path, UNMATCHED))

    rows_by_path = {path: find_row(path) for path in dict.fromkeys(paths)}
    if UNMATCHED in rows_by_path.values():
        _match_suffixes(rows_by_path, names, table_name)
        for path in [path for path, row in rows_by_path.items() if row == UNMATCHED]:
            parent_rows = (row for row in map(find_row, _iter_parents(path)) if row != UNMATCHED)
            rows_by_path[path] = next(parent_rows, UNMATCHED)
    if UNMATCHED in rows_by_path.values():
        _match_ids(rows_by_path, names, table_name)
    return np.array([rows_by_path[path] for path in paths])


def _match_suffixes(rows_by_path: dict[str, int], names: list[str], table_name: str) -> None:
    paths_by_suffix, feature_files_by_suffix = defaultdict(list), defaultdict(list)
    for path in rows_by_path:
        stem_suffixes = set(_iter_path_suffixes(strip_suffix(path)))
        for suffix in stem_suffixes.union(_iter_path_suffixes(path)):
            paths_by_suffix[suffix].append(path)
        # A table may name the slide, or another tool's feature file of it.
        for suffix in stem_suffixes if path.lower().endswith(FEATURE_SUFFIXES) else ():
            feature_files_by_suffix[suffix].append(path)
    for row in _list_unused_rows(rows_by_path, names):
        name = names[row]
        paths = (
            [suffix for suffix in _iter_path_suffixes(name) if suffix in rows_by_path][:1]
            or paths_by_suffix.get(name)
            or feature_files_by_suffix.get(strip_suffix(name), [])
        )
        _assign_row(rows_by_path, paths, row, f"{table_name}: '{name}'")


def _match_ids(rows_by_path: dict[str, int], names: list[str], table_name: str) -> None:
    paths_by_id = defaultdict(list)
    for path in rows_by_path:
        paths_by_id[normalize_id(strip_suffix(posixpath.basename(path)))].append(path)
    for row in _list_unused_rows(rows_by_path, names):
        paths = paths_by_id.get(normalize_id(names[row]), [])
        _assign_row(rows_by_path, paths, row, f"{table_name}: '{names[row]}'")


def _list_unused_rows(rows_by_path: dict[str, int], names: list[str]) -> list[int]:
    return sorted(set(range(len(names))) - set(rows_by_path.values()))


def _assign_row(rows_by_path: dict[str, int], paths: list[str], row: int, description: str) -> None:
    if len(paths) > 1 or (paths and rows_by_path[paths[0]] != UNMATCHED):
        raise FeatboostError(
            f"{description} does not name one image unambiguously: it matches "
            f"{format_list(paths, 3)}.\nWrite each path once, with its directories and extension."
        )
    rows_by_path |= dict.fromkeys(paths, row)


def _iter_parents(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)).strip("/"):
        yield path


def _iter_path_suffixes(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
