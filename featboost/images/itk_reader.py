"""NRRD and MetaImage volumes, through SimpleITK."""

import math
import os
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from featboost.images.companion_files import find_companion_file, read_text_header
from featboost.images.formats import NRRD_SUFFIXES, UnsupportedImageError

_CHUNK_BYTES = 2**20
_SKIP_FIELDS = ("headersize", "byteskip", "lineskip")
_ORDER_FIELDS = ("endian", "binarydatabyteordermsb", "elementbyteordermsb")


class ItkReader:
    """A `VoxelReader`. A fourth axis and non-RGB components both enumerate volumes."""

    is_seekable = False
    slope = 1.0
    intercept = 0.0

    def __init__(self, file: str) -> None:
        import SimpleITK

        is_nrrd = file.lower().endswith(NRRD_SUFFIXES)
        self.format = "NRRD" if is_nrrd else "MetaImage"
        header = read_text_header(file)
        self._data_file = _resolve_data_file(file, header.data_file) if header.data_file else file
        self._data_offset = 0 if header.data_file else header.length
        encoding = header.fields.get("encoding", "raw").lower()
        self._is_deflated = (
            encoding in ("gz", "gzip") or header.fields.get("compresseddata", "").lower() == "true"
        )

        SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
        reader: Any = SimpleITK.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(file)
        reader.ReadImageInformation()
        self._reader = reader

        sizes = reader.GetSize()
        component_count = reader.GetNumberOfComponents()
        example = SimpleITK.Image([1, 1], reader.GetPixelID())
        self.dtype: np.dtype[Any] = SimpleITK.GetArrayViewFromImage(example).dtype
        if self.dtype.kind not in "uif":
            raise UnsupportedImageError("contains complex numbers: save it as greyscale")
        is_sequence = any(kind in header.fields.get("kinds", "") for kind in ("list", "time"))
        self._is_rgb = component_count in (3, 4) and self.dtype == np.uint8 and not is_sequence
        width, height, depth = (*sizes, 1)[:3]
        volume_count = math.prod(sizes[3:]) * (1 if self._is_rgb else component_count)
        self.shape = width, height, depth, volume_count
        self._component_count = component_count

        directions = np.reshape(reader.GetDirection(), (len(sizes), len(sizes)))
        axes = (directions * reader.GetSpacing()).T[:3, :3]
        self.axes = np.eye(3)
        self.axes[: len(axes), : len(axes)] = axes

        length = math.prod(sizes) * component_count * self.dtype.itemsize
        stored_length = os.path.getsize(self._data_file) - self._data_offset
        self.compression_ratio = length / max(stored_length, 1)
        # Checked here because ITK prints its own diagnostics for truncated data.
        is_raw = encoding == "raw" and header.fields.get("binarydata", "").lower() != "false"
        self._is_streamable = (
            (is_raw or self._is_deflated)
            and component_count == 1
            and not any(header.fields.get(key, "0") != "0" for key in _SKIP_FIELDS)
            and not any(
                header.fields.get(key, "").lower() in ("big", "true") for key in _ORDER_FIELDS
            )
        )
        if is_raw and not self._is_deflated and stored_length < length:
            raise EOFError
        if stored_length < int(header.fields.get("compresseddatasize", 0)):
            raise EOFError

    def iter_planes(self, plane_count: int) -> Iterator[NDArray[Any]] | None:
        """Stream the first volume, `plane_count` planes at a time, if its layout allows that.

        ITK can only decode an entire file, which is too slow for inspecting every file of a study.
        """
        return self._stream_planes(plane_count) if self._is_streamable else None

    def _stream_planes(self, plane_count: int) -> Iterator[NDArray[Any]]:
        width, height, depth, _ = self.shape
        with open(self._data_file, "rb") as stream:
            stream.seek(self._data_offset)
            read = _Inflater(stream).read if self._is_deflated else stream.read
            for start in range(0, depth, plane_count):
                count = min(plane_count, depth - start)
                data = read(count * height * width * self.dtype.itemsize)
                yield np.frombuffer(data, self.dtype).reshape(count, height, width).T

    def read_region(self, region: tuple[slice, ...]) -> NDArray[Any]:
        values = np.asarray(_ImageBuffer(self._reader.Execute()))
        if self._is_deflated:
            self._verify_checksum(values)
        width, height, depth, _ = self.shape
        values = values.reshape(-1, depth, height, width, self._component_count)
        values = values.transpose(3, 2, 1, 0, 4)
        values = values[..., :3] if self._is_rgb else values.reshape(self.shape)
        return values[region]

    def _verify_checksum(self, values: NDArray[Any]) -> None:
        """Raise if the compressed data are corrupt: ITK returns them without checking."""
        with open(self._data_file, "rb") as stream:
            stream.seek(-8, os.SEEK_END)
            trailer = stream.read()
            if self.format == "NRRD":
                is_intact = zlib.crc32(values.data) == int.from_bytes(trailer[:4], "little")
            else:
                is_intact = zlib.adler32(values.data) == int.from_bytes(trailer[4:], "big")
            if is_intact:
                return
            # ITK may have swapped bytes or axes, so only zlib can tell.
            stream.seek(self._data_offset)
            inflater = _Inflater(stream)
            while inflater.read(_CHUNK_BYTES):
                pass


class _Inflater:
    """Reads a zlib or gzip stream. It raises if the stream is truncated or its checksum is wrong."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def read(self, length: int) -> bytes:
        data = b""
        while len(data) < length and not self._decompressor.eof:
            chunk = self._decompressor.unconsumed_tail or self._stream.read(_CHUNK_BYTES)
            part = self._decompressor.decompress(chunk, length - len(data))
            if not (part or chunk):
                raise EOFError
            data += part
        return data


class _ImageBuffer:
    """Exposes an ITK image to NumPy without a copy, and keeps it alive as the array's base."""

    def __init__(self, image: Any) -> None:
        import SimpleITK

        self._image = image
        self.__array_interface__ = SimpleITK.GetArrayViewFromImage(image).__array_interface__


def _resolve_data_file(header_file: str, name: str) -> str:
    if name.split()[0].upper() == "LIST" or "%" in name:
        raise UnsupportedImageError(
            "stores its slices in several data files: save it as one .nrrd or .mha file"
        )
    # A header from an untrusted source must not make the reader open an arbitrary file.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise UnsupportedImageError(
            "names a data file outside its directory: put the data file beside it, and use its name"
        )
    if (data_file := find_companion_file(header_file)) is None:
        raise UnsupportedImageError(f"needs the data file {name}, which does not exist")
    return data_file
