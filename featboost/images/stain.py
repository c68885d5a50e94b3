"""Stain normalization of H&E images. An image with too little stain is returned unchanged."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv

# Estimates come from a square grid of pixels, which makes their cost independent of the size.
_SAMPLE_SIDE = 64
_MIN_TISSUE = 0.05
# A larger gain would only amplify noise.
_MAX_GAIN = 4

_DENSITY = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
# The threshold and the target that are customary with Macenko's method.
_MIN_DENSITY = 0.15
_TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
_TARGET_PEAKS = np.array([1.9705, 1.0308])
# Closer than this, in radians, the two stains cannot be separated.
_MIN_ANGLE = 0.02

# Reinhard's lαβ space. Its axes are not scaled here, since each is standardised anyway.
_TO_LMS = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]])
_FROM_LMS = np.linalg.inv(_TO_LMS)
_TO_LAB = np.array([[1.0, 1, 1], [1, 1, -2], [1, -1, 0]])
_FROM_LAB = np.linalg.inv(_TO_LAB)
# The median over 100 LC25000 tiles.
_TARGET_MEAN = np.array([-1.192, -0.533, 0.023])
_TARGET_STD = np.array([0.704, 0.412, 0.021])


def compute_stain_mask(image: Pixels) -> Pixels:
    """Return 255 for chromatic pixels, and 0 for background, grey shadows and black."""
    cv2 = import_opencv()
    red, green, blue = cv2.split(image)
    colour = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    return cv2.threshold(colour, 15, 255, cv2.THRESH_BINARY)[1]


def normalize_macenko(image: Pixels) -> Pixels:
    """Estimate the two stain vectors of `image` in optical density, and substitute the target's."""
    cv2, grid = import_opencv(), _sample_pixel_grid(image)
    sample = np.ascontiguousarray(cv2.LUT(grid, _DENSITY).reshape(-1, 3).T)
    # A threshold per channel would reject all of a tile whose blue is nearly saturated.
    dense = sample.mean(axis=0) >= _MIN_DENSITY
    tissue = sample.compress(dense & (compute_stain_mask(grid).ravel() > 0), axis=1)
    if tissue.shape[1] < max(_MIN_TISSUE * sample.shape[1], 3):
        return image
    centred = tissue - tissue.mean(axis=1, keepdims=True)
    plane = np.linalg.eigh(centred @ centred.T)[1][:, [2, 1]]
    # If the principal axis points towards the tissue, no angle wraps around.
    principal, secondary = plane.T @ tissue
    if principal.sum() < 0:
        plane[:, 0], principal = -plane[:, 0], -principal
    angles = _compute_quantiles(np.arctan2(secondary, principal), [0.01, 0.99])
    if not _MIN_ANGLE < angles[1] - angles[0] < np.pi / 2:
        return image
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    if stains[0, 0] < stains[0, 1]:
        stains = stains[:, ::-1]  # Haematoxylin absorbs more red than eosin does.
    unmix = np.linalg.solve(stains.T @ stains, stains.T)
    peaks = _compute_quantiles(unmix.astype(np.float32) @ sample, [0.99])[:, 0]
    gains = _TARGET_PEAKS / np.maximum(peaks, _TARGET_PEAKS / _MAX_GAIN)
    density, transmittance = _allocate_buffers(image)
    cv2.transform(
        cv2.LUT(image, _DENSITY, density), -(_TARGET_STAINS * gains) @ unmix, transmittance
    )
    return cv2.convertScaleAbs(_apply_exponential(transmittance), alpha=255)


def normalize_reinhard(image: Pixels) -> Pixels:
    """Shift and scale each lαβ channel to the target's tissue mean and standard deviation."""
    cv2, sample = import_opencv(), _sample_pixel_grid(image)
    tissue = compute_stain_mask(sample)
    if cv2.countNonZero(tissue) < _MIN_TISSUE * tissue.size:
        return image
    lab = cv2.transform(_convert_to_log_lms(sample)[0], _TO_LAB)
    mean, std = (column.ravel() for column in cv2.meanStdDev(lab, mask=tissue))
    gains = _TARGET_STD / np.maximum(std, _TARGET_STD / _MAX_GAIN)
    change = _FROM_LAB @ np.column_stack([gains[:, None] * _TO_LAB, _TARGET_MEAN - gains * mean])
    first, second = _convert_to_log_lms(image)
    cv2.transform(_apply_exponential(cv2.transform(first, change, second)), _FROM_LMS, first)
    cv2.threshold(first, 0, 0, cv2.THRESH_TOZERO, first)
    return cv2.convertScaleAbs(first, alpha=255)


STAINS: dict[str, Callable[[Pixels], Pixels]] = {
    "macenko": normalize_macenko,
    "reinhard": normalize_reinhard,
}


def _sample_pixel_grid(image: Pixels) -> Pixels:
    cv2 = import_opencv()
    side = min(len(image), _SAMPLE_SIDE)
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_NEAREST_EXACT)


def _allocate_buffers(image: Pixels) -> NDArray[np.float32]:
    """Return two reusable float images. An allocation per step costs more than the step."""
    return np.empty((2, *image.shape), np.float32)


def _convert_to_log_lms(image: Pixels) -> NDArray[np.float32]:
    """Return two buffers, the first of which contains the logarithm of the cone responses."""
    cv2, buffers = import_opencv(), _allocate_buffers(image)
    buffers[1] = image
    # The offset keeps black finite.
    cv2.transform(buffers[1], np.column_stack([_TO_LMS, np.ones(3)]) / 255, buffers[0])
    cv2.log(buffers[0], buffers[0])
    return buffers


def _apply_exponential(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Exponentiate in place, clamped well above white: OpenCV's saturation fails on huge values."""
    cv2 = import_opencv()
    cv2.threshold(values, 1, 1, cv2.THRESH_TRUNC, values)
    return cv2.exp(values, values)


def _compute_quantiles(
    values: NDArray[np.floating], fractions: list[float]
) -> NDArray[np.floating]:
    """Compute along the last axis. On so few values, sorting is several times faster than np.quantile."""
    return np.sort(values)[
        ..., [round(fraction * (values.shape[-1] - 1)) for fraction in fractions]
    ]
