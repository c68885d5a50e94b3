"""Synthetic H&E-like tiles, for trying featboost without data. They are not real tissue."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv
from featboost.images.hashing import compute_content_hash
from featboost.system import StrPath, get_cache_directory

CLASSES = ("synthetic_benign", "synthetic_glandular", "synthetic_solid")

# Each class is a point in (crowding, glands). Tiles scatter about it, so the classes overlap.
_CENTRES = np.array([[0.22, 0.25], [0.55, 0.75], [0.80, 0.25]])
_SCATTER = 0.14

# Optical densities in RGB of haematoxylin and eosin.
_STAINS = np.array([[0.62, 0.80, 0.30], [0.13, 0.72, 0.26]])


def get_sample_directory() -> Path:
    """Return the directory of the sample of about 300 tiles in three classes."""
    return get_cache_directory("samples") / "synthetic-tiles-1"


def ensure_synthetic_sample() -> Path:
    """Return the sample directory, after generating it if it is absent or modified."""
    from filelock import FileLock

    directory = get_sample_directory()
    record = directory.with_suffix(".txt")

    def compute_digest() -> bytes:
        files = sorted(file for file in directory.rglob("*") if file.is_file())
        return " ".join(compute_content_hash(str(file)) for file in files).encode()

    with FileLock(directory.with_suffix(".lock")):
        if not (record.is_file() and record.read_bytes() == compute_digest()):
            shutil.rmtree(directory, ignore_errors=True)
            write_synthetic(directory)
            record.write_bytes(compute_digest())
    return directory


def write_synthetic(
    folder: StrPath, sources_per_class: int = 45, copies: int | None = None, seed: int = 0
) -> Path:
    """Write class directories of 224 px JPEG files, named CLASS/CLASS-SOURCE-COPY.jpg.

    Parameters
    ----------
    folder : path
        The output directory.
    sources_per_class : int
        The number of distinct source tiles in each of the three classes.
    copies : int, optional
        How often each source appears, rotated and flipped as in LC25000; at most 8. The default is
        one to three times.
    seed : int
        The seed of the generator.

    Returns
    -------
    Path
        The output directory.

    Examples
    --------
    >>> len(list(write_synthetic("sample", sources_per_class=2, copies=1).glob("*/*.jpg")))
    6
    """
    import simplejpeg

    random = RandomState(seed)
    for name in CLASSES:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for source in range(sources_per_class):
            tile = generate_synthetic_tile(random, name)
            count = copies or random.choice([1, 2, 3], p=[0.15, 0.45, 0.4])
            for copy_index, transform_index in enumerate(random.choice(8, count, replace=False)):
                transformed = np.ascontiguousarray(
                    np.rot90(tile[::-1] if transform_index > 3 else tile, transform_index)
                )
                Path(folder, name, f"{name}-{source:03}-{copy_index}.jpg").write_bytes(
                    simplejpeg.encode_jpeg(transformed, quality=90, colorsubsampling="420")
                )
    return Path(folder)


def write_synthetic_slide(
    file: StrPath,
    width: int = 4096,
    height: int = 3072,
    mpp: float | None = 0.5,
    *,
    tile: int = 256,
    steps: tuple[int, ...] = (1, 4, 16),
    compression: str = "jpeg",
) -> Path:
    """Write a pyramidal TIFF, in little memory at any size: an ellipse of tissue on background.

    The left half of the tissue is of the first class, and the right half of the last.
    """
    import tifffile

    cv2, random = import_opencv(), RandomState(0)
    # The slide is a mosaic of a few squares: four per class, and one of background.
    side = 256
    squares = [generate_synthetic_tile(random, kind, side) for kind in [0] * 4 + [-1] * 4]
    squares.append(np.full((side, side, 3), 244, np.uint8))
    rows, columns = np.indices((height // side + 1, width // side + 1))
    x, y = (columns + 0.5) * side / width - 0.5, (rows + 0.5) * side / height - 0.5
    layout = np.where(np.hypot(x, y) < 0.4, random.randint(4, size=x.shape) + 4 * (x > 0), 8)

    def iter_tiles(step: int) -> Iterator[Pixels]:
        small = side // step
        shrunk = np.array(
            [cv2.resize(s, (small, small), interpolation=cv2.INTER_AREA) for s in squares]
        )
        for top in range(0, height // step, tile):
            band = shrunk[layout[top // small : (top + tile) // small + 1]].swapaxes(1, 2)
            band = band.reshape(len(band) * small, -1, 3)[top % small :][:tile]
            for left in range(0, width // step, tile):
                yield np.ascontiguousarray(band[:, left : left + tile])

    with tifffile.TiffWriter(file, bigtiff=True) as writer:
        for step in steps:
            writer.write(
                iter_tiles(step),
                shape=(height // step, width // step, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                compression=compression,
                subfiletype=int(step > 1),
                resolution=mpp and (1e4 / mpp / step,) * 2,
                resolutionunit="centimeter" if mpp else None,
                metadata=None,
                maxworkers=1,
            )
    return Path(file)


def generate_synthetic_tile(random_state: RandomState, kind: int | str, size: int = 224) -> Pixels:
    """Return one RGB tile of the class `kind`, which is a name or an index in CLASSES."""
    cv2, random = import_opencv(), random_state
    centre = _CENTRES[CLASSES.index(kind) if isinstance(kind, str) else kind]
    crowding, glands = np.clip(random.normal(centre, _SCATTER), 0, 1).tolist()

    # One smooth field lays out the tissue: its peaks are open spaces, lined with epithelium.
    layout = _generate_noise(random, size, 38) + 0.15 * _generate_noise(random, size, 9)
    lumen_threshold = 0.55 + 1.9 * crowding * (1 - glands)
    tissue = np.clip((lumen_threshold - layout) * 9, 0, 1)
    lining = np.clip(1.6 - np.abs(layout - lumen_threshold + 0.4) * 3.2, 0, 1) * glands
    cellular = np.clip(_generate_noise(random, size, 60) * 0.5 + 1.6 * crowding - 0.4, 0, 1)
    cellular = np.maximum(cellular * (1 - 0.7 * glands), lining)

    nuclei = np.zeros((size, size), np.uint8)
    positions = random.randint(size, size=(size * size // 55, 2))
    indices = positions[:, 1], positions[:, 0]
    positions = positions[
        random.rand(len(positions)) < tissue[indices] * (0.13 + 0.55 * cellular[indices])
    ]
    slope_y, slope_x = np.gradient(layout)
    gradient_angles = np.degrees(np.arctan2(slope_y, slope_x))
    for (x, y), (scale, stretch, tilt, shade) in zip(
        positions.tolist(), random.rand(len(positions), 4).tolist(), strict=True
    ):
        # Epithelial nuclei are plump and point at the lumen; stromal ones lie along the fibres.
        cellularity = float(cellular[y, x])
        radius = 1.3 + 0.8 * scale + cellularity * (0.5 + 1.7 * crowding * scale)
        axes = 2 * radius * (1.1 + stretch * (1.6 - 1.1 * cellularity)), 2 * radius
        angle = float(gradient_angles[y, x]) + 90 * (cellularity < 0.5) + 50 * (tilt - 0.5)
        cv2.ellipse(nuclei, ((x, y), axes, angle), 120 + 135 * shade, -1, cv2.LINE_AA)

    grain = _generate_noise(random, size, 2)
    fibres = np.sin(layout * 13 + 1.6 * _generate_noise(random, size, 8)) * (1 - cellular)
    haematoxylin = nuclei / np.float32(210) * (1 + 0.2 * grain) + tissue * (0.08 + 0.26 * cellular)
    eosin = tissue * (0.62 - 0.14 * cellular + 0.17 * fibres + 0.08 * grain)
    eosin *= 1 + 0.18 * _generate_noise(random, size, 6)
    stains = _STAINS * random.uniform(0.8, 1.2, (2, 1)) + random.normal(0, 0.015, (2, 3))
    density = cv2.transform(cv2.merge([haematoxylin, eosin]), -stains.T)
    return cv2.convertScaleAbs(cv2.GaussianBlur(cv2.exp(density), (3, 3), 0.6), alpha=244)


def _generate_noise(random: RandomState, size: int, grain: int) -> NDArray[np.float32]:
    """Return smooth noise of about unit variance, with features `grain` pixels wide."""
    cv2 = import_opencv()
    coarse = random.standard_normal((size // grain + 2,) * 2).astype(np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)
