"""Embed images with an engine, on all threads and in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import NDArray

from featboost.config import ExtractorOptions, PixelOptions
from featboost.duplicates.thumbnail_cache import SOURCE_SIDE, ThumbnailCache
from featboost.engines import Engine, OpenVinoEngine, Pixels, open_engine
from featboost.engines.cpu import select_model_precision
from featboost.engines.spatial_features import SpatialFeatures
from featboost.errors import BadImageError, FeatboostError, Option
from featboost.extraction.batching import EmbeddingBatch, ImageLoader, iter_embedding_batches
from featboost.images import check_pixel_options, read_pixels
from featboost.images.prefetch import plan_prefetches, start_prefetch
from featboost.samples import Samples
from featboost.samples.table import IndexArray
from featboost.store import ExtractorCard, Features
from featboost.system import Progress, discard_progress

if TYPE_CHECKING:
    from PIL.Image import Image

type InMemoryImage = NDArray[np.generic] | Image

SKIP_BAD_HINT = f"Replace {{them}}, or use {Option('skip_bad', True)} to exclude {{them}}."
_MAX_LISTED_FILES = 50


@dataclass(frozen=True)
class Extractor:
    """An engine, the options that convert files to its input, and the number of averaged views.

    Its loaders add the images that the near-duplicate search compares to `thumbnails`.
    """

    engine: Engine
    pixels: PixelOptions
    views: int
    thumbnails: ThumbnailCache | None = None

    @classmethod
    def from_options(
        cls,
        options: ExtractorOptions,
        pixels: PixelOptions,
        threads: int,
        progress: Progress = discard_progress,
    ) -> Self:
        check_pixel_options(pixels)
        return cls(open_engine(options, threads, progress), pixels, options.views)

    @cached_property
    def card(self) -> ExtractorCard:
        return ExtractorCard(
            network=self.engine.card,
            pixels=self.pixels,
            decoder=self.pixels.decoder,
            views=self.views,
            precision=self.engine.precision,
        )

    @cached_property
    def spatial_features(self) -> SpatialFeatures | None:
        """The network's features per grid cell, or None if they cannot be decomposed."""
        engine = self.engine
        if isinstance(engine, OpenVinoEngine):
            return SpatialFeatures.from_engine(engine)
        if engine.graph is None:
            return None
        # Heat maps take a few images, and run on the CPU.
        precision = select_model_precision(engine.precision)
        return SpatialFeatures.from_engine(OpenVinoEngine(engine.graph, precision, engine.threads))

    @property
    def size(self) -> int:
        """The edge length of the network's input, in pixels."""
        return self.engine.card.size

    def embed(self, pixels: Pixels) -> Features:
        """Return the features of `pixels` (N × size × size × 3), averaged over the views."""
        if not len(pixels):
            return np.empty((0, self.engine.card.n_features), np.float32)
        features = self.engine(pixels)
        for view in range(1, self.views):
            features = features + self.engine(np.ascontiguousarray(apply_view(pixels, view)))
        return features / np.float32(self.views)

    def attach_thumbnail_cache(self, cache: ThumbnailCache, search_pixels: PixelOptions) -> Self:
        """Return a copy that fills `cache`, if its input is what a search with `search_pixels` reads."""
        is_preprocessed = self.pixels.stain or self.pixels.mask_column
        if self.size != SOURCE_SIDE or is_preprocessed or self.pixels != search_pixels:
            return self
        return replace(self, thumbnails=cache)

    def make_loader(self, samples: Samples) -> ImageLoader:
        """Return a loader of the rows of `samples`."""
        locations = samples.get_locations()
        slice_rows = np.flatnonzero(samples.is_slice)
        starts = np.intersect1d(samples.file_starts, slice_rows).tolist()
        prefetches = plan_prefetches(list(map(samples.get_file_path, starts)), starts)
        is_searched = np.zeros(len(samples), bool)
        is_searched[find_representative_rows(samples)] = True

        def load(row: int) -> tuple[Pixels, str]:
            if row in prefetches:
                start_prefetch(prefetches[row])
            path = samples.get_file_path(row)
            pixels, content_hash = read_pixels(path, self.size, self.pixels, locations[row])
            if self.thumbnails and is_searched[row]:
                self.thumbnails.add(content_hash, pixels)
            return pixels, content_hash

        return load

    def iter_batches(self, count: int, load: ImageLoader) -> Iterator[EmbeddingBatch]:
        """Yield the features of images 0 to `count`, in order."""
        extractor = replace(self, engine=self.engine.select_engine(count * self.views))
        return iter_embedding_batches(extractor.engine, extractor._embed_finite, count, load)

    def embed_all(
        self, count: int, load: ImageLoader, progress: Progress = discard_progress
    ) -> EmbeddingBatch:
        """Embed indices 0 to `count` into one batch, preallocated because it can be gigabytes."""
        features = np.empty((count, self.engine.card.n_features), np.float32)
        result = EmbeddingBatch([], [], [], features, {})
        for batch in self.iter_batches(count, load):
            start = len(result.indices)
            features[start : start + len(batch.indices)] = batch.features
            result.indices.extend(batch.indices)
            result.hashes.extend(batch.hashes)
            result.pixel_hashes.extend(batch.pixel_hashes)
            result.failures.update(batch.failures)
            progress("Embedding", len(result.indices) + len(result.failures), count)
        return replace(result, features=features[: len(result.indices)])

    def _embed_finite(self, pixels: Pixels) -> Features:
        features = self.embed(pixels)
        if not np.isfinite(features).all():
            raise FeatboostError(
                f"{self.engine.card.backbone} returned NaN or infinite features in "
                f"{self.engine.precision}.\n"
                f"Use {Option('precision', 'f32')} with a new store, or other weights."
            )
        return features


