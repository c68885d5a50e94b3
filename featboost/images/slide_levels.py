"""Reading regions of a slide at one resolution."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.images.arrays import Pixels, convert_to_uint8, convert_ycbcr_to_rgb, import_opencv
from featboost.images.formats import MAX_PIXELS, UnsupportedImageError, check_size
from featboost.images.openslide_client import RemoteSlide

# A level's size is rounded down, so its downsample factor is often 4.0003 and not 4.
DOWNSAMPLE_TOLERANCE = 1.01

# Three rows of a wide slide's tiles, so that row-by-row reading decodes each tile once.
_CACHE_BYTES = 64_000_000
_MAX_CACHED_TILES = 4096
_ROWS_PER_READ = 32
_JPEG = 7
_COLOUR_SPACES = {2: "RGB", 6: "YCbCr"}
# Aperio's RGB tiles do not declare their colour space. This Adobe marker does.
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class Level(Protocol):
    """A slide at `downsample` level-0 pixels per pixel."""

    downsample: float

    def read(self, x: float, y: float, width: float, height: float) -> Pixels:
        """Return a region, given in level-0 pixels, as RGB. Unscanned areas are white."""


def open_tiff_level(
    file: str, page: Any, page_downsample: float, downsample: float, is_ycbcr: bool = False
) -> Level:
    """Open a TIFF `page`. JPEG tiles are decoded at the smallest scale that `downsample` allows."""
    if not is_plain_jpeg(file, page):
        page_size = page.imagewidth, page.imagelength
        return _GridLevel(page_downsample, page_size, *_make_segment_reader(file, page, is_ycbcr))
    import simplejpeg

    max_factor = downsample * DOWNSAMPLE_TOLERANCE / page_downsample
    factor = next((factor for factor in (8, 4, 2) if factor <= max_factor), 1)
    # TIFF tiles are multiples of 16 pixels, so they scale exactly.
    width, height = page.tilewidth // factor, page.tilelength // factor
    prefix = _build_jpeg_prefix(page)
    offsets, lengths = np.array(page.dataoffsets), np.array(page.databytecounts)

    def decode_tile(index: int) -> Pixels:
        data = _read_jpeg_tile(file, prefix, int(offsets[index]), int(lengths[index]))
        return simplejpeg.decode_jpeg(data, min_width=width, min_height=height)

    size = -(-page.imagewidth // factor), -(-page.imagelength // factor)
    return _GridLevel(page_downsample * factor, size, (width, height), decode_tile)


def _make_segment_reader(
    file: str, page: Any, is_ycbcr: bool
) -> tuple[tuple[int, int], Callable[[int], Pixels]]:
    """Return the size of the tiles or strips of `page`, and a function that decodes one to RGB."""
    width, plane_count = page.imagewidth, page.shaped[0]
    if page.is_final and not page.is_tiled and plane_count == 1 and page.dtype == np.uint8:
        # One uncompressed strip can be the entire slide, so it is read a few rows at a time.
        row_bytes = width * page.samplesperpixel

        def read_rows(index: int) -> Pixels:
            first_row = index * _ROWS_PER_READ
            count = min(_ROWS_PER_READ, page.imagelength - first_row)
            data = _read_bytes(file, page.dataoffsets[0] + first_row * row_bytes, count * row_bytes)
            return _convert_to_rgb(np.frombuffer(data, np.uint8).reshape(count, width, -1), 8)

        return (width, _ROWS_PER_READ), read_rows
    size = (page.tilewidth, page.tilelength) if page.is_tiled else (width, page.rowsperstrip)
    if size[0] * size[1] > MAX_PIXELS:
        raise UnsupportedImageError(
            "is a slide that is compressed as a single strip: save it as a tiled TIFF"
        )
    segments_per_plane = len(page.dataoffsets) // plane_count

    def decode_segment(index: int) -> Pixels:
        if not page.databytecounts[index]:
            return np.full((*size[::-1], 3), 255, np.uint8)
        planes = []
        for segment in range(index, plane_count * segments_per_plane, segments_per_plane):
            data = _read_bytes(file, page.dataoffsets[segment], page.databytecounts[segment])
            planes.append(page.decode(data, segment, jpegtables=page.jpegtables)[0][0])
        values = np.dstack(planes)
        if is_ycbcr:
            values = convert_ycbcr_to_rgb(values, page.bitspersample)
        return _convert_to_rgb(values, page.bitspersample)

    return size, decode_segment


def _convert_to_rgb(values: NDArray[Any], bits: int) -> Pixels:
    pixels = convert_to_uint8(values, PixelOptions(), None if bits == 8 else bits)
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


class OpenSlideLevel:
    """A `Level` that OpenSlide decodes."""

    def __init__(self, slide: RemoteSlide, index: int) -> None:
        self._slide = slide
        self._index = index
        self.downsample = slide.level_downsamples[index]

    def read(self, x: float, y: float, width: float, height: float) -> Pixels:
        cv2 = import_opencv()
        size = _compute_region_size(width, height, self.downsample)
        rgba = self._slide.read_region(round(x), round(y), self._index, *size)
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        alpha = cv2.extractChannel(rgba, 3)
        if alpha.min() == 255:
            return rgb
        return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)


class _GridLevel:
    """A `Level` that assembles regions from the file's tiles or strips, with an LRU cache of them."""

    def __init__(
        self,
        downsample: float,
        size: tuple[int, int],
        tile_size: tuple[int, int],
        decode_tile: Callable[[int], Pixels],
    ) -> None:
        self.downsample = downsample
        self._size = size
        self._tile_size = tile_size
        self._column_count = -(-size[0] // tile_size[0])
        # All regions in a row need the same strips.
        cache_bytes = _CACHE_BYTES * (1 if self._column_count > 1 else 4)
        capacity = min(max(cache_bytes // (tile_size[0] * tile_size[1] * 3), 1), _MAX_CACHED_TILES)
        self._get_tile = functools.lru_cache(capacity)(decode_tile)

    def read(self, x: float, y: float, width: float, height: float) -> Pixels:
        left, top = round(x / self.downsample), round(y / self.downsample)
        region_width, region_height = _compute_region_size(width, height, self.downsample)
        right = min(left + region_width, self._size[0])
        bottom = min(top + region_height, self._size[1])
        region = np.empty((region_height, region_width, 3), np.uint8)
        if (right, bottom) != (left + region_width, top + region_height):
            region[:] = 255
        column_spans = _split_into_tile_spans(left, right, self._tile_size[0])
        for row, target_y, source_y in _split_into_tile_spans(top, bottom, self._tile_size[1]):
            for column, target_x, source_x in column_spans:
                tile = self._get_tile(row * self._column_count + column)
                region[target_y, target_x] = tile[source_y, source_x]
        return region


def _compute_region_size(width: float, height: float, downsample: float) -> tuple[int, int]:
    size = max(round(width / downsample), 1), max(round(height / downsample), 1)
    check_size(*size)
    return size


def _split_into_tile_spans(
    start: int, stop: int, tile_length: int
) -> list[tuple[int, slice, slice]]:
    """Return each tile that a range intersects, and the intersection within the range and the tile."""
    spans = []
    for origin in range(start - start % tile_length, stop if stop > start else 0, tile_length):
        low, high = max(start, origin), min(stop, origin + tile_length)
        target, source = slice(low - start, high - start), slice(low - origin, high - origin)
        spans.append((origin // tile_length, target, source))
    return spans


def _build_jpeg_prefix(page: Any) -> bytes:
    """Return the segments that make a tile a complete JPEG: its colour space and shared tables."""
    marker = _RGB_MARKER if _COLOUR_SPACES[page.photometric] == "RGB" else b""
    return b"\xff\xd8" + marker + (page.jpegtables or b"")[2:-2]


def _read_jpeg_tile(file: str, prefix: bytes, offset: int, length: int) -> bytes:
    return prefix + _read_bytes(file, offset + 2, length - 2)


def _read_bytes(file: str, offset: int, length: int) -> bytes:
    with open(file, "rb", buffering=0) as stream:
        stream.seek(offset)
        return stream.read(length)


def is_plain_jpeg(file: str, page: Any) -> bool:
    """Return whether decoding the tiles of `page` directly gives the same pixels as OpenSlide."""
    import simplejpeg

    if not (
        page.is_tiled
        and page.compression == _JPEG
        and page.photometric in _COLOUR_SPACES
        and page.tilewidth % 8 == page.tilelength % 8 == 0
        # The meaning of a missing tile depends on the vendor.
        and min(page.databytecounts) > 2
    ):
        return False
    prefix = _build_jpeg_prefix(page)
    first_tile = _read_jpeg_tile(file, prefix, page.dataoffsets[0], page.databytecounts[0])
    try:
        header = simplejpeg.decode_jpeg_header(first_tile)
    except ValueError, KeyError:
        return False
    return header[:3] == (page.tilelength, page.tilewidth, _COLOUR_SPACES[page.photometric])
