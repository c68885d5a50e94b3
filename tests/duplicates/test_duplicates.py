import errno
import io
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from featboost.duplicates import find_duplicates
from featboost.errors import BadImageError, FeatboostError


def make_texture(seed, side=160, grain=40):
    noise = np.random.default_rng(seed).integers(0, 256, (grain, grain), dtype=np.uint8)
    return cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)


def rotate_image(image, degrees, zoom=1.0):
    middle = (len(image) - 1) / 2
    matrix = cv2.getRotationMatrix2D((middle, middle), degrees, zoom)
    return cv2.warpAffine(image, matrix, image.shape)


def compress_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def assert_same_partition(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


TRANSFORMS = {
    "flipped": np.fliplr,
    "right angle": np.rot90,
    "any angle with black corners": lambda image: rotate_image(image, 37),
    "any angle with corners cropped": lambda image: rotate_image(image, 203, zoom=1.35),
    "cropped into a corner": lambda image: image[:112, 48:],
    "cropped to another shape": lambda image: image[20:120],
    "flipped, cropped and rotated": lambda image: rotate_image(
        image[::-1][:130, 25:155].copy(), 110
    ),
    "resized": lambda image: cv2.resize(image, (57, 57), interpolation=cv2.INTER_AREA),
    "re-encoded": lambda image: compress_jpeg(image, 25),
    "dimmed": lambda image: image // 2 + 20,
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_duplicates_group_only_with_their_originals(find, kind):
    originals = [make_texture(seed) for seed in range(10)]
    groups = find(originals + [TRANSFORMS[kind](image) for image in originals])
    assert_same_partition(groups, [*range(10), *range(10)])


@pytest.mark.parametrize("grain", [10, 27, 160])
def test_smooth_and_noisy_images_match_rotated_duplicates(find, grain):
    originals = [make_texture(seed, grain=grain) for seed in range(10)]
    groups = find(originals + [rotate_image(image, 20) for image in originals])
    assert_same_partition(groups, [*range(10), *range(10)])


def test_small_patches_match_only_their_duplicates(find):
    patches = [make_texture(seed, side=27, grain=9) for seed in range(100)]
    groups = find(patches + [np.rot90(patch) for patch in patches[:10]])
    assert_same_partition(groups, [*range(100), *range(10)])


def test_uncropped_duplicates_do_not_hide_cropped_duplicate(find):
    image = make_texture(0)
    copies = [compress_jpeg(image, quality) for quality in range(50, 100)]
    assert_same_partition(find([*copies, image[40:, :120], make_texture(1)]), [0] * 51 + [1])


def draw_cell(seed):
    """An outline that can be warped onto any other seed's, with at most one spot inside."""
    rng = np.random.default_rng(seed)
    image = np.zeros((112, 112), np.uint8)
    cv2.ellipse(image, (56, 56), rng.integers(35, 52, 2).tolist(), seed, 0, 360, 180, -1)
    if seed % 2:
        cv2.circle(image, rng.integers(35, 77, 2).tolist(), 4, 90, -1)
    return cv2.GaussianBlur(image, (0, 0), 1)


def draw_background(seed):
    """Vignetted background: bright in the centre, with sensor noise."""
    x = np.linspace(-1, 1, 112)
    light = 240 - 20 * (x**2 + x[:, None] ** 2)
    return np.random.default_rng(seed).normal(light, 2).astype(np.uint8)


def draw_scan(seed):
    """One body outline for all, with its own organs inside."""
    return np.where(draw_cell(0) > 90, 150 + make_texture(seed, 112, grain=20) // 8, 0).astype(
        np.uint8
    )


def draw_constant(seed):
    return np.full((32, 32), seed, np.uint8)


@pytest.mark.parametrize("draw_image", [draw_cell, draw_background, draw_scan, draw_constant])
def test_similar_distinct_images_are_not_grouped(find, draw_image):
    assert len(set(find([draw_image(seed) for seed in range(60)]))) == 60


def test_tiles_that_overlap_by_half_do_not_chain(find):
    slide = make_texture(0, side=560, grain=140)
    starts = range(0, 401, 80)
    assert len(set(find([slide[y : y + 160, x : x + 160] for y in starts for x in starts]))) == 36


def test_exact_duplicates_are_loaded_once_and_grouped(find):
    groups = find([draw_constant(0), make_texture(0), draw_constant(0), draw_constant(0)])
    assert_same_partition(groups, [0, 1, 0, 0])
    assert len(find.loaded) == 2


@pytest.mark.parametrize("count", [0, 1, 2, 10])
def test_group_ids_are_dense(find, count):
    groups = find([make_texture(seed) for seed in range(count)])
    assert groups.dtype == np.int64
    assert sorted(groups) == list(range(count))


def test_ids_depend_on_neither_order_nor_threads(find, empty_cache):
    # Enough images for the approximate index, and crops so tight that some are missed.
    images = [make_texture(seed) for seed in range(200)]
    images += [image[:85, 75:] for image in images[:100]]
    groups = find(images)
    assert 200 <= len(set(groups)) < 300
    shutil.rmtree(empty_cache)
    order = np.random.default_rng(0).permutation(len(images))
    np.testing.assert_array_equal(find([images[i] for i in order], threads=3), groups[order])


def test_cache_is_independent_of_input_order(find):
    images = [make_texture(0), make_texture(1), np.fliplr(make_texture(0))]
    groups = find(images)
    np.testing.assert_array_equal(find([*images[::-1], images[1]]), groups[[2, 1, 0, 1]])
    assert not find.loaded
    find([*images, make_texture(2)])
    assert len(find.loaded) == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[:-1] + b"\x01"])
