"""Detection of pen marks and out-of-focus tiles on a slide."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv
from featboost.images.hashing import hash_bytes
from featboost.system import get_cache_directory, write_atomically

_MIN_INK_FRACTION = 0.1
# Ink is smooth at tile resolution, unlike tissue of the same colour, as in a trichrome stain.
_MAX_INK_STD = 8
_PROBES_PER_MARK = 3
_MAX_PROBED_MARKS = 100

# A tile is blurred if its sharpness is below both limits. Sharp H&E tiles score 11 to 55, and
# a Gaussian blur of 3 pixels reduces them to under 8.
_MAX_BLURRED_SHARPNESS = 8
_MAX_BLURRED_RATIO = 0.3
_REFERENCE_PERCENTILE = 90
# Reading every tile would double the decoding, so a grid is probed, and blurred areas are followed.
_MIN_PROBE_COUNT = 64
_MAX_PROBE_STRIDE = 4
# Increment this with any change to blur detection: it is part of the cache key.
_BLUR_VERSION = 1


def find_pen_marks(
    overview: Pixels, grid_shape: tuple[int, int], read_detail: Callable[[int, int], Pixels]
) -> NDArray[np.bool_]:
    """Return whether each cell of the tile grid contains green, blue, red or black ink.

    `read_detail(x, y)` reads a pixel of `overview` at tile resolution.
    """
    cv2 = import_opencv()
    is_ink = _has_ink_colour(overview).view(np.uint8)
    if not is_ink.any():
        return np.zeros(grid_shape, bool)
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_ink)
    depths = cv2.distanceTransform(is_ink, cv2.DIST_L1, 3)
    areas = statistics[:, cv2.CC_STAT_AREA]
    min_area = _MIN_INK_FRACTION * is_ink.size / math.prod(grid_shape)
    is_mark = np.zeros(len(areas), np.uint8)
    for component in 1 + np.argsort(-areas[1:], kind="stable")[:_MAX_PROBED_MARKS]:
        if areas[component] < min_area:
            break
        left, top, width, height = statistics[component, :4]
        box = np.s_[top : top + height, left : left + width]
        component_depths = np.where(components[box] == component, depths[box], 0)
        interior = np.argwhere(component_depths == component_depths.max())
        stds = [
            cv2.blur(read_detail(left + x, top + y), (3, 3)).mean(axis=2).std()
            for y, x in interior[:: len(interior) // _PROBES_PER_MARK + 1].tolist()
        ]
        if np.median(stds) < _MAX_INK_STD:
            is_mark[component] = 255
    coverage = cv2.resize(is_mark[components], grid_shape[::-1], interpolation=cv2.INTER_AREA)
    return coverage >= 255 * _MIN_INK_FRACTION


def _has_ink_colour(image: Pixels) -> NDArray[np.bool_]:
    """Return where the colour is one that haematoxylin, eosin and DAB do not produce."""
    red, green, blue = (channel.astype(np.int16) for channel in import_opencv().split(image))
    is_green = (green > red + 25) & (green > blue - 10)
    is_blue = (blue > red + 50) & (2 * red < blue + 20) & (green > red - 10)
    is_red = (red > 2 * green + 50) & (red > 2 * blue + 30)
    is_black = (red < 60) & (green < 60) & (blue < 70)
    return is_green | is_blue | is_red | is_black


def find_blurred_tiles(
    is_tissue: NDArray[np.bool_], read_tile: Callable[[int, int], Pixels], slide_key: object
) -> NDArray[np.bool_]:
    """Return which tissue cells are much less sharp than the slide's sharpest ones.

    `read_tile(column, row)` reads a cell of the tile grid. The result is cached on disk under
    `slide_key`, which must identify the file and its tiling, so that a second run reads no tile.
    """
    name = hash_bytes(repr((_BLUR_VERSION, slide_key)).encode() + is_tissue.tobytes())
    with suppress(OSError, ValueError):
        bits = np.fromfile(get_cache_directory("blur") / name, np.uint8)
        if len(bits) == math.ceil(is_tissue.size / 8):
            return np.unpackbits(bits, count=is_tissue.size).reshape(is_tissue.shape) > 0
    is_blurred = _probe_sharpness(is_tissue, read_tile)
    # A full or read-only cache must not fail this run.
    with suppress(OSError), write_atomically(get_cache_directory("blur") / name) as partial:
        np.packbits(is_blurred).tofile(partial)
    return is_blurred


def _probe_sharpness(
    is_tissue: NDArray[np.bool_], read_tile: Callable[[int, int], Pixels]
) -> NDArray[np.bool_]:
    cells = np.argwhere(is_tissue)
    is_blurred = np.zeros(is_tissue.shape, bool)
    if len(cells) < 2:
        return is_blurred
    stride = min(math.ceil(math.sqrt(len(cells) / _MIN_PROBE_COUNT)), _MAX_PROBE_STRIDE)
    probes = cells[np.sort(np.unique(cells // stride, axis=0, return_index=True)[1])]
    sharpness = {
        (row, column): _measure_sharpness(read_tile(column, row)) for row, column in probes.tolist()
    }
    reference = np.percentile(list(sharpness.values()), _REFERENCE_PERCENTILE)
    threshold = min(_MAX_BLURRED_SHARPNESS, _MAX_BLURRED_RATIO * float(reference))
    # On a slide without any sharp tile, differences in sharpness are noise.
    if reference < _MAX_BLURRED_SHARPNESS:
        return is_blurred
    pending = [cell for cell, value in sharpness.items() if value < threshold]
    while pending:
        row, column = pending.pop()
        is_blurred[row, column] = True
        for cell in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            is_inside = 0 <= cell[0] < is_tissue.shape[0] and 0 <= cell[1] < is_tissue.shape[1]
            if is_inside and is_tissue[cell] and cell not in sharpness:
                sharpness[cell] = _measure_sharpness(read_tile(cell[1], cell[0]))
                if sharpness[cell] < threshold:
                    pending.append(cell)
    return is_blurred


def _measure_sharpness(tile: Pixels) -> float:
    """Return the 97th percentile of the Laplacian of Gaussian, which ignores any background."""
    cv2 = import_opencv()
    grey = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY).astype(np.float32)
    laplacian = cv2.Laplacian(cv2.GaussianBlur(grey, (5, 5), 0.8), -1)
    # An odd stride does not align with JPEG blocks.
    values = np.abs(laplacian[::3, ::3]).ravel()
    rank = int(0.97 * len(values))
    return float(np.partition(values, rank)[rank])
