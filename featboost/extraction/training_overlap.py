"""Mark near-duplicates, and the samples that a network or a head was trained on."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from featboost.config import PixelOptions
from featboost.duplicates import find_duplicates
from featboost.duplicates.thumbnail_cache import ThumbnailCache
from featboost.engines import Pixels
from featboost.errors import FeatboostError
from featboost.execution import ExecutionContext
from featboost.extraction.change_detection import assign_known_hashes
from featboost.extraction.extractor import find_representative_rows
from featboost.extraction.slide_candidates import LAYOUT_COLUMN, find_candidate_slides
from featboost.images import read_representative_image
from featboost.samples import Samples, compute_leakage_groups
from featboost.samples.identity import BLANK_IDENTITY, is_identity_key, is_known_content
from featboost.samples.table import MASK_COLUMN, GroupIdSource
from featboost.store import ExtractorCard, FeatureStore, write_store
from featboost.system import get_cache_directory, get_home_directory


def assign_duplicate_groups(
    samples: Samples,
    pixels: PixelOptions,
    context: ExecutionContext,
    thumbnails: ThumbnailCache | None = None,
) -> Samples:
    """Fill in `duplicate_groups`. A volume is compared by its middle slice, a slide by a thumbnail."""
    unstained = structs.replace(pixels, stain=None)
    locations = samples.get_locations()
    searched_rows = np.union1d(find_representative_rows(samples), find_candidate_slides(samples))

    def load_image(index: int, size: int) -> Pixels:
        row = searched_rows[index]
        return read_representative_image(
            samples.get_file_path(row), size, unstained, locations[row]
        )

    groups = len(samples) + np.unique(samples.hashes, return_inverse=True)[1]
    if len(searched_rows):
        groups[searched_rows] = find_duplicates(
            samples.hashes[searched_rows].tolist(),
            load_image,
            threads=context.thread_count,
            progress=context.progress,
            thumbnails=thumbnails,
            loading=repr(unstained),
        )
    blank_rows = np.flatnonzero(samples.identities == BLANK_IDENTITY)
    groups[blank_rows] = 2 * len(samples) + blank_rows
    return replace(samples, duplicate_groups=np.unique(groups, return_inverse=True)[1])


def save_training_index(name: str, samples: Samples) -> None:
    """Record the paths of the training `samples` of the model `name`, on this machine only.

    A model file is meant to be shared, so it holds their hashes but neither paths nor pixels.
    """
    if not len(samples):
        return
    columns = {
        name: cells
        for name, cells in samples.columns.items()
        if name in (LAYOUT_COLUMN, MASK_COLUMN)
    }
    write_store(
        _get_training_index_path(name),
        replace(_drop_study_specific_ids(samples), columns=columns),
        ExtractorCard.from_imported_features(1),
        [np.zeros((len(samples), 1), np.float32)],
    )


def mark_training_overlap(
    samples: Samples,
    training_hashes: Set[str],
    name: str,
    pixels: PixelOptions,
    context: ExecutionContext,
    thumbnails: ThumbnailCache | None = None,
) -> tuple[Samples, list[str]]:
    """Set `seen` for the training samples, their near-duplicates and their DICOM patients.

    Parameters
    ----------
    training_hashes : set of str
        File hashes, and optionally identities, as `list_content_keys` returns them.
    name : str
        The name that was passed to `save_training_index`.

    Returns
    -------
    samples : Samples
    notes : list of str
        A note if any training image is not available for the near-duplicate search.
    """
    absent_hashes = {key for key in training_hashes if not is_identity_key(key)}
    absent_hashes -= set(samples.hashes)
    parts = [samples]
    if absent_hashes and (index := _load_training_index(name)):
        training = assign_known_hashes(index.samples, [index])
        # A volume is identified by its first slice, but compared by its middle slice.
        start_indices = training.file_starts
        is_absent = [file_hash in absent_hashes for file_hash in training.hashes[start_indices]]
        row_counts = np.diff(start_indices, append=len(training))
        parts.append(training.subset(np.repeat(is_absent, row_counts)))
        absent_hashes -= set(parts[-1].hashes)
    combined = Samples.concatenate([part.merge_root_into_paths() for part in parts])
    combined = assign_duplicate_groups(combined, pixels, context, thumbnails)
    groups = compute_leakage_groups(_drop_study_specific_ids(combined))
    is_seen = np.isin(groups, groups[is_known_content(combined, training_hashes)])
    # Other regions of a training slide or volume share no row with it, only its file.
    training_paths = set(combined.paths[len(samples) :])
    is_seen |= [path in training_paths for path in combined.paths]
    # One row represents a slide in the search, and its result applies to all its tiles.
    file_starts = combined.file_starts
    is_seen = np.logical_or.reduceat(is_seen, file_starts)
    is_seen = np.repeat(is_seen, np.diff(file_starts, append=len(combined)))

    samples = replace(samples, seen=samples.seen | is_seen[: len(samples)])
    if not samples.is_searched:
        samples = replace(samples, duplicate_groups=combined.duplicate_groups[: len(samples)])
    if not absent_hashes:
        return samples, []
    return samples, [
        f"{len(absent_hashes):,} of the training images are not on this machine. Their exact "
        "duplicates are recognised, but rotated or cropped ones are not."
    ]


def _drop_study_specific_ids(samples: Samples) -> Samples:
    """Keep only DICOM and volume ids. An id such as "7" can name another patient in another study."""
    retained_sources = (GroupIdSource.DICOM, GroupIdSource.VOLUME)
    ids = {source: values for source, values in samples.ids.items() if source in retained_sources}
    return replace(samples, ids=ids)


def _get_training_index_path(name: str) -> Path:
    return get_home_directory() / "trained" / f"{name}.h5"


def _load_training_index(name: str) -> FeatureStore | None:
    # Format version 1 kept its indexes in the cache.
    for path in (_get_training_index_path(name), get_cache_directory("trained") / f"{name}.h5"):
        try:
            return FeatureStore(path)
        except FeatboostError:
            continue
    return None
