"""Images per second on one core: `read_pixels` against the bare decoder of each format.

    python benchmarks/decoding.py [--size 256] [--images FOLDER] [--slide FILE]

Our rate includes opening, hashing and resizing; the decoder's is of bytes already in memory.
Times are CPU time, the best of three passes.
"""

import argparse
import io
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import pydicom
import simplejpeg
import tifffile
from PIL import Image

from featboost.config import PixelOptions
from featboost.images import compute_tile_extent, infer_pixel_options, read_pixels
from featboost.images.arrays import Pixels
from featboost.images.synthetic import generate_synthetic_tile, write_synthetic_slide
from featboost.samples import find_samples

COUNT = 48

# The input, featboost's rate, the baseline, and the baseline's rates for decoding and end to end.
Row = tuple[str, float, str, float | None, float | None]


def measure_rate(
    work: Callable[[Any], object], items: Sequence[Any], before: Callable = lambda: None
) -> float:
    times = []
    for _ in range(3):
        before()
        start = time.process_time()
        for item in items:
            work(item)
        times.append(time.process_time() - start)
    return len(items) / min(times)


def load_images(directory: str | None, side: int) -> list[Pixels]:
    if directory is None:
        random = np.random.RandomState(0)
        return [generate_synthetic_tile(random, index % 3, side) for index in range(COUNT)]
    samples = find_samples(directory)
    rows = np.linspace(0, len(samples) - 1, COUNT).astype(int)
    return [read_pixels(samples.get_file_path(row), side)[0] for row in rows]


def make_saver(**options: Any) -> Callable[[Pixels, Path], None]:
    return lambda image, file: Image.fromarray(image).save(file, **options)


def save_deep_tiff(image: Pixels, file: Path) -> None:
    tifffile.imwrite(file, image[..., 1].astype(np.uint16) * 16)


def save_ct(image: Pixels, file: Path) -> None:
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.CTImageStorage, "CT"
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
    dataset.WindowCenter, dataset.WindowWidth = 40, 400
    dataset.set_pixel_data(image[..., 1].astype(np.uint16) * 8, "MONOCHROME2", 12)
    dataset.save_as(file, enforce_file_format=True)


def decode_with_pydicom(data: bytes) -> object:
    return pydicom.dcmread(io.BytesIO(data)).pixel_array


def decode_with_tifffile(data: bytes) -> object:
    return tifffile.imread(io.BytesIO(data))


JPEG = ".jpg", make_saver(), "simplejpeg, full size", simplejpeg.decode_jpeg
CASES = [
    ("JPEG", 224, None, *JPEG),
    ("JPEG", 768, None, *JPEG),
    ("PNG", 224, None, ".png", make_saver(), "libpng", imagecodecs.png_decode),
    ("TIFF", 224, None, ".tif", make_saver(), "tifffile", decode_with_tifffile),
    (
        "LZW TIFF",
        224,
        None,
        ".tif",
        make_saver(compression="tiff_lzw"),
        "libtiff",
        imagecodecs.tiff_decode,
    ),
    ("12-bit TIFF", 512, None, ".tif", save_deep_tiff, "tifffile", decode_with_tifffile),
    ("DICOM CT", 512, None, ".dcm", save_ct, "pydicom", decode_with_pydicom),
    ("JPEG, Macenko", 224, "macenko", *JPEG),
    ("JPEG, Reinhard", 224, "reinhard", *JPEG),
]


def run_baseline(decode: Callable[[bytes], Any], size: int, file: Path) -> Pixels:
    """Convert a file to a network's input with minimal steps."""
    values = decode(file.read_bytes())
    if values.dtype != np.uint8:
        values = cv2.convertScaleAbs(values, alpha=1 / 16)
    if len(values) != size:
        values = cv2.resize(values, (size, size))
    return values if values.ndim == 3 else cv2.cvtColor(values, cv2.COLOR_GRAY2RGB)


def measure_images(scratch: Path, size: int, directory: str | None) -> Iterator[Row]:
    by_side = {side: load_images(directory, side) for side in {case[1] for case in CASES}}
    for name, side, stain, suffix, save, decoder, decode in CASES:
        files = [scratch / f"{index}{suffix}" for index in range(COUNT)]
        for image, file in zip(by_side[side], files, strict=True):
            save(image, file)
        options = infer_pixel_options(PixelOptions(stain=stain), files)
        featboost_rate = measure_rate(
            lambda file, options=options: read_pixels(str(file), size, options), files
        )
        bare = measure_rate(decode, [file.read_bytes() for file in files])
        same = None if stain else measure_rate(partial(run_baseline, decode, size), files)
        yield f"{name}, {side} px", featboost_rate, decoder, bare, same


def measure_slide(name: str, file: str, size: int, cold: Callable[[], object]) -> Row:
    import openslide

    options = PixelOptions()
    coords = [tuple(xy) for xy in find_samples(file).coords.tolist()]
    extent = compute_tile_extent(file, options)

    def run_openslide_loop(_: object) -> None:
        with openslide.OpenSlide(file) as slide:
            level = slide.get_best_level_for_downsample(extent / options.tile_size * 1.01)
            side = round(extent / slide.level_downsamples[level])
            for xy in coords:
                tile = slide.read_region(xy, level, (side, side)).convert("RGB")
                np.asarray(tile.resize((size, size), Image.Resampling.BILINEAR))

    featboost_rate = measure_rate(
        lambda xy: read_pixels(file, size, options, xy), coords, before=cold
    )
    return (
        name,
        featboost_rate,
        "OpenSlide read_region",
        None,
        len(coords) * measure_rate(run_openslide_loop, [None]),
    )


def measure_slides(scratch: Path, size: int, given: str | None) -> Iterator[Row]:
    slides = {
        "Slide at 20×": write_synthetic_slide(scratch / "20.tif", 8000, 6000, 0.5, tile=240),
        "Slide at 40×": write_synthetic_slide(scratch / "40.tif", 12000, 8000, 0.25, tile=240),
    }
    if given:
        slides[Path(given).name] = Path(shutil.copy(given, scratch))
    for name, file in slides.items():
        # Touching the file invalidates featboost's caches, so each pass opens, hashes and decodes it anew.
        yield measure_slide(name, str(file), size, cold=file.touch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="the network's input size")
    parser.add_argument("--images", help="use images from this directory, not generated ones")
    parser.add_argument("--slide", help="also time this single-file slide")
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    print(f"| Input | featboost, to {arguments.size} px | Beside | Bare | The same job |")
    print("|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, featboost_rate, other, *baseline_rates in itertools.chain(
            measure_images(Path(scratch), arguments.size, arguments.images),
            measure_slides(Path(scratch), arguments.size, arguments.slide),
        ):
            cells = (
                f"{baseline_rate:,.0f} ({featboost_rate / baseline_rate:.2f}×)"
                if baseline_rate
                else ""
                for baseline_rate in baseline_rates
            )
            print(f"| {name} | {featboost_rate:,.0f} | {other} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
