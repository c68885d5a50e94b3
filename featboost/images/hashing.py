"""The content hash of a row: the key under which its features are cached."""

import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featboost.images.arrays import SERIES_FILE, WHOLE
from featboost.images.companion_files import find_companion_file
from featboost.images.formats import get_file_stamp, translate_read_errors

# A row's coords, followed by a tile's microns per pixel if the user gave that, or by the paths of
# an image's masks.
Location = Sequence[Any]

_hash_lock = threading.Lock()


def compute_content_hash(file: str, location: Location | None = None) -> str:
    """Return the hash that `read_pixels` returns, without decoding `file`.

    The hash of a tile or a frame covers its file and its `location`.
    """
    with translate_read_errors(file):
        if location is None or location[1] == WHOLE:
            return add_mask_hashes(_hash_file(file), location[2:] if location else ())
        if location[1] == SERIES_FILE:
            return derive_slice_hash(_hash_file(file))
        # One thread reads a new file, and the others wait for its result.
        with _hash_lock:
            file_hash = _hash_file_cached(file, get_file_stamp(file))
        parts = file_hash, int(location[0]), int(location[1]), *location[2:]
        return hash_bytes(" ".join(map(str, parts)).encode())


def hash_bytes(data: bytes) -> str:
    import xxhash

    return xxhash.xxh3_128_hexdigest(data)


def add_mask_hashes(file_hash: str, mask_files: Sequence[str]) -> str:
    """Return the hash of an image together with its masks."""
    if not mask_files:
        return file_hash
    return hash_bytes(" ".join([file_hash, *map(_hash_file, mask_files)]).encode())


def derive_slice_hash(file_hash: str) -> str:
    """Return a distinct hash for a file in a series, whose pixels differ from the file's alone."""
    return file_hash[::-1]


@functools.lru_cache(maxsize=256)
def _hash_file_cached(file: str, stamp: object) -> str:
    return _hash_file(file)


def _hash_file(file: str) -> str:
    import xxhash

    parts = [Path(file)]
    if parts[0].suffix.lower() == ".mrxs":
        # A MIRAX slide stores its pixels in a directory of the same name.
        parts += sorted(parts[0].with_suffix("").glob("*.dat"))
    elif companion := find_companion_file(os.fspath(file)):
        # Sorted, so that either file of a pair gives the same hash.
        parts = sorted([*parts, Path(companion)], key=lambda part: part.suffixes)
    digest = xxhash.xxh3_128()
    for part in parts:
        with open(part, "rb", buffering=0) as stream:
            while block := stream.read(2**18):
                digest.update(block)
    return digest.hexdigest()
