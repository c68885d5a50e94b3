"""Reads every file of an audit once."""

from dataclasses import dataclass, replace
from itertools import batched

from msgspec import structs

from featboost.config import PixelOptions
from featboost.duplicates.thumbnail_cache import SOURCE_SIDE, ThumbnailCache
from featboost.errors import BadImageError
from featboost.execution import ExecutionContext
from featboost.extraction.extractor import build_bad_files_error
from featboost.extraction.training_overlap import assign_duplicate_groups
from featboost.images import ImageInfo, check_pixel_options, describe_image, read_pixels
from featboost.samples import Samples, make_string_array
from featboost.system import Progress, open_thread_pool

_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Inventory:
    """One row for each readable image or slide, and the error of each unreadable file."""

    samples: Samples
    infos: list[ImageInfo]
    unreadable: dict[str, str]


def build_inventory(
    samples: Samples, pixels: PixelOptions, thread_count: int, progress: Progress
) -> Inventory:
    """Decode and hash every file, and group the near-duplicates.

    A slide or volume has one row. Slides are compared by their tissue overviews.
    """
    check_pixel_options(pixels)
    with ThumbnailCache() as thumbnails:
        return _build_inventory(
            samples, pixels, ExecutionContext(thread_count, progress), thumbnails
        )


def _build_inventory(
    samples: Samples, pixels: PixelOptions, context: ExecutionContext, thumbnails: ThumbnailCache
) -> Inventory:
    samples = samples.subset(samples.file_starts)
    pixels = structs.replace(pixels, stain=None)
    locations = samples.get_locations()
    hashes: dict[int, str] = {}
    infos: dict[int, ImageInfo] = {}
    errors: dict[int, str] = {}

    def inspect_files(rows: tuple[int, ...]) -> int:
        for row in rows:
            path = samples.get_file_path(row)
            try:
                image, hashes[row] = read_pixels(path, SOURCE_SIDE, pixels, locations[row])
                infos[row] = describe_image(path)
            except BadImageError as error:
                errors[row] = str(error)
            else:
                # The search compares a slide by its tissue, and an image without its mask.
                if locations[row][1] < 0 and pixels.mask_column is None:
                    thumbnails.add(hashes[row], image)
        return rows[-1] + 1

    with open_thread_pool(context.thread_count) as pool:
        batches = batched(range(len(samples)), _BATCH_SIZE, strict=False)
        for done_count in pool.map(inspect_files, batches):
            context.progress("Reading every file", done_count, len(samples))
    unreadable = {samples.paths[row]: errors[row] for row in sorted(errors)}
    if not infos:
        raise build_bad_files_error(
            list(unreadable.values()), "That leaves nothing to audit. Replace {them}."
        )
    readable_rows = sorted(infos)
    samples = replace(
        samples.subset(readable_rows),
        hashes=make_string_array(hashes[row] for row in readable_rows),
    )
    samples = assign_duplicate_groups(samples, pixels, context, thumbnails)
    return Inventory(samples, [infos[row] for row in readable_rows], unreadable)
