from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

from featboost.config import PixelOptions
from featboost.errors import BadImageError
from featboost.images import (
    compute_content_hash,
    compute_tile_extent,
    decode_pixels,
    describe_image,
    read_pixels,
    read_slide_thumbnail,
)
from featboost.images.synthetic import write_synthetic_slide
from featboost.samples import find_samples

openslide = pytest.importorskip("openslide")


# We decode JPEG tiles ourselves, and leave any others to OpenSlide.
@pytest.fixture(scope="module", params=["jpeg", "zlib"])
def slide(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("slide") / "case.tif"
    return str(write_synthetic_slide(file, 2300, 1800, 0.252, tile=240, compression=request.param))


def read_with_openslide(file, xy, extent, size):
    region = openslide.OpenSlide(file).read_region(xy, 0, (extent, extent))
    background = Image.new("RGBA", region.size, "white")
    return (
        Image.alpha_composite(background, region)
        .convert("RGB")
        .resize((size, size), Image.Resampling.BOX)
    )


def test_slide_expands_to_row_major_tissue_tiles_of_one_group(slide):
    samples = find_samples(slide, pixels=PixelOptions(tile_size=128))
    grid = [(x, y) for y in range(0, 1792, 256) for x in range(0, 2048, 256)]
    tissue = [xy for xy in grid if np.std(read_with_openslide(slide, xy, 256, 64)) > 10]
    assert 10 < len(tissue) < len(grid)
    assert list(map(tuple, samples.coords.tolist())) == tissue
    assert set(samples.groups) == {"case.tif"}
    assert describe_image(slide)[:3] == ("slide", 2300, 1800)


def test_tiles_inherit_label_and_group_from_manifest(slide, tmp_path, touch_files):
    touch_files(tmp_path, "1.jpg")
    (tmp_path / "m.csv").write_text(f"path,label,group\n1.jpg,a,p1\n{slide},b,p2\n")
    samples = find_samples(tmp_path / "m.csv")
    rows = list(zip(samples.labels, samples.groups, samples.is_tile, strict=True))
    assert rows[0] == ("a", "p1", False) and set(rows[1:]) == {("b", "p2", True)}


# The smaller levels were compressed on their own, so they differ a little from level 0.
@pytest.mark.parametrize(
    ("mpp", "size", "extent", "tolerance"),
    [(0.25, 256, 256, 0.01), (0.5, 256, 512, 2), (0.5, 64, 512, 3), (0.756, 256, 768, 5)],
)
def test_tile_matches_openslide_at_requested_mpp(
    slide, compute_pixel_error, mpp, size, extent, tolerance
):
    options = PixelOptions(mpp=mpp)
    assert compute_tile_extent(slide, options) == extent
    for xy in [(512, 768), (2200, 1600)]:
        pixels = read_pixels(slide, size, options, xy)[0]
        assert compute_pixel_error(pixels, read_with_openslide(slide, xy, extent, size)) < tolerance


def test_tile_reading_is_thread_safe_with_distinct_hashes(slide):
    coords = [tuple(xy) for xy in find_samples(slide).coords]
    with ThreadPoolExecutor(4) as pool:
        tiles, hashes = zip(
            *pool.map(lambda xy: read_pixels(slide, 96, location=xy), coords), strict=True
        )
    np.testing.assert_array_equal(tiles, [read_pixels(slide, 96, location=xy)[0] for xy in coords])
    assert list(hashes) == [compute_content_hash(slide, xy) for xy in coords]
    assert len(set(hashes)) == len(coords) > 4


def test_replaced_slide_invalidates_caches(tmp_path):
    file = str(tmp_path / "case.tif")
    first, second = (
        read_pixels(str(write_synthetic_slide(file, side, side)), 32, location=(0, 0))
        for side in (512, 1280)
    )
    assert first[1] != second[1] and first[0].mean() < second[0].mean() - 20


def test_thumbnail_matches_openslide(slide, compute_pixel_error):
    thumbnail, step = read_slide_thumbnail(slide, 230)
    assert step == 10
    expected = openslide.OpenSlide(slide).read_region((0, 0), 0, (2300, 1800)).reduce(10)
    assert compute_pixel_error(thumbnail, expected.convert("RGB")) < 4


def write_blank_slide(file):
    with tifffile.TiffWriter(file) as writer:
        for side in (1024, 256):
            background = np.full((side, side, 3), 230, np.uint8)
            writer.write(
                background, tile=(256, 256), resolution=(2e4, 2e4), resolutionunit="centimeter"
            )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: write_synthetic_slide(file, 1024, 1024, mpp=None), "microns per pixel"),
        (lambda file: write_synthetic_slide(file, 1024, 1024, mpp=0.1), "smaller than one tile"),
        (write_blank_slide, "stained tissue"),
    ],
)
def test_untileable_slide_retains_row_and_reports_cause(tmp_path, write, message):
    write(tmp_path / "case.tif")
    samples = find_samples(tmp_path)
    assert samples.is_tile.tolist() == [False]
    with pytest.raises(BadImageError, match=message):
        read_pixels(samples.get_file_path(0), 32)


def test_uploaded_slide_is_rejected(slide):
    with open(slide, "rb") as file, pytest.raises(BadImageError, match="whole slide"):
        decode_pixels(file.read(), "upload", 32)


def test_real_aperio_tiles_match_openslide(real_data):
    samples = find_samples(real_data / "formats/slide")
    assert 25 < len(samples) < 60
    for xy in map(tuple, samples.coords[::4].tolist()):
        pixels = read_pixels(samples.get_file_path(0), 256, location=xy)[0]
        np.testing.assert_array_equal(
            pixels, read_with_openslide(samples.get_file_path(0), xy, 256, 256)
        )
