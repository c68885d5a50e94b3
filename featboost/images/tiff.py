"""TIFF: distinguishing slides, stacks and single images, and decoding a page."""

import io
import struct
from typing import Any, BinaryIO, Literal

import numpy as np

from featboost.config import PixelOptions
from featboost.images.arrays import (
    Pixels,
    apply_orientation,
    convert_to_uint8,
    convert_ycbcr_to_rgb,
    import_opencv,
)
from featboost.images.formats import (
    MAX_PIXELS,
    SlideInputError,
    UnsupportedImageError,
    VolumeInputError,
    check_single_frame,
    check_size,
    read_first_page_tags,
)
from featboost.images.profiles import get_decoder_profile
from featboost.images.rasters import ORIENTATION
from featboost.images.tiff_metadata import read_tiff_mpp

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_SAMPLES, _PLANAR, _TILE_WIDTH = 277, 284, 322
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_CHANNEL_COUNTS = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _PALETTE: 1, _RGB: 3, _CMYK: 4}
_JPEG = (6, 7)
_APERIO_YCBCR = 33003
_JPEG_2000 = (_APERIO_YCBCR, 33004, 33005, 34712)
# None, LZW, PackBits and the two codes of Deflate.
_LOSSLESS = (1, 5, 32773, 8, 32946)
# Microscope cameras produce images up to about this size. Larger radiographs are greyscale.
_MAX_IMAGE_EDGE = 4200
_MAX_TILED_IMAGE_EDGE = 2048
_MAX_PYRAMID_PAGES = 64


def detect_tiff_kind(stream: BinaryIO, decoder: int) -> Literal["slide", "stack", "image"]:
    tags, has_more_pages = read_first_page_tags(stream)
    if tags and not has_more_pages and _is_small_and_in_strips(tags):
        return "image"
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream) as tiff:
        if _is_slide(tiff, decoder):
            return "slide"
        return "stack" if any(not page.is_reduced for page in _get_pages(tiff, 1, 4)) else "image"


def _is_small_and_in_strips(tags: dict[int, int]) -> bool:
    return _TILE_WIDTH not in tags and max(tags[_WIDTH], tags[_HEIGHT]) <= _MAX_IMAGE_EDGE


def _get_pages(tiff: Any, start: int, stop: int | None = None) -> list[Any]:
    return [page.aspage() for page in tiff.pages[start:stop]]


def find_base_page(tiff: Any) -> Any:
    """Return a slide's full-resolution page: the first, unless a label or thumbnail precedes it."""
    first = tiff.pages.first
    if first.is_tiled:
        return first
    candidates = [first, *(page for page in _get_pages(tiff, 1, 4) if page.is_tiled)]
    return max(candidates, key=lambda page: page.imagewidth * page.imagelength)


def list_smaller_levels(tiff: Any, base: Any) -> list[tuple[float, Any]]:
    """Return the downsample factor and the page of each pyramid level below `base`."""
    levels = []
    sub_pages = [page.aspage() for page in base.pages or ()]
    for page in sub_pages + _get_pages(tiff, 1, _MAX_PYRAMID_PAGES):
        x_factor = base.imagewidth / page.imagewidth
        y_factor = base.imagelength / page.imagelength
        # Labels and overviews are in strips, or have another aspect ratio.
        tolerance = 0.01 + 2 / min(page.imagewidth, page.imagelength)
        if (
            x_factor > 1
            and abs(x_factor / y_factor - 1) < tolerance
            and page.is_tiled
            and page.samplesperpixel == base.samplesperpixel
        ):
            levels.append(((x_factor + y_factor) / 2, page))
    return levels


def _is_slide(tiff: Any, decoder: int) -> bool:
    """Return whether `tiff` is a scanner's file, a pyramid, or too large for one field of view."""
    profile = get_decoder_profile(decoder)
    base = tiff.pages.first
    if profile.detects_slides_by_content:
        if base.is_bif or base.is_ndpi or base.is_scn or base.is_philips:
            return True
        base = find_base_page(tiff)
    width, height = base.imagewidth, base.imagelength
    if base.is_tiled and (
        base.is_svs
        or width * height > MAX_PIXELS
        or bool(base.subifds)
        or any(page.is_tiled and page.imagewidth < width for page in _get_pages(tiff, 1, 4))
    ):
        return True
    if not profile.detects_flat_slides or base.samplesperpixel < 3:
        return False
    max_edge = _MAX_TILED_IMAGE_EDGE if base.is_tiled else _MAX_IMAGE_EDGE
    return max(width, height) > max_edge * (1 if read_tiff_mpp(base) else 2)


def check_slide_colours(tiff: Any, base: Any) -> None:
    """Reject a slide that is not one plane of unsigned RGB or grey."""
    pages = _get_pages(tiff, 0, _MAX_PYRAMID_PAGES)
    plane_count = sum(page.shape == base.shape for page in pages)
    if base.photometric == _MIN_IS_BLACK:
        plane_count *= base.samplesperpixel
    if plane_count > 1:
        raise UnsupportedImageError(
            f"has {plane_count} separate channels or focal planes, and only brightfield slides "
            "are supported: export one plane as RGB"
        )
    is_ycbcr = base.photometric == _YCBCR and base.compression in _JPEG + _JPEG_2000
    if base.dtype.kind != "u" or not (is_ycbcr or base.photometric in (_MIN_IS_BLACK, _RGB)):
        raise UnsupportedImageError(
            "is a slide whose pixels are not unsigned RGB or grey: export it as 8-bit RGB"
        )


