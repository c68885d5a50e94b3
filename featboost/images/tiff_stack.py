"""Multi-page TIFF files as volumes."""

import math
from typing import Any

import numpy as np

from featboost.config import PixelOptions
from featboost.images.arrays import Pixels
from featboost.images.formats import UnsupportedImageError, check_size, check_slice_count
from featboost.images.profiles import DecoderProfile
from featboost.images.tiff import decode_page


class TiffStack:
    """A `VolumeFile` in page order. A hyperstack has one volume per time point."""

    def __init__(self, file: str, profile: DecoderProfile) -> None:
        import tifffile

        self._tiff: Any = tifffile.TiffFile(file, is_ome=False)
        self._tiff.filehandle.set_lock(True)
        pages = [page for page in self._tiff.pages if not page.is_reduced]
        self.size = pages[0].imagewidth, pages[0].imagelength
        check_size(*self.size)
        check_slice_count(len(pages))
        if any(page.shape != pages[0].shape for page in pages):
            raise UnsupportedImageError(
                f"contains {len(pages):,} pages of different sizes: save each as a separate file"
            )
        with tifffile.TiffFile(file) as tiff:
            sizes = tiff.series[0].sizes
        if (channel_count := sizes.get("C", 1)) > 1:
            raise UnsupportedImageError(
                f"has {channel_count} separate channels: save it as greyscale or RGB"
            )
        page_axes = {axis: length for axis, length in sizes.items() if axis not in "YXS"}
        order = np.arange(len(pages))[None]
        is_hyperstack = "Z" in page_axes and math.prod(page_axes.values()) == len(pages)
        if profile.splits_acquisitions and is_hyperstack:
            order = order.reshape(*page_axes.values())
            order = np.moveaxis(order, list(page_axes).index("Z"), -1).reshape(-1, page_axes["Z"])
        self._pages = [pages[index] for index in order.ravel()]
        self.slice_counts = [order.shape[1]] * len(order)

    def __del__(self) -> None:
        if hasattr(self, "_tiff"):
            self._tiff.close()

    def read_slice(self, index: int, options: PixelOptions) -> Pixels:
        return decode_page(self._pages[index], options)
