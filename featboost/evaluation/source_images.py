"""Reading the image behind a row of a dataset, for display."""

from dataclasses import dataclass

from msgspec import structs

from featboost.config import PixelOptions
from featboost.errors import FeatboostError
from featboost.evaluation.dataset import Dataset
from featboost.images import (
    Pixels,
    describe_image,
    read_pixels,
)
from featboost.images.arrays import import_opencv
from featboost.images.formats import translate_read_errors
from featboost.images.pixels import Location
from featboost.images.rasters import read_jpeg_header

_MAX_EDGE_LENGTH = 1024
_SLICE_EDGE_LENGTH = 512


@dataclass(frozen=True, eq=False)
class SourceImage:
    """`pixels` have the file's aspect ratio and colours, and `inputs` are what each extractor got."""

    pixels: Pixels
    inputs: list[Pixels]
    decoded_pixel_count: int


def load_source_image(dataset: Dataset, index: int) -> SourceImage | None:
    """Return the image of a row, or None if its file is missing or has changed since extraction."""
    location = dataset.samples.subset([index]).get_locations()[0]
    try:
        return _load_image(dataset, index, location)
    except FeatboostError:
        return None


def _load_image(dataset: Dataset, index: int, location: Location) -> SourceImage | None:
    path = dataset.samples.get_file_path(index)
    options = dataset.cards[0].pixels
    decoded = [
        read_pixels(path, card.network.size, card.pixels, location) for card in dataset.cards
    ]
    square, content_hash = decoded[0]
    if content_hash != dataset.samples.hashes[index]:
        return None
    width, height = _read_display_size(path, location, options)
    edge_length = min(max(width, height), _MAX_EDGE_LENGTH)
    if edge_length != len(square) or options.stain:
        square, _ = read_pixels(path, edge_length, structs.replace(options, stain=None), location)
    cv2 = import_opencv()
    size = [max(round(length * edge_length / max(width, height)), 1) for length in (width, height)]
    resized = cv2.resize(square, size, interpolation=cv2.INTER_AREA)
    return SourceImage(resized, [pixels for pixels, _ in decoded], width * height)


def _read_display_size(path: str, location: Location, options: PixelOptions) -> tuple[int, int]:
    """Return the width and height of an image after orientation, or of a tile or a slice."""
    if location[0] >= 0:
        edge_length = options.tile_size if location[1] >= 0 else _SLICE_EDGE_LENGTH
        return edge_length, edge_length
    if options.mask_column:
        return _SLICE_EDGE_LENGTH, _SLICE_EDGE_LENGTH
    kind, width, height, _ = describe_image(path, options.decoder)
    with translate_read_errors(path), open(path, "rb") as stream:
        is_transposed = kind == "JPEG" and read_jpeg_header(stream).orientation in range(5, 9)
    return (height, width) if is_transposed else (width, height)
