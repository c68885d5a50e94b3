"""Whole slides: the location of their tissue, and tiles at a given resolution."""

import functools
import math
import os
import threading
from collections import OrderedDict
from typing import Literal, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.errors import Option
from featboost.images.arrays import Pixels, import_opencv
from featboost.images.artifacts import find_blurred_tiles, find_pen_marks
from featboost.images.formats import (
    SLIDE_SUFFIXES,
    TIFF_SUFFIXES,
    UnsupportedImageError,
    detect_file_format,
    get_file_stamp,
    is_voxel_file,
    translate_read_errors,
)
from featboost.images.previews import render_preview
from featboost.images.profiles import LATEST_DECODER, get_decoder_profile
from featboost.images.pyramids import open_pyramid
from featboost.images.slide_levels import Level
from featboost.images.stain import compute_stain_mask
from featboost.images.tiff import detect_tiff_kind
from featboost.images.tiff_metadata import is_plausible_mpp
from featboost.images.tissue import compute_tissue_mask

type FileKind = Literal["slide", "stack", "image"]

_MIN_TISSUE_FRACTION = 0.25
# Scanners deviate this much from a nominal 0.25 or 0.5, which does not justify resampling.
_MPP_TOLERANCE = 0.03
_MAX_UPSAMPLING = 1.5
_OVERVIEW_BLOCK_EDGE = 2048
_DETAIL_EDGE = 48
_THUMBNAIL_EDGE = 112
_MAX_CACHED_THUMBNAILS = 2048

_open_lock = threading.Lock()
# Filled during tissue detection, so that the near-duplicate search need not read a slide again.
_tissue_thumbnails: OrderedDict[tuple[object, ...], Pixels] = OrderedDict()


class TissueTiles(NamedTuple):
    """The result of tissue detection.

    `corners` are the x and y of the retained tiles, in row-major order. `preview` is a JPEG that
    outlines them, and `thumbnail` is the bounding box of the tissue.
    """

    corners: NDArray[np.int64]
    total_tile_count: int
    preview: bytes
    thumbnail: Pixels
    pen_marked_count: int
    blurred_count: int


def detect_file_kind(file: str, decoder: int) -> FileKind:
    """Classify `file` by its extension or its TIFF structure. Any DICOM file is an "image" here."""
    name = os.fspath(file).lower()
    if name.endswith(SLIDE_SUFFIXES):
        return "slide"
    if is_voxel_file(os.fspath(file)):
        return "stack"
    if not name.endswith(TIFF_SUFFIXES) or detect_file_format(file) != "TIFF":
        return "image"
    with open(file, "rb") as stream:
        return detect_tiff_kind(stream, decoder)


def read_slide_thumbnail(file: str, max_edge_length: int) -> tuple[Pixels, float]:
    """Return the slide as RGB with edges of at most `max_edge_length`, and its downsample factor."""
    with translate_read_errors(file):
        slide = open_slide(file)
        downsample = max(max(slide.size) / max_edge_length, 1)
        width, height = (max(round(length / downsample), 1) for length in slide.size)
        return slide.read_overview(width, height, downsample), downsample


def read_tissue_thumbnail(file: str, options: PixelOptions, mpp: float = 0) -> Pixels:
    """Return a small square image of the bounding box of the slide's tissue."""
    thumbnail = _tissue_thumbnails.get(_make_tiling_key(file, options, mpp))
    if thumbnail is None:
        options = structs.replace(options, keep_artifacts=True)
        thumbnail = open_slide(file).find_tissue_tiles(options, mpp).thumbnail
    return thumbnail


def _make_tiling_key(file: str, options: PixelOptions, mpp: float) -> tuple[object, ...]:
    tiling = options.mpp, options.tile_size, options.decoder, mpp
    return os.path.abspath(file), get_file_stamp(file), tiling


def compute_tile_extent(file: str, options: PixelOptions, mpp: float = 0) -> int:
    """Return the edge length of a tile in level-0 pixels."""
    with translate_read_errors(file):
        return open_slide(file).compute_tile_extent(options, mpp)


def open_slide(file: str) -> Slide:
    """Open `file`. All threads share the result, and so its cache of decoded tiles."""
    with _open_lock:
        return _open_slide(file, get_file_stamp(file))


@functools.lru_cache(maxsize=3)
def _open_slide(file: str, stamp: object) -> Slide:
    return Slide(file)


