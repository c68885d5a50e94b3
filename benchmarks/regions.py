"""Time and memory of `extract` with masks and GeoJSON regions, at a usual size and ten times that."""

import json
import shutil
import time

import cv2
import nibabel
import numpy as np
from common import format_table, time_featboost
from study_design import format_flags

import featboost
from featboost.images.synthetic import write_synthetic_slide

SLIDE_SIZE = (4096, 3072)


def write_masked_images(directory, count):
    """Write 224 px JPEG files, each beside a circular PNG mask."""
    rng = np.random.default_rng(0)
    for index in range(count):
        image = cv2.resize(rng.integers(0, 256, (28, 28, 3), np.uint8), (224, 224))
        centre = rng.integers(80, 144, 2).tolist()
        mask = cv2.circle(np.zeros((224, 224), np.uint8), centre, 60, 255, -1)
        cv2.imwrite(str(directory / f"{index}.jpg"), image)
        cv2.imwrite(str(directory / f"{index}_mask.png"), mask)
    return {"mask_column": "auto"}


def write_masked_volumes(directory, count):
    """Write gzipped NIfTI volumes of 32 slices, each beside a mask that covers 16 of them."""
    rng = np.random.default_rng(0)
    mask = np.zeros((128, 128, 32), np.uint8)
    mask[32:96, 32:96, 8:24] = 1
    for index in range(count):
        voxels = rng.integers(0, 1000, mask.shape, np.int16)
        for suffix, values in (("t1", voxels), ("seg", mask)):
            image = nibabel.Nifti1Image(values, np.diag([1, 1, 3, 1]))
            image.to_filename(directory / f"{index}_{suffix}.nii.gz")
    return {"mask_column": "auto"}


def write_annotated_slides(directory, count):
    """Write copies of one slide, each with two classified regions that cover its upper half."""
    width, height = SLIDE_SIZE
    features = []
    for name, left in (("Stroma", 0), ("Tumor", width // 2)):
        right, bottom = left + width // 2, height // 2
        ring = [[left, 0], [right, 0], [right, bottom], [left, bottom], [left, 0]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        properties = {"classification": {"name": name}}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    first_slide = write_synthetic_slide(directory / "0.tif", width, height)
    for index in range(count):
        if index:
            shutil.copy(first_slide, directory / f"{index}.tif")
        (directory / f"{index}.geojson").write_text(json.dumps(features))
    return {"roi_directory": str(directory)}


CASES = (
    ("Masked images", write_masked_images, 300),
    ("Masked volumes", write_masked_volumes, 10),
    ("Slides with GeoJSON", write_annotated_slides, 5),
)


def invalidate_caches(directory):
    for path in directory.iterdir():
        path.touch()


def measure_extract(data, write_files, count):
    directory = data.clear_path("regions")
    directory.mkdir()
    options = write_files(directory, count)
    flags = [*format_flags(options), "--no-grouping", "-o", data.clear_path("regions.h5")]
    command = time_featboost("extract", directory, *flags)
    invalidate_caches(directory)
    output = data.clear_path("regions.h5")
    start_time = time.perf_counter()
    store = featboost.extract(directory, output=output, no_grouping=True, **options)
    python_seconds = time.perf_counter() - start_time
    return [
        f"{count:,}",
        f"{len(store):,}",
        f"{command.seconds:.1f} s, {command.megabytes:,.0f} MB",
        f"{python_seconds:.1f} s",
    ]


def measure_scaling(data):
    measure_extract(data, write_masked_images, 2)  # Imports the libraries.
    rows = [
        [name, *measure_extract(data, write_files, factor * count)]
        for name, write_files, count in CASES
        for factor in (1, 10)
    ]
    return format_table(["", "Files", "Rows", "CLI", "Python"], *rows)
