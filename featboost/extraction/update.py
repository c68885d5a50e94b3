"""Bring a store up to date with its images, and resume a killed run."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featboost.config import Recipe
from featboost.duplicates.thumbnail_cache import ThumbnailCache
from featboost.errors import FeatboostError, Option
from featboost.execution import ExecutionContext
from featboost.extraction.change_detection import assign_known_hashes
from featboost.extraction.cluster import iter_cluster_batches
from featboost.extraction.compatibility import check_same_settings, select_reusable_stores
from featboost.extraction.data_loss import check_no_rows_lost, check_same_shard
from featboost.extraction.extractor import (
    SKIP_BAD_HINT,
    EmbeddingBatch,
    Extractor,
    build_bad_files_error,
)
from featboost.extraction.shards import ShardDirectory, StoredRows
from featboost.extraction.training_overlap import assign_duplicate_groups, mark_training_overlap
from featboost.images import check_pixel_options, infer_pixel_options
from featboost.samples import Samples
from featboost.samples.identity import assign_identities
from featboost.samples.stored_columns import prepare_for_store
from featboost.store import ExtractorCard, FeatureStore, read_store_header
from featboost.store.hdf5 import UNSHARDED, StoreHeader
from featboost.store.lock import lock_store
from featboost.system import Progress, write_atomically

_MAX_SHARD_BYTES = 32_000_000
# A kill loses the work since the last shard: this many seconds, or this fraction of a long run.
_MIN_SHARD_SECONDS = 1
_MAX_LOST_FRACTION = 0.02


@dataclass(frozen=True)
class ExtractionResult:
    """The updated `store`, the counts of `embedded` and `dropped` rows, and each stage's `seconds`."""

    store: FeatureStore
    device: str
    threads: int
    embedded: int
    dropped: int
    seconds: dict[str, float]
    notes: list[str]


type ExtractionCallback = Callable[[ExtractionResult], None]


