"""Measure the near-duplicate finder.

python benchmarks/grouping.py DATA TRUTH.csv [--scaling] [--recall] [--threads N]

TRUTH.csv has the columns `path` (relative to DATA), `label` and `group`. Only the scoring reads
the last two.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from featboost.duplicates import find_duplicates
from featboost.images import compute_content_hash, read_pixels
from featboost.system import resolve_thread_count

Image = NDArray[np.uint8]
Rng = np.random.Generator


def time_uncached_search(
    hashes: Sequence[str], load: Callable[[int, int], Image], threads: int
) -> tuple[NDArray[np.int64], float, float]:
    """Return the groups, the wall time and the CPU time."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FEATBOOST_CACHE=cache):
        wall, cpu = time.perf_counter(), time.process_time()
        groups = find_duplicates(hashes, load, threads=threads)
        return groups, time.perf_counter() - wall, time.process_time() - cpu


def score_against_reference(files: list[str], reference: pd.DataFrame, threads: int) -> None:
    from sklearn.metrics import adjusted_rand_score
    from sklearn.model_selection import StratifiedGroupKFold

    hashes = [compute_content_hash(file) for file in files]
    detected, wall, cpu = time_uncached_search(
        hashes, lambda i, side: read_pixels(files[i], side)[0], threads
    )
    true = pd.factorize(reference["group"])[0]
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(
        true, reference["label"], detected
    )
    leaked = sum(np.isin(true[test], true[train]).sum() for train, test in folds)
    mixed = (pd.Series(true).groupby(detected).nunique() > 1).sum()
    split = (pd.Series(detected).groupby(true).nunique() > 1).sum()
    print(f"{len(files):,} images, {true.max() + 1:,} true groups, {detected.max() + 1:,} found")
    print(f"ARI {adjusted_rand_score(true, detected):.4f}")
    print(f"{split} true groups split, {mixed} found groups mixed")
    print(f"test images with a true sibling in their training fold: {leaked / len(files):.2%}")
    print(f"{wall:.1f} s on {threads} threads ({cpu:.1f} CPU-seconds)")


def make_texture(seed: int, side: int) -> Image:
    """Return an image with the same statistics as every other seed's, and independent content."""
    noise = np.random.default_rng(seed).integers(0, 256, (40, 40), dtype=np.uint8)
    grey = cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


def measure_scaling(count: int, threads: int) -> None:
    """Time distinct images, with a crop of every hundredth to show what the search still finds.

    They cost less to make than a file does to decode, so decoding does not mask the scaling.
    """

    def load(i: int, side: int) -> Image:
        if i % 100 != 1:
            return make_texture(i, side)
        return resize_image(
            crop_image(make_texture(i - 1, 2 * side), np.random.default_rng(i), 0.7), side
        )

    time_uncached_search(["0", "1"], make_texture, threads)
    times = []
    for size in (count, 10 * count):
        groups, wall, cpu = time_uncached_search([f"{i:032x}" for i in range(size)], load, threads)
        detected = groups[:-1:100] == groups[1::100]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(
            f"{size:,} images: {wall:.1f} s ({cpu:.1f} CPU-seconds), peak {megabytes:.0f} MB, "
            f"{detected.mean():.1%} of crops to 70% found, "
            f"{size - detected.sum() - groups.max() - 1} false links"
        )
        times.append((wall, cpu))
    wall, cpu = np.divide(times[1], times[0])
    print(f"ten times the images: {wall:.1f} times as long ({cpu:.1f} on the CPU)")


def rotate_image(image: Image, rng: Rng, border: int | None) -> Image:
    """Rotate by a random angle. With no `border` to fill the corners, zoom in until there are none."""
    side, angle = len(image), rng.uniform(0, 2 * np.pi)
    zoom = abs(np.cos(angle)) + abs(np.sin(angle)) if border is None else 1
    matrix = cv2.getRotationMatrix2D(((side - 1) / 2, (side - 1) / 2), np.degrees(angle), zoom)
    return cv2.warpAffine(image, matrix, (side, side), borderMode=border or 0)


def crop_image(image: Image, rng: Rng, keep: float, keep_width: float | None = None) -> Image:
    height, width = round(len(image) * keep), round(len(image) * (keep_width or keep))
    top, left = rng.integers(len(image) - np.array([height, width]) + 1)
    return image[top : top + height, left : left + width]


def resize_image(image: Image, side: int) -> Image:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def compress_jpeg(image: Image, quality: int) -> Image:
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


TRANSFORMS: dict[str, Callable[[Image, Rng], Image]] = {
    "flipped and turned by right angles": lambda p, rng: np.rot90(p[::-1], rng.integers(4)),
    "JPEG quality 30": lambda p, rng: compress_jpeg(p, 30),
    "resized to 64 px": lambda p, rng: resize_image(p, 64),
    "resized to 32 px": lambda p, rng: resize_image(p, 32),
    "gamma 1.5": lambda p, rng: (255 * (p / 255) ** 1.5).astype(np.uint8),
    "any angle, black corners": partial(rotate_image, border=cv2.BORDER_CONSTANT),
    "any angle, mirrored corners": partial(rotate_image, border=cv2.BORDER_REFLECT),
    "any angle, corners cropped": partial(rotate_image, border=None),
    **{
        f"cropped anywhere to {keep:.0%} of the side": partial(crop_image, keep=keep)
        for keep in (0.9, 0.8, 0.7, 0.6, 0.5)
    },
    "cropped anywhere to 4:3": partial(crop_image, keep=0.75, keep_width=1),
    "flipped, cropped to 80%, any angle, black corners": lambda p, rng: rotate_image(
        crop_image(p[::-1], rng, 0.8).copy(), rng, cv2.BORDER_CONSTANT
    ),
}


def measure_recall(originals: list[Image], threads: int) -> None:
    """One kind of copy at a time, so that no third image can bridge a pair."""
    count = len(originals)
    print(f"copies found, with one for each of {count} images:")
    for name, copy in TRANSFORMS.items():
        rng = np.random.default_rng(0)
        images = originals + [
            compress_jpeg(np.ascontiguousarray(copy(p, rng)), 90) for p in originals
        ]
        hashes = [f"{i:032x}" for i in range(2 * count)]
        groups = time_uncached_search(
            hashes, lambda i, side, all_=images: resize_image(all_[i], side), threads
        )[0]
        print(f"  {np.mean(groups[:count] == groups[count:]):6.1%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("truth", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--scaling", type=int, nargs="?", const=5000, metavar="N",
        help="also time N and 10 N generated distinct images (default 5000)",
    )  # fmt: skip
    parser.add_argument(
        "--recall", action="store_true",
        help="also copy one image of each true group in many ways, and count the copies found",
    )  # fmt: skip
    arguments = parser.parse_args()
    threads = resolve_thread_count(arguments.threads)
    reference = pd.read_csv(arguments.truth)
    files = [str(arguments.data / path) for path in reference["path"]]
    # First, so that the peak memory is its own.
    if arguments.scaling:
        measure_scaling(arguments.scaling, threads)
    score_against_reference(files, reference, threads)
    if arguments.recall:
        firsts = reference.drop_duplicates("group").index
        measure_recall([read_pixels(files[i], 224)[0] for i in firsts], threads)


if __name__ == "__main__":
    main()
