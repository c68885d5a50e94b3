"""An array in a temporary file, so that memory use is independent of its length."""

import math
import threading
from tempfile import gettempdir
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from featboost.errors import FeatboostError


class DiskArray:
    """Rows of one shape in an unbuffered file. It is not mapped, since mapped pages stay resident."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._file = file
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize
        self._lock = threading.Lock()

    def write(self, start: int, rows: NDArray[Any]) -> None:
        """Write `rows`, starting at row index `start`."""
        data = memoryview(rows.astype(self._dtype, copy=False).tobytes())
        try:
            with self._lock:
                self._file.seek(start * self._row_bytes)
                while data:
                    data = data[self._file.write(data) :]
        except OSError as error:
            raise FeatboostError(
                f"Finding duplicates needs 9 kB per image in {gettempdir()}: {error.strerror}.\n"
                "Free space there, or set TMPDIR to another directory."
            ) from error

    def read_row(self, row: int) -> NDArray[Any]:
        with self._lock:
            self._file.seek(row * self._row_bytes)
            data = self._file.read(self._row_bytes)
        return np.frombuffer(data, self._dtype).reshape(self._shape)

    def read(self, rows: ArrayLike) -> NDArray[Any]:
        """Return the rows with the indices `rows`."""
        indices = np.asarray(rows)
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        lengths = np.diff(starts, append=len(indices))
        parts = []
        with self._lock:
            for first, length in zip(indices[starts].tolist(), lengths.tolist(), strict=True):
                self._file.seek(first * self._row_bytes)
                parts.append(self._file.read(length * self._row_bytes))
        return np.frombuffer(b"".join(parts), self._dtype).reshape(len(indices), *self._shape)
