"""Detection of file formats, and the errors with which a file is rejected."""

import functools
import logging
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from featboost.errors import BadImageError, FeatboostError
from featboost.images.companion_files import find_companion_file, find_pair_partner

# As 8-bit RGB this is 300 MB, and each thread holds one image.
MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 800_000_000
MAX_SLICES = 100_000

RASTER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".jpe", ".jfif", ".jp2")
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".qptiff")
NIFTI_SUFFIXES = (".nii", ".nii.gz", ".nii.bz2")
MGH_SUFFIXES = (".mgz", ".mgh")
PAIR_SUFFIXES = (".img", ".img.gz", ".hdr", ".hdr.gz")
NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
VOXEL_SUFFIXES = NIFTI_SUFFIXES + MGH_SUFFIXES + PAIR_SUFFIXES + NRRD_SUFFIXES + METAIMAGE_SUFFIXES
# Most of these cannot be read. They are listed so that they are reported, not silently ignored.
OTHER_SUFFIXES = (
    *(".avif", ".heic", ".heif", ".jxl", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".psd", ".tga"),
    *(".czi", ".nd2", ".lif", ".vsi", ".isyntax", ".cr2", ".nef", ".dng", ".exr", ".vms", ".vmu"),
)
IMAGE_SUFFIXES = (
    RASTER_SUFFIXES
    + TIFF_SUFFIXES
    + DICOM_SUFFIXES
    + SLIDE_SUFFIXES
    + VOXEL_SUFFIXES
    + OTHER_SUFFIXES
)
_FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy", ".npz", ".pth")
_SUFFIX = re.compile(f"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES + _FEATURE_SUFFIXES))})$")

HEAD_BYTES = 132

# DICOM comes first, because its preamble may be a TIFF header.
_SIGNATURES = re.compile(
    rb"(?P<DICOM>.{128}DICM|[\x02\x08]\0[\0-\x18]\0(?:UL|CS|UI|OB|.\0\0\0)|\0\x08\0[\0-\x18](?:UL|CS|UI))"
    rb"|(?P<JPEG>\xff\xd8\xff)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<BMP>BM.{4}\0\0\0\0)"
    rb"|(?P<WEBP>RIFF.{4}WEBP)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<AVIF>.{4}ftypavi[fs])"
    rb"|(?P<PPM>P[1-6]\s+[#\d])",
    re.DOTALL,
)


class UnsupportedImageError(FeatboostError):
    """An image cannot be used. The message is a predicate, whose subject is the image's name."""


class SlideInputError(UnsupportedImageError):
    """A whole slide was given where a single image is expected."""

    def __str__(self) -> str:
        return "is a whole slide, which is read tile by tile: pass its path to extract or predict"


class VolumeInputError(UnsupportedImageError):
    """A volume was given where a single image is expected. The argument describes its contents."""

    def __str__(self) -> str:
        return (
            f"contains {self.args[0]}, which are read as a volume: "
            "pass its path to extract or predict"
        )


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any failure to read an image to a BadImageError that starts with `name`."""
    _disable_decoder_logging()
    try:
        yield
    except UnsupportedImageError as error:
        raise BadImageError(f"{name} {error}.") from error
    except FeatboostError, ImportError:
        raise
    except MemoryError as error:
        raise BadImageError(f"{name} needs more memory to decode than is available.") from error
    except Exception as error:
        # Decoders raise every type of exception on corrupt input, and may quote a patient's header.
        if isinstance(error, OSError) and error.filename is not None:
            raise BadImageError(f"{name} cannot be opened: {error.strerror}.") from error
        raise BadImageError(f"{name} is truncated or corrupt, and cannot be decoded.") from error


@functools.cache
def _disable_decoder_logging() -> None:
    """Silence the decoders, whose log records name no file. Those that matter are also raised.

    A NullHandler disables the last-resort handler; a program that configures logging still gets them.
    """
    for library in ("imagecodecs", "tifffile", "pydicom", "PIL"):
        logging.getLogger(library).addHandler(logging.NullHandler())
    warnings.filterwarnings("ignore", module=r"(pydicom|PIL|tifffile|nibabel|featboost\.images)\.")


def strip_suffix(name: str) -> str:
    """Remove an image's or feature file's extension. In "B12.2" the dot belongs to the id."""
    match = _SUFFIX.search(name)
    return name[: match.start()] if match else name


def detect_format(head: bytes) -> str | None:
    """Return the format whose signature starts `head`, or None."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def detect_file_format(file: str) -> str | None:
    """Return the format of the content of `file`, whatever its extension."""
    with open(file, "rb", buffering=0) as stream:
        return detect_format(stream.read(HEAD_BYTES))


def is_dicom(file: str) -> bool:
    """Return whether `file` is readable and has a DICOM signature."""
    with suppress(OSError):
        return detect_file_format(file) == "DICOM"
    return False


def is_voxel_file(file: str) -> bool:
    """Return whether `file` is a NIfTI, Analyze, MGH, NRRD or MetaImage volume."""
    name = file.lower()
    if name.endswith(".img"):
        # Without a header file, this extension is also used for DICOM.
        return find_pair_partner(file) is not None
    return name.endswith(VOXEL_SUFFIXES)


def read_first_page_tags(stream: BinaryIO) -> tuple[dict[int, int], bool]:
    """Return the scalar tags of the first IFD of a TIFF file or EXIF block, and whether more follow.

    This costs a tenth of tifffile's full parse. BigTIFF needs that, and gives ({}, True).
    """
    head = stream.read(8)
    order = "<" if head.startswith(b"II") else ">"
    version, offset = struct.unpack_from(order + "HI", head, 2)
    if version != 42:
        return {}, True
    stream.seek(offset)
    (count,) = struct.unpack(order + "H", stream.read(2))
    entries = struct.iter_unpack(order + "HHII", stream.read(12 * count))
    # Type 3 is SHORT, which occupies the first two of the value's four bytes.
    shift = 0 if order == "<" else 16
    tags = {
        tag: value >> shift & 0xFFFF if value_type == 3 else value
        for tag, value_type, length, value in entries
        if length == 1
    }
    return tags, any(stream.read(4))


def check_size(width: int, height: int) -> None:
    """Reject an oversized image from its header, before memory is allocated for it."""
    if width * height > MAX_PIXELS:
        raise UnsupportedImageError(
            f"has {width:,} × {height:,} pixels, more than the limit of {MAX_PIXELS:,} for an "
            "image that is not a tiled whole slide"
        )


def check_slice_count(count: int) -> None:
    """Reject a volume file from its header if it has no slices, or too many."""
    if not 0 < count <= MAX_SLICES:
        raise UnsupportedImageError(f"has {count:,} slices; the limit is 1 to {MAX_SLICES:,}")


def check_single_frame(count: int, unit: str) -> None:
    """Reject a file of `count` images: using only the first would silently lose the others."""
    if count > 1:
        raise UnsupportedImageError(f"contains {count:,} {unit}: save each as a separate file")


def get_file_stamp(file: str | os.PathLike[str]) -> tuple[int, int, int]:
    """Return the size, mtime and ctime of `file`, combined with those of its companion file."""
    status = os.stat(file)
    companion = find_companion_file(os.fspath(file))
    if companion is None:
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    other = os.stat(companion)
    return (
        status.st_size + other.st_size,
        max(status.st_mtime_ns, other.st_mtime_ns),
        max(status.st_ctime_ns, other.st_ctime_ns),
    )