def update_store(
    path: Path,
    study: Samples,
    recipe: Recipe,
    context: ExecutionContext,
    *,
    scheduler: str | None = None,
    shard: tuple[int, int] = UNSHARDED,
) -> ExtractionResult:
    """Embed new and changed samples, drop removed ones, and refresh labels and groups.

    `study` is the complete data set, of which the store holds the part `shard`.
    """
    samples = replace(_select_shard(study, shard), previews={})
    shard_directory = ShardDirectory(path)
    progress = context.progress
    needs_search = recipe.data.grouping and shard == UNSHARDED
    with lock_store(path, progress), ThumbnailCache() as thumbnails:
        previous = _open_previous_store(path, shard)
        sources = [previous] if previous else []
        sources += shard_directory.load_complete_shards()
        samples = assign_known_hashes(samples, sources, progress)
        new_paths = set(study.paths) - set(samples.paths[samples.hashes != ""])
        new_files = [os.path.join(study.root, new_path) for new_path in new_paths]
        extractor = _open_extractor(recipe, sources, new_files, context)
        for source in sources:
            source_path = path if source is previous else shard_directory.directory
            check_same_settings(source.card, extractor.card, source_path)
        if previous:
            check_no_rows_lost(previous, samples, recipe.data.drop_missing)
        notes = list(samples.notes)
        reusable_sources = select_reusable_stores(sources, samples, extractor)
        if len(reusable_sources) < len(sources):
            sources = reusable_sources
            samples = assign_known_hashes(samples, sources, progress)
            notes.append(
                f"{extractor.card.network.backbone} no longer reproduces the features in {path}, "
                "so they were extracted again."
            )
        # A store keeps the name by which it knows a renamed backbone.
        is_renamed = sources and sources[0].card.network.named != extractor.card.network.named
        card = sources[0].card if is_renamed else extractor.card
        notes += _describe_retained_settings(path, card, recipe)
        samples = prepare_for_store(samples, recipe, card.pixels)

        start_time = time.perf_counter()
        new_rows = np.flatnonzero(samples.hashes == "")
        new_samples = samples.subset(new_rows)
        if scheduler:
            batches = iter_cluster_batches(scheduler, new_samples, extractor, recipe.extractor)
        else:
            if needs_search:
                extractor = extractor.attach_thumbnail_cache(thumbnails, extractor.pixels)
            batches = extractor.iter_batches(len(new_rows), extractor.make_loader(new_samples))
        failures: dict[int, str] = {}
        for batch in _group_into_shards(batches, len(new_rows), progress):
            failures |= {new_rows[index]: reason for index, reason in batch.failures.items()}
            if batch.indices:
                rows = new_rows[batch.indices]
                samples.hashes[rows] = batch.hashes
                shard_samples = replace(samples, ids={}, columns={}).subset(rows)
                sources.append(shard_directory.add_shard(shard_samples, card, batch))
        is_readable = _find_readable_rows(samples, failures, recipe.data.skip_bad)
        skipped = {samples.paths[row]: failures[row] for row in sorted(failures)}
        samples = samples.subset(is_readable)
        stored_rows = StoredRows(samples, sources)
        samples = assign_identities(samples, stored_rows.read_pixel_hashes())
        seconds = {"embedding": time.perf_counter() - start_time}

        start_time = time.perf_counter()
        if previous and _has_same_search_input(previous, samples):
            samples = replace(samples, duplicate_groups=previous.duplicate_groups)
        elif needs_search:
            samples = assign_duplicate_groups(samples, extractor.pixels, context, thumbnails)
        engine = extractor.engine
        if engine.graph and engine.graph.training_hashes:
            training_hashes = set(engine.graph.training_hashes)
            samples, overlap_notes = mark_training_overlap(
                samples, training_hashes, engine.card.weights_id, card.pixels, context
            )
            notes += overlap_notes
        seconds["grouping"] = time.perf_counter() - start_time

        if previous and previous in sources and _is_unchanged(previous, samples, skipped):
            os.utime(path)  # `make classify` selects the most recently modified store.
            store = previous
        else:
            store = shard_directory.replace_store(samples, card, stored_rows, skipped, shard)
        shard_directory.clear()
        notes += _write_previews(study.previews, path.with_name(f"{path.name}.tissue"))
    image_count = len(new_rows) * extractor.views
    return ExtractionResult(
        store=store,
        device="a Dask cluster" if scheduler else engine.select_engine(image_count).device,
        threads=context.thread_count,
        embedded=int(is_readable[new_rows].sum()),
        dropped=_count_dropped_rows(previous, store),
        seconds=seconds,
        notes=notes,
    )


def read_existing_header(path: Path) -> StoreHeader | None:
    """Return the header of the store at the output `path`, or None if nothing is there."""
    if not path.exists():
        return None
    with _handle_unreadable_output():
        return read_store_header(path)


def _open_previous_store(path: Path, shard: tuple[int, int]) -> FeatureStore | None:
    if not path.exists():
        return None
    with _handle_unreadable_output():
        store = FeatureStore(path)
    check_same_shard(store, shard)
    store.check()
    return store


@contextmanager
def _handle_unreadable_output() -> Iterator[None]:
    try:
        yield
    except FeatboostError as error:
        raise FeatboostError(
            f"{error.cause}\nIt is unchanged. Choose another {Option('output')}."
        ) from error


def _select_shard(study: Samples, shard: tuple[int, int]) -> Samples:
    index, count = shard
    if count > len(study):
        raise FeatboostError(
            f"{Option('shard', f'{index}/{count}')} asks for more shards than there are images "
            f"({len(study):,}).\nUse fewer shards."
        )
    return study.subset(np.array_split(np.arange(len(study)), count)[index - 1])


