"""Traversal of a directory tree, without featboost's own output."""

import os
import re
from collections.abc import Callable, Iterator

from featboost.config import RECIPE_HEADER
from featboost.errors import FeatboostError
from featboost.images.formats import IMAGE_SUFFIXES, detect_file_format
from featboost.system import has_prefix

MAX_DEPTH = 100

# DICOMDIR is an index in DICOM format, and contains no image.
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "dicomdir"}
_HEAT_MAPS = re.compile(r".+(-heat-maps(-\d+)?|\.h5\.tissue)")

# The components of a directory's relative path, and the names of its files.
Listing = tuple[list[str], list[str]]


def is_image(entry: os.DirEntry[str]) -> bool:
    """Judge by extension, else by content. An unreadable file counts, so that it is reported."""
    if entry.name.lower().endswith(IMAGE_SUFFIXES):
        return True
    if not os.path.isfile(entry):
        return not os.path.exists(entry)  # A broken symlink may have been an entire class.
    try:
        return detect_file_format(entry.path) is not None
    except OSError:
        return True


def walk_directory(
    root: str, predicate: Callable[[os.DirEntry[str]], bool] = is_image
) -> Iterator[Listing]:
    """Yield each directory that has files matching `predicate`, sorted by name."""
    pending: list[tuple[list[str], tuple[str, ...]]] = [([], ())]
    while pending:
        levels, ancestors = pending.pop()
        directory = os.path.join(root, *levels)
        if len(levels) > MAX_DEPTH:
            raise FeatboostError(
                f"{os.path.join(root, *levels[:3])}/... is deeper than the limit of {MAX_DEPTH} "
                "directories.\nMove its images up, or remove it."
            )
        real = os.path.join(os.path.realpath(directory), "")
        if any(ancestor.startswith(real) for ancestor in ancestors):
            continue  # A symlink cycle.
        files, subdirectories = _scan_directory(directory, predicate)
        if levels and _is_featboost_output(directory):
            continue
        if files:
            yield levels, sorted(files)
        for name in sorted(subdirectories, reverse=True):
            # A MIRAX slide stores its JPEG tiles in a directory of the same name.
            if not os.path.exists(os.path.join(directory, f"{name}.mrxs")):
                pending.append(([*levels, name], (*ancestors, real)))


def _scan_directory(
    directory: str, predicate: Callable[[os.DirEntry[str]], bool]
) -> tuple[list[str], list[str]]:
    files, subdirectories = [], []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    subdirectories.append(entry.name)
                elif predicate(entry):
                    files.append(entry.name)
    except OSError as error:
        raise FeatboostError(
            f"{directory} cannot be listed: {error.strerror}.\nMake it readable, or remove it."
        ) from error
    return files, subdirectories


def _is_featboost_output(directory: str) -> bool:
    """Return whether `directory` contains report figures, heat maps, previews or charts."""
    parent, name = os.path.split(directory)
    if name == "figures" and has_prefix(os.path.join(parent, "recipe.toml"), RECIPE_HEADER):
        return True
    is_benchmark = has_prefix(os.path.join(directory, "benchmark.json"), '{\n  "settings_id"')
    return is_benchmark or _HEAT_MAPS.fullmatch(name) is not None
