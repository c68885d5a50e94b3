"""Slides as scanners and converters write them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

import featboost
from featboost.config import DataOptions
from featboost.errors import BadImageError
from featboost.images import read_pixels
from featboost.samples import find_samples

TISSUE_COORDS = [[x, y] for y in range(0, 1024, 256) for x in (256, 512)]
RESOLUTION_TAGS = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}


def make_section(colour=(200, 120, 180), background=(243, 243, 243), width=1024):
    image = np.full((1024, width, 3), background, float)
    nuclei = np.random.RandomState(0).normal(0, 12, (128, 64, 1))
    image[:, 256:768] = colour + nuclei.repeat(8, 0).repeat(8, 1)
    return image.clip(0, 255).astype(np.uint8)


def write_pyramid(file, image, **options):
    options = {"tile": (256, 256), "photometric": "rgb", "metadata": None, **options}
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(image, **options)
        tiff.write(image[::4, ::4], subfiletype=1, **options)
    return file


def write_ome_tiff(file, image):
    options = {"tile": (256, 256), "photometric": "rgb", "planarconfig": "separate"}
    with tifffile.TiffWriter(file, ome=True) as tiff:
        planes = np.moveaxis(image, 2, 0)
        tiff.write(
            planes, subifds=1, metadata={"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}, **options
        )
        tiff.write(planes[:, ::4, ::4], subfiletype=1, **options)
        tiff.write(255 - image[:300, :200], photometric="rgb", metadata={"Name": "label"})


def make_flat_tiff_writer(**options):
    def write(file, image):
        wide = np.pad(image, ((0, 0), (0, 3400), (0, 0)), "edge")
        tifffile.imwrite(file, wide, photometric="rgb", **RESOLUTION_TAGS, **options)

    return write


def write_dicom_slide(directory, image):
    Path(directory).mkdir()
    series, study = pydicom.uid.generate_uid(), pydicom.uid.generate_uid()
    for name, kind, level in (
        ("a", "LABEL", image[:256, :256]),
        ("b", "VOLUME", image[::2, ::2]),
        ("c", "VOLUME", image),
    ):
        data, measures, shared, count = (
            pydicom.Dataset(),
            pydicom.Dataset(),
            pydicom.Dataset(),
            len(level) // 256,
        )
        frames = level.reshape(count, 256, count, 256, 3).swapaxes(1, 2).reshape(-1, 256, 256, 3)
        data.SOPClassUID, data.Modality = pydicom.uid.VLWholeSlideMicroscopyImageStorage, "SM"
        data.set_pixel_data(frames if count > 1 else frames[0], "RGB", 8)
        data.SeriesInstanceUID, data.StudyInstanceUID = series, study
        data.ImageType, data.DimensionOrganizationType = (
            ["ORIGINAL", "PRIMARY", kind, "NONE"],
            "TILED_FULL",
        )
        data.TotalPixelMatrixRows = data.TotalPixelMatrixColumns = len(level)
        data.NumberOfFrames, measures.PixelSpacing = len(frames), [0.002 / count] * 2
        shared.PixelMeasuresSequence, data.SharedFunctionalGroupsSequence = [measures], [shared]
        data.save_as(f"{directory}/{name}.dcm", enforce_file_format=True)


WRITERS = {
    "a.qptiff": lambda file, image: write_pyramid(
        file, image, compression="lzw", **RESOLUTION_TAGS
    ),
    "jpeg-2000.tif": lambda file, image: write_pyramid(
        file, image, compression="jpeg2000", **RESOLUTION_TAGS
    ),
    "16-bit.tif": lambda file, image: write_pyramid(
        file, image.astype(np.uint16) * 257, **RESOLUTION_TAGS
    ),
    "planes.ome.tif": write_ome_tiff,
    "flat-tiles.tif": make_flat_tiff_writer(tile=(240, 240), compression="zlib"),
    "flat-strips.tif": make_flat_tiff_writer(rowsperstrip=50, compression="zlib"),
    "flat-raw.tif": make_flat_tiff_writer(),
    "dicom": write_dicom_slide,
}


@pytest.mark.parametrize("name", WRITERS)
def test_slide_tiles_are_equal_in_every_format(name):
    WRITERS[name](name, make_section())
    samples = find_samples(name)
    assert samples.coords.tolist() == TISSUE_COORDS
    np.testing.assert_array_equal(
        read_pixels(samples.get_file_path(3), 256, location=samples.get_locations()[3])[0],
        make_section()[256:512, 512:768],
    )


@pytest.mark.parametrize(
    ("colour", "background"),
    [
        ((196, 198, 209), (243, 243, 243)),
        ((200, 120, 180), (238, 214, 226)),
        ((205, 207, 220), (255, 255, 255)),
    ],
    ids=["pale stain", "tinted background", "no background"],
)
def test_tissue_detection_is_relative_to_background(colour, background):
    assert (
        find_samples(
            write_pyramid("a.tif", make_section(colour, background), **RESOLUTION_TAGS)
        ).coords.tolist()
        == TISSUE_COORDS
    )


def test_slide_mpp_fills_missing_resolution_and_manifest_overrides_file(cli):
    write_pyramid("plain.tif", make_section(), resolution=(72, 72), resolutionunit="INCH")
    write_pyramid("stated.tif", make_section(), **RESOLUTION_TAGS)
    assert "--slide-mpp" in cli("extract", "plain.tif", fails=True)
    assert find_samples("plain.tif", DataOptions(slide_mpp=0.5)).coords.tolist() == TISSUE_COORDS
    assert find_samples("stated.tif", DataOptions(slide_mpp=0.25)).coords.tolist() == TISSUE_COORDS
    first_tiles = []
    for mpp in ("0,25", "0.125"):
        Path("m.csv").write_text(f"path;MPP\nstated.tif;{mpp}\n")
        store = featboost.extract("m.csv")
        assert store.coords[0].tolist() == [0, 0]
        first_tiles.append(store.features[0])
    assert not np.array_equal(*first_tiles)
    Path("m.csv").write_text("path,mpp\nstated.tif,40\n")
    assert "an mpp of '40'" in cli("extract", "m.csv", fails=True)


def test_unsupported_slide_error_names_cause():
    write_pyramid(
        "coarse.tif", make_section(), resolution=(1250, 1250), resolutionunit="CENTIMETER"
    )
    tifffile.imwrite(
        "cut.tif",
        np.pad(make_section(), ((0, 0), (0, 1100), (0, 0))),
        tile=(256, 256),
        **RESOLUTION_TAGS,
    )
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[:-99_000])
    with tifffile.TiffWriter("channels.ome.tif", ome=True) as tiff:
        planes, options = (
            np.moveaxis(make_section(), 2, 0),
            {"tile": (256, 256), "photometric": "minisblack"},
        )
        tiff.write(planes, subifds=1, **options)
        tiff.write(planes[:, ::4, ::4], subfiletype=1, **options)
    for name, reason in {
        "coarse.tif": "8 µm per pixel",
        "cut.tif": "truncated",
        "channels.ome.tif": "3 separate channels",
    }.items():
        with pytest.raises(BadImageError, match=reason):
            read_pixels(name, 64)


def test_geojson_origin_is_scanned_area(trained_run):
    """A Leica file's image lies within a larger canvas."""
    description = """<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="1024000" sizeY="1024000"><barcode>MQ==</barcode><image>
    <creationDate>2020-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>
    <pixels sizeX="1024" sizeY="1024"><dimension sizeX="1024" sizeY="1024" r="0" ifd="0"/></pixels>
    <view sizeX="512000" sizeY="512000" offsetX="256000" offsetY="128000"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    tifffile.imwrite(
        "a.scn",
        make_section(),
        tile=(256, 256),
        description=description,
        metadata=None,
        **RESOLUTION_TAGS,
    )
    assert find_samples("a.scn").coords[0].tolist() == [768, 256]
    result = featboost.predict(trained_run, "a.scn", mpp=0.5, tile_size=256)
    (file,) = result.heat_maps.glob("*.geojson")
    tiles = json.loads(file.read_text())["features"]
    assert sorted(tile["geometry"]["coordinates"][0][0] for tile in tiles) == sorted(TISSUE_COORDS)


def test_preview_outlines_tiles_and_sparse_slide_is_reported(cli):
    image = make_section(width=8192)
    image[256:] = 243
    Path("in").mkdir()
    write_pyramid("in/a.tif", image, compression="zlib", **RESOLUTION_TAGS)
    assert "a.tif (2 of 128 tiles)" in cli("extract", "in", "-o", "in/s.h5")
    red, green, _ = np.asarray(Image.open("in/s.h5.tissue/a.tif.jpg"), int).T
    columns = np.flatnonzero((green > red + 20).any(axis=1))
    assert 30 <= columns.min() < 34 < columns.max() < 98
    assert set(find_samples("in").paths) == {"a.tif"}


@pytest.mark.parametrize(("compression", "photometric"), [(33003, "rgb"), (34712, "ycbcr")])
def test_ycbcr_jpeg_2000_slide_is_converted_to_rgb(compression, photometric):
    ycbcr = np.asarray(Image.fromarray(make_section()).convert("YCbCr"))
    with tifffile.TiffWriter("a.tif") as tiff:
        for level in (ycbcr, ycbcr[::4, ::4]):
            tiles = (
                imagecodecs.jpeg2k_encode(
                    level[y : y + 256, x : x + 256].copy(), codecformat="j2k", mct=False
                )
                for y in range(0, len(level), 256)
                for x in range(0, len(level), 256)
            )
            layout = {"shape": level.shape, "dtype": np.uint8, "tile": (256, 256), "metadata": None}
            if photometric == "ycbcr":
                layout["subsampling"] = 1, 1
            tiff.write(
                tiles, compression=compression, photometric=photometric, **layout, **RESOLUTION_TAGS
            )
    pixels = read_pixels("a.tif", 256, location=(256, 0))[0]
    np.testing.assert_allclose(pixels, make_section()[:256, 256:512].astype(int), atol=3)


def test_slide_whose_first_page_is_a_label_is_tiled():
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(make_section()[:100, 200:400], metadata=None)
        for level in (make_section(), make_section()[::4, ::4]):
            tiff.write(level, tile=(256, 256), metadata=None, **RESOLUTION_TAGS)
    assert find_samples("a.tif").coords.tolist() == TISSUE_COORDS


FAULTY_OPENSLIDE = """
import os, signal, openslide

