"""The greyscale thumbnails on which the search operates, and filters for stacks of them."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
IndexArray = NDArray[np.int64]

SIDE = 64
# Coordinates are (x, y) in thumbnail pixels from the centre, which is at this array index.
CENTER = (SIDE - 1) / 2


@cache
def build_gaussian_matrix(sigma: float, source: int = SIDE, target: int = SIDE) -> Float32Array:
    """Return the matrix that blurs `source` samples by `sigma` and resamples them to `target`."""
    return _compute_gaussian_weights(
        (np.arange(target) + 0.5) * source / target - 0.5, sigma, source
    )


def _compute_gaussian_weights(
    centres: NDArray[np.float64], sigma: float, source: int
) -> Float32Array:
    weights = np.exp(-0.5 * ((np.arange(source) - centres[:, None]) / sigma) ** 2)
    # The tails would be subnormal numbers, which make a matrix product many times slower.
    weights[weights < 1e-5] = 0
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def blur(stack: Float32Array, sigma: float, side: int | None = None) -> Float32Array:
    """Blur a `stack` of square images, and resample them to `side`.

    At this size two matrix products are faster than a convolution, and acquire the GIL once per stack.
    """
    count, source, _ = stack.shape
    matrix = build_gaussian_matrix(sigma, source, side or source)
    row_blurred = stack.reshape(-1, source) @ matrix.T
    return matrix @ row_blurred.reshape(count, source, len(matrix))


def make_thumbnail(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Reduce a SOURCE_SIDE × SOURCE_SIDE RGB image to SIDE × SIDE greyscale, in integer arithmetic."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    halved = cv2.resize(grey, None, fx=0.5, fy=0.5)
    # With the interpolation, this blurs by about 0.45 thumbnail pixels, which limits aliasing.
    smooth = cv2.GaussianBlur(halved, (3, 3), 0)
    return np.asarray(cv2.resize(smooth, (SIDE, SIDE)), np.uint8)


def rescale_thumbnails(
    thumbnails: NDArray[np.uint8], x_factor: float, y_factor: float
) -> NDArray[np.uint8]:
    """Shrink `thumbnails` about their centre by a factor per axis, replicating the border."""

    def build_matrix(factor: float) -> Float32Array:
        centres = np.clip((np.arange(SIDE) - CENTER) * factor + CENTER, 0, SIDE - 1)
        return _compute_gaussian_weights(centres, 0.45 * factor, SIDE)

    return np.rint(build_matrix(y_factor) @ thumbnails @ build_matrix(x_factor).T).astype(np.uint8)