def test_corrupt_cache_entry_is_recomputed(find, empty_cache, damage):
    images = [make_texture(0), make_texture(1), np.fliplr(make_texture(0))]
    find(images)
    (entry,) = (empty_cache / "groups").iterdir()
    original = entry.read_bytes()
    entry.write_bytes(damage(original))
    assert_same_partition(find(images), [0, 1, 0])
    assert entry.read_bytes() == original


def test_unwritable_cache_is_ignored(find, empty_cache):
    empty_cache.write_text("a file in place of the directory")
    assert_same_partition(
        find([make_texture(0), make_texture(1), np.fliplr(make_texture(0))]), [0, 1, 0]
    )


def test_full_temporary_directory_error_names_tmpdir(find, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("featboost.duplicates.clustering.TemporaryFile", lambda **_: Full())
    with pytest.raises(FeatboostError, match=r"No space left on device\.\n.*TMPDIR"):
        find([make_texture(0), make_texture(1)])


def test_load_error_propagates():
    def load(i, side):
        raise BadImageError("a.png is truncated.")

    with pytest.raises(BadImageError, match="truncated"):
        find_duplicates(["0a", "0b"], load, threads=2)


def test_progress_is_monotonic_and_completes(find):
    calls = []
    find([make_texture(seed) for seed in range(40)], progress=lambda *call: calls.append(call))
    done = [call[1] for call in calls]
    assert done == sorted(done)
    assert done[0] < done[-1]
    assert calls[-1] == ("Finding duplicates", 40, 40)


def test_import_loads_no_heavy_library():
    code = "import sys, featboost.duplicates; print({'faiss', 'scipy', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def draw_top_slice(seed, layers, noise):
    """The top of a head in MRI: concentric ellipses of random size on a noisy background."""
    rng = np.random.default_rng(seed)
    image = np.zeros((256, 256), np.float32)
    centre = (128 + rng.integers(-12, 12, 2)).tolist()
    axes = rng.uniform(0.9, 1.1, 2) * rng.uniform(22, 60) * np.array([0.8, 1])
    angle = rng.uniform(-10, 10)
    for scale, level in layers:
        radii = (axes * scale).astype(int).tolist()
        cv2.ellipse(image, centre, radii, angle, 0, 360, level * rng.uniform(0.85, 1.15), -1)
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(1.5, 3))
    return np.abs(rng.normal(image, noise)).clip(0, 255).astype(np.uint8)


SCALP_AND_SKULL = [(1, 200), (0.75, 40)]


@pytest.mark.parametrize("noise", [1, 4])
@pytest.mark.parametrize("layers", [[(1, 150)], SCALP_AND_SKULL, [*SCALP_AND_SKULL, (0.5, 120)]])
def test_nearly_empty_slices_of_different_heads_are_not_grouped(find, layers, noise):
    assert len(set(find([draw_top_slice(seed, layers, noise) for seed in range(30)]))) == 30


def test_nearly_empty_slice_matches_its_flipped_duplicate(find):
    originals = [draw_top_slice(seed, SCALP_AND_SKULL, 4) for seed in range(10)]
    groups = find(originals + [np.fliplr(image) for image in originals])
    assert_same_partition(groups, [*range(10), *range(10)])
