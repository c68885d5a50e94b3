"""The files below a directory that are samples. Every other image-like file is reported."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from featboost.errors import format_count, format_list
from featboost.images.companion_files import find_companion_file
from featboost.images.formats import detect_file_format
from featboost.samples.masks import find_masks
from featboost.samples.traversal import Listing, is_image, walk_directory

# These often hold images, but as often other data, so they are reported without being an error.
_UNSUPPORTED_SUFFIXES = (
    *(".npy", ".npz", ".mat", ".raw", ".zraw", ".raw.gz", ".vtk", ".vti", ".gipl", ".gipl.gz"),
    *(".mnc", ".par", ".rec", ".brik", ".mif", ".mrc", ".dm3", ".dm4", ".fits", ".ims", ".oib"),
    *(".oif", ".oir", ".zvi", ".kfb", ".sdpc", ".e2e", ".fda", ".fds", ".vol", ".jpx", ".jpf"),
    *(".jls", ".j2c", ".pcx", ".cr3", ".arw", ".orf", ".raf", ".rw2", ".dcm.gz", ".tif.gz"),
    *(".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".wmv", ".webm"),
    *(".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"),
)
MASK_HINT = "A manifest can list them."
_HEADER_SUFFIXES = (".hdr", ".hdr.gz", ".mhd", ".nhdr")
_ZARR = re.compile(r"(?i).*\.zarr")


def list_image_files(root: str) -> tuple[list[Listing], tuple[str, ...]]:
    """Return the listings of the samples below `root`, and notes that count the excluded files."""
    listings, unsupported_paths = list_supported_files(root)
    mask_paths = find_masks(root, listings)
    notes = []
    if mask_paths:
        listings = _remove_paths(listings, set(mask_paths))
        notes.append(
            f"Excluded {format_count(len(mask_paths), 'mask')}: {format_list(mask_paths, 3)}. "
            f"{MASK_HINT}"
        )
    if unsupported_paths:
        notes.append(
            f"Skipped {format_count(len(unsupported_paths), 'file')} in unsupported formats: "
            f"{format_list(unsupported_paths, 3)}. Convert or unpack any that contain images."
        )
    return listings, tuple(notes)


def list_supported_files(root: str) -> tuple[list[Listing], list[str]]:
    """Return listings with one file per image, slide or volume, and the unsupported paths."""
    listings = []
    unsupported_paths: dict[str, None] = {}
    companions = set()
    for levels, names in walk_directory(root, _is_image_like):
        if zarr_levels := [index for index, level in enumerate(levels) if _ZARR.fullmatch(level)]:
            unsupported_paths["/".join(levels[: zarr_levels[0] + 1])] = None
            continue
        directory = os.path.join(root, *levels)
        for name in names:
            if name.lower().endswith(_HEADER_SUFFIXES):
                companions.add(_find_secondary_file(os.path.join(directory, name)))
        image_names = []
        for name in names:
            if companions and os.path.normpath(os.path.join(directory, name)) in companions:
                continue
            if name.lower().endswith(_UNSUPPORTED_SUFFIXES) and not _has_signature(directory, name):
                unsupported_paths["/".join([*levels, name])] = None
            else:
                image_names.append(name)
        if image_names:
            listings.append((levels, image_names))
    return listings, list(unsupported_paths)


def _is_image_like(entry: os.DirEntry[str]) -> bool:
    is_unsupported = entry.name.lower().endswith(_UNSUPPORTED_SUFFIXES)
    return is_unsupported or f".zarr{os.sep}" in entry.path or is_image(entry)


def _has_signature(directory: str, name: str) -> bool:
    """Return whether a file has a supported format despite its extension, as DICOM often does."""
    with suppress(OSError):
        file = os.path.join(directory, name)
        return os.path.isfile(file) and detect_file_format(file) is not None
    return False


def _find_secondary_file(header_file: str) -> str | None:
    """Return the file of a two-file volume that gets no row: the .hdr of a pair, else the data."""
    companion = find_companion_file(header_file)
    if companion is None:
        return None
    is_pair = header_file.lower().endswith((".hdr", ".hdr.gz"))
    return os.path.normpath(header_file if is_pair else companion)


def _remove_paths(listings: list[Listing], paths: Collection[str]) -> list[Listing]:
    filtered = (
        (levels, [name for name in names if "/".join([*levels, name]) not in paths])
        for levels, names in listings
    )
    return [(levels, names) for levels, names in filtered if names]
