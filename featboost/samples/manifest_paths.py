"""Resolving the paths and ids of a manifest to files and directories on disk."""

import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from featboost.errors import FeatboostError, Option, format_list
from featboost.images.formats import IMAGE_SUFFIXES, strip_suffix
from featboost.samples.image_files import list_image_files, list_supported_files
from featboost.samples.normalization import normalize_id, normalize_text
from featboost.samples.table import GroupIdSource, Samples, StringArray, make_string_array

_MAX_NOTES = 3

type _DirectoryLister = Callable[[str], Mapping[str, str]]


def resolve_paths(
    root: str,
    paths: StringArray,
    typed_paths: Sequence[str],
    row_numbers: Sequence[int],
    table_name: str,
) -> tuple[list[str], list[int]]:
    """Return `paths` as they are spelled on disk, and the indices of those that are directories.

    Missing files and repeated files are reported in one error.
    """
    resolved_paths: list[str] = paths.tolist()
    missing_paths, directory_rows = [], []
    list_directory = cache(_list_directory)
    index_images = cache(_index_images_by_id)
    for row in _find_unlisted_rows(root, resolved_paths, list_directory):
        path = resolved_paths[row]
        # Outer spaces and backslashes may really be part of a name.
        if file := _find_file(root, path, list_directory) or _find_file(
            root, typed_paths[row], list_directory
        ):
            resolved_paths[row] = file
        elif _is_data_directory(os.path.join(root, path)):
            directory_rows.append(row)
        elif len(files := _find_files_by_id(root, path, index_images)) == 1:
            resolved_paths[row] = files[0]
        elif files:
            raise FeatboostError(
                f"{table_name}: '{path}' in row {row_numbers[row]} could be any of "
                f"{format_list(files)}.\nWrite the whole file name, with its extension."
            )
        else:
            missing_paths.append(f"{path} (row {row_numbers[row]})")
    messages = [describe_repeated_paths(resolved_paths, root, table_name)]
    if missing_paths:
        messages.insert(
            0,
            f"{table_name} lists {len(missing_paths):,} of {len(paths):,} files that do not exist: "
            f"{format_list(missing_paths)}.\nCorrect those rows, or set {Option('root')} to the "
            f"directory that the paths are relative to (now {root}).",
        )
    if any(messages):
        raise FeatboostError("\n".join(filter(None, messages)))
    return resolved_paths, directory_rows


def describe_repeated_paths(paths: Collection[str], root: str, table_name: str) -> str:
    """Return the error message for files that are listed more than once, or "" if none is."""
    prefix = os.path.join(root, "").replace(os.sep, "/")
    counts = Counter(path.removeprefix(prefix) for path in paths)
    repeated_paths = [path for path, count in counts.items() if count > 1]
    if not repeated_paths:
        return ""
    return (
        f"{table_name} lists these files more than once: {format_list(repeated_paths)}.\n"
        "Keep one row for each file."
    )


def expand_directories(samples: Samples, directory_rows: list[int], table_name: str) -> Samples:
    """Replace each row that names a directory by its images, which form one group."""
    if not directory_rows:
        return samples
    paths_by_row = [[path] for path in samples.paths]
    notes: list[str] = []
    for row in directory_rows:
        listings, exclusions = list_image_files(samples.get_file_path(row))
        notes += (f"{samples.paths[row]}: {note}" for note in exclusions)
        paths_by_row[row] = [
            "/".join([samples.paths[row], *levels, name])
            for levels, names in listings
            for name in names
        ]
        if not paths_by_row[row]:
            raise FeatboostError(
                f"{table_name} lists the directory {samples.paths[row]}, which holds no images.\n"
                "Correct that row."
            )
    indices = np.arange(len(samples))
    directory_ids = np.where(np.isin(indices, directory_rows), samples.paths, "")
    samples = samples.assign_ids(GroupIdSource.DIRECTORY, directory_ids)
    samples = samples.subset(np.repeat(indices, list(map(len, paths_by_row))))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [
            f"Files were also excluded in {len(notes) - _MAX_NOTES:,} more cases."
        ]
    paths = make_string_array(chain(*paths_by_row))
    return replace(samples, paths=paths, notes=(*samples.notes, *notes))


def _is_data_directory(path: str) -> bool:
    """Return whether `path` may be searched. A stray slash must not scan the whole file system."""
    absolute_path = os.path.abspath(path)
    return os.path.isdir(absolute_path) and os.path.dirname(absolute_path) != absolute_path


def _index_images_by_id(directory: str) -> Mapping[str, list[str]]:
    """Return the images below `directory`, by the `normalize_id` key of their stems."""
    paths_by_id = defaultdict(list)
    listings = list_supported_files(directory)[0] if _is_data_directory(directory) else []
    for levels, names in listings:
        for name in names:
            paths_by_id[normalize_id(strip_suffix(name))].append("/".join([*levels, name]))
    return paths_by_id


def _find_files_by_id(
    root: str, path: str, index_images: Callable[[str], Mapping[str, list[str]]]
) -> list[str]:
    """Return the files that an id names, preferring its exact spelling and its own directory."""
    directory, name = posixpath.split(path)
    if strip_suffix(name) != name:
        return []
    files = index_images(os.path.join(root, directory)).get(normalize_id(name), [])
    stems = [normalize_text(strip_suffix(posixpath.basename(file))) for file in files]
    exact_files = [f for f, stem in zip(files, stems, strict=True) if stem == normalize_text(name)]
    files = exact_files or files
    files = [file for file in files if "/" not in file] or files
    return [posixpath.join(directory, file) for file in files]


def _list_directory(directory: str) -> Mapping[str, str]:
    """Return the names in `directory` by their NFC form, since macOS may store them decomposed."""
    try:
        return {unicodedata.normalize("NFC", name): name for name in os.listdir(directory)}
    except OSError, ValueError:
        return {}


def _find_unlisted_rows(root: str, paths: list[str], list_directory: _DirectoryLister) -> list[int]:
    """Return the rows that name no listed image. One listing saves a system call for each file."""
    list_relative = cache(lambda directory: list_directory(os.path.join(root, directory)))
    name_offsets = (path.rfind("/") + 1 for path in paths)
    return [
        row
        for row, (path, offset) in enumerate(zip(paths, name_offsets, strict=True))
        if list_relative(path[:offset]).get(path[offset:]) != path[offset:]
        or not path.lower().endswith(IMAGE_SUFFIXES)
    ]


def _find_file(root: str, path: str, list_directory: _DirectoryLister) -> str | None:
    """Return `path` as it is spelled on disk, or None if there is no such file."""
    # A file system may ignore case, so a name that is not listed can still exist.
    if os.path.isfile(os.path.join(root, path)):
        return path
    prefix = ""
    for part in path.split("/"):
        names = list_directory(os.path.join(root, prefix))
        prefix += names.get(unicodedata.normalize("NFC", part), part) + "/"
    disk_path = prefix.removesuffix("/")
    return disk_path if os.path.isfile(os.path.join(root, disk_path)) else None
