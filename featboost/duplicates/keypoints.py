"""Thumbnail keypoints, with descriptors that are invariant to rotation, reflection and scale."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from featboost.duplicates.thumbnails import CENTER, SIDE, Float32Array, blur

DIMENSIONS = 32
# The norm of a descriptor, in its stored integer units.
DESCRIPTOR_NORM = 160

_STEP = 2 ** (1 / 3)
_SIGMAS = [0.75 * _STEP**level for level in range(8)]
_MAX_BLOBS = 32
_CENTER_LEVELS = (5, 7)

# A descriptor is the low harmonics of rings around the keypoint. Radii are in units of its scale.
_RADII = np.array([1.3, 2.6, 3.9, 5.2])
_HIGHEST_HARMONIC = (2, 3, 4, 5)
_RING, _HARMONIC = np.array(
    [(ring, m) for ring, highest in enumerate(_HIGHEST_HARMONIC) for m in range(1, highest + 1)]
).T
_ANGLES = np.arange(16) * (2 * np.pi / 16)


class Keypoints(NamedTuple):
    """The same number of keypoints for each image. An absent one has an all-zero descriptor."""

    descriptors: NDArray[np.int8]  # images × keypoints × DIMENSIONS
    frames: NDArray[np.floating]  # images × keypoints × (x, y, scale, angle, handedness of ±1)


def detect_center_keypoints(thumbnails: NDArray[np.uint8]) -> Keypoints:
    """Describe the centre of each image, which only an off-centre crop displaces."""
    stack = thumbnails.astype(np.float32)
    levels = np.stack([blur(stack, _SIGMAS[level]) for level in _CENTER_LEVELS])
    shape = (len(stack), len(levels))
    level = np.broadcast_to(np.arange(len(levels)), shape)
    scale = np.take(_SIGMAS, _CENTER_LEVELS)[level] * _STEP
    return _compute_descriptors(
        levels, level, np.zeros(shape), np.zeros(shape), scale, np.ones(shape, bool)
    )


def detect_blob_keypoints(thumbnails: NDArray[np.uint8]) -> Keypoints:
    """Describe the strongest extrema of a difference of Gaussians in each image."""
    stack = thumbnails.astype(np.float32)
    levels = np.stack([blur(stack, sigma) for sigma in _SIGMAS])
    response = np.abs(levels[1:] - levels[:-1])
    dilated = cv2.dilate(response.reshape(-1, SIDE), np.ones((3, 3))).reshape(response.shape)
    neighbourhood_maximum = np.maximum(np.maximum(dilated[:-2], dilated[2:]), dilated[1:-1])
    peaks = np.flatnonzero(response[1:-1] >= neighbourhood_maximum) + response[0].size

    level, image, row, column = np.unravel_index(peaks, response.shape)
    flat = response.ravel()
    sigma = np.take(_SIGMAS, level)
    margin = CENTER - np.maximum(np.abs(row - CENTER), np.abs(column - CENTER))
    # Rings that extend far beyond the border describe the border, and a weak peak is rounding noise.
    usable = np.flatnonzero((margin > 4 * sigma) & (flat[peaks] > 0.1))
    # Large blobs rank higher: they are rarer, and robust to resizing.
    ranked = usable[np.lexsort((-(flat[peaks] * sigma**0.5)[usable], image[usable]))]
    rank = np.arange(len(ranked)) - np.searchsorted(image[ranked], image[ranked])
    selected, rank = ranked[rank < _MAX_BLOBS], rank[rank < _MAX_BLOBS]

    def make_table(values: NDArray[np.generic]) -> NDArray:
        filled = np.zeros((len(stack), _MAX_BLOBS), values.dtype)
        filled[image[selected], rank] = values
        return filled

    def interpolate_peak(stride: int) -> Float32Array:
        """Return the vertex of the parabola through each peak and its two neighbours."""
        before, at, after = (flat[peaks[selected] + step] for step in (-stride, 0, stride))
        return 0.5 * (after - before) / (2 * at - before - after + 1e-6)

    return _compute_descriptors(
        levels,
        make_table(level[selected]),
        make_table(column[selected] + interpolate_peak(1) - CENTER),
        make_table(row[selected] + interpolate_peak(SIDE) - CENTER),
        make_table(sigma[selected] * _STEP ** (0.5 + interpolate_peak(response[0].size))),
        make_table(np.ones(len(selected), bool)),
    )


@cache
def _build_ring_transform() -> Float32Array:
    """Return the matrix from ring samples to ring means and the harmonics' two components."""
    rings = np.eye(len(_RADII))
    means = np.repeat(rings - 1 / len(_RADII), len(_ANGLES), axis=0) * 0.5
    harmonics = rings[:, None, _RING] * np.exp(-1j * _ANGLES[:, None] * _HARMONIC)
    # Low frequencies dominate images, so weighting the others makes all dimensions discriminative.
    harmonics = (harmonics * np.sqrt(_HARMONIC)).reshape(len(means), -1)
    return np.hstack([means, np.ascontiguousarray(harmonics).view(np.float64)]).astype(np.float32)


def _compute_descriptors(
    levels: Float32Array, level: NDArray, x: NDArray, y: NDArray, scale: NDArray, present: NDArray
) -> Keypoints:
    count = levels.shape[1]
    ring = (_RADII[:, None] * np.exp(1j * _ANGLES)).ravel().astype(np.complex64)
    size, left, top = (v.astype(np.float32).reshape(-1, 1) for v in (scale, x + CENTER, y + CENTER))
    first_row = ((level * count + np.arange(count)[:, None]) * SIDE).astype(np.float32)
    samples = cv2.remap(
        levels.reshape(-1, SIDE),
        np.clip(left + size * ring.real, 0, SIDE - 1),
        np.clip(top + size * ring.imag, 0, SIDE - 1) + first_row.reshape(-1, 1),
        cv2.INTER_LINEAR,
    )
    means, parts = np.hsplit(samples @ _build_ring_transform(), [len(_RADII)])
    harmonics = np.ascontiguousarray(parts).view(np.complex64)

    # Rotate the first harmonic to phase 0, then reflect so that the second has a positive sine.
    angle = -np.angle(harmonics[:, _HARMONIC == 1].sum(axis=1))
    harmonics = harmonics * np.exp(1j * angle[:, None] * _HARMONIC.astype(np.float32))
    handedness = np.where(harmonics[:, _HARMONIC == 2].imag.sum(axis=1) < 0, -1, 1).astype(
        np.float32
    )
    vectors = np.hstack([means, harmonics.real, harmonics.imag * handedness[:, None]])

    length = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors *= (present.reshape(-1, 1) & (length > 1)) * DESCRIPTOR_NORM / np.maximum(length, 1)
    descriptors = np.clip(np.rint(vectors), -127, 127).astype(np.int8)
    frames = np.stack([x, y, scale, angle.reshape(x.shape), handedness.reshape(x.shape)], axis=-1)
    return Keypoints(descriptors.reshape(*x.shape, DIMENSIONS), frames.astype(np.float32))
