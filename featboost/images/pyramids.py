"""A slide's levels and resolution: through OpenSlide for vendor formats, else through tifffile."""

import re
from typing import Any, Protocol

from featboost.images.formats import detect_file_format
from featboost.images.openslide_client import RemoteSlide
from featboost.images.profiles import DecoderProfile
from featboost.images.slide_levels import (
    DOWNSAMPLE_TOLERANCE,
    Level,
    OpenSlideLevel,
    is_plain_jpeg,
    open_tiff_level,
)
from featboost.images.tiff import (
    check_page_complete,
    check_slide_colours,
    find_base_page,
    is_decoded_as_ycbcr,
    list_smaller_levels,
)
from featboost.images.tiff_metadata import read_tiff_mpp


class Pyramid(Protocol):
    """`mpp` is 0 if the file states none. `origin` is the origin of QuPath's coordinates."""

    size: tuple[int, int]
    mpp: float
    origin: tuple[int, int]

    def open_level(self, downsample: float, profile: DecoderProfile) -> Level:
        """Return the cheapest level that is downsampled by at most `downsample`."""


def open_pyramid(file: str) -> Pyramid:
    import tifffile

    if detect_file_format(file) == "TIFF" and not file.lower().endswith((".ndpi", ".scn", ".bif")):
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_vendor_format = (
                page.is_svs or page.is_ndpi or page.is_scn or page.is_bif or page.is_philips
            )
            if not (is_vendor_format or re.match("MedScan|Argos|Huron", page.software)):
                return _TiffPyramid(file, tiff)
    return _VendorPyramid(file)


def _select_level(downsamples: list[float], requested: float) -> int:
    """Return the index of the largest of `downsamples` that does not exceed `requested`."""
    limit = max(requested * DOWNSAMPLE_TOLERANCE, min(downsamples))
    return downsamples.index(max(value for value in downsamples if value <= limit))


class _VendorPyramid:
    def __init__(self, file: str) -> None:
        self._file = file
        self._slide = RemoteSlide(file)
        properties = self._slide.properties
        self.size = self._slide.level_sizes[0]
        self.origin = (
            int(properties.get("openslide.bounds-x", 0)),
            int(properties.get("openslide.bounds-y", 0)),
        )
        self.mpp = float(properties.get("openslide.mpp-x", 0))
        if not self.mpp and detect_file_format(file) == "TIFF":
            import tifffile

            with tifffile.TiffFile(file) as tiff:
                self.mpp = read_tiff_mpp(tiff.pages.first)

    def open_level(self, downsample: float, profile: DecoderProfile) -> Level:
        slide = self._slide
        index = _select_level(slide.level_downsamples, downsample)
        # Aperio's tiles form a regular grid without overlap, so they can be decoded directly.
        if slide.properties.get("openslide.vendor") == "aperio":
            import tifffile

            with tifffile.TiffFile(self._file) as tiff:
                for page in tiff.pages:
                    size = page.imagewidth, page.imagelength
                    if size == slide.level_sizes[index] and is_plain_jpeg(self._file, page):
                        page_downsample = slide.level_downsamples[index]
                        return open_tiff_level(self._file, page, page_downsample, downsample)
        return OpenSlideLevel(slide, index)


class _TiffPyramid:
    """A flat or pyramidal TIFF, in tiles or strips: OME-TIFF, QPTIFF and libvips output."""

    origin = 0, 0

    def __init__(self, file: str, tiff: Any) -> None:
        base = find_base_page(tiff)
        check_slide_colours(tiff, base)
        self._file = file
        self.size = base.imagewidth, base.imagelength
        self.mpp = read_tiff_mpp(base)
        self._levels = [(1.0, base), *list_smaller_levels(tiff, base)]
        # These need the open file.
        for _, page in self._levels:
            check_page_complete(page)
            page.init_decode()
        self._is_ycbcr = [is_decoded_as_ycbcr(page) for _, page in self._levels]

    def open_level(self, downsample: float, profile: DecoderProfile) -> Level:
        index = _select_level([factor for factor, _ in self._levels], downsample)
        page_downsample, page = self._levels[index]
        is_ycbcr = profile.converts_ycbcr and self._is_ycbcr[index]
        return open_tiff_level(self._file, page, page_downsample, downsample, is_ycbcr)
