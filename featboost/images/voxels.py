"""Slicing of voxel arrays, independent of the file format."""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from featboost.config import Modality, PixelOptions
from featboost.images.arrays import (
    AIR_TO_BONE,
    Pixels,
    compute_value_range,
    compute_window_bounds,
    parse_window,
    rescale_intensity,
)
from featboost.images.formats import check_size, check_slice_count
from featboost.images.orientation import AXIAL, apply_radiological_view, compute_slice_normal
from featboost.images.profiles import get_decoder_profile
from featboost.images.voxel_statistics import BLOCK_VOXELS, estimate_modality

# A compressed file can only be read from its start, so this much of each pass is cached.
SLAB_BYTES = 170_000_000
# Decoder 2 treats a volume as CT if any value is this low.
_MAX_AIR_VALUE = -900


class VoxelReader(Protocol):
    """A file's stored values, indexed by x, y, z and volume.

    Row i of `axes` is the step along axis i in LPS coordinates. An RGB file has a fifth axis.
    `is_seekable` is false if reading any region decodes the entire file.
    """

    format: str
    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]
    axes: NDArray[np.float64]
    slope: float
    intercept: float
    is_seekable: bool
    compression_ratio: float

    def iter_planes(self, plane_count: int) -> Iterator[NDArray[Any]] | None:
        """Stream the first volume along z, or return None if the file must be decoded entirely."""

    def read_region(self, region: tuple[slice, ...]) -> NDArray[Any]:
        """Return the stored values in `region`, which has a slice for each axis of `shape`."""


