"""A recipe's network, resolved and validated before any framework is imported."""

import contextlib
import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from featboost.backbones import backbones
from featboost.backbones.spec import BUILT_IN
from featboost.backbones.trainable import SIZE, Architecture, architectures
from featboost.config import Pooling, Recipe, TrainOptions
from featboost.engines import Network
from featboost.engines.archive import is_model_file
from featboost.errors import FeatboostError, Option, suggest_name

if TYPE_CHECKING:
    import keras

COMPACT_BACKBONES = ("proposed", "proposed-untrained")


@dataclass(frozen=True)
class NetworkParts:
    """`features` maps pixels to features. It is `top(base(pixels))`, except in a compact network."""

    features: keras.Model
    base: keras.Model | None = None
    top: keras.Model | None = None


@dataclass(frozen=True)
class NetworkSpec:
    """`architecture` is None for the compact networks. `weights` initialize the base."""

    name: str
    architecture: Architecture | None
    size: int
    pooling: Pooling
    weights: str

    @classmethod
    def from_recipe(cls, recipe: Recipe, options: TrainOptions) -> Self:
        name = recipe.extractor.backbone
        if name not in COMPACT_BACKBONES and name not in architectures:
            raise FeatboostError(
                f"The backbone {name} is not trainable. "
                f"{suggest_name(name, [*COMPACT_BACKBONES, *architectures])}\n"
                f"To distil it into a trainable one, use {Option('teacher', name)}."
            )
        architecture = architectures.get(name)
        weights = _resolve_weights(name, architecture, recipe)
        pooling = recipe.extractor.pooling or ("last" if architecture else "multiscale")
        _check_training_options(recipe, options)
        _check_network_options(name, architecture, pooling, recipe, options)
        if architecture and options.dense is not None:
            architecture = replace(architecture, dense=options.dense)
        if architecture and options.dropout is not None:
            architecture = replace(architecture, dropout=options.dropout)
        return cls(name, architecture, options.size or SIZE, pooling, weights)

    @property
    def is_pretrained(self) -> bool:
        return self.architecture.is_pretrained if self.architecture else self.name == "proposed"

    def to_network(self, model_file: str) -> Network:
        """Return the trained network, whose weights are in `model_file`."""
        return Network(backbones[self.name], model_file, self.pooling, files_id="")

    def build(self) -> NetworkParts:
        import keras

        if self.architecture is None:
            return NetworkParts(backbones[self.name].build(self.weights, self.pooling))
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # Keras prints download progress.
                stages = self.architecture.build_stages(self.weights, self.size)
            feature_map = stages.outputs[-1]
            if not feature_map.shape[1]:
                raise ValueError("the last feature map is empty")
        except FeatboostError:
            raise
        except ValueError as error:
            raise FeatboostError(
                f"{self.name} cannot take images of {self.size} px. Use a larger {Option('size')}."
            ) from error
        base = keras.Model(stages.inputs[0], feature_map)
        top = self.architecture.build_top(feature_map.shape[1:])
        return NetworkParts(keras.Model(base.inputs[0], top(feature_map)), base, top)


def _resolve_weights(name: str, architecture: Architecture | None, recipe: Recipe) -> str:
    weights = recipe.extractor.weights
    if is_model_file(weights):
        return "random"  # The earlier run's weights overwrite them all.
    if architecture and not architecture.is_pretrained:
        if weights not in (None, "random"):
            raise FeatboostError(
                f"{name} has no pretrained weights; got {Option('weights', weights)}. Omit it, or "
                "name the model.featboost of an earlier training."
            )
        return "random"
    Network.from_options(recipe.extractor)  # Rejects a missing file.
    return weights or ("imagenet" if architecture else BUILT_IN)


def _check_training_options(recipe: Recipe, options: TrainOptions) -> None:
    """Reject options that training would otherwise ignore."""
    labels = recipe.labels
    if recipe.stores:
        raise FeatboostError(f"Training needs images, not stores. Set {Option('data')}.")
    if recipe.extractor.views > 1:
        raise FeatboostError(f"Training uses one view. Pass {Option('views')} to `extract` later.")
    if labels.covariates or labels.bags == "group":
        raise FeatboostError(
            f"A network trains on single images, without {Option('covariates')} or "
            f"{Option('bags', 'group')}.\nPass those to `run`, with the trained model as "
            f"{Option('weights')} and {Option('split', 'unseen')}."
        )
    if not (options.use_labels or options.teacher):
        raise FeatboostError(f"{Option('no_labels', True)} needs a {Option('teacher')}.")
    if options.monitor == "macro_f1" and not (options.use_labels and labels.target_name == "class"):
        raise FeatboostError(f"{Option('monitor', 'macro_f1')} needs class labels. Omit it.")
    if labels.target_name == "survival" and options.use_labels and options.batch_size < 2:
        raise FeatboostError(
            f"Cox's loss compares the images of a batch, so {Option('batch_size')} must be at "
            f"least 2; got {options.batch_size}."
        )


def _check_network_options(
    name: str,
    architecture: Architecture | None,
    pooling: Pooling,
    recipe: Recipe,
    options: TrainOptions,
) -> None:
    """Reject options that the network `name` would otherwise ignore."""
    if architecture is None:
        if options.size not in (None, SIZE) or options.freeze or options.dense is not None:
            raise FeatboostError(
                f"{name} has one size and no dense top. "
                f"Omit {Option('size')}, {Option('freeze')} and {Option('dense')}."
            )
        return
    if pooling != "last":
        raise FeatboostError(f"{name} is trained through its dense top. Omit {Option('pooling')}.")
    has_trained_base = architecture.is_pretrained or is_model_file(recipe.extractor.weights)
    if options.freeze and not has_trained_base:
        raise FeatboostError(
            f"{name} starts from random weights, so its base must train. Omit {Option('freeze')}."
        )
