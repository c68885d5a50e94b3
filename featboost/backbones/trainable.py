"""The architectures that `featboost train` trains: a convolutional base and a dense top.

The papers of the Lite family, MiniConvNet and the BiLSTM hybrid omit some layers, so these are
reconstructions. docs/papers.md lists what each paper specifies and what is assumed.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from featboost.backbones.applications import APPLICATIONS
from featboost.backbones.initializers import sample_he_normal
from featboost.backbones.spec import Backbone, backbones
from featboost.backbones.weights import calibrate_batch_norm, randomize_weights
from featboost.config import Pooling
from featboost.errors import FeatboostError, Option
from featboost.registry import Registry

if TYPE_CHECKING:
    import keras

SIZE = 224


@dataclass(frozen=True)
class Architecture:
    """A trainable network.

    Attributes
    ----------
    name, summary : str
        What `featboost list` shows.
    base : str or tuple of int
        The name of a pretrained application, or the filter counts of untrained blocks.
    dense : tuple of int
        The widths of the top's dense layers.
    dropout : float
        The dropout rate after each dense layer.
    neck : {"mean", "flatten", "bilstm"}
        How the last feature map is reduced to a vector.
    l2 : float
        The L2 penalty on the dense kernels.
    norm_after_relu : bool
        Whether a block's batch normalization follows its ReLU.
    """

    name: str
    summary: str
    base: str | tuple[int, ...]
    dense: tuple[int, ...] = (256,)
    dropout: float = 0.5
    neck: Literal["mean", "flatten", "bilstm"] = "mean"
    l2: float = 0.0
    norm_after_relu: bool = False

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.base, str)

    def build_stages(self, weights: str, size: int) -> keras.Model:
        """Return a model from uint8 pixels to its stages' maps. Only a pretrained base uses `weights`."""
        import keras
        from keras import layers

        from featboost.backbones.layers import NormalisedPool, make_pixel_input

        if isinstance(self.base, str):
            return APPLICATIONS[self.base].build_stages(weights, size)
        pixels, maps = make_pixel_input(size)
        maps = layers.Rescaling(1 / 255)(maps)
        stages = []
        for filter_count in self.base:
            # With Keras's momentum of 0.99 the statistics lag by hundreds of steps: many epochs here.
            normalize_and_pool = NormalisedPool(momentum=0.9)
            relu = layers.ReLU()
            maps = layers.Conv2D(filter_count, 3, padding="same")(maps)
            block = (
                (relu, normalize_and_pool) if self.norm_after_relu else (normalize_and_pool, relu)
            )
            for layer in block:
                maps = layer(maps)
            stages.append(maps)
        return keras.Model(pixels, stages)

    def build_top(self, shape: tuple[int, int, int]) -> keras.Model:
        """Return a model from the last stage's feature map, of `shape`, to the features."""
        import keras
        from keras import layers

        maps = keras.Input(shape)
        if self.neck == "bilstm":
            sequence = layers.Reshape((shape[0] * shape[1], shape[2]))(maps)
            # OpenVINO cannot convert the LSTM's loop.
            values = layers.Bidirectional(layers.LSTM(128, unroll=True))(sequence)
        elif self.neck == "flatten":
            values = layers.Flatten()(maps)
        else:
            values = layers.GlobalAvgPool2D()(maps)
        regularizer = keras.regularizers.L2(self.l2) if self.l2 else None
        for width in self.dense:
            values = layers.Dense(width, activation="relu", kernel_regularizer=regularizer)(values)
            if self.dropout:
                values = layers.Dropout(self.dropout)(values)
        return keras.Model(maps, values)

    def build(self, weights: str, pooling: Pooling) -> keras.Model:
        """Return the untrained network as a backbone, for timing. A trained one is in its model file."""
        import keras

        from featboost.backbones.layers import pool_stages

        if weights != "random":
            raise FeatboostError(
                f"{self.name} has no weights until it is trained.\n"
                f"Run `featboost train` with {Option('backbone', self.name)}, then pass "
                f"{Option('weights', 'RUN/model.featboost')}. For timing only, pass "
                f"{Option('weights', 'random')}."
            )
        stages = self.build_stages(weights, SIZE)
        if not self.is_pretrained:
            randomize_weights(stages)
            calibrate_batch_norm(stages, lambda pixels: pixels)
        if pooling != "last":
            return keras.Model(stages.inputs[0], pool_stages(stages.outputs, pooling))
        top = self.build_top(stages.outputs[-1].shape[1:])
        random_state = np.random.RandomState(1)
        for weight in top.weights:
            if weight.name.endswith("kernel"):
                # At a gain of 1, the recurrence would amplify rounding noise into the features.
                gain = 0.25 if weight.name == "recurrent_kernel" else 1
                weight.assign(gain * sample_he_normal(random_state, tuple(weight.shape)))
        return keras.Model(stages.inputs[0], top(stages.outputs[-1]))


# fmt: off
_CUSTOM_ARCHITECTURES = (
    Architecture("lite-v0", "Three small blocks", (16, 32, 64), dropout=0.4),
    Architecture("lite-v1", "Four blocks", (32, 64, 128, 256), dropout=0.4),
    Architecture("lite-v2", "Five blocks", (32, 64, 128, 256, 256), dropout=0.4),
    Architecture("lite-v4", "Six blocks", (32, 64, 128, 256, 256, 384), dropout=0.4),
    Architecture("miniconvnet", "Five narrow blocks, flattened", (16, 32, 64, 64, 128),
                 dense=(64,), dropout=0.0, neck="flatten", norm_after_relu=True),
    Architecture("mobilenet-bilstm", "MobileNetV3-Small under a BiLSTM", "mobilenet-v3-small",
                 dense=(128,), neck="bilstm", l2=1e-4),
)
# fmt: on

architectures: Registry[Architecture] = Registry("trainable network")
for _architecture in _CUSTOM_ARCHITECTURES:
    architectures[_architecture.name] = _architecture
    backbones[_architecture.name] = Backbone(
        _architecture.name,
        f"{_architecture.summary}; for `featboost train`",
        _architecture.build,
        pooling="last",
    )
for _name in APPLICATIONS:
    architectures[_name] = Architecture(_name, backbones[_name].summary, _name)
# These two papers specify their own tops.
architectures["efficientnet-b7"] = replace(
    architectures["efficientnet-b7"], dense=(128, 64), dropout=0.0
)
architectures["mobilenet-v3-large"] = replace(architectures["mobilenet-v3-large"], dropout=0.3)
