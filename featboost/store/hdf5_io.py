"""Open and create HDF5 files, and convert string columns to and from datasets."""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from featboost.samples.table import IndexArray, StringArray, make_string_array


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open `path` for reading through a file object, which takes no lock.

    HDF5's locks fail on network drives, and a file that is never modified needs none.
    """
    with open(path, "rb") as stream, h5py.File(stream, "r") as file:
        yield file


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Create an HDF5 file with metadata checksums. A full disk raises OSError on exit."""
    with _DeferredErrorFile(path, "w+") as stream:
        with h5py.File(stream, "w", libver=("v110", "v110")) as file:
            yield file
        if stream.error:
            raise OSError(stream.error.errno, stream.error.strerror, str(path.parent))


class _DeferredErrorFile(io.FileIO):
    """Defer write errors: after one, HDF5 cannot close the file and crashes at exit."""

    error: OSError | None = None

    def write(self, data: Buffer) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.error else super().truncate(size)


def write_column(file: h5py.File, name: str, column: NDArray[np.generic]) -> None:
    """Write `column` as a dataset with checksums."""
    data = _encode_strings(column) if column.dtype == object else column
    file.create_dataset(name, data=data, fletcher32=True, chunks=True)


def read_strings(dataset: h5py.Dataset) -> StringArray:
    """Read a string column. A slide's tiles repeat most values, so each run is decoded once."""
    data = dataset[()]
    start_indices = _find_run_starts(data)
    values = make_string_array(map(_decode_text, data[start_indices].tolist()))
    return np.repeat(values, np.diff(start_indices, append=len(data)))


def write_text_attribute(file: h5py.File, name: str, text: str) -> None:
    file.attrs[name] = _encode_strings(make_string_array([text])).reshape(())


def read_text_attribute(file: h5py.File, name: str) -> str:
    return _decode_text(file.attrs[name])


def _encode_strings(column: NDArray[np.generic]) -> NDArray[np.bytes_]:
    """Encode to fixed width, because HDF5's checksums do not cover variable-length strings."""
    start_indices = _find_run_starts(column)
    values = [text.encode(errors="surrogateescape") for text in column[start_indices]]
    data = np.repeat(np.array(values, dtype=bytes), np.diff(start_indices, append=len(column)))
    return data.view(h5py.string_dtype("utf-8", data.dtype.itemsize))


def _decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _find_run_starts(column: NDArray[np.generic]) -> IndexArray:
    return np.flatnonzero(np.r_[True, column[1:] != column[:-1]][: len(column)])
