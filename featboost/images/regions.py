"""Segmentation masks: the masked region of an image, and the masked slices of a volume."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.images.arrays import Pixels
from featboost.images.formats import UnsupportedImageError, translate_read_errors
from featboost.images.volumes import VolumeFile, open_volume
from featboost.images.voxels import VoxelVolume

# This window maps 0 to black and any label to white. Decoder 1 ignores transparency.
MASK_OPTIONS = PixelOptions(window="1,2", decoder=1)
_MASK_VOLUME_OPTIONS = PixelOptions(window="1,2")


def convert_to_mask(pixels: Pixels, is_lossy: bool) -> NDArray[np.bool_]:
    """Return the non-zero `pixels` or, if `is_lossy`, those above half of the maximum."""
    levels = pixels.max(axis=2) if pixels.ndim == 3 else pixels
    return levels > (levels.max() // 2 if is_lossy else 0)


def crop_to_masks(
    image: Pixels, mask_files: Sequence[str], read_mask: Callable[[str], NDArray[np.bool_]]
) -> Pixels:
    """Return the bounding box of the union of the masks, with black outside them."""
    union = np.zeros(image.shape[:2], bool)
    for file in mask_files:
        mask = read_mask(file)
        check_mask_shape(file, mask.shape[::-1], union.shape[::-1])
        union |= mask
    if not union.any():
        raise UnsupportedImageError(f"has an empty mask, {mask_files[0]}")
    rows, columns = np.flatnonzero(union.any(axis=1)), np.flatnonzero(union.any(axis=0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    is_inside = union[box] if image.ndim == 2 else union[box][..., None]
    return np.where(is_inside, image[box], np.uint8(0))


def find_masked_slices(
    mask_files: Sequence[str], size: tuple[int, int], slice_count: int, volume: VolumeFile | None
) -> NDArray[np.bool_]:
    """Return whether each slice of `volume`, which is None for a series, intersects any mask."""
    is_masked = np.zeros(slice_count, bool)
    for file in mask_files:
        with translate_read_errors(file):
            mask = open_volume(file)
        # Formats differ in which in-plane axis they store first.
        mask_shape = (*sorted(mask.size), sum(mask.slice_counts))
        check_mask_shape(file, mask_shape, (*sorted(size), slice_count))
        if (
            isinstance(volume, VoxelVolume)
            and isinstance(mask, VoxelVolume)
            and volume.has_conflicting_geometry(mask)
        ):
            raise UnsupportedImageError(
                f"and its mask {file} differ in voxel spacing and in slice order: save the mask "
                "with the image's affine"
            )
        with translate_read_errors(file):
            is_masked |= [
                mask.read_slice(i, _MASK_VOLUME_OPTIONS).any() for i in range(slice_count)
            ]
    return is_masked


def check_mask_shape(file: str, shape: Sequence[int], image_shape: Sequence[int]) -> None:
    if tuple(shape) != tuple(image_shape):
        actual, expected = (" × ".join(map(str, lengths)) for lengths in (shape, image_shape))
        raise UnsupportedImageError(
            f"is {expected}, but its mask {file} is {actual}: resample the mask to the image"
        )
