"""`proposed`: four convolutional stages with distilled weights. docs/model-card.md describes them."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from featboost.backbones.spec import BUILT_IN, register_backbone
from featboost.backbones.weights import initialize_compact_weights, quantize_kernels
from featboost.config import Pooling

if TYPE_CHECKING:
    import keras

SIZE = 224
# The kernel size, stride and filter count of each stage's convolutions.
STAGES = (
    ((4, 4, 32),),
    ((3, 2, 64), (3, 1, 64)),
    ((3, 2, 128), (3, 1, 128), (3, 1, 128), (1, 1, 256)),
    ((3, 2, 192), (1, 1, 512)),
)
WEIGHTS = Path(__file__).with_name("proposed.npz")
GRAPH = Path(__file__).with_name("proposed.zip")


@register_backbone("proposed", revision=2, graph=GRAPH)
def build_proposed(weights: str, pooling: Pooling) -> keras.Model:
    """Four learned stages; no download, and the fastest."""
    import keras

    from featboost.backbones.layers import make_pixel_input, pool_stages
    from featboost.backbones.quantized_layers import (
        ByteConvolution,
        ContrastStem,
        pool_center_weighted,
    )

    pixels, maps = make_pixel_input(SIZE)
    stages: list[keras.KerasTensor] = []
    for stage in STAGES:
        layer_type = ByteConvolution if stages else ContrastStem
        for arguments in stage:
            # These layers sum integers up to millions, which overflow a 16-bit float.
            maps = layer_type(*arguments, dtype="float32")(maps)
        stages.append(maps)
    pool = pool_stages if pooling == "last" else pool_center_weighted
    model = keras.Model(pixels, pool(stages, pooling), name="proposed")
    initialize_compact_weights(model, weights)
    if weights == BUILT_IN:
        with np.load(WEIGHTS) as arrays:
            for index, layer in enumerate(layer for layer in model.layers if layer.weights):
                kernel = arrays[f"levels{index}"] * arrays[f"steps{index}"]
                layer.set_weights([kernel, arrays[f"bias{index}"]])
    quantize_kernels(model)
    return model
