"""Decoding of DICOM pixel data in any transfer syntax. This module is also a pydicom plugin."""

import functools
from typing import TYPE_CHECKING, Any, BinaryIO

from numpy.typing import NDArray

from featboost.images.formats import UnsupportedImageError
from featboost.images.rasters import decode_deep_jpeg

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.pixels.decoders.base import Decoder, DecodeRunner
    from pydicom.uid import UID

# pydicom needs additional plugins for these, one of them under the GPL. imagecodecs has them all.
_DEEP_JPEG = {f"1.2.840.10008.1.2.4.{suffix}" for suffix in (51, 57, 70)}
_JPEG_LS = {f"1.2.840.10008.1.2.4.{suffix}" for suffix in (80, 81)}
_JPEG_2000 = {f"1.2.840.10008.1.2.4.{suffix}" for suffix in (90, 91, 201, 202, 203)}


def decode_stored_values(dataset: Dataset, pixel_bytes: memoryview | None) -> NDArray[Any]:
    """Decode one frame from uncompressed little-endian `pixel_bytes`, or else from `dataset`.

    Colours are RGB or palette indices.
    """
    if pixel_bytes:
        from pydicom import pixels, uid

        options = pixels.as_pixel_options(dataset, pixel_keyword="PixelData")
        return _get_decoder(uid.ExplicitVRLittleEndian).as_array(pixel_bytes, index=0, **options)[0]
    return _get_decoder(get_transfer_syntax(dataset)).as_array(dataset, index=0)[0]


def decode_frame(
    syntax: UID, stream: BinaryIO, index: int, options: dict[str, Any]
) -> NDArray[Any]:
    """Decode frame `index` from a `stream` that is positioned at the start of the pixel data."""
    return _get_decoder(syntax).as_array(stream, index=index, **options)[0]


def get_transfer_syntax(dataset: Dataset) -> UID:
    from pydicom import uid

    if syntax := dataset.file_meta.get("TransferSyntaxUID"):
        return syntax
    # A file without a preamble does not state its encoding, but pydicom has detected it.
    is_implicit, is_little_endian = dataset.original_encoding
    if is_implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


@functools.cache
def _get_decoder(syntax: UID) -> Decoder:
    from pydicom.pixels import get_decoder

    if is_available(syntax):
        # A new instance, so that pydicom's global decoders remain as the user configured them.
        decoder = type(get_decoder(syntax))(syntax)
        decoder.add_plugin("imagecodecs", (__name__, "decode"))
        return decoder
    try:
        if (decoder := get_decoder(syntax)).is_available:
            return decoder
    except NotImplementedError:
        pass
    raise UnsupportedImageError(f"is compressed as {syntax.name}: save it uncompressed")


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes `syntax`. pydicom requires this name."""
    return syntax in _DEEP_JPEG | _JPEG_LS | _JPEG_2000


def decode(data: bytes, runner: DecodeRunner) -> bytes:
    """Return the components as encoded. pydicom then corrects signs and converts colours."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG_2000:
        values = imagecodecs.jpeg2k_decode(data)
    elif runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(data)
    else:
        values = decode_deep_jpeg(data, "RGB" if runner.samples_per_pixel == 3 else None)
    is_planar = values.ndim == 3 and values.shape[:2] != (runner.rows, runner.columns)
    runner.set_option("planar_configuration", int(is_planar))
    return values.astype(runner.pixel_dtype, copy=False).tobytes()
