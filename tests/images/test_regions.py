"""Masks, GeoJSON regions, pen marks and blur."""

import json
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import featboost
from featboost.config import DataOptions, PixelOptions
from featboost.errors import BadImageError, FeatboostError
from featboost.execution import ExecutionContext
from featboost.extraction.training_overlap import mark_training_overlap, save_training_index
from featboost.images import read_pixels
from featboost.images.synthetic import generate_synthetic_tile
from featboost.samples import find_samples
from featboost.samples.identity import list_content_keys

AUTO = PixelOptions(mask_column="auto")


def save_image(file, values):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(file)


def make_image(seed=0):
    return np.random.default_rng(seed).integers(1, 256, (48, 64, 3), np.uint8)


def make_mask(top=8, left=16, value=1):
    mask = np.zeros((48, 64), np.uint8)
    mask[top : top + 16, left : left + 16] = value
    return mask


def read_first_row(source, options):
    samples = find_samples(source, pixels=options)
    return read_pixels(samples.get_file_path(0), 16, options, samples.get_locations()[0])[0]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a.png", "a_mask.png"),
        ("a.png", "a_segmentation.bmp"),
        ("a.png", "masks/a.png"),
        ("images/x/a.png", "masks/x/a.tif"),
        ("x/images/a.png", "x/labels/a_mask.png"),
    ],
)
def test_mask_beside_image_selects_region(image, mask):
    values = make_mask()
    values[10, 20] = 0
    save_image(f"data/{image}", make_image())
    save_image(f"data/{mask}", values)
    expected = make_image()[8:24, 16:32]
    expected[2, 4] = 0
    np.testing.assert_array_equal(read_first_row("data", AUTO), expected)
    assert find_samples("data", pixels=AUTO).notes == ("Applied 1 mask.",)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (make_mask()[:40], r"a\.png is 64 × 48, but its mask .*m\.png is 64 × 40"),
        (make_mask(value=0), r"a\.png has an empty mask, .*m\.png"),
        (None, r"a\.png has the mask .*m\.png, which does not exist"),
    ],
)
def test_invalid_mask_error_names_both_files(mask, message):
    save_image("a.png", make_image())
    if mask is not None:
        save_image("m.png", mask)
    Path("m.csv").write_text("path,roi\na.png,m.png\n")
    with pytest.raises(BadImageError, match=message):
        read_first_row("m.csv", PixelOptions(mask_column="roi"))
    with pytest.raises(FeatboostError, match="no column 'mask'"):
        find_samples("m.csv", pixels=PixelOptions(mask_column="mask"))


def test_model_applies_masks_and_store_follows_changed_mask():
    rows = ["path,label,roi"]
    for index in range(12):
        image = make_image(index)
        image[8:24, 16:32, index % 2] //= 4
        save_image(f"{index}.png", image)
        save_image(f"r{index}.png", make_mask())
        rows.append(f"{index}.png,{'ab'[index % 2]},r{index}.png")
    Path("m.csv").write_text("\n".join(rows))
    run = featboost.run("m.csv", mask_column="roi", head="linear", store="s.h5")
    assert run.metrics.accuracy == 1

    changed_outside = np.where(make_mask()[..., None], np.asarray(Image.open("0.png")), 9)
    save_image("new/x.png", changed_outside.astype(np.uint8))
    with pytest.raises(BadImageError, match=r"x\.png has no mask"):
        run.model.predict("new")
    with pytest.raises(BadImageError, match="has no mask"):
        run.model.predict([make_image()])
    save_image("new/x_mask.png", make_mask())
    np.testing.assert_allclose(
        run.model.predict("new").probabilities[0], run.model.predict("m.csv").probabilities[0]
    )

    before = featboost.FeatureStore("s.h5").features
    save_image("r3.png", make_mask(top=20))
    after = featboost.extract("m.csv", mask_column="roi", output="s.h5").features
    assert np.flatnonzero((before != after).any(axis=1)).tolist() == [3]
    with pytest.raises(FeatboostError, match="masks"):
        featboost.extract("m.csv", output="s.h5")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("c1_t1.nii", "c1_seg.nii.gz"),
        ("imaging.nii", "segmentation.nii"),
        ("volume-7.nii", "segmentation-7.nii"),
        ("imagesTr/c1_0000.nii", "labelsTr/c1.nii"),
    ],
)
def test_mask_volume_selects_slices(image, mask):
    def write(name, values, step):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(values, np.diag([1, 1, step, 1])).to_filename(f"data/{name}")

    labels = np.zeros((16, 16, 6), np.uint8)
    labels[4, 4, [1, 2]] = 2
    write(image, np.random.default_rng(0).integers(0, 900, labels.shape, np.int16), 5)
    write(mask, labels[..., ::-1], -5)
    assert find_samples("data", pixels=AUTO).coords[:, 0].tolist() == [1, 2]
    write(mask, labels[..., :5], 5)
    with pytest.raises(BadImageError, match=r"16 × 16 × 6, but its mask .* is 16 × 16 × 5"):
        find_samples("data", pixels=AUTO)


