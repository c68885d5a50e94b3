"""Thumbnails of images that were decoded for another purpose, so that the search need not decode them."""

import threading
from tempfile import TemporaryFile
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from featboost.duplicates.disk_array import DiskArray

# A thumbnail is always computed from the image at this size, so groups do not depend on the
# extractor. It is the input size of most networks, whose decoding the search can then share.
SOURCE_SIDE = 224


class ThumbnailCache:
    """Thumbnails by content hash, in a temporary file that exists until `clear`. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._thumbnails: DiskArray | None = None
        self._rows: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def add(self, content_hash: str, pixels: NDArray[np.uint8]) -> None:
        """Store the thumbnail of `pixels`, which are SOURCE_SIDE × SOURCE_SIDE RGB."""
        # Importing OpenCV would slow a run that has nothing to decode.
        from featboost.duplicates.thumbnails import make_thumbnail

        thumbnail = make_thumbnail(pixels)
        with self._lock:
            if self._thumbnails is None:
                self._file = TemporaryFile(buffering=0)  # noqa: SIM115
                self._thumbnails = DiskArray(self._file, thumbnail.shape, np.uint8)
            row = self._rows.setdefault(content_hash, len(self._rows))
            self._thumbnails.write(row, thumbnail[None])

    def get(self, content_hash: str) -> NDArray[np.uint8] | None:
        row = self._rows.get(content_hash)
        if row is None or self._thumbnails is None:
            return None
        thumbnail: NDArray[np.uint8] = self._thumbnails.read_row(row)
        return thumbnail

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self._file = self._thumbnails = None
        self._rows = {}
