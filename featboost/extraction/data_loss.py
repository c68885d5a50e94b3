"""Reject an update that would remove rows from a store by accident."""

import os

import numpy as np

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.extraction.change_detection import MISSING_FILE_SIZE
from featboost.samples import Samples
from featboost.samples.table import IndexArray
from featboost.store import FeatureStore
from featboost.store.hdf5 import UNSHARDED

# Up to these limits, missing files are taken to have been deleted on purpose.
_MAX_MISSING_FRACTION = 0.1
_MAX_MISSING_FILES = 100
_ALWAYS_ALLOWED_ROWS = 3

NEW_OUTPUT_HINT = f"Choose another {Option('output')}, or delete it to start again."


def check_same_shard(store: FeatureStore, shard: tuple[int, int]) -> None:
    """Raise FeatboostError unless `store` holds the part `shard` of its data set."""
    if store.shard != shard:
        index, count = store.shard
        content = "a complete data set" if store.shard == UNSHARDED else f"shard {index}/{count}"
        raise FeatboostError(f"{store.path} holds {content}.\nChoose another {Option('output')}.")


def check_no_rows_lost(store: FeatureStore, samples: Samples, drop_missing: bool) -> None:
    """Raise FeatboostError if replacing the rows of `store` by `samples` looks unintended.

    `samples` must have its known hashes and current stamps.
    """
    current_hashes = set(samples.hashes)
    lost_rows = np.flatnonzero([value not in current_hashes for value in store.samples.hashes])
    if not len(lost_rows):
        return
    _check_same_source(store, samples, lost_rows)
    if not drop_missing:
        _check_few_files_missing(store, samples, lost_rows)


def _check_same_source(store: FeatureStore, samples: Samples, lost_rows: IndexArray) -> None:
    """Another directory or manifest may add rows to a store, but may not remove any."""
    stored_source = store.samples.source or store.samples.root
    if stored_source == (samples.source if store.samples.source else samples.root):
        return
    is_moved = not os.path.exists(stored_source) and 2 * len(lost_rows) <= len(store)
    if not is_moved:
        raise FeatboostError(
            f"{store.path} holds the images of {stored_source}. Extracting {samples.source} into "
            f"it would drop {format_count(len(lost_rows), 'image')}: "
            f"{format_list(store.paths[lost_rows], 3)}.\n{NEW_OUTPUT_HINT}"
        )


def _check_few_files_missing(store: FeatureStore, samples: Samples, lost_rows: IndexArray) -> None:
    """A partly mounted share looks like a directory whose files were deleted."""
    lost_paths = store.paths[lost_rows]
    # A changed file, or one that a manifest no longer lists, is not missing.
    existing_paths = set(samples.paths[samples.stamps[:, 0] != MISSING_FILE_SIZE])
    missing_paths = {
        path
        for path in set(lost_paths) - existing_paths
        if not os.path.exists(os.path.join(store.samples.root, path))
    }
    row_count = sum(path in missing_paths for path in lost_paths)
    max_row_count = max(_ALWAYS_ALLOWED_ROWS, _MAX_MISSING_FRACTION * len(store))
    is_large_fraction = len(missing_paths) > 1 and row_count > max_row_count
    if is_large_fraction or len(missing_paths) > _MAX_MISSING_FILES:
        raise FeatboostError(
            f"Updating {store.path} would drop {row_count:,} of its {len(store):,} rows, because "
            f"{len(missing_paths):,} files are missing from {samples.root}: "
            f"{format_list(sorted(missing_paths), 3)}.\nThe store is unchanged. Check that the "
            f"drive is mounted; if the files were deleted on purpose, use "
            f"{Option('drop_missing', True)}."
        )