def find_representative_rows(samples: Samples) -> IndexArray:
    """Return the rows that the near-duplicate search compares: images, and volumes' middle slices."""
    if not len(samples):
        return np.empty(0, np.intp)
    start_indices = samples.file_starts
    middle_rows = start_indices + np.diff(start_indices, append=len(samples)) // 2
    return middle_rows[(~samples.is_tile | samples.is_slice)[middle_rows]]


def to_image_list(X: Iterable[object]) -> list[str | InMemoryImage]:
    """Convert a list, array or one-column table of images to a list, with paths as strings."""
    if isinstance(X, str | os.PathLike) or hasattr(X, "getexif"):
        raise FeatboostError("`X` must be a list of images; got a single image.\nPass [image].")
    images = X.to_numpy() if hasattr(X, "to_numpy") else X
    if isinstance(images, np.ndarray):
        if images.ndim == 2 and images.shape[1] == 1 and images.dtype.kind in "OU":
            images = images[:, 0]
        if images.ndim == 3 and images.shape[2] <= 4:
            raise FeatboostError(
                f"An array of shape {images.shape} is one image with channels.\nPass [image]."
            )
    # Decoding rejects an item that is no image.
    return [
        os.fspath(image) if isinstance(image, str | os.PathLike) else cast("InMemoryImage", image)
        for image in images
    ]


def build_bad_files_error(reasons: Iterable[str], hint: str = SKIP_BAD_HINT) -> BadImageError:
    """Return one error that lists `reasons` and ends with `hint`, where {them} is a pronoun."""
    distinct_reasons = list(dict.fromkeys(reasons))
    if len(distinct_reasons) == 1:
        return BadImageError(f"{distinct_reasons[0]}\n{hint.format(them='it')}")
    lines = [f"{len(distinct_reasons):,} files cannot be read:"]
    lines += [f"  {reason}" for reason in distinct_reasons[:_MAX_LISTED_FILES]]
    if (unlisted_count := len(distinct_reasons) - _MAX_LISTED_FILES) > 0:
        lines.append(f"  ... and {unlisted_count:,} more; `featboost audit` lists them all.")
    return BadImageError("\n".join([*lines, hint.format(them="them")]))


def apply_view[Scalar: np.generic](pixels: NDArray[Scalar], view: int) -> NDArray[Scalar]:
    """Return symmetry `view` (0 to 7) of a batch. Bits 0 and 1 flip it, and bit 2 transposes it."""
    if view & 1:
        pixels = pixels[:, :, ::-1]
    if view & 2:
        pixels = pixels[:, ::-1]
    return pixels.swapaxes(1, 2) if view & 4 else pixels