def is_decoded_as_ycbcr(page: Any) -> bool:
    """Return whether tifffile leaves the JPEG 2000 segments of `page` in YCbCr. Reads the file."""
    is_ycbcr = page.compression == _APERIO_YCBCR or page.photometric == _YCBCR
    if not (is_ycbcr and page.compression in _JPEG_2000 and page.samplesperpixel == 3):
        return False
    handle = page.parent.filehandle
    with handle.lock:
        handle.seek(page.dataoffsets[np.argmax(page.databytecounts)])
        head = handle.read(4096)
    # OpenJPEG converts a JP2 container, subsampled chroma and the multi-component transform itself.
    if not head.startswith(b"\xff\x4f\xff\x51") or head[46:48] != b"\1\1":
        return False
    offset = 2
    while head[offset : offset + 2] != b"\xff\x52":
        offset += 2 + struct.unpack_from(">H", head, offset + 2)[0]
    return not head[offset + 8]


def read_bits_per_sample(stream: BinaryIO) -> int:
    """Return the bit depth of the first page."""
    if bits := read_first_page_tags(stream)[0].get(_BITS):
        return bits
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream) as tiff:
        return tiff.pages.first.bitspersample


def describe_tiff(stream: BinaryIO) -> tuple[int, int, str]:
    """Return the width, the height and a description of the encoding."""
    import tifffile

    with tifffile.TiffFile(stream) as tiff:
        page = tiff.pages.first
        encoding = (
            f"{page.samplesperpixel} × {page.bitspersample} bits, compression {page.compression}"
        )
        return page.imagewidth, page.imagelength, encoding


def decode_tiff(data: bytes, size: int, options: PixelOptions) -> Pixels:
    """Decode a TIFF file that contains one image."""
    import imagecodecs

    tags, has_more_pages = read_first_page_tags(io.BytesIO(data))
    layout = tags.get(_PHOTOMETRIC), tags.get(_SAMPLES, 1), tags.get(_PLANAR, 1)
    is_grey = layout == (_MIN_IS_BLACK, 1, 1) and tags.get(_BITS) in (8, 16)
    # libtiff is two to five times as fast as tifffile, but leaves other layouts to its caller.
    if (
        not has_more_pages
        and (layout == (_RGB, 3, 1) or (is_grey and b"ImageJ=" not in data[:512]))
        and _is_small_and_in_strips(tags)
        and tags.get(_COMPRESSION) in _LOSSLESS
    ):
        image = imagecodecs.tiff_decode(data)
        shape = (tags[_HEIGHT], tags[_WIDTH]) if is_grey else (tags[_HEIGHT], tags[_WIDTH], 3)
        if image.shape == shape and (is_grey or image.dtype == np.uint8):
            return apply_orientation(convert_to_uint8(image, options), tags.get(ORIENTATION, 1))
    return _decode_any_layout(data, options)


def _decode_any_layout(data: bytes, options: PixelOptions) -> Pixels:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        if _is_slide(tiff, options.decoder):
            raise SlideInputError
        if extra_page_count := sum(not page.is_reduced for page in _get_pages(tiff, 1)):
            raise VolumeInputError(f"{extra_page_count + 1:,} pages")
        page = tiff.pages.first
        # ImageJ writes a large stack behind a single page.
        check_single_frame((tiff.imagej_metadata or {}).get("images", page.imagedepth), "pages")
        return decode_page(page, options)


def check_page_complete(page: Any) -> None:
    """Raise for a truncated page, which tifffile would fill with black."""
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise EOFError


def decode_page(page: Any, options: PixelOptions) -> Pixels:
    check_size(page.imagewidth, page.imagelength)
    converts_ycbcr = get_decoder_profile(options.decoder).converts_ycbcr
    photometric, bits = page.photometric, page.bitspersample
    if photometric == _YCBCR and page.compression in _JPEG + (_JPEG_2000 if converts_ycbcr else ()):
        photometric = _RGB
    if photometric not in _CHANNEL_COUNTS:
        raise UnsupportedImageError(
            f"is in the {photometric.name} colour space: save it as greyscale or RGB"
        )
    # A fourth channel that is not declared as alpha is padding, and often 0.
    is_padded = photometric == _RGB and not any(page.extrasamples)
    has_extra_channel = any(page.extrasamples) or photometric == _RGB
    if page.samplesperpixel > _CHANNEL_COUNTS[photometric] + has_extra_channel:
        raise UnsupportedImageError(
            f"has {page.samplesperpixel} channels of unknown colour: save it as greyscale or RGB"
        )
    check_page_complete(page)
    image = page.asarray(maxworkers=1)
    if page.axes.startswith("S"):
        image = np.moveaxis(image, 0, -1)
    if converts_ycbcr and is_decoded_as_ycbcr(page):
        image = convert_ycbcr_to_rgb(image, bits)
    if photometric == _PALETTE:
        # A palette should contain 16-bit values, but some writers store 8-bit ones.
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        indices = image[..., 0] if image.ndim == 3 else image
        image = palette.astype(np.uint8).T[indices.astype(np.uint16)]
    elif photometric == _CMYK:
        colours = 255 - convert_to_uint8(image[..., :3], PixelOptions(), bits)
        key = 255 - convert_to_uint8(image[..., 3:], PixelOptions(), bits)
        image = import_opencv().multiply(colours, np.dstack([key] * 3), scale=1 / 255)
    else:
        # A depth that is not a whole number of bytes is the data's, not the container's.
        stated_bits = bits if isinstance(bits, int) and bits % 8 else None
        image = convert_to_uint8(image[..., :3] if is_padded else image, options, stated_bits)
    if photometric == _MIN_IS_WHITE:
        image = 255 - image
    return apply_orientation(image, int(page.tags.valueof(ORIENTATION, 1)))
