"""The JPEG preview that shows which tiles of a slide are retained."""

import numpy as np
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv

_PREVIEW_EDGE = 1024
_QUALITY = 80
RETAINED_COLOUR = (0, 160, 80)
PEN_COLOUR = (230, 30, 30)
BLUR_COLOUR = (255, 170, 0)
OUTSIDE_COLOUR = (128, 128, 128)


def render_preview(
    overview: Pixels,
    is_retained: NDArray[np.bool_],
    is_pen_marked: NDArray[np.bool_],
    is_blurred: NDArray[np.bool_],
) -> bytes:
    """Outline the retained tiles in green, pen marks in red and blurred tiles in orange."""
    import simplejpeg

    cv2 = import_opencv()
    cell_edge = min(max(_PREVIEW_EDGE // max(is_retained.shape), 4), 32)
    size = np.multiply(is_retained.shape[::-1], cell_edge)
    image = cv2.resize(overview, size, interpolation=cv2.INTER_AREA)
    _dim_cells(image, ~is_retained)
    _outline_cells(image, is_retained, RETAINED_COLOUR)
    _outline_cells(image, is_pen_marked, PEN_COLOUR)
    _outline_cells(image, is_blurred, BLUR_COLOUR)
    return bytes(simplejpeg.encode_jpeg(image, _QUALITY))


def dim_preview_tiles(
    preview: bytes, grid_shape: tuple[int, int], cells: NDArray[np.int64]
) -> bytes:
    """Dim the tiles at the column and row indices `cells`, and outline them in grey."""
    import simplejpeg

    image = simplejpeg.decode_jpeg(preview)
    is_outside = np.zeros(grid_shape, bool)
    is_outside[cells[:, 1], cells[:, 0]] = True
    _dim_cells(image, is_outside)
    _outline_cells(image, is_outside, OUTSIDE_COLOUR)
    return bytes(simplejpeg.encode_jpeg(image, _QUALITY))


def _split_into_cells(image: Pixels, grid_shape: tuple[int, ...]) -> Pixels:
    """Return a view of `image` whose first two axes are the grid's rows and columns."""
    cell_edge = len(image) // grid_shape[0]
    return image.reshape(grid_shape[0], cell_edge, grid_shape[1], cell_edge, 3).swapaxes(1, 2)


def _dim_cells(image: Pixels, is_selected: NDArray[np.bool_]) -> None:
    cells = _split_into_cells(image, is_selected.shape)
    cells[is_selected] = cells[is_selected] // 4 * 3


def _outline_cells(
    image: Pixels, is_selected: NDArray[np.bool_], colour: tuple[int, int, int]
) -> None:
    cells = _split_into_cells(image, is_selected.shape)
    cells[is_selected, 0] = colour
    cells[is_selected, :, 0] = colour
