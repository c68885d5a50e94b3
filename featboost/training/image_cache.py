"""A training's images, decoded once."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from featboost.config import Recipe
from featboost.engines import Pixels
from featboost.errors import BadImageError, FeatboostError
from featboost.execution import ExecutionContext
from featboost.extraction.change_detection import assign_known_hashes
from featboost.extraction.extractor import build_bad_files_error
from featboost.images import check_pixel_options, read_pixels
from featboost.samples import Samples
from featboost.samples.identity import assign_identities, hash_pixels
from featboost.samples.table import IndexArray
from featboost.system import get_cache_directory, open_thread_pool

_CHUNK_SIZE = 256


@dataclass(frozen=True, eq=False)
class ImageCache:
    """Decoded images in a memory-mapped temporary file, so that the page cache bounds memory use.

    `samples` holds every readable image, and `pixels[i]` is its row `rows[i]`.
    """

    samples: Samples
    pixels: Pixels
    rows: IndexArray
    skipped_paths: list[str]


@contextmanager
def open_image_cache(
    samples: Samples,
    requested_rows: IndexArray,
    size: int,
    recipe: Recipe,
    context: ExecutionContext,
) -> Iterator[ImageCache]:
    """Cache `requested_rows`. Other rows are hashed too: a near-duplicate can link two patients."""
    check_pixel_options(recipe.pixels)
    samples = assign_known_hashes(samples, [])
    is_requested = np.isin(np.arange(len(samples)), requested_rows)
    failures = {}
    pixel_hashes = np.zeros(len(samples), np.uint64)
    # The system's temporary directory is often in memory.
    directory = get_cache_directory("pixels")
    with tempfile.TemporaryFile(dir=directory) as file:
        for row, decoded in enumerate(_iter_decoded_images(samples, size, recipe, context)):
            if isinstance(decoded, BadImageError):
                if is_requested[row]:
                    failures[samples.paths[row]] = str(decoded)
                continue
            image, samples.hashes[row] = decoded
            image = np.ascontiguousarray(image)
            pixel_hashes[row] = hash_pixels(image)
            if not is_requested[row]:
                continue
            try:
                file.write(image.data)
            except OSError as error:
                gigabytes = len(requested_rows) * image.nbytes / 1e9
                raise FeatboostError(
                    f"{directory} cannot hold {gigabytes:.1f} GB of decoded images: "
                    f"{error.strerror}.\n"
                    "Free some space, or set FEATBOOST_CACHE to a directory on a larger disk."
                ) from error
        is_readable = samples.hashes != ""
        cached_rows = np.flatnonzero(is_requested[is_readable])
        reasons = list(failures.values())
        if not len(cached_rows):
            raise build_bad_files_error(reasons, "No image is left. Replace {them}.")
        if failures and not recipe.data.skip_bad:
            raise build_bad_files_error(reasons)
        file.flush()
        pixels = np.memmap(file, np.uint8, "r", shape=(len(cached_rows), size, size, 3))
        samples = assign_identities(samples.subset(is_readable), pixel_hashes[is_readable])
        yield ImageCache(samples, np.asarray(pixels), cached_rows, list(failures))


def _iter_decoded_images(
    samples: Samples, size: int, recipe: Recipe, context: ExecutionContext
) -> Iterator[tuple[Pixels, str] | BadImageError]:
    """Yield each row's pixels and content hash, or its error."""
    locations = samples.get_locations()

    def decode_row(row: int) -> tuple[Pixels, str] | BadImageError:
        try:
            return read_pixels(samples.get_file_path(row), size, recipe.pixels, locations[row])
        except BadImageError as error:
            return error

    with open_thread_pool(context.thread_count) as pool:
        for start in range(0, len(samples), _CHUNK_SIZE):
            rows = range(start, min(start + _CHUNK_SIZE, len(samples)))
            yield from pool.map(decode_row, rows)
            context.progress("Decoding", rows.stop, len(samples))
