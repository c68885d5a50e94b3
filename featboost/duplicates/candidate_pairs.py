"""Candidate pairs of images from matching keypoints, each with an initial alignment."""

from typing import NamedTuple

import numpy as np

from featboost.duplicates.keypoints import Keypoints
from featboost.duplicates.neighbours import KeypointIndex
from featboost.duplicates.thumbnails import Float32Array, IndexArray

_MAX_CANDIDATES_PER_IMAGE = 4
_MIN_COSINE = 0.7
_MAX_BASELINE_COSINE = 0.95
# A match votes with its margin over the baseline, from 0 to 1. Each consistent match adds this.
_CONSISTENCY_BONUS = 0.4
_MIN_VOTE = 0.65
# A match is compared with this many neighbouring matches of its pair, which bounds the cost.
_CONSISTENCY_WINDOW = 5


class CandidatePairs(NamedTuple):
    """Pairs of images, sorted by the first image and then by descending vote."""

    first: IndexArray
    second: IndexArray
    warps: Float32Array  # pairs × 2 × 3, from the first's coordinates to the second's


def propose_pairs(
    index: KeypointIndex,
    images: IndexArray,
    keypoints: Keypoints,
    groups: IndexArray,
    thorough: bool = False,
) -> CandidatePairs:
    """Return the most likely duplicates of `images`, given their `keypoints`, in other `groups`."""
    per_image = index.frames.shape[1]
    image, keypoint = np.nonzero(keypoints.descriptors.any(axis=2))
    cosines, ids = index.search(keypoints.descriptors[image, keypoint], thorough)
    is_other_group = groups[ids // per_image] != groups[images[image], None]
    query, rank = np.nonzero((ids >= 0) & is_other_group & (cosines > _MIN_COSINE))
    first, second = images[image[query]], ids[query, rank] // per_image

    order = np.lexsort((-cosines[query, rank], second, first))
    query, rank, first, second = query[order], rank[order], first[order], second[order]
    query_frames = keypoints.frames[image[query], keypoint[query]].astype(np.float32)
    neighbour_frames = index.frames[second, ids[query, rank] % per_image].astype(np.float32)
    pair = first * len(groups) + second
    match, supporter = _find_consistent_matches(pair, query_frames, neighbour_frames)

    # Random matches get closer as the set grows, so the last neighbour is the baseline.
    # If even that is very close, all neighbours are probably duplicates.
    baseline = np.clip(cosines[query, -1], _MIN_COSINE, _MAX_BASELINE_COSINE)
    margin = np.maximum(cosines[query, rank] - baseline, 0) / (1 - baseline)
    votes = (
        np.bincount(match, margin[supporter] + _CONSISTENCY_BONUS, len(pair)) - _CONSISTENCY_BONUS
    )
    best = np.flatnonzero(votes > _MIN_VOTE)
    best = best[np.lexsort((-votes[best], first[best]))]
    best = best[np.sort(np.unique(pair[best], return_index=True)[1])]
    best = best[
        np.arange(len(best)) - np.searchsorted(first[best], first[best]) < _MAX_CANDIDATES_PER_IMAGE
    ]

    slot = np.full(len(pair), -1)
    slot[best] = np.arange(len(best))
    used = slot[match] >= 0
    warps = _fit_warps(
        slot[match[used]],
        query_frames[supporter[used]],
        neighbour_frames[supporter[used]],
        len(best),
    )
    return CandidatePairs(first[best], second[best], warps)


def _find_consistent_matches(
    pair: IndexArray, query_frames: Float32Array, neighbour_frames: Float32Array
) -> tuple[IndexArray, IndexArray]:
    """Return pairs of matches that imply a similar warp, including each match with itself."""
    flipped = query_frames[:, 4] != neighbour_frames[:, 4]
    sign = np.where(flipped, -1, 1)
    rotation = (
        neighbour_frames[:, 2]
        / query_frames[:, 2]
        * np.exp(1j * (neighbour_frames[:, 3] - sign * query_frames[:, 3]))
    )
    source, target = (
        query_frames[:, 0] + 1j * sign * query_frames[:, 1],
        neighbour_frames[:, 0] + 1j * neighbour_frames[:, 1],
    )

    matches, supporters = [np.arange(len(pair))], [np.arange(len(pair))]
    for gap in range(1, _CONSISTENCY_WINDOW + 1):
        a = np.flatnonzero((pair[:-gap] == pair[gap:]) & (flipped[:-gap] == flipped[gap:]))
        b = a + gap
        expected = (rotation[a] + rotation[b]) / 2 * (source[b] - source[a])
        agree = np.abs(rotation[a] - rotation[b]) < 0.3 * np.abs(rotation[a] + rotation[b])
        agree &= np.abs(target[b] - target[a] - expected) < 1 + 0.35 * np.abs(expected)
        matches += [a[agree], b[agree]]
        supporters += [b[agree], a[agree]]
    return np.concatenate(matches), np.concatenate(supporters)


def _fit_warps(
    slot: IndexArray, query_frames: Float32Array, neighbour_frames: Float32Array, count: int
) -> Float32Array:
    """Return, per slot, the least-squares affine warp from query frames to neighbour frames."""
    source, target = _compute_frame_axes(query_frames), _compute_frame_axes(neighbour_frames)
    squares, products = np.zeros((count, 3, 3)), np.zeros((count, 3, 2))
    np.add.at(squares, slot, source.mT @ source)
    np.add.at(products, slot, source.mT @ target[:, :, :2])
    return np.linalg.solve(squares, products).mT.astype(np.float32)


def _compute_frame_axes(frames: Float32Array) -> Float32Array:
    """Return each frame's origin and two axes, as rows of homogeneous coordinates."""
    x, y, scale, angle, handedness = frames.T
    cos, sin, zero = scale * np.cos(angle), scale * np.sin(angle), np.zeros_like(x)
    rows = [[x, y, zero + 1], [cos, sin, zero], [-sin * handedness, cos * handedness, zero]]
    return np.array(rows).transpose(2, 0, 1)
