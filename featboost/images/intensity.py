"""Inference of a study's intensity scale: its CT window, bit depth and modality."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import Modality, PixelOptions
from featboost.errors import BadImageError, FeatboostError, Option, format_list
from featboost.images.arrays import (
    AIR_TO_BONE,
    compute_bit_depth,
    compute_value_range,
    drop_alpha,
)
from featboost.images.dicom_headers import find_most_common_ct_window
from featboost.images.formats import (
    RASTER_SUFFIXES,
    is_dicom,
    is_voxel_file,
    translate_read_errors,
)
from featboost.images.high_depth import find_high_depth_files, iter_stored_values
from featboost.images.profiles import get_decoder_profile
from featboost.images.volumes import open_voxel_volume

# Evenly spaced samples bound the cost. Decoding rejects an image that contradicts the bit depth.
_MAX_SAMPLED_HEADERS = 200
_MAX_SAMPLED_IMAGES = 64
_MAX_SAMPLED_BYTES = 32_000_000
_LARGEST_FILE_COUNT = 4
# An image fills a bit depth if it reaches this fraction of its maximum.
_MIN_FILLED_FRACTION = 0.75
_MIN_CONFLICT_FRACTION = 0.2


def infer_pixel_options(options: PixelOptions, images: Iterable[object]) -> PixelOptions:
    """Decide the intensity scale of a study, so that no image is scaled by its own values.

    Parameters
    ----------
    options : PixelOptions
        Values that are set here are retained.
    images : iterable of paths, arrays or Pillow images
        The study. Unreadable images are ignored: decoding reports them.

    Returns
    -------
    PixelOptions
        With `ct_window`, `inferred_bit_depth` and `inferred_modality`, each None if no image
        needs it.

    Raises
    ------
    FeatboostError
        If the images contradict each other.

    Examples
    --------
    >>> images = [np.full((8, 8), value, np.uint16) for value in (900, 3000)]
    >>> infer_pixel_options(PixelOptions(), images).inferred_bit_depth
    12
    """
    if options.window:
        return options
    files, arrays = _partition_images(images)
    other_files = [file for file in files if not file.lower().endswith(RASTER_SUFFIXES)]
    if options.ct_window is None:
        dicom_files = filter(is_dicom, _sample_evenly(other_files, _MAX_SAMPLED_HEADERS))
        options = structs.replace(options, ct_window=find_most_common_ct_window(dicom_files))
    if not get_decoder_profile(options.decoder).uses_study_intensity:
        return options
    if options.effective_modality is None:
        modality = _infer_modality(list(filter(is_voxel_file, other_files)), options)
        options = structs.replace(options, inferred_modality=modality)
    if options.effective_bit_depth is None:
        bit_depth = _infer_bit_depth(files, arrays, options)
        options = structs.replace(options, inferred_bit_depth=bit_depth)
    return options


def infer_cohort_bit_depth(options: PixelOptions, images: Iterable[object]) -> PixelOptions:
    """Return a model's `options`, with the bit depth of `images` if its own study had none.

    A single image is no evidence of its cohort's depth.
    """
    is_open = not (options.window or options.effective_bit_depth)
    if not (is_open and get_decoder_profile(options.decoder).uses_study_intensity):
        return options
    bit_depth = _infer_bit_depth(*_partition_images(images), options, min_image_count=2)
    return structs.replace(options, inferred_bit_depth=bit_depth)


def _partition_images(images: Iterable[object]) -> tuple[list[str], list[object]]:
    """Return the distinct paths among `images`, sorted, and the other items."""
    paths = set[str]()
    arrays = []
    for image in images:
        if isinstance(image, str | os.PathLike):
            paths.add(os.fspath(image))
        else:
            arrays.append(image)
    return sorted(paths), arrays


def describe_intensity(options: PixelOptions) -> str:
    """Summarize the intensity scale in `options`, or return "" if no image needed one."""
    if options.window:
        return f"window {options.window}"
    parts = []
    if options.ct_window or options.effective_modality == "ct":
        parts.append(f"CT, window {options.ct_window or AIR_TO_BONE}")
    if options.effective_modality == "other":
        parts.append("volumes not CT, each slice scaled by its range")
    if options.effective_bit_depth:
        parts.append(f"{options.effective_bit_depth} bits")
    return "; ".join(parts)


def _sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    return items[:: len(items) // max_count + 1]


def _infer_modality(files: Sequence[str], options: PixelOptions) -> Modality | None:
    files_by_modality: dict[Modality | None, list[str]] = {}
    for file in files:
        with suppress(BadImageError), translate_read_errors(file):
            volume = open_voxel_volume(file)
            if volume.can_hold_hounsfield_units:
                files_by_modality.setdefault(volume.estimated_modality, []).append(file)
    if "ct" in files_by_modality and "other" in files_by_modality:
        ct_files, other_files = (sorted(files_by_modality[key]) for key in ("ct", "other"))
        raise FeatboostError(
            f"The study's volumes disagree on the modality: {format_list(ct_files, 2)} have the "
            f"Hounsfield units of CT, and {format_list(other_files, 2)} do not.\n"
            f"Set {Option('modality', 'ct')} to apply one CT window to all, or "
            f"{Option('modality', 'other')} to scale each slice by its range."
        )
    if not files_by_modality:
        return None
    if "other" in files_by_modality:
        return "other"
    return "ct" if "ct" in files_by_modality or options.ct_window else "other"


def _infer_bit_depth(
    files: Sequence[str], arrays: Sequence[object], options: PixelOptions, min_image_count: int = 1
) -> int | None:
    image_count = 0
    maxima: dict[str, float] = {}
    for name, values in _iter_high_depth_images(files, arrays):
        low, high = compute_value_range(drop_alpha(values) if values.ndim == 3 else values, options)
        is_integral = values.dtype.kind != "f" or (high > 1 and not np.any(values % 1))
        if is_integral and 0 <= low <= high < 2**16:
            maxima[name] = max(high, maxima.get(name, 0))
            image_count += 1
    if image_count < min_image_count:
        return None
    _check_single_scale(maxima)
    return compute_bit_depth(max(maxima.values()))


def _iter_high_depth_images(
    files: Sequence[str], arrays: Sequence[object]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the name and stored values of every high-depth array, and of a sample of such files."""
    for index, image in enumerate(arrays):
        if not getattr(image, "mode", "I").startswith(("I", "F")):
            continue
        with suppress(BadImageError), translate_read_errors("image"):
            values = np.asarray(image)
            is_image = values.size and values.ndim in (2, 3) and values.dtype.kind in "uif"
            if is_image and values.dtype != np.uint8:
                yield f"image {index}", values
    sizes = {file: os.path.getsize(file) for file in find_high_depth_files(files)}
    if not sizes:
        return
    count = min(_MAX_SAMPLED_IMAGES, _MAX_SAMPLED_BYTES * len(sizes) // sum(sizes.values()))
    sampled = np.random.default_rng(0).permutation(list(sizes))[: max(count, _LARGEST_FILE_COUNT)]
    # Images that use more bits compress less.
    largest = sorted(sizes, key=sizes.__getitem__)[-_LARGEST_FILE_COUNT:]
    for file in sorted({*sampled.tolist(), *largest}):
        with suppress(BadImageError), translate_read_errors(file):
            for values in iter_stored_values(file):
                yield file, values


def _check_single_scale(maxima: dict[str, float]) -> None:
    """Raise if many images fill 8 to 12 bits and the others 16, as from two export settings."""
    depths = {name: compute_bit_depth(high) for name, high in maxima.items()}
    depth_counts = Counter(depths.values())
    if not depth_counts[16] or depth_counts[14]:
        return
    low_depth = max((depth for depth in depth_counts if depth < 16), default=0)
    min_value = _MIN_FILLED_FRACTION * 2**low_depth
    low_names = [name for name in maxima if depths[name] == low_depth and maxima[name] >= min_value]
    if len(low_names) < max(2, _MIN_CONFLICT_FRACTION * len(maxima)):
        return
    high_names = [name for name in maxima if depths[name] == 16]
    raise FeatboostError(
        f"The study's images disagree on the bit depth: {format_list(low_names, 2)} fill "
        f"{low_depth} bits, and {format_list(high_names, 2)} need 16.\n"
        f"Convert them to one scale. If the former are merely dark, set {Option('bit_depth', 16)}."
    )
