"""The description of an extractor that stores and models hold.

Released joblib files hold this module's path, and the fields of both cards by position.
"""

from collections.abc import Iterable
from typing import Annotated, Self

import msgspec
import numpy as np
import xxhash
from msgspec import Meta, Struct, field, structs
from numpy.typing import ArrayLike, NDArray

from featboost.config import ExtractorOptions, PixelOptions, Pooling, Precision
from featboost.images import infer_pixel_options

Features = NDArray[np.float32]

# Two conversions of one network differ only by rounding; two networks differ by far more.
SAME_NETWORK_TOLERANCE = 0.01

IMPORTED = "imported"
UNKNOWN = "unknown"
# Maps the (name, revision) in an older file to that network's current name.
_RENAMED_BACKBONES = {("proposed", 1): "proposed-untrained"}


def compute_relative_error(features: ArrayLike, reference: ArrayLike) -> float:
    """Return the maximum relative L2 error of a row, or inf if shapes differ or values are NaN."""
    actual, expected = np.atleast_2d(features), np.atleast_2d(reference)
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    scale = np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / scale))


class NetworkCard(Struct, frozen=True, kw_only=True):
    """A network and its weights.

    `named` is the backbone's name when the card was written, and `backbone` its current name.
    `probe` holds its float32 features of the first probe image.
    """

    named: str = field(name="backbone")
    revision: int
    weights: str
    weights_id: str
    pooling: Pooling
    size: Annotated[int, Meta(ge=0, le=8192)]
    n_features: int
    parameters: int
    probe: tuple[float, ...]

    @property
    def backbone(self) -> str:
        return _RENAMED_BACKBONES.get((self.named, self.revision), self.named)

    @property
    def has_random_weights(self) -> bool:
        return self.weights == "random"


class ExtractorCard(Struct, frozen=True, kw_only=True):
    """Every setting that determines an image's features."""

    network: NetworkCard
    pixels: PixelOptions
    decoder: int
    views: int
    precision: Precision

    def __post_init__(self) -> None:
        if self.decoder:  # It is 0 for imported features.
            structs.force_setattr(
                self, "pixels", structs.replace(self.pixels, decoder=self.decoder)
            )

    @classmethod
    def from_imported_features(cls, n_features: int, extractor: str = UNKNOWN) -> Self:
        """Build the card of features that another tool computed with the network `extractor`."""
        network = NetworkCard(
            named=IMPORTED,
            revision=1,
            weights=extractor,
            weights_id=UNKNOWN,
            pooling="last",
            size=0,
            n_features=n_features,
            parameters=0,
            probe=(),
        )
        return cls(network=network, pixels=PixelOptions(), decoder=0, views=1, precision="f32")

    @property
    def is_imported(self) -> bool:
        return self.network.backbone == IMPORTED

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(self._get_settings(), order="sorted"))

    def describe_differences(self, other: ExtractorCard) -> list[str]:
        """Return one phrase per setting in which `other` differs; none if features are comparable."""
        settings = {"masks": False, **self._get_settings()}
        other_settings = {"masks": False, **other._get_settings()}
        differences = {
            key: f"{key} {value}, not {other_settings[key]}"
            for key, value in settings.items()
            if other_settings.get(key, value) != value
        }
        if "backbone" in differences:
            return [differences["backbone"]]
        if differences:
            return list(differences.values())
        if self.is_imported and len({self.network.weights, other.network.weights} - {UNKNOWN}) > 1:
            return [f"extractor {self.network.weights}, not {other.network.weights}"]
        if compute_relative_error(self.network.probe, other.network.probe) > SAME_NETWORK_TOLERANCE:
            return ["a network of the same name that computes other features"]
        return []

    def merge(self, other: ExtractorCard) -> Self:
        """Return this card with what only the compatible card `other` knows about the features."""
        pixels = structs.replace(
            self.pixels,
            inferred_bit_depth=self.pixels.inferred_bit_depth or other.pixels.effective_bit_depth,
            inferred_modality=self.pixels.inferred_modality or other.pixels.effective_modality,
        )
        network = other.network if self.network.weights == UNKNOWN else self.network
        return structs.replace(self, network=network, pixels=pixels)

    def to_options(self) -> ExtractorOptions:
        """Return the options that open this extractor."""
        network = self.network
        has_default_weights = network.weights in ("built-in", "hub") or self.is_imported
        return msgspec.convert(
            {
                "backbone": network.backbone,
                "weights": None if has_default_weights else network.weights,
                "pooling": network.pooling,
                "views": self.views,
                "precision": self.precision,
            },
            ExtractorOptions,
        )

    def resolve_extractor_options(self, options: ExtractorOptions) -> ExtractorOptions:
        """Return `options` with this extractor's values for the settings that they leave open."""
        network = self.network
        if options.backbone == network.named:
            options = structs.replace(options, backbone=network.backbone)
        precision = self.precision if options.precision == "auto" else options.precision
        return structs.replace(
            options, pooling=options.pooling or network.pooling, precision=precision
        )

    def resolve_pixel_options(self, options: PixelOptions) -> PixelOptions:
        """Return `options` with this extractor's decoder and its study's intensity scale."""
        return structs.replace(
            options,
            decoder=self.decoder,
            ct_window=self.pixels.ct_window,
            inferred_bit_depth=self.pixels.effective_bit_depth,
            inferred_modality=self.pixels.effective_modality,
        )

    def extend_pixel_options(self, options: PixelOptions, images: Iterable[object]) -> PixelOptions:
        """As `resolve_pixel_options`, with a scale that the study did not need taken from `images`."""
        inferred = infer_pixel_options(self.resolve_pixel_options(options), images)
        # A `ct_window` of None is a scale too: the fixed default window.
        return structs.replace(inferred, ct_window=self.pixels.ct_window)

    def _get_settings(self) -> dict[str, object]:
        network = self.network
        # A network from a file is identified by its content, not its path.
        backbone = "onnx" if network.backbone.startswith("onnx:") else network.backbone
        pixels = self.pixels
        # A study without such files has neither value, and is compatible with any.
        scales = {"bit_depth": pixels.effective_bit_depth, "modality": pixels.effective_modality}
        return {
            "backbone": backbone,
            "revision": network.revision,
            "weights": network.weights_id,
            "pooling": network.pooling,
            "size": network.size,
            "features": network.n_features,
            "views": self.views,
            "precision": self.precision,
            "window": pixels.window or pixels.ct_window,
            "stain": pixels.stain,
            "mpp": pixels.mpp,
            "tile_size": pixels.tile_size,
            "ct_window": None,
            "decoder": pixels.decoder,
            **({"masks": True} if pixels.mask_column else {}),
            **{name: value for name, value in scales.items() if value is not None},
        }