class Slide:
    """A thread-safe open slide.

    Positions and lengths are in level-0 pixels. A method's `mpp` overrides the file's resolution.
    """

    def __init__(self, file: str) -> None:
        pyramid = open_pyramid(file)
        self._file = file
        self.size = pyramid.size
        self.origin = pyramid.origin
        self.mpp = pyramid.mpp if is_plausible_mpp(pyramid.mpp) else 0
        self._open_level = functools.lru_cache(maxsize=2)(pyramid.open_level)

    def compute_tile_extent(self, options: PixelOptions, mpp: float = 0) -> int:
        """Return the edge length of a tile."""
        if not (mpp := mpp or self.mpp):
            raise UnsupportedImageError(
                "does not state a plausible number of microns per pixel, so the scale of its tiles "
                f"is unknown: set {Option('slide_mpp')} (about 0.25 at 40×, 0.5 at 20×), or add an "
                "mpp column to a manifest"
            )
        downsample = options.mpp / mpp
        is_too_coarse = downsample < 1 / _MAX_UPSAMPLING
        if is_too_coarse and get_decoder_profile(options.decoder).rejects_coarse_slides:
            raise UnsupportedImageError(
                f"has {mpp:.3g} µm per pixel, too coarse for tiles at {options.mpp:g}: increase "
                f"{Option('mpp')} or, if the file is wrong, correct it in a manifest's mpp column"
            )
        nominal = 2.0 ** round(math.log2(downsample))
        if abs(downsample / nominal - 1) <= _MPP_TOLERANCE:
            downsample = nominal
        return max(round(options.tile_size * downsample), 1)

    def read_tile(self, x: int, y: int, size: int, options: PixelOptions, mpp: float = 0) -> Pixels:
        """Return the tile at `x`, `y`, at the lowest stored resolution that suffices for `size`."""
        extent = self.compute_tile_extent(options, mpp)
        if not (0 <= x < self.size[0] and 0 <= y < self.size[1]):
            raise UnsupportedImageError(f"has no tile at {x}, {y}, which is out of bounds")
        level = self._get_level(extent / min(size, options.tile_size), options.decoder)
        return level.read(x, y, extent, extent)

    def find_tissue_tiles(self, options: PixelOptions, mpp: float = 0) -> TissueTiles:
        """Return the complete tiles that contain tissue."""
        cv2 = import_opencv()
        extent = self.compute_tile_extent(options, mpp)
        column_count, row_count = (length // extent for length in self.size)
        if not column_count or not row_count:
            raise UnsupportedImageError(
                f"is smaller than one tile of {extent:,} pixels: decrease {Option('tile_size')}"
            )
        pixels_per_tile = min(max(4096 // max(column_count, row_count), 1), 8, extent)
        downsample = extent / pixels_per_tile
        overview = self.read_overview(
            column_count * pixels_per_tile, row_count * pixels_per_tile, downsample, options.decoder
        )

        def read_detail(x: int, y: int) -> Pixels:
            edge = min(_DETAIL_EDGE * extent / options.tile_size, downsample)
            level = self._get_level(extent / options.tile_size, options.decoder)
            return level.read(x * downsample, y * downsample, edge, edge)

        profile = get_decoder_profile(options.decoder)
        if profile.estimates_slide_background:
            mask = compute_tissue_mask(overview, read_detail)
        else:
            mask = compute_stain_mask(overview)
        coverage = cv2.resize(mask, (column_count, row_count), interpolation=cv2.INTER_AREA)
        is_tissue = coverage >= 255 * _MIN_TISSUE_FRACTION
        if not is_tissue.any():
            raise UnsupportedImageError(
                f"has no tile that is at least {_MIN_TISSUE_FRACTION:.0%} stained tissue"
            )
        is_pen_marked = is_blurred = np.zeros_like(is_tissue)
        if profile.excludes_artifacts and not options.keep_artifacts:
            is_pen_marked = is_tissue & find_pen_marks(overview, is_tissue.shape, read_detail)
            is_blurred = find_blurred_tiles(
                is_tissue & ~is_pen_marked,
                lambda x, y: self.read_tile(
                    x * extent, y * extent, options.tile_size, options, mpp
                ),
                _make_tiling_key(self._file, options, mpp),
            )
        is_retained = is_tissue & ~is_pen_marked & ~is_blurred
        if not is_retained.any():
            raise UnsupportedImageError(
                f"has pen marks on all of its tissue: use {Option('keep_artifacts', True)} if "
                "they are a stain"
            )
        return TissueTiles(
            corners=np.argwhere(is_retained)[:, ::-1].astype(np.int64) * extent,
            total_tile_count=is_retained.size,
            preview=render_preview(overview, is_retained, is_pen_marked, is_blurred),
            thumbnail=self._cache_thumbnail(overview, is_tissue, options, mpp),
            pen_marked_count=int(is_pen_marked.sum()),
            blurred_count=int(is_blurred.sum()),
        )

    def _cache_thumbnail(
        self, overview: Pixels, is_tissue: NDArray[np.bool_], options: PixelOptions, mpp: float
    ) -> Pixels:
        cv2 = import_opencv()
        cells = np.argwhere(is_tissue)
        pixels_per_tile = len(overview) // len(is_tissue)
        top, left = cells.min(axis=0) * pixels_per_tile
        bottom, right = (cells.max(axis=0) + 1) * pixels_per_tile
        thumbnail: Pixels = cv2.resize(
            overview[top:bottom, left:right], (_THUMBNAIL_EDGE,) * 2, interpolation=cv2.INTER_AREA
        )
        _tissue_thumbnails[_make_tiling_key(self._file, options, mpp)] = thumbnail
        if len(_tissue_thumbnails) > _MAX_CACHED_THUMBNAILS:
            _tissue_thumbnails.popitem(last=False)
        return thumbnail

    def read_overview(
        self, width: int, height: int, downsample: float, decoder: int = LATEST_DECODER
    ) -> Pixels:
        """Return the slide at `downsample`, read in blocks because it may have no small level."""
        cv2 = import_opencv()
        level = self._get_level(downsample, decoder)
        block_width = max(int(_OVERVIEW_BLOCK_EDGE * level.downsample / downsample), 1)
        # In a wide level, a row of square blocks would need more strips than the cache holds.
        is_wide = self.size[0] / level.downsample >= 16 * _OVERVIEW_BLOCK_EDGE
        block_height = max(block_width // 8, 1) if is_wide else block_width
        overview = np.empty((height, width, 3), np.uint8)
        for top in range(0, height, block_height):
            for left in range(0, width, block_width):
                block = overview[top : top + block_height, left : left + block_width]
                size = block.shape[1], block.shape[0]
                region = level.read(*(value * downsample for value in (left, top, *size)))
                block[:] = cv2.resize(region, size, interpolation=cv2.INTER_AREA)
        return overview

    def _get_level(self, downsample: float, decoder: int) -> Level:
        with _open_lock:
            return self._open_level(downsample, get_decoder_profile(decoder))
