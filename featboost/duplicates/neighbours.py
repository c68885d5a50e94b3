"""Approximate nearest-neighbour search among descriptors, at constant cost per query."""

import math
from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import NDArray

from featboost.duplicates.disk_array import DiskArray
from featboost.duplicates.keypoints import DESCRIPTOR_NORM, DIMENSIONS
from featboost.duplicates.thumbnails import Float32Array, IndexArray

_MAX_EXACT_DESCRIPTORS = 8192
_DESCRIPTORS_PER_CELL = 32
# The number of neighbours to return, and of cells to probe.
_QUICK, _THOROUGH = (7, 8), (16, 32)
_IMAGES_PER_BLOCK = 128


class KeypointIndex:
    """An index of images' keypoints. Keypoint j of image i has the id `i * per_image + j`.

    Large sets use an inverted multi-index. Its cell count grows with the data while cell lookup stays
    cheap, so the number of descriptors that a query compares is about constant.
    """

    def __init__(self, descriptors: DiskArray, frames: NDArray[np.float16]) -> None:
        self.frames = frames
        count, per_image, _ = frames.shape
        sample = descriptors.read(np.arange(0, count, max(1, count // 1000)))
        total = count * per_image
        self._exact = total <= _MAX_EXACT_DESCRIPTORS
        if self._exact:
            self._index = faiss.IndexIDMap(faiss.IndexFlatL2(DIMENSIONS))
        else:
            self._index = _build_multi_index(sample.reshape(-1, DIMENSIONS), total)
            _reserve(self._index, _iter_descriptor_blocks(descriptors, count))
        for vectors, ids in _iter_descriptor_blocks(descriptors, count):
            self._index.add_with_ids(vectors, ids)

    def search(self, vectors: NDArray[np.int8], thorough: bool) -> tuple[Float32Array, IndexArray]:
        """Return the cosines and ids of each vector's nearest neighbours, padded with id -1."""
        neighbours, cells = _THOROUGH if thorough else _QUICK
        # The limit prevents many identical descriptors from making the search quadratic.
        parameters = faiss.SearchParametersIVF(
            nprobe=cells, max_codes=8 * cells * _DESCRIPTORS_PER_CELL
        )
        distances, ids = self._index.search(
            _convert_to_index_vectors(vectors),
            neighbours,
            params=None if self._exact else parameters,
        )
        return 1 - distances / (2 * DESCRIPTOR_NORM**2), ids


def _iter_descriptor_blocks(
    descriptors: DiskArray, count: int
) -> Iterator[tuple[Float32Array, IndexArray]]:
    """Yield the descriptors that are present, and their ids, in blocks."""
    for start in range(0, count, _IMAGES_PER_BLOCK):
        block = descriptors.read(np.arange(start, min(start + _IMAGES_PER_BLOCK, count)))
        vectors = block.reshape(-1, DIMENSIONS)
        present = np.flatnonzero(vectors.any(axis=1))
        yield _convert_to_index_vectors(vectors[present]), present + start * block.shape[1]


def _reserve(index: faiss.Index, blocks: Iterator[tuple[Float32Array, IndexArray]]) -> None:
    """Preallocate each cell. Cells that grow by doubling need twice the memory."""
    sizes = np.zeros(index.nlist, np.int64)
    for vectors, _ in blocks:
        np.add.at(sizes, index.quantizer.assign(vectors, 1).ravel(), 1)
    for cell, size in enumerate(sizes.tolist()):
        index.invlists.resize(cell, size)
    index.reset()


def _convert_to_index_vectors(vectors: NDArray[np.int8]) -> Float32Array:
    # The index stores integers from 0 to 255 exactly, in one byte each.
    return vectors.astype(np.float32) + 128


def _build_multi_index(sample: NDArray[np.int8], total: int) -> faiss.Index:
    bits = max(4, round(math.log2(total / _DESCRIPTORS_PER_CELL) / 2))
    cells = faiss.MultiIndexQuantizer(DIMENSIONS, 2, bits)
    cells.pq.cp.niter = 8
    cells.pq.cp.min_points_per_centroid = 1
    cells.pq.cp.max_points_per_centroid = 64
    cells.train(_convert_to_index_vectors(sample))
    index = faiss.IndexIVFScalarQuantizer(
        cells, DIMENSIONS, 4**bits, faiss.ScalarQuantizer.QT_8bit_direct, faiss.METRIC_L2, False
    )
    index.is_trained = True
    return index
