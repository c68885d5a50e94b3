"""`featboost extract` and `featboost merge`."""

import os
from pathlib import Path
from typing import Unpack

from msgspec import structs

from featboost.api.options import (
    Data,
    Stores,
    attach_stores,
    build_recipe,
)
from featboost.api.output_paths import STORE_DIRECTORY, build_store_name, compute_short_hash
from featboost.config import Recipe
from featboost.errors import FeatboostError, Option
from featboost.execution import ExecutionContext
from featboost.extraction import ExtractionResult, merge_stores, update_store
from featboost.extraction.update import ExtractionCallback, read_existing_header
from featboost.images import infer_pixel_options
from featboost.images.synthetic import ensure_synthetic_sample, get_sample_directory
from featboost.keywords import ExtractKeywords, MergeKeywords
from featboost.samples import Samples, find_samples
from featboost.samples.label_columns import defer_label_columns, resolve_label_columns
from featboost.samples.schema import StudySchema
from featboost.store import FeatureStore
from featboost.store.hdf5 import UNSHARDED
from featboost.system import Progress, StrPath, discard_progress


def extract(
    data: Data | None = None,
    *,
    output: StrPath | None = None,
    scheduler: str | None = None,
    shard: str = "1/1",
    progress: Progress = discard_progress,
    on_extracted: ExtractionCallback | None = None,
    **options: Unpack[ExtractKeywords],
) -> FeatureStore:
    """Embed images into a feature store. A second call embeds only what changed.

    Parameters
    ----------
    data : path or DataFrame, optional
        A directory or a manifest. Without it, a synthetic sample is used.
    output : path, optional
        The store. The default is features/DATA-BACKBONE.h5.
    scheduler : str, optional
        The address of a Dask scheduler.
    shard : str
        "I/N" embeds the I-th of N parts.
    progress, on_extracted : callable, optional
        Called with (stage, completed, total), and with the counts of embedded and dropped rows.
    **options
        The flags of `featboost extract`, such as `backbone` and `window`.

    Returns
    -------
    FeatureStore

    Examples
    --------
    >>> store = featboost.extract("tiles", views=2)
    >>> store.features.shape, len(store.folds())
    ((90, 1216), 5)
    """
    shard_index = _parse_shard(shard)
    recipe = build_recipe(options, ExtractKeywords, data)
    recipe = defer_label_columns(recipe, resolve_label_columns(recipe))
    samples = load_samples(recipe)
    path = Path(output or _get_default_store_path(recipe, samples, shard_index))
    result = extract_features(
        path, samples, recipe, progress, scheduler=scheduler, shard=shard_index
    )
    if on_extracted:
        on_extracted(result)
    return result.store


def merge(
    stores: Stores,
    *,
    output: StrPath,
    progress: Progress = discard_progress,
    **options: Unpack[MergeKeywords],
) -> FeatureStore:
    """Join the shards of `extract`, or any stores of one extractor, into one store.

    Parameters
    ----------
    stores : list of paths or FeatureStores
    output : path
    **options
        `no_grouping` and `threads`.

    Returns
    -------
    FeatureStore

    Examples
    --------
    >>> parts = [featboost.extract("tiles", shard=f"{n}/2") for n in (1, 2)]
    >>> len(featboost.merge(parts, output="merged.h5"))
    90
    """
    recipe = attach_stores(build_recipe(options, MergeKeywords), stores)
    context = ExecutionContext.from_options(recipe.threads, progress)
    opened_stores = [FeatureStore(path) for path in recipe.stores]
    return merge_stores(opened_stores, Path(output), context, grouping=recipe.data.grouping)


def load_samples(recipe: Recipe, training_schema: StudySchema | None = None) -> Samples:
    """Find the images of `recipe`, or the synthetic sample if it names none."""
    path = recipe.data.path
    # A recipe of the synthetic sample holds its path in the cache, which may have been cleared.
    if path is None or (
        path.endswith("synthetic-tiles-1") and path == os.fspath(get_sample_directory())
    ):
        path = os.fspath(ensure_synthetic_sample())
    return find_samples(
        path,
        recipe.data,
        recipe.pixels,
        needs_labels=not recipe.labels.tables,
        training_schema=training_schema,
    )


def apply_study_window(recipe: Recipe, samples: Samples) -> Recipe:
    """Return `recipe` with the intensity scale that is inferred from `samples`."""
    files = (os.path.join(samples.root, path) for path in set(samples.paths))
    return structs.replace(recipe, pixels=infer_pixel_options(recipe.pixels, files))


def extract_features(
    path: Path,
    samples: Samples,
    recipe: Recipe,
    progress: Progress,
    *,
    scheduler: str | None = None,
    shard: tuple[int, int] = UNSHARDED,
) -> ExtractionResult:
    """Create or update the store at `path`."""
    header = read_existing_header(path)
    if header and not header.card.is_imported and header.card.decoder != recipe.pixels.decoder:
        # The store's decoder also determines which files are slides or volumes, and their tiles.
        pixels = header.card.resolve_pixel_options(recipe.pixels)
        samples = load_samples(structs.replace(recipe, pixels=pixels))
    context = ExecutionContext.from_options(recipe.threads, progress)
    return update_store(path, samples, recipe, context, scheduler=scheduler, shard=shard)


def find_current_store_path(recipe: Recipe, samples: Samples) -> Path:
    """Return the default store's path, or a sibling if that store has an older decoder."""
    path = _get_default_store_path(recipe, samples, UNSHARDED)
    header = read_existing_header(path)
    if header and header.card.decoder != recipe.pixels.decoder:
        return path.with_stem(f"{path.stem}-{recipe.pixels.decoder}")
    return path


def _parse_shard(shard: str) -> tuple[int, int]:
    index, _, count = str(shard).partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise FeatboostError(f"{Option('shard', shard)} must be I/N, with I from 1 to N.")
    return int(index), int(count)


def _get_default_store_path(recipe: Recipe, samples: Samples, shard: tuple[int, int]) -> Path:
    name = build_store_name(recipe)
    if shard != UNSHARDED:
        name += f"-shard-{shard[0]}-of-{shard[1]}"
    header = read_existing_header(STORE_DIRECTORY / f"{name}.h5")
    # Unrelated directories often share a name such as "images" or "train".
    if header and header.root != samples.root:
        name += f"-{compute_short_hash(samples.root)}"
    return STORE_DIRECTORY / f"{name}.h5"
