"""Generated CT volumes from files to features, beside a pydicom or nibabel loop into the same engine."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pydicom
import tifffile
from common import FEATBOOST, format_table, time_command

from featboost.config import ExtractorOptions, PixelOptions
from featboost.extraction import Extractor
from featboost.images.synthetic import generate_synthetic_tile
from featboost.samples import find_samples
from featboost.system import resolve_thread_count

SIDE, WINDOW = 512, (-160, 240)


def generate_voxels(count, seed=0):
    random = np.random.default_rng(seed)
    body = cv2.resize(random.normal(0, 300, (32, 32)), (SIDE, SIDE)).astype(np.int16)
    noise = random.integers(-20, 20, (16, SIDE, SIDE), np.int16)
    return np.stack([np.roll(body, n, 1) + noise[n % 16] for n in range(count)])


def save_dicom(values, file, **fields):
    dataset = pydicom.dcmread(pydicom.data.get_testdata_file("CT_small.dcm"))
    dataset.set_pixel_data(values, "MONOCHROME2", 16)
    dataset.update({"RescaleIntercept": 0, **fields})
    dataset.save_as(file)


def write_series(directory, values, name):
    (directory / name).mkdir()
    series = pydicom.uid.generate_uid()
    for n, item in enumerate(values):
        save_dicom(
            item,
            directory / name / f"{n}.dcm",
            SeriesInstanceUID=series,
            ImagePositionPatient=[0, 0, n],
        )


def write_nifti(directory, values, name):
    nibabel.Nifti1Image(values.T, np.diag([-0.7, -0.7, 2, 1])).to_filename(
        directory / f"{name}.nii.gz"
    )


def read_series(directory):
    files = sorted(
        map(pydicom.dcmread, directory.iterdir()), key=lambda item: item.ImagePositionPatient[2]
    )
    return (pydicom.pixels.apply_modality_lut(item.pixel_array, item) for item in files)


def read_frames(file):
    dataset = pydicom.dcmread(file)
    return (pydicom.pixels.apply_modality_lut(item, dataset) for item in dataset.pixel_array)


FORMATS = {
    "DICOM series": (write_series, read_series),
    "Multi-frame DICOM": (
        lambda directory, values, name: save_dicom(values, directory / f"{name}.dcm"),
        read_frames,
    ),
    "NIfTI, gzip": (write_nifti, lambda file: np.asanyarray(nibabel.load(file).dataobj).T),
}


def run_baseline(directory, read, extractor):
    for file in sorted(directory.iterdir()):
        shown = (
            ((np.clip(item, *WINDOW) - WINDOW[0]) * np.float32(255 / 400)).astype(np.uint8)
            for item in read(file)
        )
        small = [cv2.cvtColor(cv2.resize(item, (224, 224)), cv2.COLOR_GRAY2RGB) for item in shown]
        extractor.embed(np.stack(small))


def run_featboost(directory, _, extractor):
    samples = find_samples(directory)
    assert not extractor.embed_all(len(samples), extractor.make_loader(samples)).failures


def write_flat_tiff(file, side):
    tile, background = (
        generate_synthetic_tile(np.random.RandomState(0), 1, 256),
        np.full((256, 256, 3), 243, np.uint8),
    )
    tissue, blank = (cv2.imencode(".jpg", item)[1].tobytes() for item in (tile, background))
    count = -(-side // 256)
    tiles = (tissue if n % count < count // 20 else blank for n in range(count**2))
    scale = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
    layout = {"tile": (256, 256), "compression": "jpeg", "photometric": "rgb", "bigtiff": True}
    tifffile.imwrite(file, tiles, shape=(side, side, 3), dtype=np.uint8, **layout, **scale)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    extractor = Extractor.from_options(
        ExtractorOptions(), PixelOptions(window="soft-tissue"), resolve_thread_count(None)
    )
    rows = []
    for name, (write, read) in FORMATS.items():
        with tempfile.TemporaryDirectory() as scratch:
            directory, large, store = (
                Path(scratch, "few"),
                Path(scratch, "large"),
                Path(scratch, "s.h5"),
            )
            directory.mkdir(), large.mkdir()
            for n in range(6):
                write(directory, generate_voxels(100, n), "abcdef"[n])
            rates = []
            for run_pipeline in (run_baseline, run_featboost):
                times = []
                for _ in range(3):
                    started = time.perf_counter()
                    run_pipeline(directory, read, extractor)
                    times.append(time.perf_counter() - started)
                rates.append(600 / min(times))
            write(large, generate_voxels(2000), "a")
            peak = time_command(*FEATBOOST, "extract", large, "-o", store).megabytes
        rows.append(
            [
                name,
                f"{rates[0]:,.0f}",
                f"{rates[1]:,.0f} ({rates[1] / rates[0]:.2f}×)",
                f"{peak:,.0f}",
            ]
        )
    print(
        format_table(
            ["512 px slices a second", "The loop", "featboost", "Peak MB, 2,000 slices"], *rows
        )
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_flat_tiff(file := Path(scratch, "flat.tif"), 100_000)
        run = time_command(*FEATBOOST, "extract", file, "-o", Path(scratch, "s.h5"))
    print(
        f"\nA flat TIFF of 100,000 × 100,000 px, 5% tissue: {run.seconds:.0f} s, {run.megabytes:,.0f} MB."
    )


if __name__ == "__main__":
    main()
