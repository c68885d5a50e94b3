"""Find the samples whose features a store already holds."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from featboost.errors import BadImageError
from featboost.images import compute_content_hash, get_file_stamp
from featboost.samples import Samples
from featboost.samples.table import MASK_COLUMN, make_blank_array
from featboost.store import FeatureStore
from featboost.system import Progress, discard_progress

MISSING_FILE_SIZE = -1
_PROGRESS_INTERVAL = 256

# A row's file size, modification time, change time, path, and location in the file.
type _StampKey = tuple[int, int, int, str, *tuple[float, ...]]


def assign_known_hashes(
    samples: Samples, sources: Sequence[FeatureStore], progress: Progress = discard_progress
) -> Samples:
    """Return `samples` with current stamps, and with a hash only in the rows that `sources` hold.

    A file whose stamp is unchanged is not opened. Any other file of a known size is hashed, so
    that one that was renamed, moved or touched keeps its features.
    """
    hashes = make_blank_array(len(samples))
    samples = replace(samples, hashes=hashes, stamps=_read_file_stamps(samples))
    if not sources:
        return samples
    hash_by_stamp: dict[_StampKey, str] = {}
    for source in sources:
        keys = _get_stamp_keys(source.samples)
        hash_by_stamp.update(zip(keys, source.samples.hashes, strict=True))
    known_hashes = set(hash_by_stamp.values())
    known_sizes = {key[0] for key in hash_by_stamp}
    for row, key in enumerate(_get_stamp_keys(samples)):
        content_hash = hash_by_stamp.get(key, "")
        if not content_hash and key[0] in known_sizes:
            if not row % _PROGRESS_INTERVAL:
                progress("Looking for changes", row, len(samples))
            with suppress(BadImageError):  # Embedding reports all unreadable files together.
                content_hash = compute_content_hash(samples.get_file_path(row), key[4:])
        if content_hash in known_hashes:
            hashes[row] = content_hash
    return samples


def _get_stamp_keys(samples: Samples) -> list[_StampKey]:
    columns = samples.stamps.tolist(), samples.paths.tolist(), samples.get_locations()
    return [(*stamp, path, *location) for stamp, path, location in zip(*columns, strict=True)]


def _read_file_stamps(samples: Samples) -> NDArray[np.int64]:
    paths = samples.paths.tolist()
    stamps = {path: _read_stamp(os.path.join(samples.root, path)) for path in set(paths)}
    result = np.array([stamps[path] for path in paths], np.int64)
    # A mask is part of an image's content, so its change times count too.
    for row in np.flatnonzero(~samples.is_tile) if MASK_COLUMN in samples.columns else ():
        for mask in samples.columns[MASK_COLUMN][row].splitlines():
            result[row, 1:] = np.maximum(result[row, 1:], _read_stamp(mask)[1:])
    return result


def _read_stamp(path: str) -> tuple[int, int, int]:
    try:
        return get_file_stamp(path)
    except OSError:
        return MISSING_FILE_SIZE, 0, 0