def wrap(name):
    method = getattr(openslide.OpenSlide, name)

    def call(slide, *arguments):
        file = arguments[0] if name == "__init__" else slide._filename
        if str(file).endswith(f"crash{name}.svs") and (name == "__init__" or arguments[0][1] > 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return method(slide, *arguments)

    setattr(openslide.OpenSlide, name, call)

wrap("__init__")
wrap("read_region")
"""


def test_slide_that_crashes_openslide_is_one_bad_file(tmp_path):
    Path("data").mkdir()
    for name in ("a.svs", "crash__init__.svs", "crashread_region.svs", "z.svs"):
        description = f"Aperio Image Library|MPP = 0.5|Name = {name}"
        write_pyramid(f"data/{name}", make_section(), description=description, compression="zlib")
    Path("patch").mkdir()
    Path("patch/sitecustomize.py").write_text(FAULTY_OPENSLIDE)
    search_path = os.pathsep.join([str(tmp_path / "patch"), *sys.path])
    command = [sys.executable, "-m", "featboost", "extract", "data", "-o", "s.h5"]
    command += ["--skip-bad", "--no-grouping", "--threads", "1"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": search_path}, check=True)
    store = featboost.FeatureStore("s.h5")
    assert set(store.paths) == {"a.svs", "z.svs"}
    assert ["crashes OpenSlide" in reason for reason in store.skipped.values()] == [True, True]


def test_reencoded_training_slide_is_excluded_from_evaluation():
    def write_slide(file, seed, **options):
        texture = np.random.default_rng(seed).normal(0, 25, (32, 16, 1)).repeat(32, 0).repeat(32, 1)
        image = make_section().astype(float)
        image[:, 256:768] += texture
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        write_pyramid(file, image.clip(0, 255).astype(np.uint8), **RESOLUTION_TAGS, **options)

    for seed, letter in enumerate("abcdef"):
        write_slide(f"train/{'xy'[seed % 2]}/{letter * 2}.tif", seed)
    run = featboost.run("train", head="linear", folds=3, no_pictures=True)
    assert run.metrics.n_groups == 6
    write_slide("cohort/x/lossless.tif", 0, compression="zlib")
    write_slide("cohort/y/lossy.tif", 1, compression="jpeg")
    write_slide("cohort/x/new.tif", 20)
    write_slide("cohort/y/other.tif", 21)
    evaluation = featboost.evaluate(run, "cohort", no_pictures=True)
    assert set(evaluation.predictions["path"]) == {"x/new.tif", "y/other.tif"}
