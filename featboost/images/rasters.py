"""Decoders of JPEG and PNG, and of rarer formats through Pillow."""

import io
import struct
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.images.arrays import (
    Pixels,
    apply_orientation,
    compute_half_length,
    convert_to_uint8,
    convert_ycbcr_to_rgb,
)
from featboost.images.formats import (
    MAX_PIXELS,
    UnsupportedImageError,
    check_single_frame,
    check_size,
    read_first_page_tags,
)
from featboost.images.profiles import get_decoder_profile

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION = 274
_PILLOW_FORMATS = ("BMP", "WEBP", "GIF", "JPEG2000", "AVIF", "PPM")
# Inferring a study's bit depth decodes a sample of its files, which extraction then reuses.
_sampled_pngs: dict[bytes, NDArray[Any]] = {}
_MAX_SAMPLED_BYTES = 64_000_000


class JpegHeader(NamedTuple):
    """`coarseness` is the sum of the first quantization table. JFIF colour is YCbCr."""

    width: int
    height: int
    bits: int
    channels: int
    is_lossless: bool
    orientation: int
    coarseness: int
    is_jfif: bool


def read_jpeg_header(stream: BinaryIO) -> JpegHeader:
    """Parse the segments before the first scan."""
    stream.seek(2)
    frame = orientation = None
    coarseness = 0
    is_jfif = False
    while True:
        marker, length = struct.unpack(">xBH", stream.read(4))
        if marker == 0xFF:  # Fill bytes may precede any marker.
            stream.seek(-3, io.SEEK_CUR)
            continue
        if marker == 0xDA or length < 2:
            break
        segment = stream.read(length - 2)
        if marker == 0xE0 and segment.startswith(b"JFIF\0"):
            is_jfif = True
        elif marker == 0xE1 and segment.startswith(b"Exif\0"):
            orientation = orientation or _parse_exif_orientation(segment[6:])
        elif marker == 0xDB:
            coarseness = coarseness or sum(segment[1:65])
        elif marker >> 4 == 0xC and marker not in (0xC4, 0xC8, 0xCC) and frame is None:
            bits, height, width, channels = struct.unpack_from(">BHHB", segment)
            frame = width, height, bits, channels, marker & 3 == 3
    if frame is None:
        raise EOFError
    return JpegHeader(*frame, orientation or 1, coarseness, is_jfif)


def decode_jpeg(data: bytes, size: int, options: PixelOptions) -> Pixels:
    """Decode at the smallest scale of 1, 1/2, 1/4 and 1/8 whose edges are at least `size`."""
    import simplejpeg

    header = read_jpeg_header(io.BytesIO(data))
    width, height = header.width, header.height
    check_size(width, height)
    # simplejpeg reads only 8 bits, and overruns its buffer when it scales a lossless file.
    if header.bits != 8 or header.is_lossless:
        return apply_orientation(_decode_unscaled_jpeg(data, header, options), header.orientation)
    # The other multiples of 1/8 have no SIMD code, and are slower than decoding at full size.
    for _ in range(3):
        if min(height, width) >= 2 * size:
            height, width = compute_half_length(height, size), compute_half_length(width, size)
    # The fast DCT and upsampling would save a tenth, but change pixels by 1.5 levels on average.
    color_space = "gray" if header.channels == 1 else "rgb"
    image = simplejpeg.decode_jpeg(data, color_space, min_height=height, min_width=width)
    return apply_orientation(image[..., 0] if header.channels == 1 else image, header.orientation)


def _decode_unscaled_jpeg(data: bytes, header: JpegHeader, options: PixelOptions) -> Pixels:
    # libjpeg cannot convert the colours of a lossless stream.
    is_unconverted = header.is_lossless and header.channels == 3
    values = decode_deep_jpeg(data, "RGB" if is_unconverted else None)
    if is_unconverted and header.is_jfif and get_decoder_profile(options.decoder).converts_ycbcr:
        values = convert_ycbcr_to_rgb(values, header.bits)
    return convert_to_uint8(values, options, None if header.bits in (8, 16) else header.bits)


def decode_deep_jpeg(data: bytes, color_space: str | None = None) -> NDArray[Any]:
    """Decode a 12-bit, 16-bit or lossless JPEG. Any `color_space` disables colour conversion."""
    import imagecodecs

    # libjpeg silently fills the rest of a truncated image with grey.
    if data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise EOFError
    return imagecodecs.jpeg_decode(data, colorspace=color_space, outcolorspace=color_space)


def _parse_exif_orientation(exif: bytes) -> int:
    try:
        return read_first_page_tags(io.BytesIO(exif))[0].get(ORIENTATION, 1)
    except struct.error:
        return 1  # Viewers also display an image with invalid EXIF as it is stored.


def parse_png_size(head: bytes) -> tuple[int, int]:
    """Return the width and height in a PNG header."""
    width, height = struct.unpack_from(">II", head, 16)
    return width, height


def decode_png(data: bytes, size: int, options: PixelOptions) -> Pixels:
    """Decode with libpng, which unlike Pillow preserves 16-bit colour."""
    import imagecodecs

    check_size(*parse_png_size(data))
    orientation = 1
    offset = 8
    chunk_type = b""
    while chunk_type != b"IDAT":
        length, chunk_type, first_value = struct.unpack_from(">I4sI", data, offset)
        if chunk_type == b"acTL":
            check_single_frame(first_value, "frames")
        elif chunk_type == b"eXIf":
            orientation = _parse_exif_orientation(data[offset + 8 : offset + 8 + length])
        offset += length + 12
    values = _sampled_pngs.pop(data, None) if _sampled_pngs and data[24] == 16 else None
    if values is None:
        values = imagecodecs.png_decode(data)
    return apply_orientation(convert_to_uint8(values, options), orientation)


def decode_sampled_png(data: bytes) -> NDArray[Any]:
    """Return the stored values of a PNG, and retain them for one later call of `decode_png`."""
    import imagecodecs

    check_size(*parse_png_size(data))
    values = _sampled_pngs[data] = imagecodecs.png_decode(data)
    while (
        sum(len(key) + array.nbytes for key, array in _sampled_pngs.copy().items())
        > _MAX_SAMPLED_BYTES
    ):
        _sampled_pngs.pop(next(iter(_sampled_pngs)), None)
    return values


def open_with_pillow(stream: BinaryIO) -> Image:
    """Read the header with Pillow, restricted to the formats that `detect_format` recognizes."""
    from PIL import Image

    Image.init()
    try:
        return Image.open(stream, formats=[name for name in _PILLOW_FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise UnsupportedImageError(f"has more than the limit of {MAX_PIXELS:,} pixels") from error


def decode_with_pillow(data: bytes, size: int, options: PixelOptions) -> Pixels:
    """Decode BMP, WebP, GIF, JPEG 2000, AVIF or PPM."""
    image = open_with_pillow(io.BytesIO(data))
    check_size(*image.size)
    return convert_pillow_image(image, options)


def convert_pillow_image(image: Image, options: PixelOptions) -> Pixels:
    """Return the pixels of `image` at full size, with its EXIF orientation applied."""
    # A phone's JPEG may contain a preview or a depth map as additional frames.
    if image.format != "MPO":
        check_single_frame(getattr(image, "n_frames", 1), "frames")
    image.load()
    orientation = image.getexif().get(ORIENTATION, 1)
    # Pillow's own conversion clips high-depth grey to white.
    if not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode == "L" else "RGB"
        if image.has_transparency_data:
            mode = "RGBA"
        if image.mode != mode:
            image = image.convert(mode)
    return apply_orientation(convert_to_uint8(np.array(image), options), orientation)
