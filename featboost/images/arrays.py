"""Conversion of a decoded array to 8-bit RGB of the requested size."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.errors import FeatboostError, Option
from featboost.images.formats import UnsupportedImageError
from featboost.images.profiles import get_decoder_profile

Pixels = NDArray[np.uint8]

# Both coordinates of a row that is a complete image, not a tile or a slice.
WHOLE = -1
# A slice's x is its index. Its y is FRAME in a multi-slice file, and SERIES_FILE in a DICOM series.
FRAME, SERIES_FILE = -2, -3

# The window for CT whose study states none.
AIR_TO_BONE = "0,2048"

# Centre and width, in Hounsfield units.
CT_WINDOWS = {
    "lung": (-600.0, 1500.0),
    "soft-tissue": (40.0, 400.0),
    "bone": (400.0, 1800.0),
    "brain": (40.0, 80.0),
}

BIT_DEPTHS = (8, 10, 12, 14, 16)
# An image contradicts an inferred bit depth if this fraction of it exceeds white by this factor.
_MAX_CLIPPED_FRACTION = 0.05
_CLIPPING_FACTOR = 1.25


class UnknownBitDepthError(UnsupportedImageError):
    """A 16-bit image has no scale. The argument is the smallest bit depth that holds its values."""

    def __str__(self) -> str:
        return (
            f"uses {self.args[0]} of its 16 bits, and the training images had no such scale, so its "
            "white level is unknown: convert it to 8 bits, predict it together with its cohort, or "
            f"extract the training images with {Option('bit_depth')}"
        )


@functools.cache
def import_opencv() -> ModuleType:
    """Import OpenCV with its thread pool disabled: callers already run one thread per core."""
    import cv2

    cv2.setNumThreads(0)
    return cv2


def parse_window(text: str) -> tuple[float, float]:
    """Return the centre and width of a window's name or of "CENTRE,WIDTH"."""
    if text in CT_WINDOWS:
        return CT_WINDOWS[text]
    try:
        centre, width = map(float, text.split(","))
    except ValueError:
        centre = width = math.nan
    if not (math.isfinite(centre) and 1 < width < math.inf):
        raise FeatboostError(
            f"'{text}' is not a window.\nSet {Option('window')} to one of {', '.join(CT_WINDOWS)}, "
            "or to a centre and a width above 1, such as 40,400."
        )
    return centre, width


def compute_window_bounds(centre: float, width: float) -> tuple[float, float]:
    """Return the black and white values of DICOM's linear function (PS3.3 C.11.2.1.2)."""
    return centre - width / 2, centre + width / 2 - 1


def rescale_intensity(image: NDArray[Any], black: float, white: float) -> Pixels:
    """Map `black` to 0 and `white` to 255, and clip values outside that range."""
    gain = 255 / ((white - black) or 1)
    if image.dtype not in (np.uint8, np.uint16, np.int16, np.float32):
        image = image.astype(np.float32)
    cv2 = import_opencv()
    # The only OpenCV call that scales, shifts, rounds and saturates in a single pass.
    return cv2.addWeighted(image, gain, image, 0, -black * gain, dtype=cv2.CV_8U)


