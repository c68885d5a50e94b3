"""The completed work of an unfinished extraction. Each shard is itself a small store."""

import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from featboost.errors import FeatboostError
from featboost.extraction.extractor import EmbeddingBatch
from featboost.samples import Samples
from featboost.samples.table import HashArray
from featboost.store import ExtractorCard, Features, FeatureStore, write_store
from featboost.store.hdf5 import CHUNK_ROWS

_BLOCK_BYTES = 16_000_000


class StoredRows:
    """The location in `sources` of each row of `samples`, found by its content hash."""

    def __init__(self, samples: Samples, sources: Sequence[FeatureStore]) -> None:
        self._sources = sources
        location_by_hash = {
            content_hash: (source_index, row)
            for source_index, source in enumerate(sources)
            for row, content_hash in enumerate(source.samples.hashes)
        }
        locations = np.array([location_by_hash[content_hash] for content_hash in samples.hashes])
        self._source_indices, self._rows = locations.T

    def read_pixel_hashes(self) -> HashArray:
        offsets = np.cumsum([0, *map(len, self._sources)])
        pixel_hashes = np.concatenate([source.pixel_hashes for source in self._sources])
        return pixel_hashes[offsets[self._source_indices] + self._rows]

    def iter_feature_blocks(self) -> Iterator[Features]:
        feature_count = self._sources[0].card.network.n_features
        block_rows = max(1, _BLOCK_BYTES // (4 * feature_count * CHUNK_ROWS)) * CHUNK_ROWS
        for start in range(0, len(self._rows), block_rows):
            source_indices = self._source_indices[start : start + block_rows]
            rows = self._rows[start : start + block_rows]
            block = np.empty((len(rows), feature_count), np.float32)
            for source_index in np.unique(source_indices):
                is_in_source = source_indices == source_index
                block[is_in_source] = self._sources[source_index].read(rows[is_in_source])
            yield block


class ShardDirectory:
    """The directory STORE.parts. Its user must hold `lock_store`."""

    def __init__(self, store_path: Path) -> None:
        self.store_path = store_path
        self.directory = store_path.with_name(f"{store_path.name}.parts")

    def load_complete_shards(self) -> list[FeatureStore]:
        """Open the shards. Corrupt ones are deleted, so that their rows are embedded again."""
        shards = []
        for path in sorted(self.directory.glob("shard-*.h5")):
            try:
                shard = FeatureStore(path)
                shard.check()
            except FeatboostError:
                path.unlink()
            else:
                shards.append(shard)
        return shards

    def add_shard(
        self, samples: Samples, card: ExtractorCard, batch: EmbeddingBatch
    ) -> FeatureStore:
        """Write `batch`, whose rows are `samples`, as a new shard."""
        path = self.directory / f"shard-{uuid.uuid4().hex}.h5"
        pixel_hashes = np.array(batch.pixel_hashes, np.uint64)
        write_store(path, samples, card, [batch.features], pixel_hashes=pixel_hashes)
        return FeatureStore(path)

    def replace_store(
        self,
        samples: Samples,
        card: ExtractorCard,
        stored_rows: StoredRows,
        skipped: Mapping[str, str],
        shard: tuple[int, ...],
    ) -> FeatureStore:
        """Atomically replace the store by `samples`, with the features of `stored_rows`."""
        self.directory.mkdir(exist_ok=True)
        write_store(
            self.store_path,
            samples,
            card,
            stored_rows.iter_feature_blocks(),
            skipped=skipped,
            pixel_hashes=stored_rows.read_pixel_hashes(),
            shard=shard,
            temporary_directory=self.directory,
        )
        return FeatureStore(self.store_path)

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