def test_mask_without_image_geometry_does_not_select_mirrored_slices():
    labels = np.zeros((16, 16, 6), np.uint8)
    labels[4, 4, 1] = 1
    values = np.random.default_rng(0).integers(0, 900, labels.shape, np.int16)
    Path("data").mkdir()
    nibabel.Nifti1Image(labels, np.eye(4)).to_filename("data/a_mask.nii")
    nibabel.Nifti1Image(values, np.diag([1, 1, 5, 1])).to_filename("data/a.nii")
    assert find_samples("data", pixels=AUTO).coords[:, 0].tolist() == [1]
    nibabel.Nifti1Image(values, np.diag([1, 1, -5, 1])).to_filename("data/a.nii")
    with pytest.raises(BadImageError, match=r"a_mask\.nii.*affine"):
        find_samples("data", pixels=AUTO)


@pytest.fixture(scope="module")
def tissue():
    random = np.random.RandomState(0)
    tiles = [generate_synthetic_tile(random, 2, 256) for _ in range(16)]
    return np.reshape(tiles, (4, 4, 256, 256, 3)).swapaxes(1, 2).reshape(1024, 1024, 3)


def write_slide(file, image):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (256, 256), "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(image, **options)
        tiff.write(
            cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), **options
        )
    return file


def get_cells(samples):
    return [tuple(cell) for cell in (samples.coords // 256).tolist()]


def make_feature(*boxes, name=None):
    rings = [[[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]] for x0, y0, x1, y1 in boxes]
    properties = {"objectType": "annotation", "classification": name and {"name": name}}
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(file, *features):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_regions_select_and_label_tiles(tissue):
    write_slide("a.tif", tissue)
    write_geojson(
        "roi/a.geojson",
        make_feature((256, 0, 512, 256), name="Tumor"),
        make_feature((0, 0, 700, 620), (0, 256, 256, 512), name="Stroma"),
        make_feature((512, 256, 768, 512), name="Ignore*"),
    )
    samples = find_samples("a.tif", DataOptions(roi_directory="roi"))
    expected = {(0, 0): "Stroma", (1, 0): "Tumor", (2, 0): "Stroma", (1, 1): "Stroma"}
    assert dict(zip(get_cells(samples), samples.labels, strict=True)) == expected
    assert "Excluded 12 tiles outside the regions." in samples.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"a\.tif has no annotation file a\.geojson"),
        ("{", r"a\.geojson is not valid GeoJSON"),
        ('{"features": [7]}', r"a\.geojson is not valid GeoJSON"),
        ("[]", r"a\.tif has no tissue tile inside"),
        (json.dumps(make_feature((5000, 5000, 6000, 6000))), r"no tissue tile inside .*a\.geojson"),
    ],
)
def test_invalid_regions_error_names_file(tissue, text, message):
    Path("roi").mkdir()
    if text:
        Path("roi/a.geojson").write_text(text)
    with pytest.raises(FeatboostError, match=message):
        find_samples(write_slide("a.tif", tissue), DataOptions(roi_directory="roi"))