def compute_value_range(image: NDArray[Any], options: PixelOptions) -> tuple[float, float]:
    """Return the minimum and maximum of `image`, ignoring a few dead or hot pixels."""
    rows = image.reshape(len(image), -1)
    minima = np.sort(rows.min(axis=1)).astype(float)
    maxima = np.sort(rows.max(axis=1)).astype(float)
    outlier_row_count = 0
    if get_decoder_profile(options.decoder).ignores_outlier_pixels:
        outlier_row_count = min(2 + len(rows) // 128, len(rows) // 8)
    low, high = minima[outlier_row_count], maxima[-1 - outlier_row_count]
    if not (low < high and math.isfinite(minima[-1] + maxima[-1] + minima[0])):
        return minima.min(), maxima.max()
    margin = (high - low) / 8
    return minima[minima >= low - margin][0], maxima[maxima <= high + margin][-1]


def compute_bit_depth(max_value: float) -> int:
    """Return the smallest standard bit depth that holds `max_value`, or 16."""
    return next((depth for depth in BIT_DEPTHS if max_value < 2**depth), BIT_DEPTHS[-1])


def convert_to_uint8(image: NDArray[Any], options: PixelOptions, bits: int | None = None) -> Pixels:
    """Scale `image` to 8-bit grey or RGB.

    The scale is the window in `options`, else the `bits` that the file states, else the study's bit
    depth. Fully transparent pixels become white, as in a viewer; any other alpha is dropped.
    """
    if image.ndim == 2 or image.shape[2] == 3:
        return _scale_to_uint8(image, options, bits)
    colours = drop_alpha(image)
    if image.shape[2] == 1 or not get_decoder_profile(options.decoder).whitens_transparency:
        return _scale_to_uint8(colours, options, bits)
    is_transparent = image[..., -1] == 0
    if not is_transparent.any():
        return _scale_to_uint8(colours, options, bits)
    if colours.ndim == 3:
        is_transparent = is_transparent[..., None]
    visible = np.where(is_transparent, colours.dtype.type(0), colours)
    return np.where(is_transparent, np.uint8(255), _scale_to_uint8(visible, options, bits))


def _scale_to_uint8(image: NDArray[Any], options: PixelOptions, bits: int | None) -> Pixels:
    if image.dtype == np.uint8 and bits is None:
        return image
    if image.dtype == np.bool_:
        return image.astype(np.uint8) * np.uint8(255)
    low, high = compute_value_range(image, options)
    if not math.isfinite(low + high):
        raise UnsupportedImageError("contains NaN or infinite values")
    if options.window is not None and image.dtype != np.uint8:
        if options.window in CT_WINDOWS and image.dtype.kind == "u":
            raise UnsupportedImageError(
                f"is unsigned, so it cannot hold the Hounsfield units of the {options.window} "
                f"window: set {Option('window')} to CENTRE,WIDTH in the file's own values"
            )
        return rescale_intensity(image, *compute_window_bounds(*parse_window(options.window)))
    white = _find_white_level(image, high, options, bits) if low >= 0 else None
    if white is None:
        raise UnsupportedImageError(
            f"contains {image.dtype} values from {low:g} to {high:g}, so black and white are "
            f"unknown: scale it to 0-1 or to uint8, or set {Option('window')} to CENTRE,WIDTH"
        )
    return rescale_intensity(image, 0, white)


def _find_white_level(
    image: NDArray[Any], high: float, options: PixelOptions, bits: int | None
) -> int | None:
    """Return the value that maps to 255 in a non-negative `image` whose maximum is `high`."""
    study_depth = options.effective_bit_depth
    if image.dtype.kind == "f":
        if high <= 1 and not study_depth:
            return 1
        if np.any(image % 1):
            return 1 if high <= 1 else None
        if not study_depth:
            return 255 if high <= 255 else None
    if high >= 2**16:
        return None
    white: int = 2 ** (bits or study_depth or _infer_own_bit_depth(image, high, options)) - 1
    is_inferred = not (bits or options.bit_depth)
    limit = _CLIPPING_FACTOR * white
    if is_inferred and high > limit and np.mean(image > limit) > _MAX_CLIPPED_FRACTION:
        raise UnsupportedImageError(
            f"contains values up to {high:g}, but the study's other images have {study_depth} "
            f"bits: convert it to their scale, or extract the study with "
            f"{Option('bit_depth', compute_bit_depth(high))}"
        )
    return white


def _infer_own_bit_depth(image: NDArray[Any], high: float, options: PixelOptions) -> int:
    """Return the depth of an `image` whose study has none, unless it could be a dark, deeper one."""
    depth = compute_bit_depth(high)
    # Arrays of 8-bit values often have a wider signed type, such as int64.
    is_unambiguous = depth == 16 or high == 0 or (depth == 8 and image.dtype != np.uint16)
    if not is_unambiguous and get_decoder_profile(options.decoder).uses_study_intensity:
        raise UnknownBitDepthError(depth)
    return depth


def drop_alpha[T: np.generic](image: NDArray[T]) -> NDArray[T]:
    """Return the grey or RGB part of an H×W×C `image`."""
    if image.shape[2] == 4 and image.dtype == np.uint8:
        # Many times faster than the copy that NumPy would make of a slice.
        cv2 = import_opencv()
        return cv2.cvtColor(image, cv2.COLOR_RGBA2RGB)
    return image[..., 0] if image.shape[2] < 3 else image[..., :3]


def convert_ycbcr_to_rgb(image: NDArray[Any], bits: int) -> NDArray[Any]:
    """Convert full-range YCbCr components of `bits` bits, as in JFIF, to RGB of the same type."""
    matrix = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
    offsets = -matrix[:, 1:].sum(axis=1) * 2 ** (bits - 1)
    return import_opencv().transform(image, np.column_stack([matrix, offsets]))


def apply_orientation[T: np.generic](image: NDArray[T], orientation: int) -> NDArray[T]:
    """Apply an EXIF or TIFF `orientation`, which is 1 to 8."""
    if orientation in (5, 6, 7, 8):
        image = image.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        image = image[::-1]
    return image[:, ::-1] if orientation in (2, 3, 6, 7) else image


def compute_half_length(length: int, size: int) -> int:
    """Return half of `length`, or `length` if its half is below `size`."""
    return (length + 1) // 2 if length >= 2 * size else length


def resize_image(image: Pixels, size: int) -> Pixels:
    """Resize a grey or RGB `image` to size×size RGB.

    Halving averages 2×2 blocks, as scaled JPEG decoding does, so every format gives nearly the same
    pixels. The remaining factor is below 2, where bilinear interpolation is about as close to
    antialiased bicubic as INTER_AREA is, in a fifth of the time.
    """
    cv2 = import_opencv()
    height, width = image.shape[:2]
    while max(height, width) >= 2 * size:
        # JPEG pads its blocks by repeating the last row and column.
        odd_row, odd_column = (edge % 2 if edge >= 2 * size else 0 for edge in (height, width))
        if odd_row or odd_column:
            image = cv2.copyMakeBorder(image, 0, odd_row, 0, odd_column, cv2.BORDER_REPLICATE)
        height, width = compute_half_length(height, size), compute_half_length(width, size)
        image = cv2.resize(image, (width, height))
    if height != size or width != size:
        image = cv2.resize(image, (size, size))
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(image)
