"""The format and size of an image, from its header alone."""

from typing import NamedTuple

from featboost.images.dicom_headers import describe_dicom
from featboost.images.formats import (
    HEAD_BYTES,
    UnsupportedImageError,
    detect_format,
    is_voxel_file,
    translate_read_errors,
)
from featboost.images.profiles import LATEST_DECODER
from featboost.images.rasters import open_with_pillow, parse_png_size, read_jpeg_header
from featboost.images.slides import detect_file_kind, open_slide
from featboost.images.tiff import describe_tiff
from featboost.images.volumes import open_voxel_volume


class ImageInfo(NamedTuple):
    """A format such as "JPEG", "PNG", "TIFF", "DICOM" or "slide", and the stored size.

    `header` describes the encoding or, for DICOM, the acquisition.
    """

    format: str
    width: int
    height: int
    header: str


def require_known_format(data: bytes) -> str:
    """Return the format of content that starts with `data`; raise if it is unsupported."""
    if not data:
        raise UnsupportedImageError("is empty")
    if image_format := detect_format(data):
        return image_format
    if data.startswith(b"version https://git-lfs"):
        raise UnsupportedImageError("is a Git LFS pointer: fetch the image with `git lfs pull`")
    raise UnsupportedImageError("is not in a supported format, such as JPEG, PNG, TIFF or DICOM")


def describe_image(file: str, decoder: int = LATEST_DECODER) -> ImageInfo:
    """Return the actual format and size of `file`, whatever its extension, without decoding it."""
    with translate_read_errors(file), open(file, "rb") as stream:
        if detect_file_kind(file, decoder) == "slide":
            return ImageInfo("slide", *open_slide(file).size, "")
        if is_voxel_file(file):
            volume = open_voxel_volume(file)
            return ImageInfo(volume.reader.format, *volume.size, "")
        head = stream.read(HEAD_BYTES)
        stream.seek(0)
        match image_format := require_known_format(head):
            case "JPEG":
                jpeg = read_jpeg_header(stream)
                encoding = f"{jpeg.channels} × {jpeg.bits} bits, coarseness {jpeg.coarseness}"
                return ImageInfo(image_format, jpeg.width, jpeg.height, encoding)
            case "PNG":
                encoding = f"{head[24]} bits, colour type {head[25]}"
                return ImageInfo(image_format, *parse_png_size(head), encoding)
            case "TIFF":
                return ImageInfo(image_format, *describe_tiff(stream))
            case "DICOM":
                return ImageInfo(image_format, *describe_dicom(stream))
        image = open_with_pillow(stream)
        return ImageInfo(image_format, *image.size, image.mode)
