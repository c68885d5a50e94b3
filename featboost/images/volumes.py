"""Files that contain many slices: voxel formats, multi-frame DICOM and TIFF stacks."""

import functools
import threading
from typing import Protocol

from featboost.config import PixelOptions
from featboost.images.arrays import Pixels
from featboost.images.dicom_frames import MultiFrameDicom
from featboost.images.formats import (
    METAIMAGE_SUFFIXES,
    NRRD_SUFFIXES,
    check_single_frame,
    get_file_stamp,
    is_dicom,
    is_voxel_file,
)
from featboost.images.itk_reader import ItkReader
from featboost.images.nifti import NibabelReader
from featboost.images.profiles import LATEST_DECODER, DecoderProfile, get_decoder_profile
from featboost.images.tiff_stack import TiffStack
from featboost.images.voxels import VoxelVolume

_open_lock = threading.Lock()


class VolumeFile(Protocol):
    """A thread-safe file of one or more volumes.

    `slice_counts` has one entry per echo, phase or time point. `size` is a slice's width and height.
    """

    slice_counts: list[int]
    size: tuple[int, int]

    def read_slice(self, index: int, options: PixelOptions) -> Pixels:
        """Return slice `index`, counted through all volumes, in anatomical order and orientation."""


def open_volume(file: str, decoder: int = LATEST_DECODER) -> VolumeFile:
    """Open `file` as the `decoder` version reads it. All threads share the result."""
    profile = get_decoder_profile(decoder)
    if is_voxel_file(file):
        volume = open_voxel_volume(file)
        if not profile.splits_acquisitions:
            check_single_frame(len(volume.slice_counts), "volumes")
        return volume
    with _open_lock:
        return _open_frames(file, get_file_stamp(file), profile)


def open_voxel_volume(file: str) -> VoxelVolume:
    """Open a file for which `is_voxel_file` is true. All threads share the result."""
    with _open_lock:
        return _open_voxels(file, get_file_stamp(file))


@functools.lru_cache(maxsize=4)
def _open_frames(file: str, stamp: object, profile: DecoderProfile) -> VolumeFile:
    return MultiFrameDicom(file, profile) if is_dicom(file) else TiffStack(file, profile)


@functools.lru_cache(maxsize=4)
def _open_voxels(file: str, stamp: object) -> VoxelVolume:
    is_itk = file.lower().endswith(NRRD_SUFFIXES + METAIMAGE_SUFFIXES)
    return VoxelVolume(ItkReader(file) if is_itk else NibabelReader(file))
