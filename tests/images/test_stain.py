import numpy as np
import pytest

from featboost.config import PixelOptions
from featboost.images import to_pixels

methods = pytest.mark.parametrize("stain", ["macenko", "reinhard"])


def normalize_stain(image, stain):
    return to_pixels(image, len(image), PixelOptions(stain=stain))


@methods
def test_normalization_reduces_stain_difference(sample_image, compute_pixel_error, stain):
    faded = np.uint8(255 * (sample_image / 255) ** [0.55, 0.6, 0.8])
    one, other = normalize_stain(sample_image, stain), normalize_stain(faded, stain)
    assert compute_pixel_error(one, other) < compute_pixel_error(sample_image, faded) / 4
    assert np.corrcoef(one[..., 1].ravel(), sample_image[..., 1].ravel())[0, 1] > 0.9


def test_macenko_recovers_known_concentrations(compute_pixel_error):
    amounts = np.random.RandomState(0).uniform(-0.2, 1, (64, 64, 2)).clip(0)
    source = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
    target = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
    image = np.uint8(np.round(255 * np.exp(-amounts @ source)))
    expected = 255 * np.exp(-(amounts * [1.9705, 1.0308]) @ target)
    assert compute_pixel_error(normalize_stain(image, "macenko"), expected) < 2


@methods
@pytest.mark.parametrize("level", [0, 128, 244, 255])
@pytest.mark.parametrize("noise", [0, 3])
def test_blank_tile_is_unchanged(stain, level, noise):
    grain = np.random.RandomState(0).randint(-noise, noise + 1, (64, 64, 3))
    blank = np.uint8(np.clip(level + grain, 0, 255))
    np.testing.assert_array_equal(normalize_stain(blank, stain), blank)
