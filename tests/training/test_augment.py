import numpy as np
import pytest

from featboost.config import TrainOptions
from featboost.training.augment import augment_images

IDENTITY_OPTIONS = {"flips": "none", "rotation": 0, "zoom": 0, "shift": 0}


def augment_repeatedly(image, **options):
    rows = np.zeros(200, np.intp)
    options = TrainOptions(**IDENTITY_OPTIONS | options)
    return augment_images(image[None], rows, options, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("flips", "view_count"), [("none", 1), ("horizontal", 2), ("both", 4), ("all", 8)]
)
def test_flips_permute_pixels_without_interpolation(flips, view_count):
    image = np.random.default_rng(1).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    views = [image, image[:, ::-1], image[::-1], image[::-1, ::-1]]
    views += [view.swapaxes(0, 1) for view in views]
    actual = {output.tobytes() for output in augment_repeatedly(image, flips=flips)}
    assert actual == {view.tobytes() for view in views[:view_count]}


@pytest.mark.parametrize(
    ("options", "max_x_shift", "max_y_shift"),
    [({"shift": 0.1}, 10, 10), ({"rotation": 30}, 4, 15), ({"zoom": 0.2}, 7.5, 0)],
)
def test_displacement_matches_option(options, max_x_shift, max_y_shift):
    image = np.zeros((101, 101, 3), np.uint8)
    image[49:52, 79:82] = 255
    outputs = augment_repeatedly(image, **options)[..., 0].astype(float)
    for axis, origin, expected in ((1, 80, max_x_shift), (2, 50, max_y_shift)):
        centroids = outputs.sum(axis=axis) @ np.arange(101) / outputs.sum(axis=(1, 2))
        assert np.abs(centroids - origin).max() == pytest.approx(expected, abs=0.6)


def test_brightness_scales_and_saturates():
    outputs = augment_repeatedly(np.full((16, 16, 3), 230, np.uint8), brightness=0.2)
    assert outputs.min() == pytest.approx(184, abs=2)
    assert outputs.max() == 255


def test_disabled_augmentation_returns_input():
    image = np.random.default_rng(1).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    assert (augment_repeatedly(image, flips="all", augment=False) == image).all()
