"""The unlabelled pool: crops of drawings and of a few free photographs, each made from a seed."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import skimage.data
from drawings import DRAWINGS
from fields import IMAGE_SIZE, RandomPainter, blend, blur, compute_soft_mask
from numpy.typing import NDArray

from featboost.system import write_atomically

CROP_SIZE = 160
CROPS_PER_IMAGE = 3
# Those of scikit-image's sample images that are CC0 or in the public domain.
PHOTOGRAPHS = (
    *("astronaut", "astronaut", "brick", "camera", "cat", "cat", "cell", "coffee", "coffee"),
    *("grass", "gravel", "hubble_deep_field", "retina", "rocket"),
)
_PHOTOGRAPH_FRACTION = 0.18


def load_pool(directory: Path, image_count: int, process_count: int) -> NDArray[np.uint8]:
    """Return the crops of `image_count` images, which are generated once and kept in `directory`."""
    path = directory / f"pool-{image_count}.npy"
    if not path.exists():
        with ProcessPoolExecutor(process_count, initializer=_disable_threads) as executor:
            crops = list(executor.map(generate_crops, range(image_count), chunksize=32))
        with write_atomically(path) as partial_path, partial_path.open("wb") as file:
            np.save(file, np.concatenate(crops))
    return np.load(path)


def _disable_threads() -> None:
    cv2.setNumThreads(0)


def generate_crops(seed):
    """CROPS_A_PICTURE × CROP × CROP × 3 uint8 views of one new image."""
    painter = RandomPainter(seed)
    if painter.sample_bernoulli(_PHOTOGRAPH_FRACTION):
        views = [_sample_photograph_crop(painter) for _ in range(CROPS_PER_IMAGE)]
    else:
        draw = painter.random.choice(list(DRAWINGS), p=list(DRAWINGS.values()))
        image = draw(painter).astype(np.float32)
        views = [
            _crop_randomly(painter, image, painter.uniform(120, IMAGE_SIZE))
            for _ in range(CROPS_PER_IMAGE)
        ]
    return np.stack([_simulate_camera(painter, view) for view in views])


@cache
def _load_photograph(name):
    image = getattr(skimage.data, name)().astype(np.float32)
    return image if image.ndim == 3 else cv2.merge([image] * 3)


def _sample_photograph_crop(painter):
    def sample_piece():
        image = _load_photograph(painter.choose(PHOTOGRAPHS))
        view = _crop_randomly(painter, image, painter.sample_log_uniform(90, min(image.shape[:2])))
        return cv2.transform(view, np.eye(3) + painter.normal(0, painter.uniform(0, 0.2), (3, 3)))

    view = sample_piece()
    if painter.sample_bernoulli(0.4):
        view = blend(
            view,
            sample_piece(),
            compute_soft_mask(painter.sample_noise(2.5), painter.sample_log_uniform(0.3, 20))[
                :CROP_SIZE, :CROP_SIZE
            ],
        )
    return view


def _crop_randomly(painter, image, side):
    side = int(side)
    top, left = (painter.random.integers(length - side + 1) for length in image.shape[:2])
    piece = image[top : top + side, left : left + side]
    piece = cv2.resize(
        piece, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_AREA if side > 240 else 1
    )
    piece = piece[:, :: painter.choose([1, -1])]
    return np.ascontiguousarray(np.rot90(piece, painter.choose([0, 0, 0, 1, 2, 3])))


def _simulate_camera(painter, view):
    """Apply a random tone curve, blur, noise and JPEG compression."""
    view = 255 * cv2.pow(np.clip(view / 255, 1e-4, 1), painter.sample_log_uniform(0.75, 1.35))
    if painter.sample_bernoulli(0.06):
        view = view[..., painter.random.permutation(3)]
    saturation = 0 if painter.sample_bernoulli(0.06) else min(painter.uniform(0.55, 1.3), 1)
    view = cv2.transform(view, saturation * np.eye(3) + (1 - saturation) / 3)
    view = blur(view, painter.sample_log_uniform(0.25, 0.9))
    view += (
        painter.sample_log_uniform(0.3, 5) * painter.sample_noise(0)[:CROP_SIZE, :CROP_SIZE, None]
    )
    view = np.clip(view, 0, 255).astype(np.uint8)
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(painter.uniform(70, 100))]
    return cv2.imdecode(cv2.imencode(".jpg", view, quality)[1], cv2.IMREAD_COLOR)
