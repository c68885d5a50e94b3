"""NIfTI, Analyze and MGH volumes, through nibabel."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featboost.images.companion_files import find_pair_partner
from featboost.images.formats import MGH_SUFFIXES, PAIR_SUFFIXES, UnsupportedImageError

# Space for extensions and trailing tags after the voxels of a gzip file.
_MAX_TRAILING_BYTES = 2**20
_RAS_TO_LPS = np.array([-1, -1, 1])


class NibabelReader:
    """A `VoxelReader`. All axes after the third enumerate volumes."""

    is_seekable = True

    def __init__(self, file: str) -> None:
        import nibabel
        from nibabel.arrayproxy import ArrayProxy

        name = file.lower()
        if name.endswith(PAIR_SUFFIXES) and find_pair_partner(file) is None:
            raise UnsupportedImageError(
                "is half of a .hdr/.img pair: put both files in one directory, with the same stem"
            )
        image: Any = nibabel.load(file)
        proxy = image.dataobj
        if proxy.dtype.kind not in "uif":
            raise UnsupportedImageError("contains colours or complex numbers: save it as greyscale")
        self.format = "MGH" if name.endswith(MGH_SUFFIXES) else "NIfTI"
        width, height, depth = map(int, (*image.shape, 1, 1)[:3])
        self.shape = width, height, depth, int(math.prod(image.shape[3:]))
        self.dtype: np.dtype[Any] = proxy.dtype
        self.slope = float(proxy.slope)
        self.intercept = float(proxy.inter)
        self.axes = _read_axes(image)

        self._data_file: str = image.file_map["image"].filename
        self._offset = int(proxy.offset)
        self._length = self._offset + math.prod(self.shape) * self.dtype.itemsize
        self.compression_ratio = self._length / max(os.path.getsize(self._data_file), 1)
        self._proxy = ArrayProxy(
            self._data_file, (self.shape, self.dtype, self._offset), mmap=False, keep_file_open=True
        )

    def iter_planes(self, plane_count: int) -> Iterator[NDArray[Any]]:
        for start in range(0, self.shape[2], plane_count):
            yield self._proxy[:, :, start : start + plane_count, 0]

    def read_region(self, region: tuple[slice, ...]) -> NDArray[Any]:
        is_complete = region == tuple(slice(0, length) for length in self.shape)
        if is_complete and self._data_file.lower().endswith((".gz", ".mgz")):
            import imagecodecs

            # One libdeflate call is three times as fast as a zlib stream.
            data = imagecodecs.gzip_decode(
                Path(self._data_file).read_bytes(), out=self._length + _MAX_TRAILING_BYTES
            )
            # It stops after the first member of a multi-member file.
            if len(data) >= self._length:
                return np.ndarray(self.shape, self.dtype, data, self._offset, order="F")
        return self._proxy[region]


def _read_axes(image: Any) -> NDArray[np.float64]:
    """Return the axes of the first invertible transform: the default, the qform or the spacings."""
    header = image.header
    affines = [image.affine]
    if hasattr(header, "get_qform") and header["qform_code"] > 0:
        affines.append(header.get_qform())
    if hasattr(header, "get_base_affine"):
        affines.append(header.get_base_affine())
    for affine in affines:
        axes = affine[:3, :3].T
        if np.isfinite(axes).all() and np.linalg.matrix_rank(axes) == 3:
            return axes * _RAS_TO_LPS
    return np.eye(3)
