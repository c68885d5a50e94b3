"""Merge the shards of a job array, or any stores of one extractor, into one store."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from pathlib import Path

import numpy as np

from featboost.errors import BadImageError, FeatboostError, Option, format_list
from featboost.execution import ExecutionContext
from featboost.extraction.extractor import build_bad_files_error
from featboost.extraction.shards import ShardDirectory, StoredRows
from featboost.extraction.training_overlap import assign_duplicate_groups
from featboost.samples import Samples
from featboost.samples.column_names import is_same_column
from featboost.samples.column_request import DEFAULT_LABEL_COLUMN
from featboost.samples.identity import assign_identities
from featboost.samples.pseudonyms import unify_pseudonyms
from featboost.store import ExtractorCard, FeatureStore
from featboost.store.hdf5 import UNSHARDED
from featboost.store.lock import lock_store
from featboost.system import require_new_path


def merge_stores(
    stores: Sequence[FeatureStore], path: Path, context: ExecutionContext, *, grouping: bool
) -> FeatureStore:
    """Concatenate `stores` in shard order at `path`. With `grouping`, find near-duplicates too."""
    stores = sorted(stores, key=lambda store: store.shard)
    _check_shards(stores)
    card = reduce(ExtractorCard.merge, (store.card for store in stores))
    samples = _concatenate_samples(stores)
    skipped = {name: reason for store in stores for name, reason in store.skipped.items()}
    # A slide or volume can span several shards, and fail in only one of them.
    is_sharded = stores[0].shard != UNSHARDED
    if is_sharded and skipped:
        samples = samples.subset(np.array([path not in skipped for path in samples.paths]))
        if not len(samples):
            raise build_bad_files_error(skipped.values(), "No readable image remains.")
    stored_rows = StoredRows(samples, stores)
    if is_sharded:
        samples = assign_identities(samples, stored_rows.read_pixel_hashes())
    with lock_store(path, context.progress):
        require_new_path(path)
        try:
            if grouping and not card.is_imported:
                samples = assign_duplicate_groups(samples, card.pixels, context)
        except BadImageError as error:
            raise FeatboostError(
                f"{error}\nThe near-duplicate search reads the images. Merge on a machine that "
                f"has them, or use {Option('no_grouping', True)}."
            ) from error
        shard_directory = ShardDirectory(path)
        store = shard_directory.replace_store(samples, card, stored_rows, skipped, UNSHARDED)
        shard_directory.clear()
    return store


def _concatenate_samples(stores: Sequence[FeatureStore]) -> Samples:
    root = stores[0].samples.root
    parts = [store.samples for store in stores]
    parts = [part if part.root == root else part.merge_root_into_paths() for part in parts]
    samples = unify_pseudonyms(Samples.concatenate(parts))
    key_counts = Counter(samples.get_row_keys())
    if repeated_paths := dict.fromkeys(key[0] for key, count in key_counts.items() if count > 1):
        raise FeatboostError(
            f"These images are in more than one of the stores: {format_list(repeated_paths)}.\n"
            "Pass each store once, and extract all shards from the same list of images."
        )
    return samples


def _check_shards(stores: Sequence[FeatureStore]) -> None:
    for first, store in combinations({store.card: store for store in stores}.values(), 2):
        if differences := store.card.describe_differences(first.card):
            raise FeatboostError(
                f"{store.path} and {first.path} come from different extractors: "
                f"{'; '.join(differences)}.\n"
                f"Extract all stores with the same options, including {Option('precision')}."
            )
    label_columns = {store.samples.schema.label_column: store.path for store in stores}
    for first_name, name in combinations(filter(None, label_columns), 2):
        if not is_same_column(first_name, name) and DEFAULT_LABEL_COLUMN not in (first_name, name):
            raise FeatboostError(
                f"{label_columns[first_name]} is labelled by the column '{first_name}', and "
                f"{label_columns[name]} by '{name}'.\nMake them with the same "
                f"{Option('label_column')}, or without labels."
            )
    shard_counts = {store.shard[1] for store in stores}
    if len(shard_counts) > 1:
        raise FeatboostError(
            f"These stores are parts of {format_list(sorted(shard_counts))} shards.\n"
            "Merge the shards of one job."
        )
    shard_count = shard_counts.pop()
    if missing := sorted(set(range(1, shard_count + 1)) - {store.shard[0] for store in stores}):
        raise FeatboostError(
            f"Of {shard_count} shards, these are missing: {format_list(missing)}.\n"
            f"Extract each of them, starting with {Option('shard', f'{missing[0]}/{shard_count}')}."
        )
