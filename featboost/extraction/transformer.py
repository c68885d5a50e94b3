"""The extractor as a scikit-learn transformer."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Self

import numpy as np
import xxhash
from msgspec import structs
from PIL.Image import Image
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from featboost.config import ExtractorOptions, PixelOptions, Recipe
from featboost.engines import Engine, Pixels, compute_source_key, open_engine
from featboost.errors import BadImageError, FeatboostError
from featboost.extraction.extractor import (
    Extractor,
    InMemoryImage,
    build_bad_files_error,
    to_image_list,
)
from featboost.extraction.feature_cache import FeatureCache
from featboost.images import (
    check_pixel_options,
    compute_content_hash,
    infer_pixel_options,
    read_pixels,
    to_pixels,
)
from featboost.images.intensity import infer_cohort_bit_depth
from featboost.recipes import update_recipe
from featboost.samples import StringArray
from featboost.store import Features, FeatureStore
from featboost.system import resolve_thread_count


class FeatureExtractor(TransformerMixin, BaseEstimator):
    """Convert images to feature vectors with a frozen network.

    Images are file paths, H×W or H×W×C arrays, or Pillow images. A process embeds each image once,
    however many clones a parameter search makes.

    Parameters
    ----------
    backbone : str
        A name from `featboost list`.
    weights, pooling, views, device, precision, threads, window, stain, bit_depth
        As the options of `featboost extract`.

    Attributes
    ----------
    card_ : ExtractorCard
        The network, precision and intensity scale that `fit` determined and `transform` applies.

    Examples
    --------
    >>> import numpy as np
    >>> featboost.FeatureExtractor("proposed").fit_transform(np.zeros((2, 64, 64, 3), np.uint8)).shape
    (2, 1216)
    """

    # Instances that were pickled by earlier releases lack this attribute.
    bit_depth: int | None = None

    def __init__(
        self,
        backbone: str = ExtractorOptions().backbone,
        *,
        weights: str | os.PathLike[str] | None = None,
        pooling: str | None = None,
        views: int = ExtractorOptions().views,
        device: str = ExtractorOptions().device,
        precision: str = ExtractorOptions().precision,
        threads: int | None = None,
        window: str | None = None,
        stain: str | None = None,
        bit_depth: int | None = None,
    ) -> None:
        self.backbone = backbone
        self.weights = weights
        self.pooling = pooling
        self.views = views
        self.device = device
        self.precision = precision
        self.threads = threads
        self.window = window
        self.stain = stain
        self.bit_depth = bit_depth

    def fit(self, X: Iterable[object] | FeatureStore | None = None, y: object = None) -> Self:
        """Determine the network, its precision, and the study's CT window and bit depth.

        Parameters
        ----------
        X : list of images or FeatureStore, optional
            The study. From a store, the intensity scale and decoder of its features are reused.
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np
        >>> images = [np.full((8, 8), value, np.uint16) for value in (900, 3000)]
        >>> featboost.FeatureExtractor().fit(images).card_.pixels.effective_bit_depth
        12
        """
        recipe = self._build_recipe()
        pixels = recipe.pixels
        if isinstance(X, FeatureStore):
            if X.card.is_imported:
                raise FeatboostError(f"{X.path} holds imported features.\nFit on images instead.")
            pixels = X.card.resolve_pixel_options(pixels)
        elif X is not None:
            pixels = infer_pixel_options(pixels, to_image_list(X))
        self.card_ = self._open_extractor(recipe.extractor, pixels).card
        return self

    def fit_transform(self, X: Iterable[object], y: object = None) -> Features:
        """Fit on `X` and return its features. `X` may be an iterator.

        Examples
        --------
        >>> from pathlib import Path
        >>> featboost.FeatureExtractor().fit_transform(Path("tiles").glob("*/*.jpg")).shape
        (90, 1216)
        """
        images = to_image_list(X)
        return self.fit(images)._embed(images)

    def transform(self, X: Iterable[object]) -> Features:
        """Return the features of the images `X`.

        Parameters
        ----------
        X : list of images

        Returns
        -------
        ndarray of shape (n_images, n_features)

        Examples
        --------
        >>> featboost.FeatureExtractor().transform(["tiles/synthetic_solid/synthetic_solid-000-0.jpg"]).shape
        (1, 1216)
        """
        return self._embed(to_image_list(X))

    def get_feature_names_out(self, input_features: object = None) -> StringArray:
        feature_count = self._get_extractor([]).card.network.n_features
        return np.array([f"f{index}" for index in range(feature_count)], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _embed(self, images: Sequence[str | InMemoryImage]) -> Features:
        extractor = self._get_extractor(images)
        feature_cache = _get_feature_cache(os.getpid())
        key_prefix = xxhash.xxh3_64_hexdigest(repr(extractor.card).encode())
        hashes = [_hash_image(image) for image in images]
        features = np.empty((len(images), extractor.card.network.n_features), np.float32)
        uncached_rows = []
        for row, image_hash in enumerate(hashes):
            cached_features = feature_cache.get(key_prefix + image_hash)
            if cached_features is None:
                uncached_rows.append(row)
            else:
                features[row] = cached_features

        def load_image(index: int) -> tuple[Pixels, str]:
            row = uncached_rows[index]
            if isinstance(image := images[row], str):
                return read_pixels(image, extractor.size, extractor.pixels)
            return to_pixels(image, extractor.size, extractor.pixels), hashes[row]

        batch = extractor.embed_all(len(uncached_rows), load_image)
        feature_cache.put([key_prefix + image_hash for image_hash in batch.hashes], batch.features)
        if batch.failures:
            raise build_bad_files_error(batch.failures.values(), "Replace or remove {them}.")
        features[uncached_rows] = batch.features
        return features

    def _get_extractor(self, images: Sequence[object]) -> Extractor:
        """Return the fitted extractor. A scale that `fit` did not determine comes from `images`."""
        recipe = self._build_recipe()
        if not hasattr(self, "card_"):
            pixels = infer_pixel_options(recipe.pixels, images)
            return self._open_extractor(recipe.extractor, pixels)
        pixels = self.card_.resolve_pixel_options(recipe.pixels)
        extractor = self._open_extractor(recipe.extractor, pixels)
        if extractor.card.precision != self.card_.precision and self.precision == "auto":
            options = structs.replace(recipe.extractor, precision=self.card_.precision)
            extractor = self._open_extractor(options, pixels)
        if differences := self.card_.describe_differences(extractor.card):
            raise FeatboostError(
                f"This FeatureExtractor was fitted with {'; '.join(differences)}. Fit it again."
            )
        return replace(extractor, pixels=infer_cohort_bit_depth(pixels, images))

    def _build_recipe(self) -> Recipe:
        """Validate the parameters."""
        recipe = update_recipe(
            Recipe(),
            {
                "extractor.backbone": self.backbone,
                "extractor.weights": self.weights and os.fspath(self.weights),
                "extractor.pooling": self.pooling,
                "extractor.views": int(self.views),
                "extractor.device": self.device,
                "extractor.precision": self.precision,
                "pixels.window": self.window,
                "pixels.stain": self.stain,
                "pixels.bit_depth": self.bit_depth and int(self.bit_depth),
            },
        )
        check_pixel_options(recipe.pixels)
        return recipe

    def _open_extractor(self, options: ExtractorOptions, pixels: PixelOptions) -> Extractor:
        thread_count = resolve_thread_count(self.threads)
        engine = _open_cached_engine(options, thread_count, compute_source_key(options))
        return Extractor(engine, pixels, options.views)


@lru_cache(maxsize=4)
def _open_cached_engine(options: ExtractorOptions, thread_count: int, source_key: object) -> Engine:
    """`source_key` is only a cache key, which changes when the weights file does."""
    return open_engine(options, thread_count)


@cache
def _get_feature_cache(process_id: int) -> FeatureCache:
    """`process_id` is the cache key, because a fork must not use its parent's SQLite connection."""
    return FeatureCache()


def _hash_image(image: str | InMemoryImage) -> str:
    if isinstance(image, str):
        try:
            return compute_content_hash(image)
        except BadImageError:
            return ""  # Embedding reports all unreadable files together.
    array = np.ascontiguousarray(image)
    metadata: list[object] = [array.shape, array.dtype.str]
    if isinstance(image, Image):
        metadata += [image.mode, image.getpalette(), dict(image.getexif())]
        metadata.append(image.info.get("transparency"))
    digest = xxhash.xxh3_128(repr(metadata).encode())
    digest.update(array.tobytes())
    return digest.hexdigest()
