"""Data augmentation, as one random affine warp per image."""

import numpy as np
from numpy.typing import NDArray

from featboost.config import TrainOptions
from featboost.engines import Pixels
from featboost.images.arrays import import_opencv

_FLIPPED_AXIS_COUNTS = {"none": 0, "horizontal": 1, "both": 2, "all": 2}


def augment_images(
    pixels: Pixels, rows: NDArray[np.intp], options: TrainOptions, random: np.random.Generator
) -> Pixels:
    """Return an augmented copy of `pixels[rows]`."""
    if not options.augment:
        return pixels[rows]
    cv2 = import_opencv()
    size = pixels.shape[1]
    border_mode = cv2.BORDER_REFLECT if options.fill == "reflect" else cv2.BORDER_REPLICATE
    batch = np.empty((len(rows), size, size, 3), np.uint8)
    transforms = _sample_affine_transforms(len(rows), size, options, random)
    gains = 1 + random.uniform(-options.brightness, options.brightness, len(rows))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for image, row, transform, gain in zip(batch, rows, transforms, gains, strict=True):
        cv2.warpAffine(pixels[row], transform, (size, size), image, flags, border_mode)
        if options.brightness:
            cv2.convertScaleAbs(image, image, gain)
    return batch


def _sample_affine_transforms(
    count: int, size: int, options: TrainOptions, random: np.random.Generator
) -> NDArray[np.float64]:
    """Return `count` 2 × 3 matrices that map output to input coordinates, about the image centre."""

    def sample_uniform(limit: float, *shape: int) -> NDArray[np.float64]:
        return random.uniform(-limit, limit, (count, *shape))

    angle = np.radians(sample_uniform(options.rotation))
    shear = np.radians(sample_uniform(options.shear))
    if options.flips == "all":
        angle += random.integers(4, size=count) * np.pi / 2
    signs = random.choice([-1.0, 1.0], (count, 2))
    signs[:, _FLIPPED_AXIS_COUNTS[options.flips] :] = 1
    rotations = np.array(
        [[np.cos(angle), -np.sin(angle + shear)], [np.sin(angle), np.cos(angle + shear)]]
    )
    scales = signs * (1 + sample_uniform(options.zoom, 1))
    linear = np.moveaxis(rotations, 2, 0) * scales[:, None]
    centre = np.full(2, (size - 1) / 2)
    offset = centre - linear @ centre + sample_uniform(options.shift, 2) * size
    return np.concatenate([linear, offset[..., None]], axis=2)
