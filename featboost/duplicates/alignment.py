"""Verification of a candidate pair: register one image to the other, and correlate their detail."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from featboost.duplicates.thumbnails import CENTER, SIDE, Float32Array, blur

# Tiles at a stride of half their size overlap by half, and must not chain across a slide.
_MIN_OVERLAP = 0.6
_MIN_SAME_VIEW_OVERLAP = 0.9
_MAX_ZOOM = 3.0
_MAX_ANISOTROPY = 2.0
# In grey levels. Weaker detail is not amplified, so a uniform background is no evidence.
_NOISE_LEVEL = 0.5
# Duplicates score at least 0.95 unless they are severely degraded.
_MIN_CORRELATION = 0.9
# Simple images, such as one blob in one contour, correlate well by chance, and fail this test.
_MIN_Z_SCORE = 10.0
# Nearly empty images, such as the top slices of two heads, are a few smooth contours that an affine
# warp maps onto each other. Below this z-score they must also pass `_is_unaltered_copy`.
_MAX_SPARSE_DEGREES_OF_FREEDOM = 64
_MIN_SPARSE_Z_SCORE = 15.5
_MIN_ZOOMED_Z_SCORE = 12.0
_MAX_SCALE_ERROR = 0.015
_MAX_CENTER_SHIFT = 0.5
_MAX_RELATIVE_ERROR = 0.025


class _Band(NamedTuple):
    side: int
    sigma: float


_COARSE, _MEDIUM, _FINE = _Band(16, 2.2), _Band(32, 1.1), _Band(40, 0.9)
# Each pass has a band, a number of steps and the correlation that a pair needs to continue.
# Most false pairs are rejected by the first, which is the cheapest.
_PASSES = ((_COARSE, 2, 0.4), (_COARSE, 2, 0.65), (_MEDIUM, 2, 0.65))
# A pair that correlates this well needs no further pass.
_CONVERGED_CORRELATION = 0.95


class MatchResults(NamedTuple):
    """For each pair, whether it is a near-duplicate, and whether both have the same field of view."""

    is_duplicate: NDArray[np.bool_]
    is_same_view: NDArray[np.bool_]


def compare_pairs(
    first: NDArray[np.uint8], second: NDArray[np.uint8], warps: Float32Array
) -> MatchResults:
    """Verify pairs of thumbnails, given initial `warps` from each `first` to its `second`."""
    results = MatchResults(np.zeros(len(warps), bool), np.zeros(len(warps), bool))
    pairs = np.flatnonzero(_is_plausible_warp(warps))
    warps = _to_homogeneous(warps[pairs])
    # Work in the frame of the zoomed view, which lies inside the wider one.
    is_swapped = (np.abs(np.linalg.det(warps)) > 1)[:, None, None]
    zoomed = np.where(is_swapped, second[pairs], first[pairs]).astype(np.float32)
    wide = np.where(is_swapped, first[pairs], second[pairs]).astype(np.float32)
    warps = np.where(is_swapped, np.linalg.inv(warps), warps)

    correlations = np.zeros(len(pairs), np.float32)
    for band, steps, min_correlation in _PASSES:
        unconverged = np.flatnonzero(correlations < _CONVERGED_CORRELATION)
        if len(unconverged):
            warps[unconverged], correlations[unconverged] = _optimize_warps(
                zoomed[unconverged], wide[unconverged], warps[unconverged], band, steps
            )
        is_candidate = (correlations > min_correlation) & _is_plausible_warp(warps)
        pairs, warps, correlations = (
            pairs[is_candidate],
            warps[is_candidate],
            correlations[is_candidate],
        )
        zoomed, wide = zoomed[is_candidate], wide[is_candidate]
    if not len(pairs):
        return results

    registered = _warp(wide, warps)
    reference, warped = _filter_band(zoomed, _FINE), _filter_band(registered, _FINE)
    weights = _estimate_degrees_of_freedom(reference) * _compute_valid_mask(warps, _FINE.side)
    root = np.sqrt(weights)
    correlation = _compute_correlation(reference * root, warped * root)
    degrees_of_freedom = weights.sum(axis=(1, 2))
    # Fisher's z-score of the correlation against zero.
    z_score = np.arctanh(np.clip(correlation, 0, 0.99)) * np.sqrt(degrees_of_freedom)
    overlap = _compute_overlap_mask(warps, 32).mean(axis=(1, 2))
    is_duplicate = (correlation > _MIN_CORRELATION) & (z_score > _MIN_Z_SCORE)
    is_sparse = degrees_of_freedom < _MAX_SPARSE_DEGREES_OF_FREEDOM
    weak = np.flatnonzero(is_duplicate & is_sparse & (z_score < _MIN_SPARSE_Z_SCORE))
    if len(weak):
        is_duplicate[weak] = _is_unaltered_copy(
            zoomed[weak], registered[weak], warps[weak], z_score[weak]
        )
    area = np.abs(np.linalg.det(warps))
    results.is_duplicate[pairs] = is_duplicate & (overlap > _MIN_OVERLAP)
    results.is_same_view[pairs] = results.is_duplicate[pairs] & (
        overlap * area > _MIN_SAME_VIEW_OVERLAP
    )
    return results


def _is_unaltered_copy(
    images: Float32Array, registered: Float32Array, warps: Float32Array, z_scores: Float32Array
) -> NDArray[np.bool_]:
    """Return whether shape and intensities are preserved and, at low z-scores, position and scale."""
    scales = np.linalg.svd(warps[:, :2, :2], compute_uv=False)
    is_similarity = scales[:, 0] < (1 + _MAX_SCALE_ERROR) * scales[:, 1]
    is_in_place = (np.abs(scales[:, 0] - 1) < _MAX_SCALE_ERROR) & (
        np.linalg.norm(warps[:, :2, 2], axis=1) < _MAX_CENTER_SHIFT
    )
    # The blur makes interpolation error negligible.
    error = blur(images - registered, 1.0) * _compute_valid_mask(warps, SIDE)
    rms_error = np.sqrt(np.square(error).mean(axis=(1, 2)))
    has_equal_intensity = rms_error < _MAX_RELATIVE_ERROR * images.std(axis=(1, 2))
    return is_similarity & has_equal_intensity & (is_in_place | (z_scores > _MIN_ZOOMED_Z_SCORE))


def _to_homogeneous(warps: Float32Array) -> Float32Array:
    last_row = np.broadcast_to(np.array([0, 0, 1], np.float32), (len(warps), 1, 3))
    return np.concatenate([warps, last_row], axis=1)


def _is_plausible_warp(warps: Float32Array) -> NDArray[np.bool_]:
    linear = warps[:, :2, :2]
    area = np.abs(np.linalg.det(linear))
    # The sum of squares over the area is s + 1/s, where s is the ratio of the singular values.
    is_isotropic = (linear**2).sum(axis=(1, 2)) < area * (_MAX_ANISOTROPY + 1 / _MAX_ANISOTROPY)
    return is_isotropic & (area > _MAX_ZOOM**-2) & (area < _MAX_ZOOM**2)


@cache
def _make_grid(side: int) -> Float32Array:
    """Return the homogeneous coordinates of a side × side grid over a thumbnail, as 3 × side²."""
    steps = (np.arange(side) + 0.5) * SIDE / side - SIDE / 2
    x, y = np.meshgrid(steps, steps)
    return np.stack([x.ravel(), y.ravel(), np.ones(side * side)]).astype(np.float32)


def _compute_overlap_mask(warps: Float32Array, side: int, margin: float = 0) -> NDArray[np.bool_]:
    offsets = np.abs(warps[:, :2] @ _make_grid(side))
    return (np.maximum(offsets[:, 0], offsets[:, 1]) < SIDE / 2 - margin).reshape(-1, side, side)


def _compute_valid_mask(warps: Float32Array, side: int) -> Float32Array:
    """Return the overlap of both images, without corners that a rotation may have padded."""
    disc = np.hypot(*_make_grid(side)[:2]).reshape(side, side) < SIDE / 2 - 1
    is_axis_aligned = np.abs(warps[:, 0, :2]).min(axis=1)[:, None, None] < 0.03
    return (_compute_overlap_mask(warps, side, margin=1) & (disc | is_axis_aligned)).astype(
        np.float32
    )


def _warp(stack: Float32Array, warps: Float32Array) -> Float32Array:
    matrices = warps[:, :2].astype(np.float64)
    matrices[:, :, 2] += CENTER * (1 - matrices[:, :, :2].sum(axis=2))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = np.empty_like(stack)
    for image, matrix, out in zip(stack, matrices, warped, strict=True):
        cv2.warpAffine(image, matrix, (SIDE, SIDE), out, flags, cv2.BORDER_REPLICATE)
    return warped


def _filter_band(stack: Float32Array, band: _Band) -> Float32Array:
    """Band-pass filter and normalize local contrast, so that weak and strong texture count equally."""
    smooth = blur(stack, band.sigma, band.side)
    residual = smooth - blur(smooth, 1.2)
    return residual / np.sqrt(blur(residual * residual, 2.0) + _NOISE_LEVEL**2)


def _compute_dot_products(a: Float32Array, b: Float32Array) -> Float32Array:
    return np.einsum("nij,nij->n", a, b)


def _compute_correlation(a: Float32Array, b: Float32Array) -> Float32Array:
    return (
        _compute_dot_products(a, b)
        / np.sqrt(_compute_dot_products(a, a) * _compute_dot_products(b, b) + 1e-6)
    ).astype(np.float32)


def _estimate_degrees_of_freedom(detail: Float32Array) -> Float32Array:
    """Estimate each pixel's degrees of freedom, which are 0 on uniform areas and along edges.

    Any two smooth contours can be warped to match, so only blobs and corners are evidence.
    """
    y_gradient, x_gradient = _compute_gradients(detail)
    xx, xy, yy = (
        blur(v, 1.5)
        for v in (x_gradient * x_gradient, x_gradient * y_gradient, y_gradient * y_gradient)
    )
    # Harris's corner measure, scaled so that it sums to about the count of correlation areas.
    corners = np.maximum(xx * yy - xy * xy - 0.05 * (xx + yy) ** 2, 0)
    return np.sqrt(corners * (2 / np.pi) ** 2, dtype=np.float32)


def _compute_gradients(stack: Float32Array) -> tuple[Float32Array, Float32Array]:
    difference = np.asarray(np.gradient(np.eye(stack.shape[1]), axis=0), np.float32)
    return difference @ stack, stack @ difference.T.copy()


def _optimize_warps(
    zoomed: Float32Array, wide: Float32Array, warps: Float32Array, band: _Band, steps: int
) -> tuple[Float32Array, Float32Array]:
    """Refine `warps` by Lucas-Kanade steps. The correlation is the one before the last step."""
    count, grid = len(warps), _make_grid(band.side)
    valid_mask = _compute_valid_mask(warps, band.side)
    reference = _filter_band(zoomed, band)
    y_gradient, x_gradient = _compute_gradients(reference * (band.side / SIDE))
    gradients = np.stack([x_gradient * valid_mask, y_gradient * valid_mask], axis=1)
    jacobian = (gradients.reshape(count, 2, 1, band.side**2) * grid).reshape(count, 6, band.side**2)
    inverse = np.linalg.inv(jacobian @ jacobian.mT + np.eye(6) * 1e-2).astype(np.float32)
    reference *= valid_mask
    for _ in range(steps):
        warped = _filter_band(_warp(wide, warps), band) * valid_mask
        error = (warped - reference).reshape(count, band.side**2, 1)
        step = (inverse @ (jacobian @ error)).reshape(count, 2, 3)
        warps = warps - warps[:, :, :2] @ step
    return warps, _compute_correlation(reference, warped)
