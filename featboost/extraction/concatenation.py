"""Concatenate the features that several stores hold for the same samples."""

from collections.abc import Callable, Sequence

import numpy as np

from featboost.errors import FeatboostError, format_list
from featboost.samples import Samples
from featboost.samples.leakage_groups import merge_links, record_links
from featboost.samples.table import IndexArray
from featboost.store import Features, FeatureStore
from featboost.store.hdf5 import UNSHARDED

# Returns the features of the given row indices.
type FeatureReader = Callable[[IndexArray], Features]


def make_concatenated_reader(stores: Sequence[FeatureStore]) -> FeatureReader:
    """Return a reader of all stores' features, indexed by the rows of the first store."""
    if len(stores) == 1:
        return stores[0].read
    row_maps = [(store, find_matching_rows(stores[0], store)) for store in stores]
    return lambda rows: np.hstack([store.read(row_map[rows]) for store, row_map in row_maps])


def join_samples(stores: Sequence[FeatureStore]) -> Samples:
    """Return the first store's samples, with the ids and groups that any of `stores` records."""
    first = stores[0]
    if first.shard != UNSHARDED:
        index, count = first.shard
        raise FeatboostError(
            f"{first.path} is shard {index} of {count}.\nJoin all shards with `featboost merge`."
        )
    samples = first.samples
    for other in stores[1:]:
        other_samples = record_links(other.samples).subset(find_matching_rows(first, other))
        samples = merge_links(samples, other_samples)
    return samples


def find_matching_rows(first: FeatureStore, other: FeatureStore) -> IndexArray:
    """Return, for each row of `first`, the row of `other` that has the same content hash."""
    if other is first:
        return np.arange(len(first))
    row_by_hash = {content_hash: row for row, content_hash in enumerate(other.samples.hashes)}
    rows = np.array([row_by_hash.get(content_hash, -1) for content_hash in first.samples.hashes])
    if (rows < 0).any():
        raise FeatboostError(
            f"{other.path} lacks images of {first.path}: {format_list(first.paths[rows < 0])}.\n"
            "Stores can be joined only if they hold the same images. Run `extract` on each again."
        )
    return rows