class VoxelVolume:
    """Volumes that are sliced across their thick axis or, if the voxels are isotropic, axially."""

    def __init__(self, reader: VoxelReader) -> None:
        self.reader = reader
        shape, volume_count = reader.shape[:3], reader.shape[3]
        spacings = np.linalg.norm(reader.axes, axis=1)
        directions = reader.axes / spacings[:, None]
        if min(shape) == 1:
            self._axis = shape.index(1)
        elif spacings.max() > 1.1 * np.median(spacings):
            self._axis = int(spacings.argmax())
        else:
            self._axis = int(np.abs(directions[:, AXIAL]).argmax())
        self._directions = np.delete(directions, self._axis, axis=0)
        self._is_reversed = directions[self._axis] @ compute_slice_normal(*self._directions) < 0

        self.size: tuple[int, int] = tuple(np.delete(shape, self._axis).tolist())
        self._slice_count = shape[self._axis]
        check_size(*self.size)
        check_slice_count(self._slice_count * volume_count)
        self.slice_counts = [self._slice_count] * volume_count

        slice_bytes = math.prod(self.size) * reader.dtype.itemsize
        slab_slices = max(SLAB_BYTES // slice_bytes, 1)
        if not reader.is_seekable:
            slab_slices = self._slice_count * volume_count
        self._slices_per_slab = min(slab_slices, self._slice_count)
        self._volumes_per_slab = max(slab_slices // self._slice_count, 1)
        self._lock = threading.RLock()

    def has_conflicting_geometry(self, other: VoxelVolume) -> bool:
        """Return whether `other` orders its slices differently, and is no reorientation of this grid."""
        if (self._axis, self._is_reversed) == (other._axis, other._is_reversed):
            return False
        spacings = [np.sort(np.linalg.norm(volume.reader.axes, axis=1)) for volume in (self, other)]
        return not np.allclose(spacings[0], spacings[1], rtol=0.01)

    def read_slice(self, index: int, options: PixelOptions) -> Pixels:
        volume_index, slice_index = divmod(index, self._slice_count)
        volume_slab, volume_offset = divmod(volume_index, self._volumes_per_slab)
        slice_slab, slice_offset = divmod(slice_index, self._slices_per_slab)
        stored = self._get_slab(volume_slab, slice_slab)[volume_offset, slice_offset]
        # Transposed, the slice's rows are contiguous in memory.
        stored = apply_radiological_view(stored.swapaxes(0, 1), *self._directions)
        if stored.ndim == 3:
            return stored
        if stored.dtype.kind == "f":
            stored = np.nan_to_num(stored, posinf=0, neginf=0)
        slope, intercept = self.reader.slope, self.reader.intercept
        if window := options.window or self._get_ct_window(options):
            black, white = compute_window_bounds(*parse_window(window))
            return rescale_intensity(
                stored, (black - intercept) / slope, (white - intercept) / slope
            )
        if stored.dtype == np.uint8:
            return stored
        low, high = map(float, compute_value_range(stored, options))
        return rescale_intensity(stored, *((low, high) if slope > 0 else (high, low)))

    def prefetch(self) -> None:
        """Cache the values of a compressed file, if they are one slab of bounded size."""
        byte_count = math.prod(self.reader.shape) * self.reader.dtype.itemsize
        if self.reader.compression_ratio > 1 and byte_count <= SLAB_BYTES:
            self._get_slab(0, 0)

    def iter_value_blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the first volume's rescaled values in file order, a few planes at a time."""
        width, height, depth, _ = self.reader.shape
        step = max(BLOCK_VOXELS // (width * height), 1)
        blocks = self.reader.iter_planes(step)
        if blocks is None:
            slab = self._get_slab(0, 0)[0]
            values = np.moveaxis(slab[::-1] if self._is_reversed else slab, 0, self._axis)
            blocks = (values[:, :, start : start + step] for start in range(0, depth, step))
        for block in blocks:
            yield block.astype(np.float32) * self.reader.slope + self.reader.intercept

    @property
    def can_hold_hounsfield_units(self) -> bool:
        """False for plain 8-bit values, which are already display values."""
        return bool(self.reader.dtype != np.uint8 or self.reader.intercept < 0)

    @functools.cached_property
    def estimated_modality(self) -> Modality | None:
        """The modality that this file's values indicate, or None if they are inconclusive."""
        if not self.can_hold_hounsfield_units:
            return None
        return estimate_modality(self.iter_value_blocks())

    def _get_ct_window(self, options: PixelOptions) -> str | None:
        if not get_decoder_profile(options.decoder).uses_study_intensity:
            is_ct = self._contains_air
        elif modality := options.effective_modality or self.estimated_modality:
            # A study without voxel files, as one of DICOM series, has recorded no modality.
            is_ct = modality == "ct" and self.can_hold_hounsfield_units
        else:
            is_ct = options.ct_window is not None and self.can_hold_hounsfield_units
        return (options.ct_window or AIR_TO_BONE) if is_ct else None

    @functools.cached_property
    def _contains_air(self) -> bool:
        slab = self._get_slab(0, 0)
        bounds = np.array([np.nanmin(slab), np.nanmax(slab)], float)
        return bool((bounds * self.reader.slope + self.reader.intercept).min() <= _MAX_AIR_VALUE)

    def _get_slab(self, volume_slab: int, slice_slab: int) -> NDArray[Any]:
        with self._lock:
            return _read_cached_slab(self, volume_slab, slice_slab)

    def read_slab(self, volume_slab: int, slice_slab: int) -> NDArray[Any]:
        """Return stored values as volumes × slices × width × height, in anatomical order."""
        start = slice_slab * self._slices_per_slab
        stop = min(start + self._slices_per_slab, self._slice_count)
        if self._is_reversed:
            start, stop = self._slice_count - stop, self._slice_count - start
        first_volume = volume_slab * self._volumes_per_slab
        region = [slice(0, length) for length in self.reader.shape]
        region[self._axis] = slice(start, stop)
        region[3] = slice(
            first_volume, min(first_volume + self._volumes_per_slab, self.reader.shape[3])
        )
        slab = np.moveaxis(self.reader.read_region(tuple(region)), (3, self._axis), (0, 1))
        slab = slab.astype(slab.dtype.newbyteorder("="), copy=False)
        return slab[:, ::-1] if self._is_reversed else slab


# The previous, the current and the prefetched slab.
_read_cached_slab = functools.lru_cache(maxsize=3)(VoxelVolume.read_slab)
