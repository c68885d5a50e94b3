"""The three rounds of the search. Each proposes pairs, verifies them and merges their groups."""

from collections.abc import Callable
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from featboost.duplicates.alignment import MatchResults, compare_pairs
from featboost.duplicates.candidate_pairs import CandidatePairs, propose_pairs
from featboost.duplicates.disk_array import DiskArray
from featboost.duplicates.keypoints import Keypoints, detect_blob_keypoints, detect_center_keypoints
from featboost.duplicates.neighbours import KeypointIndex
from featboost.duplicates.thumbnails import (
    SIDE,
    IndexArray,
    rescale_thumbnails,
)
from featboost.duplicates.workers import Workers, start_workers
from featboost.system import Progress

_SEARCH_BATCH = 256
_VERIFICATION_ROUNDS = 5
# These invert the stretch of a crop with another aspect ratio, and the zoom of a tight crop.
_SCALE_FACTORS = ((1.4, 1.0), (1.0, 1.4), (1.6, 1.6))
# The last round costs several times as much per image, so its number of queries is limited.
_REQUERY_FRACTION, _MIN_REQUERY_COUNT = 0.05, 200


def cluster_duplicates(
    count: int,
    load_thumbnail: Callable[[int], NDArray[np.uint8]],
    on_loaded: Callable[[], None],
    threads: int,
    progress: Progress,
) -> IndexArray:
    """Return a dense group id for each of `count` images. `on_loaded` follows the last load."""
    with TemporaryFile(buffering=0) as file, start_workers(threads, progress, count) as workers:
        thumbnails = DiskArray(file, (SIDE, SIDE), np.uint8)

        def store_thumbnails(images: IndexArray) -> None:
            thumbnails.write(int(images[0]), np.stack(list(map(load_thumbnail, images.tolist()))))

        workers.map(store_thumbnails, count, until=0.3)
        on_loaded()
        clusterer = _Clusterer(count, thumbnails, workers)
        # Duplicates with the same view would fill each other's neighbour lists and hide cropped
        # ones. The cheap first round finds them, and the second indexes one image per view.
        clusterer.link(detect_center_keypoints, np.arange(count), until=0.5)
        views = _find_first_indices(clusterer.views)
        index = clusterer.link(detect_blob_keypoints, views, until=0.9)
        for scale_factors, until in zip(_SCALE_FACTORS, (0.93, 0.96, 0.99), strict=True):
            clusterer.link_small_clusters(index, views, scale_factors, until)
        workers.report_progress(1)
        return clusterer.groups


class _Clusterer:
    """Each image's current group, and its view: the subset of its group with the same crop."""

    def __init__(self, count: int, thumbnails: DiskArray, workers: Workers) -> None:
        self.groups = np.arange(count)
        self.views = np.arange(count)
        self._read = thumbnails.read
        self._workers = workers

    def link(
        self, detect: Callable[[NDArray[np.uint8]], Keypoints], images: IndexArray, until: float
    ) -> KeypointIndex:
        """Merge the groups of verified duplicates among `images`, and return their keypoint index."""
        count, groups = len(images), self.groups[images]
        example = detect(self._read(images[:1]))
        frames = np.empty((count, *example.frames.shape[1:]), np.float16)
        with TemporaryFile(buffering=0) as file:
            descriptors = DiskArray(file, example.descriptors.shape[1:], np.int8)

            def describe(rows: IndexArray) -> None:
                keypoints = detect(self._read(images[rows]))
                descriptors.write(int(rows[0]), keypoints.descriptors)
                frames[rows] = keypoints.frames

            def search(rows: IndexArray) -> CandidatePairs:
                return propose_pairs(
                    index, rows, Keypoints(descriptors.read(rows), frames[rows]), groups
                )

            self._workers.map(describe, count, self._compute_midpoint(until))
            index = KeypointIndex(descriptors, frames)
            batches = self._workers.map(search, count, self._compute_midpoint(until), _SEARCH_BATCH)
        self._verify_candidates(images, batches, until)
        return index

    def link_small_clusters(
        self,
        index: KeypointIndex,
        images: IndexArray,
        scale_factors: tuple[float, float],
        until: float,
    ) -> None:
        """Rescale the indexed images that have the smallest groups, and query them again."""
        groups = self.groups[images]
        budget = max(_MIN_REQUERY_COUNT, int(_REQUERY_FRACTION * len(images)))
        query_rows = np.sort(np.argsort(np.bincount(groups)[groups], kind="stable")[:budget])

        def search(rows: IndexArray) -> CandidatePairs:
            keypoints = detect_blob_keypoints(
                rescale_thumbnails(self._read(images[query_rows[rows]]), *scale_factors)
            )
            first, second, warps = propose_pairs(
                index, query_rows[rows], keypoints, groups, thorough=True
            )
            return CandidatePairs(first, second, (warps / [*scale_factors, 1]).astype(np.float32))

        self._verify_candidates(
            images, self._workers.map(search, len(query_rows), self._compute_midpoint(until)), until
        )

    def _verify_candidates(
        self, images: IndexArray, batches: list[CandidatePairs], until: float
    ) -> None:
        """Verify candidate pairs, whose members are indices into `images`."""
        first, second, warps = map(np.concatenate, zip(*batches, strict=True))
        first, second = images[first], images[second]
        pending = np.arange(len(first))
        # In rounds, so that a pair that is already linked through other images is never compared.
        for round_index in range(_VERIFICATION_ROUNDS):
            pending = pending[self.groups[first[pending]] != self.groups[second[pending]]]
            if not len(pending):
                break
            selected = pending[_find_first_indices(first[pending])]
            endpoints = np.array([first[selected], second[selected]])
            # One pair suffices to merge two groups, so the others wait until the last rounds.
            low, high = np.sort(
                self.groups[endpoints] if round_index < _VERIFICATION_ROUNDS - 2 else endpoints,
                axis=0,
            )
            selected = selected[_find_first_indices(low * len(self.groups) + high)]
            self._compare(
                first[selected], second[selected], warps[selected], self._compute_midpoint(until)
            )
            pending = np.setdiff1d(pending, selected, assume_unique=True)

    def _compare(
        self, first: IndexArray, second: IndexArray, warps: NDArray[np.float32], until: float
    ) -> None:
        def compare_batch(rows: IndexArray) -> MatchResults:
            return compare_pairs(self._read(first[rows]), self._read(second[rows]), warps[rows])

        batches = self._workers.map(compare_batch, len(first), until)
        is_duplicate, is_same_view = map(np.concatenate, zip(*batches, strict=True))
        self.groups = _merge_labels(self.groups, first[is_duplicate], second[is_duplicate])
        self.views = _merge_labels(self.views, first[is_same_view], second[is_same_view])

    def _compute_midpoint(self, until: float) -> float:
        return (self._workers.done + until) / 2


def _find_first_indices(values: IndexArray) -> IndexArray:
    """Return the index of the first occurrence of each distinct value, in ascending order."""
    return np.sort(np.unique(values, return_index=True)[1])


def _merge_labels(labels: IndexArray, first: IndexArray, second: IndexArray) -> IndexArray:
    """Return dense labels after merging the label of each `first` with that of its `second`."""
    size = labels.max() + 1
    links = coo_array((np.ones(len(first)), (labels[first], labels[second])), shape=(size, size))
    merged: IndexArray = connected_components(links, directed=False)[1].astype(np.int64)
    return merged[labels]
