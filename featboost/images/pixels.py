"""The single path from a file, an upload or an array to a network's input."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.errors import BadImageError
from featboost.images.arrays import (
    FRAME,
    SERIES_FILE,
    WHOLE,
    Pixels,
    UnknownBitDepthError,
    convert_to_uint8,
    parse_window,
    resize_image,
)
from featboost.images.dicom import decode_dicom
from featboost.images.formats import (
    MAX_FILE_BYTES,
    MAX_PIXELS,
    SLIDE_SUFFIXES,
    SlideInputError,
    UnsupportedImageError,
    VolumeInputError,
    check_size,
    is_voxel_file,
    translate_read_errors,
)
from featboost.images.hashing import (
    Location,
    add_mask_hashes,
    compute_content_hash,
    derive_slice_hash,
    hash_bytes,
)
from featboost.images.headers import describe_image, require_known_format
from featboost.images.rasters import (
    convert_pillow_image,
    decode_jpeg,
    decode_png,
    decode_with_pillow,
)
from featboost.images.regions import MASK_OPTIONS, convert_to_mask, crop_to_masks
from featboost.images.slides import detect_file_kind, open_slide, read_tissue_thumbnail
from featboost.images.stain import STAINS
from featboost.images.tiff import decode_tiff
from featboost.images.volumes import open_volume

if TYPE_CHECKING:
    from PIL.Image import Image

_DECODERS: dict[str, Callable[[bytes, int, PixelOptions], Pixels]] = {
    "JPEG": decode_jpeg,
    "PNG": decode_png,
    "TIFF": decode_tiff,
    "DICOM": decode_dicom,
}
_DEFAULTS = PixelOptions()

# Above this size, checking the header costs little relative to reading a file that is then rejected.
_LARGE_FILE_BYTES = 16_000_000


def check_pixel_options(options: PixelOptions) -> None:
    """Reject invalid `options` now, not at the first file that needs them."""
    for window in (options.window, options.ct_window):
        if window is not None:
            parse_window(window)


def read_pixels(
    file: str, size: int, options: PixelOptions = _DEFAULTS, location: Location | None = None
) -> tuple[Pixels, str]:
    """Read an image, a tile or a slice. Thread-safe.

    Parameters
    ----------
    file : str
        The image, slide or volume.
    size : int
        The edge length of the result.
    options : PixelOptions
        The intensity scale, tiling, stain normalization and decoder version.
    location : sequence of numbers, optional
        The tile or slice, from `Samples.get_locations`. The default is the complete image.

    Returns
    -------
    pixels : ndarray of shape (size, size, 3)
        8-bit RGB.
    content_hash : str
        As `compute_content_hash` returns it.

    Raises
    ------
    BadImageError
        With the file's name and the cause.
    """
    x, y, *extras = (WHOLE, WHOLE) if location is None else location
    with translate_read_errors(file):
        if y == FRAME:
            pixels = open_volume(file, options.decoder).read_slice(int(x), options)
        elif y >= 0:
            pixels = open_slide(file).read_tile(int(x), int(y), size, options, *extras)
        elif y == SERIES_FILE:
            data = _read_image_bytes(file, options)
            pixels = decode_dicom(data, size, options, is_slice=True)
            return _preprocess(pixels, size, options), derive_slice_hash(hash_bytes(data))
        else:
            # A slide or volume that cannot be split keeps one row. Retrying here raises the cause.
            try:
                data = _read_image_bytes(file, options)
                if options.mask_column is None:
                    return _decode_image(data, size, options), hash_bytes(data)
                pixels = _decode_masked_image(data, extras, options)
                return _preprocess(pixels, size, options), add_mask_hashes(hash_bytes(data), extras)
            except SlideInputError:
                open_slide(file).find_tissue_tiles(options, *extras)
                raise
            except VolumeInputError:
                open_volume(file, options.decoder)
                raise
        return _preprocess(pixels, size, options), compute_content_hash(file, location)


def read_representative_image(
    file: str, size: int, options: PixelOptions, location: Location
) -> Pixels:
    """Return the image by which the near-duplicate search compares the row at `location`.

    It is the row's unmasked pixels or, for a tile, a thumbnail of all the tissue on its slide.
    """
    if location[1] < 0:
        options = structs.replace(options, mask_column=None)
        try:
            return read_pixels(file, size, options, location[:2])[0]
        except BadImageError as error:
            if not isinstance(error.__cause__, UnknownBitDepthError):
                raise
            # The search is invariant to brightness, so any scale that holds the values will do.
            options = structs.replace(options, bit_depth=error.__cause__.args[0])
            return read_pixels(file, size, options, location[:2])[0]
    with translate_read_errors(file):
        return resize_image(read_tissue_thumbnail(file, options, *location[2:]), size)


def read_mask(file: str) -> NDArray[np.bool_]:
    """Return where the two-dimensional mask `file` is set, at full size."""
    with translate_read_errors(file):
        data = _read_image_bytes(file, MASK_OPTIONS)
        pixels = _decode_full_size(data, MASK_OPTIONS)
        return convert_to_mask(pixels, is_lossy=require_known_format(data) == "JPEG")


def decode_pixels(data: bytes, name: str, size: int, options: PixelOptions = _DEFAULTS) -> Pixels:
    """Return the pixels that `read_pixels` gives for a file containing `data`. Errors use `name`."""
    with translate_read_errors(name):
        _check_mask_not_needed(options)
        return _decode_image(data, size, options)


def to_pixels(
    image: NDArray[np.generic] | Image, size: int, options: PixelOptions = _DEFAULTS
) -> Pixels:
    """Convert a Pillow image, or an H×W or H×W×C array of grey, RGB or RGBA, to size×size RGB.

    Without a window, floats must lie within 0 to 1 or be whole numbers.
    """
    with translate_read_errors(getattr(image, "filename", None) or "The image"):
        _check_mask_not_needed(options)
        if hasattr(image, "getexif"):
            return _preprocess(convert_pillow_image(image, options), size, options)  # type: ignore[arg-type]
        array = np.asarray(image)
        if array.dtype.kind not in "buif":
            raise UnsupportedImageError(
                f"must be an array of numbers or a Pillow image; got dtype {array.dtype}"
            )
        if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
            raise UnsupportedImageError(
                f"has shape {array.shape}, but must be (height, width) or "
                "(height, width, channels), with up to 4 channels last"
            )
        return _preprocess(convert_to_uint8(array, options), size, options)


def _read_image_bytes(file: str, options: PixelOptions) -> bytes:
    file = os.fspath(file)
    if is_voxel_file(file):
        raise VolumeInputError("slices")
    if file.lower().endswith(SLIDE_SUFFIXES):
        raise SlideInputError
    with open(file, "rb", buffering=0) as stream:
        length = os.fstat(stream.fileno()).st_size
        if length > _LARGE_FILE_BYTES:
            if detect_file_kind(file, options.decoder) == "slide":
                raise SlideInputError
            info = describe_image(file, options.decoder)
            check_size(info.width, info.height)
        if length > MAX_FILE_BYTES:
            raise UnsupportedImageError(
                f"is larger than the limit of {MAX_FILE_BYTES // 10**6} MB for an image"
            )
        return stream.readall()


def _decode_image(data: bytes, size: int, options: PixelOptions) -> Pixels:
    decode = _DECODERS.get(require_known_format(data), decode_with_pillow)
    return _preprocess(decode(data, size, options), size, options)


def _decode_full_size(data: bytes, options: PixelOptions) -> Pixels:
    return _DECODERS.get(require_known_format(data), decode_with_pillow)(data, MAX_PIXELS, options)


def _decode_masked_image(data: bytes, mask_files: Sequence[str], options: PixelOptions) -> Pixels:
    if not mask_files:
        _check_mask_not_needed(options)
    return crop_to_masks(_decode_full_size(data, options), mask_files, read_mask)


def _check_mask_not_needed(options: PixelOptions) -> None:
    if options.mask_column is not None:
        raise UnsupportedImageError(
            "has no mask, and the model was trained on masked regions: pass predict a manifest "
            "with a mask column, or a file with its mask beside it"
        )


def _preprocess(image: Pixels, size: int, options: PixelOptions) -> Pixels:
    image = resize_image(image, size)
    return image if options.stain is None else STAINS[options.stain](image)
