"""The compact network of the CNN-LightGBM paper, with untrained weights."""

from typing import TYPE_CHECKING

import numpy as np

from featboost.backbones.initializers import build_filter_bank, sample_he_normal
from featboost.backbones.spec import BUILT_IN, register_backbone
from featboost.backbones.weights import initialize_compact_weights, quantize_kernels
from featboost.config import Pooling

if TYPE_CHECKING:
    import keras

_FILTER_COUNTS = (64, 128, 256)


@register_backbone("proposed-untrained")
def build_proposed_untrained(weights: str, pooling: Pooling) -> keras.Model:
    """Four convolutions with Gabor and seeded random filters, trained on no data."""
    import keras

    from featboost.backbones.layers import ByteStage, RelativeStem, make_pixel_input, pool_stages

    pixels, maps = make_pixel_input(224)
    # These layers sum integers up to millions, which overflow a 16-bit float.
    layers: list[keras.Layer] = [
        RelativeStem(dtype="float32"),
        *(ByteStage(filter_count, dtype="float32") for filter_count in _FILTER_COUNTS),
    ]
    stages = []
    for layer in layers:
        maps = layer(maps)
        stages.append(maps)
    model = keras.Model(pixels, pool_stages(stages, pooling), name="proposed")
    initialize_compact_weights(model, weights)
    if weights == BUILT_IN:
        random_state = np.random.RandomState(0)
        kernels = [
            sample_he_normal(random_state, tuple(layer.kernel.shape)) for layer in layers[1:]
        ]
        model.set_weights([build_filter_bank(), *kernels])
    quantize_kernels(model)
    return model


@register_backbone("proposed-paper", pooling="last")
def build_proposed_paper(weights: str, pooling: Pooling) -> keras.Model:
    """The paper's network exactly, with seeded random weights."""
    import keras
    from keras import layers

    from featboost.backbones.layers import make_pixel_input, pool_stages

    pixels, maps = make_pixel_input(256)
    maps = layers.Rescaling(1 / 255)(maps)
    convolutions = [
        layers.Conv2D(32, 11, strides=4, activation="relu"),
        *(layers.Conv2D(count, 3, padding="same", activation="relu") for count in _FILTER_COUNTS),
    ]
    stages = []
    for convolution in convolutions:
        maps = layers.MaxPool2D(2)(convolution(maps))
        stages.append(maps)
    if pooling == "last":
        hidden = layers.Dense(1024, activation="relu")(layers.Flatten()(maps))
        features = layers.Dense(512, activation="relu")(layers.Dropout(0.4)(hidden))
    else:
        features = pool_stages(stages, pooling)
    model = keras.Model(pixels, features, name="proposed_paper")
    initialize_compact_weights(model, "random" if weights == BUILT_IN else weights)
    return model
