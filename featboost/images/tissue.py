"""Segmentation of a slide's overview into tissue and background."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv

# In grey levels. Tissue is darker than the background and, unlike a shadow, differs in hue.
_MIN_DARKENING = 14
_MIN_CHROMA = 7
_MAX_BLACK_LEVEL = 20
_MIN_BACKGROUND_LEVEL = 200
# Pure white is unscanned area.
_UNSCANNED_LEVEL = 252
_MAX_BACKGROUND_STD = 4
_BIN_WIDTH = 8
_MIN_BACKGROUND_FRACTION = 0.02
_SAMPLE_SIZE = 20_000


def compute_tissue_mask(overview: Pixels, read_detail: Callable[[int, int], Pixels]) -> Pixels:
    """Return 255 on tissue. `read_detail(x, y)` reads an overview pixel at tile resolution."""
    cv2 = import_opencv()
    background = _estimate_background(overview, read_detail)
    red, green, blue = cv2.split(cv2.multiply(overview, (*(255 / background), 0)))
    low = cv2.min(cv2.min(red, green), blue)
    high = cv2.max(cv2.max(red, green), blue)
    is_tissue = (low < 255 - _MIN_DARKENING) & (high > _MAX_BLACK_LEVEL)
    # A greyscale scan has no chroma.
    if (overview[..., 0] != overview[..., 1]).any():
        is_tissue &= high - low > _MIN_CHROMA
    return is_tissue.astype(np.uint8) * np.uint8(255)


def _estimate_background(
    overview: Pixels, read_detail: Callable[[int, int], Pixels]
) -> NDArray[np.float64]:
    """Return the brightest frequent colour that is uniform at tile resolution, or else white."""
    pixels = overview.reshape(-1, 3)
    indices = np.arange(0, len(pixels), len(pixels) // _SAMPLE_SIZE + 1)
    indices = indices[pixels[indices].min(axis=1) < _UNSCANNED_LEVEL]
    colours = pixels[indices].astype(int)
    # One integer per bin, since np.unique is ten times slower on rows.
    grid_shape = (256 // _BIN_WIDTH,) * 3
    codes = np.ravel_multi_index(tuple((colours // _BIN_WIDTH).T), grid_shape)
    bin_codes, bin_indices, counts = np.unique(codes, return_inverse=True, return_counts=True)
    bins = np.column_stack(np.unravel_index(bin_codes, grid_shape))
    frequent_bins = np.flatnonzero(counts >= _MIN_BACKGROUND_FRACTION * len(indices))
    for bin_index in frequent_bins[np.argsort(-bins[frequent_bins].sum(axis=1))][:3]:
        is_member = bin_indices == bin_index
        colour = np.median(colours[is_member], axis=0)
        if colour.mean() < _MIN_BACKGROUND_LEVEL:
            break
        member_indices = indices[is_member]
        stds = []
        for index in member_indices[:: len(member_indices) // 5 + 1]:
            y, x = divmod(int(index), overview.shape[1])
            # The blur removes sensor noise and preserves nuclei.
            stds.append(import_opencv().blur(read_detail(x, y), (3, 3)).mean(axis=2).std())
        if np.median(stds) < _MAX_BACKGROUND_STD:
            return np.maximum(colour, 1)
    return np.full(3, 255.0)
