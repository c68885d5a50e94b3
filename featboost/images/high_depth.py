"""Raster files with more than 8 bits per sample, whose format does not state how many are used."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featboost.errors import BadImageError
from featboost.images.formats import (
    DICOM_SUFFIXES,
    HEAD_BYTES,
    MAX_FILE_BYTES,
    SLIDE_SUFFIXES,
    VOXEL_SUFFIXES,
    check_size,
    detect_file_format,
    detect_format,
    translate_read_errors,
)
from featboost.images.profiles import LATEST_DECODER
from featboost.images.rasters import (
    decode_deep_jpeg,
    decode_sampled_png,
    open_with_pillow,
    read_jpeg_header,
)
from featboost.images.tiff import detect_tiff_kind, read_bits_per_sample

# Not opened, since their formats have 8 bits or state their own scale.
_SKIPPED_SUFFIXES = (".bmp", ".webp", ".gif", *DICOM_SUFFIXES, *SLIDE_SUFFIXES, *VOXEL_SUFFIXES)
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_SAMPLED_JPEG_COUNT = 32
_SAMPLED_PAGE_COUNT = 8


def find_high_depth_files(files: Sequence[str]) -> list[str]:
    """Return the `files` to which the study's bit depth applies, judging by their headers."""
    jpeg_files = [file for file in files if file.lower().endswith(_JPEG_SUFFIXES)]
    # 16-bit JPEG is too rare to justify opening every JPEG file.
    sampled_jpeg_files = jpeg_files[:: len(jpeg_files) // _SAMPLED_JPEG_COUNT + 1]
    skipped = _SKIPPED_SUFFIXES + _JPEG_SUFFIXES
    other_files = [file for file in files if not file.lower().endswith(skipped)]
    return list(filter(_has_unstated_depth, other_files + sampled_jpeg_files))


def _has_unstated_depth(file: str) -> bool:
    with suppress(BadImageError), translate_read_errors(file), open(file, "rb") as stream:
        head = stream.read(HEAD_BYTES)
        stream.seek(0)
        match detect_format(head):
            case "PNG":
                return head[24] == 16
            case "JPEG":
                return read_jpeg_header(stream).bits == 16
            case "TIFF":
                if read_bits_per_sample(stream) not in (16, 32, 64):
                    return False
                stream.seek(0)
                return detect_tiff_kind(stream, LATEST_DECODER) != "slide"
            case "JPEG2000" | "PPM":
                return open_with_pillow(stream).mode.startswith(("I", "F"))
    return False


def iter_stored_values(file: str) -> Iterator[NDArray[Any]]:
    """Yield the unscaled H×W or H×W×C values of `file`, or of a few pages of a TIFF stack."""
    image_format = detect_file_format(file)
    if image_format == "TIFF":
        import tifffile

        with tifffile.TiffFile(file, is_ome=False) as tiff:
            indices = np.linspace(0, len(tiff.pages) - 1, _SAMPLED_PAGE_COUNT).round().astype(int)
            for index in np.unique(indices).tolist():
                page = tiff.pages[index].aspage()
                check_size(page.imagewidth, page.imagelength)
                values = page.asarray(maxworkers=1)
                yield np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
    elif Path(file).stat().st_size <= MAX_FILE_BYTES:
        data = Path(file).read_bytes()
        if image_format == "PNG":
            yield decode_sampled_png(data)
        elif image_format == "JPEG":
            header = read_jpeg_header(io.BytesIO(data))
            check_size(header.width, header.height)
            yield decode_deep_jpeg(data)
        else:
            image = open_with_pillow(io.BytesIO(data))
            check_size(*image.size)
            yield np.asarray(image)