def test_region_labels_train_a_tile_model_on_grouped_folds(tissue, run_cross_validation):
    for index, letter in enumerate("abcde"):
        image = np.roll(tissue, 256 * index + 37, axis=index % 2)[: 512 + 256 * (index % 3), :512]
        image = image // 8 * 8 + np.uint8(index)
        image[:, 256:] = image[:, 256:] // 2 + np.uint8([60, 0, 60])
        write_slide(f"data/{'xy'[index % 2]}/{letter * 2}.tif", image)
        halves = ((0, 0, 256, 1024), "pale"), ((256, 0, 512, 1024), "dark")
        write_geojson(f"roi/{letter * 2}.geojson", *(make_feature(b, name=n) for b, n in halves))
    assert find_samples("data", DataOptions(roi_directory="roi")).classes == ("x", "y")
    store = featboost.extract("data", roi_directory="roi", roi_labels=True, no_grouping=True)
    run = run_cross_validation(store.path)
    metrics = run.metrics
    assert (metrics.unit, metrics.n_images, metrics.n_groups) == ("tiles", 28, 5)
    assert metrics.classes == ("dark", "pale") and metrics.accuracy == 1


def test_other_region_of_training_slide_is_marked_as_seen(tissue):
    write_slide("a.tif", tissue)
    write_geojson("left/a.geojson", make_feature((0, 0, 256, 256)))
    write_geojson("right/a.geojson", make_feature((256, 0, 1024, 1024)))
    training, cohort = (
        featboost.extract("a.tif", roi_directory=name, output=f"{name}.h5").samples
        for name in ("left", "right")
    )
    save_training_index("left", training)
    marked, _ = mark_training_overlap(
        cohort, list_content_keys(training), "left", PixelOptions(), ExecutionContext()
    )
    assert marked.seen.tolist() == [True] * 12


@pytest.mark.parametrize("ink", [(20, 140, 90), (30, 60, 170), (25, 25, 30), (220, 30, 40)])
def test_pen_marks_and_blur_are_excluded_and_counted(tissue, ink):
    image = tissue.copy()
    image[300:400, :512] = image[300:400, :512] * (np.array(ink) / 255) * 0.2 + np.array(ink) * 0.8
    image[768:, 512:] = cv2.GaussianBlur(image, (0, 0), 4)[768:, 512:]
    write_slide("a.tif", image)
    samples = find_samples("a.tif")
    assert set(np.ndindex(4, 4)) - set(get_cells(samples)) == {(0, 1), (1, 1), (2, 3), (3, 3)}
    assert samples.notes[0].startswith("Excluded 2 tiles with pen marks and 2 blurred tiles.")
    for options in (PixelOptions(decoder=2), PixelOptions(keep_artifacts=True)):
        assert len(find_samples("a.tif", pixels=options)) == 16


def test_blurred_area_is_followed_between_probes(tissue):
    image = np.tile(tissue, (3, 3, 1))
    image[256:1024, 768:1536] = cv2.GaussianBlur(image[256:1024, 768:1536], (0, 0), 4)
    excluded = set(np.ndindex(12, 12)) - set(get_cells(find_samples(write_slide("a.tif", image))))
    assert excluded == {(x, y) for x in (3, 4, 5) for y in (1, 2, 3)}
    # The second result comes from the cache, which a changed file invalidates.
    assert len(find_samples("a.tif")) == 144 - 9
    assert len(find_samples(write_slide("a.tif", np.tile(tissue, (3, 3, 1))))) == 144


def test_blue_stain_is_not_a_pen_mark(tissue):
    image = tissue.copy()
    image[:512] = tissue[:512, :, 1:2] * np.array([0.3, 0.7, 1.0])
    assert len(find_samples(write_slide("a.tif", image))) == 16


def test_real_slide_has_no_artifacts(real_data):
    slide = real_data / "formats/slide"
    assert len(find_samples(slide)) == len(find_samples(slide, pixels=PixelOptions(decoder=2)))