def _open_extractor(
    recipe: Recipe,
    sources: list[FeatureStore],
    new_files: list[str],
    context: ExecutionContext,
) -> Extractor:
    """Open the extractor of `recipe`. What it leaves open comes from `sources`, then `new_files`."""
    check_pixel_options(recipe.pixels)
    if not sources or sources[-1].card.is_imported:
        pixels = infer_pixel_options(recipe.pixels, new_files)
        return Extractor.from_options(
            recipe.extractor, pixels, context.thread_count, context.progress
        )
    card = sources[-1].card
    options = card.resolve_extractor_options(recipe.extractor)
    pixels = card.extend_pixel_options(recipe.pixels, new_files)
    return Extractor.from_options(options, pixels, context.thread_count, context.progress)


def _has_same_search_input(store: FeatureStore, samples: Samples) -> bool:
    return store.samples.is_searched and np.array_equal(store.samples.hashes, samples.hashes)


def _is_unchanged(store: FeatureStore, samples: Samples, skipped: Mapping[str, str]) -> bool:
    return store.samples.is_equal(samples) and store.skipped == skipped


def _count_dropped_rows(previous: FeatureStore | None, store: FeatureStore) -> int:
    if previous is None or previous is store:
        return 0
    return len(set(previous.samples.get_row_keys()) - set(store.samples.get_row_keys()))


def _write_previews(previews: Mapping[str, bytes], directory: Path) -> list[str]:
    """Write each slide's tissue preview, and return a note that says where."""
    for slide_path, jpeg in previews.items():
        name = re.sub(r"[/:]", "_", slide_path).lstrip("._")[-200:]
        with write_atomically(directory / f"{name}.jpg") as temporary_path:
            temporary_path.write_bytes(jpeg)
    return [f"{directory} shows the selected tiles of each slide."] if previews else []


def _describe_retained_settings(path: Path, card: ExtractorCard, recipe: Recipe) -> Iterator[str]:
    """Yield a note for each setting of an older store that is no longer the default."""
    if card.network.named == recipe.extractor.backbone != card.network.backbone:
        yield (
            f"{path} keeps its original network, now called {card.network.backbone}. For the "
            f"more accurate {recipe.extractor.backbone}, extract into a new store."
        )
    if card.decoder != recipe.pixels.decoder:
        yield (
            f"{path} keeps decoder version {card.decoder}, so that its features stay comparable. "
            f"For version {recipe.pixels.decoder}, extract into a new store."
        )


def _group_into_shards(
    batches: Iterator[EmbeddingBatch], row_count: int, progress: Progress
) -> Iterator[EmbeddingBatch]:
    """Concatenate consecutive `batches` into shards. An interrupt still yields completed work."""
    start_time = flush_time = time.monotonic()
    pending: list[EmbeddingBatch] = []
    pending_bytes = completed_count = 0
    try:
        for batch in batches:
            pending.append(batch)
            pending_bytes += batch.features.nbytes
            completed_count += len(batch.indices) + len(batch.failures)
            progress("Embedding", completed_count, row_count)
            now = time.monotonic()
            interval = max(_MIN_SHARD_SECONDS, _MAX_LOST_FRACTION * (now - start_time))
            if now - flush_time > interval or pending_bytes > _MAX_SHARD_BYTES:
                shard = EmbeddingBatch.concatenate(pending)
                pending = []
                pending_bytes = 0
                flush_time = now
                yield shard
    except KeyboardInterrupt, FeatboostError:
        if pending:
            yield EmbeddingBatch.concatenate(pending)
        raise
    if pending:
        yield EmbeddingBatch.concatenate(pending)


def _find_readable_rows(
    samples: Samples, failures: Mapping[int, str], skip_bad: bool
) -> NDArray[np.bool_]:
    """Return a mask without the images, slides and volumes that have any failed row."""
    if not failures:
        return np.ones(len(samples), bool)
    reasons = [failures[row] for row in sorted(failures)]
    failed_names = set(samples.names[list(failures)])
    is_readable = np.array([name not in failed_names for name in samples.names])
    if not is_readable.any():
        raise build_bad_files_error(reasons, "No readable image remains. Replace {them}.")
    if not skip_bad:
        raise build_bad_files_error(reasons, f"{SKIP_BAD_HINT} Finished work is kept.")
    return is_readable
