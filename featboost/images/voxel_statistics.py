"""What a volume's values indicate when its format states neither a modality nor a purpose."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featboost.config import Modality

# A volume is inspected in blocks of this size, and only until the result is clear.
BLOCK_VOXELS = 2**19
_SAMPLE_VOXELS = 2**15
_MIN_MODALITY_SAMPLE = 2**13

# In Hounsfield units.
_AIR_BOUNDS = (-1100, -850)
_MIN_NOISY_AIR = -1300
_SOFT_TISSUE_BOUNDS = (5, 300)
_MAX_FAT = -30
_MIN_AIR_FRACTION = 0.005
_MAX_BELOW_AIR_FRACTION = 0.02

_MAX_LABEL_COUNT = 256
# With more labels than this, regions must also be uniform.
_MAX_SPECKLED_LABEL_COUNT = 4
_MIN_UNIFORM_FRACTION = 0.6


def estimate_modality(blocks: Iterable[NDArray[Any]]) -> Modality | None:
    """Return "ct" if the values are Hounsfield units, "other" if they cannot be, else None.

    The criteria are fractions of voxels, so no single voxel changes the result.
    """
    samples: list[NDArray[Any]] = []
    for block in blocks:
        # An odd stride does not align with power-of-two row lengths.
        sample = block.ravel("K")[:: block.size // _SAMPLE_VOXELS | 1]
        sample = sample[np.isfinite(sample)]
        if sample.size and sample.min() < sample.max():
            samples.append(sample)
        if sum(map(len, samples)) >= _MIN_MODALITY_SAMPLE:
            break
    if not samples:
        return None
    values = np.concatenate(samples)
    below_air = values[values < _MIN_NOISY_AIR]
    if below_air.size:
        # CT is padded with one such value. A phase image has a continuum of them.
        distinct, counts = np.unique(below_air, return_counts=True)
        values = values[values != distinct[counts.argmax()]]
        if np.mean(values < _MIN_NOISY_AIR) > _MAX_BELOW_AIR_FRACTION:
            return "other"
    if np.mean((values >= _AIR_BOUNDS[0]) & (values <= _AIR_BOUNDS[1])) >= _MIN_AIR_FRACTION:
        return "ct"
    low, high = np.percentile(values, [1, 99])
    is_possible_ct_crop = low < _MAX_FAT or (
        low > _SOFT_TISSUE_BOUNDS[0] and high < _SOFT_TISSUE_BOUNDS[1]
    )
    return None if is_possible_ct_crop else "other"


def find_labels(blocks: Iterable[NDArray[Any]]) -> NDArray[np.float32] | None:
    """Return the distinct non-zero values if the volume is a label map, else None.

    A label map has few values, all non-negative integers, in uniform regions.
    """
    labels = np.empty(0, np.float32)
    uniform_count = foreground_count = 0
    for block in blocks:
        if block.ndim > 3:
            return None
        values = block.ravel("K")
        foreground = values[values != 0]
        labels = np.union1d(labels, foreground)
        if len(labels) > _MAX_LABEL_COUNT or not (labels >= 0).all() or np.any(labels % 1):
            return None
        foreground_count += len(foreground)
        uniform_count += int(np.count_nonzero(foreground[1:] == foreground[:-1]))
        is_speckled = uniform_count < _MIN_UNIFORM_FRACTION * foreground_count
        if is_speckled and len(labels) > _MAX_SPECKLED_LABEL_COUNT and foreground_count > 1000:
            return None
    is_speckled = uniform_count < _MIN_UNIFORM_FRACTION * foreground_count
    if is_speckled and len(labels) > _MAX_SPECKLED_LABEL_COUNT:
        return None
    return labels
