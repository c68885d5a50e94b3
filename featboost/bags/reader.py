"""Streaming bags from a store in blocks, so that memory does not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from featboost.bags.batch import Batch
from featboost.execution import ExecutionContext
from featboost.extraction.concatenation import FeatureReader
from featboost.samples.bags import BagIndex
from featboost.samples.table import IndexArray, Samples
from featboost.store import Features
from featboost.system import Progress, discard_progress, open_thread_pool

_BLOCK_ROWS = 4096
# Instance-level parameters are fitted on at most this many float32 values: 400 MB.
_MAX_RETAINED_VALUES = 100_000_000
_MIN_RETAINED_INSTANCES = 4


@dataclass(frozen=True, eq=False)
class BagReader:
    """`bags` index the rows of `table`, and `read` returns the features of such rows."""

    bags: BagIndex
    table: Samples
    read: FeatureReader

    @property
    def sizes(self) -> IndexArray:
        return self.bags.sizes

    def read_batch(self, bag_indices: IndexArray) -> Batch:
        features = self.read(self.bags.get_files(bag_indices).rows)
        return Batch.from_sizes(features, self.sizes[bag_indices])

    def subset(self, bag_indices: IndexArray) -> Self:
        file_counts = self.bags.file_counts[bag_indices]
        start_indices = file_counts.cumsum() - file_counts
        bags = BagIndex(
            self.bags.get_files(bag_indices), start_indices, self.bags.names[bag_indices]
        )
        return type(self)(bags, self.table, self.read)

    def get_instances(self, bag_indices: IndexArray) -> Samples:
        """Return one row for each instance of the bags `bag_indices`."""
        return self.bags.get_files(bag_indices).expand(self.table)


@dataclass(frozen=True, eq=False)
class BagStatistics:
    """The label-independent result of one pass over a dataset's bags.

    Parameters
    ----------
    means : ndarray
        The mean of each bag's instances.
    retained : Batch
        Every bag, with evenly sampled instances if all of them do not fit in memory.
    reader : BagReader, optional
        Reads complete bags. Without it, `retained` is complete.
    """

    means: Features
    retained: Batch
    reader: BagReader | None = None

    @classmethod
    def from_instances(cls, features: Features) -> Self:
        """Make each row of `features` a bag of its own, without copying."""
        return cls(features, Batch.from_instances(features))

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        return cls(batch.segments.compute_means(batch.features, float), batch)

    @classmethod
    def from_reader(
        cls,
        reader: BagReader,
        feature_count: int,
        threads: int,
        progress: Progress = discard_progress,
    ) -> Self:
        counts = reader.sizes
        if counts.sum() * feature_count > _MAX_RETAINED_VALUES:
            max_count = _MAX_RETAINED_VALUES // feature_count // len(counts)
            counts = np.minimum(counts, max(max_count, _MIN_RETAINED_INSTANCES))
        retained = Batch.from_sizes(np.empty((counts.sum(), feature_count), np.float32), counts)
        means = np.empty((len(counts), feature_count), np.float32)

        def read_block(bag_indices: IndexArray) -> None:
            batch = reader.read_batch(bag_indices)
            means[bag_indices] = batch.segments.compute_means(batch.features, float)
            start, stop = retained.offsets[[bag_indices[0], bag_indices[-1] + 1]]
            retained.features[start:stop] = batch.sample_instances(counts[bag_indices]).features

        statistics = cls(means, retained, reader)
        list(statistics.map_blocks(read_block, threads, "Reading the bags", progress))
        return statistics

    @property
    def has_bags(self) -> bool:
        """False for a dataset of images or tiles."""
        return self.means is not self.retained.features

    @property
    def sizes(self) -> IndexArray:
        return self.retained.sizes if self.reader is None else self.reader.sizes

    def subset(self, bag_indices: IndexArray) -> Self:
        """Return the statistics of the bags `bag_indices`, without reading the store again."""
        if np.array_equal(bag_indices, np.arange(len(self.means))):
            return self
        if not self.has_bags:
            return self.from_instances(self.means[bag_indices])
        reader = self.reader and self.reader.subset(bag_indices)
        return type(self)(self.means[bag_indices], self.retained.subset(bag_indices), reader)

    def read_batch(self, bag_indices: IndexArray) -> Batch:
        """Return the complete bags `bag_indices`, from memory if they were retained."""
        is_complete = np.array_equal(self.retained.sizes[bag_indices], self.sizes[bag_indices])
        if is_complete or self.reader is None:
            return self.retained.subset(bag_indices)
        return self.reader.read_batch(bag_indices)

    def map_blocks[T](
        self,
        function: Callable[[IndexArray], T],
        threads: int,
        stage: str,
        progress: Progress = discard_progress,
    ) -> Iterator[T]:
        """Call `function` with the bag indices of each block in parallel, and yield in order."""
        from featboost.heads.head import limit_threads

        blocks = split_into_blocks(self.sizes)
        with limit_threads(1), open_thread_pool(threads) as pool:
            for block, result in zip(blocks, pool.map(function, blocks), strict=True):
                progress(stage, block[-1] + 1, len(self.sizes))
                yield result

    def apply_transforms(
        self, transforms: Sequence[Callable[[Batch], Features]], context: ExecutionContext
    ) -> list[Features]:
        """Return each transform's result for every bag, from one shared pass over the store."""

        def transform_block(bag_indices: IndexArray) -> list[Features]:
            batch = self.read_batch(bag_indices)
            return [transform(batch) for transform in transforms]

        stage = "Aggregating the bags"
        blocks = self.map_blocks(transform_block, context.thread_count, stage, context.progress)
        return [np.concatenate(results) for results in zip(*blocks, strict=True)]


def split_into_blocks(sizes: IndexArray) -> list[IndexArray]:
    """Partition the bag indices into consecutive blocks of about `_BLOCK_ROWS` instances."""
    block_indices = (sizes.cumsum() - sizes) // _BLOCK_ROWS
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(block_indices)) + 1)
