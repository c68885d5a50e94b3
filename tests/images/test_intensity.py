"""The bit depth and the modality are decided once per study."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

import featboost
from featboost.config import PixelOptions
from featboost.errors import BadImageError, FeatboostError
from featboost.images import (
    decode_pixels,
    infer_pixel_options,
    read_pixels,
    read_representative_image,
    to_pixels,
)
from featboost.images.arrays import FRAME


def make_image(maximum, seed=0):
    values = np.random.default_rng(seed).uniform(0, 1, (8, 8)).repeat(4, 0).repeat(4, 1)
    return np.round(values / values.max() * maximum).astype(np.uint16)


def write_png(file, values):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(file)
    return file


def write_volume(file, values, slope=1, intercept=0):
    image = nibabel.Nifti1Image(values.astype(np.int16), np.diag([-1, -1, 5, 1]))
    image.header.set_slope_inter(slope, intercept)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(file)
    return file


def make_voxels(low, high, seed=0):
    return np.random.default_rng(seed).integers(low, high, (32, 32, 3))


def make_ct(background=-1000):
    return np.pad(make_voxels(-160, 240), ((8, 8), (8, 8), (0, 0)), constant_values=background)


WRITERS = {
    "png": write_png,
    "tif": tifffile.imwrite,
    "rgb.tif": lambda file, values: tifffile.imwrite(file, np.dstack([values] * 3)),
    "float.tif": lambda file, values: tifffile.imwrite(file, values.astype(np.float32)),
    "jp2": write_png,
    "pgm": write_png,
}


@pytest.mark.parametrize("extension", WRITERS)
def test_dark_image_is_scaled_by_study_bit_depth(extension):
    files = [f"{name}.{extension}" for name in ("dark", "bright")]
    for file, maximum in zip(files, (900, 4000), strict=True):
        WRITERS[extension](file, make_image(maximum))
    options = infer_pixel_options(PixelOptions(), files)
    assert options.inferred_bit_depth == 12
    pixels = read_pixels(files[0], 32, options)[0][..., 0]
    np.testing.assert_allclose(pixels, make_image(900) / 4095 * 255, atol=0.51)


def test_tiff_stack_pages_share_one_bit_depth():
    pages = np.stack([make_image(200), make_image(1000), make_image(200)])
    tifffile.imwrite("a.tif", pages, photometric="minisblack")
    options = infer_pixel_options(PixelOptions(), ["a.tif"])
    assert read_pixels("a.tif", 32, options, (0, FRAME))[0].max() == 50


def test_8_bit_study_has_no_bit_depth():
    write_png("a.png", make_image(255).astype(np.uint8))
    assert infer_pixel_options(PixelOptions(), ["a.png", np.ones((4, 4)) / 2]) == PixelOptions()


def test_model_and_store_retain_bit_depth(run_cross_validation):
    for index in range(12):
        write_png(f"data/{'ab'[index % 2]}/{index}.png", make_image(4000, index))
    run = run_cross_validation(featboost.extract("data", output="s.h5").path)
    assert run.model.card.extractors[0].pixels.effective_bit_depth == 12
    dark = make_image(1000, 20)
    expected = run.model.predict([np.round(dark / 4095 * 255).astype(np.uint8)]).probabilities
    for image in (write_png("dark.png", dark), dark):
        np.testing.assert_allclose(run.model.predict([image]).probabilities, expected, atol=1e-6)
    write_png("data/a/dark.png", dark)
    store = featboost.extract("data", output="s.h5")
    np.testing.assert_allclose(
        store.features[list(store.paths).index("a/dark.png")],
        featboost.extract("dark.png", bit_depth=12).features[0],
    )


def test_cohort_of_8_bit_model_gets_one_bit_depth(trained_run):
    images = [make_image(4000), make_image(1000)]
    model = featboost.load_run(trained_run).model
    expected = model.predict([np.round(image / 4095 * 255).astype(np.uint8) for image in images])
    files = [write_png(f"{index}.png", image) for index, image in enumerate(images)]
    np.testing.assert_allclose(
        model.predict(files).probabilities, expected.probabilities, atol=1e-6
    )


def test_single_16_bit_image_is_not_scaled_by_its_own_values(trained_run):
    model = featboost.load_run(trained_run).model
    with pytest.raises(BadImageError, match=r"dark\.png uses 10 of its 16 bits.*bit_depth"):
        model.predict(write_png("dark.png", make_image(1000)))
    with pytest.raises(BadImageError, match="uses 10 of its 16 bits"):
        featboost.FeatureExtractor().fit([np.zeros((8, 8), np.uint8)]).transform(["dark.png"])
    with pytest.raises(BadImageError, match="upload uses 10 of its 16 bits"):
        decode_pixels(Path("dark.png").read_bytes(), "upload", 32)
    assert read_representative_image("dark.png", 32, PixelOptions(), (-1, -1)).max() == 249
    image = make_image(255)
    np.testing.assert_array_equal(to_pixels(image * 257, 32)[..., 0], image)


def test_image_above_inferred_bit_depth_is_rejected():
    with pytest.raises(BadImageError, match="bit_depth=12"):
        to_pixels(make_image(4000), 8, PixelOptions(inferred_bit_depth=10))
    assert to_pixels(make_image(4000), 32, PixelOptions(bit_depth=10)).max() == 255


def test_two_bit_depths_in_one_study_are_an_error(cli):
    for index, maximum in enumerate([4095, 4000, 65535, 60000]):
        write_png(f"data/{index}.png", make_image(maximum, index))
    assert "--bit-depth 16" in cli("extract", "data", fails=True)
    assert len(featboost.extract("data", bit_depth=16)) == 4


def test_decoder_2_scales_each_image_by_its_own_values():
    options = infer_pixel_options(PixelOptions(decoder=2), [make_image(4000)])
    assert to_pixels(make_image(1023), 32, options).max() == 255


def make_crop_with_air_voxel():
    values = make_voxels(-160, 240)
    values[0, 0, 0] = -1000
    return values


@pytest.mark.parametrize(
    ("volumes", "expected"),
    [
        ([make_ct()], "ct"),
        ([np.pad(make_ct(), ((20, 20), (20, 20), (0, 0)), constant_values=-3024)], "ct"),
        ([make_ct(), make_voxels(-160, 240), make_voxels(20, 90)], "ct"),
        ([make_crop_with_air_voxel()], "other"),
        ([make_voxels(0, 2000), make_voxels(-4096, 4096)], "other"),
        ([make_voxels(-3142, 3142)], "other"),
    ],
    ids=["CT", "padded CT", "CT and crops", "one air voxel", "magnitude and phase", "phase"],
)
def test_modality_is_inferred_from_all_volumes(volumes, expected):
    files = [write_volume(f"{index}.nii.gz", values) for index, values in enumerate(volumes)]
    assert infer_pixel_options(PixelOptions(), files).inferred_modality == expected


def test_crop_without_air_gets_study_ct_window():
    crop = make_voxels(-160, 240)
    files = [write_volume("a.nii", make_ct() + 1024, 1, -1024), write_volume("b.nii", crop)]
    pixels = read_pixels("b.nii", 32, infer_pixel_options(PixelOptions(), files), (1, FRAME))[0]
    np.testing.assert_allclose(pixels[..., 0], (crop[..., 1].T + 1024) / 2047 * 255, atol=0.51)


@pytest.mark.parametrize("extension", ["nrrd", "mha"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_one_mr_volume_among_many_ct_volumes_is_detected(extension, is_compressed):
    files = [f"{index}.{extension}" for index in range(20)]
    for file, values in zip(files, [*[make_ct()] * 19, make_voxels(0, 2000)], strict=True):
        image = SimpleITK.GetImageFromArray(values.T.astype(np.int16))
        SimpleITK.WriteImage(image, file, is_compressed)
    assert infer_pixel_options(PixelOptions(), files[:-1]).inferred_modality == "ct"
    with pytest.raises(FeatboostError, match=rf"19\.{extension} do not"):
        infer_pixel_options(PixelOptions(), files)


def test_ct_and_mr_volumes_in_one_study_are_an_error():
    write_volume("data/ct.nii", make_ct())
    write_volume("data/mr.nii", make_voxels(0, 2000))
    with pytest.raises(FeatboostError, match=r"(?s)ct\.nii.*mr\.nii.*modality='ct'"):
        featboost.extract("data")
    assert featboost.extract("data", modality="other").card.pixels.effective_modality == "other"
