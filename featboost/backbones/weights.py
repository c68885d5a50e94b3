"""Setting a Keras network's weights, from a file or from a seeded generator."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from featboost.backbones.initializers import quantize_kernel, sample_he_normal
from featboost.backbones.probes import make_probe_images
from featboost.backbones.spec import BUILT_IN
from featboost.errors import FeatboostError, Option

if TYPE_CHECKING:
    import keras


def load_weights_file(model: keras.Model, path: str) -> None:
    """Load every weight from a .weights.h5, .keras or Keras Applications .h5 file."""
    try:
        with warnings.catch_warnings():
            # Keras only warns that it leaves these layers uninitialized.
            warnings.filterwarnings("error", "Skipping nested container")
            model.load_weights(path)
        model_shapes = Counter(tuple(weight.shape) for weight in model.weights)
        if unused_shapes := _count_body_shapes(path) - model_shapes:
            raise ValueError(f"the network does not use {unused_shapes.total()} of its arrays")
    except Exception as error:  # Keras's readers raise many types.
        cause = str(error).strip().partition("\n")[0][:200]
        raise FeatboostError(
            f"{path} does not hold weights for {model.name}: {cause}\n"
            "Pass the Keras weights file of this network without its top, or change "
            f"{Option('backbone')}."
        ) from error


def _count_body_shapes(path: str) -> Counter[tuple[int, ...]]:
    """Count the array shapes in a Keras 3 file, except a dense top's. Keras ignores extra layers."""
    import h5py

    shapes: Counter[tuple[int, ...]] = Counter()

    def count_shape(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and re.match(r"layers/(?!dense(_\d+)?/)", name):
            shapes[item.shape] += 1

    with ExitStack() as stack:
        source: str | IO[bytes] = path
        if path.endswith(".keras"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            source = stack.enter_context(archive.open("model.weights.h5"))
        elif not path.endswith(".weights.h5"):
            return shapes  # Keras checks the layer count of an Applications file.
        stack.enter_context(h5py.File(source)).visititems(count_shape)
    return shapes


def initialize_compact_weights(model: keras.Model, weights: str) -> None:
    """Apply the `weights` option to a `proposed` network. Its builder sets the built-in weights."""
    if weights == "imagenet":
        raise FeatboostError(
            f"The compact networks have no ImageNet weights. Omit {Option('weights')}, "
            "or choose a pretrained backbone such as timm:resnet18.a1_in1k."
        )
    if weights == "random":
        randomize_weights(model)
    elif weights != BUILT_IN:
        load_weights_file(model, weights)


def quantize_kernels(model: keras.Model) -> None:
    """Round the convolutions' weights to the grid on which int8 is exact."""
    arrays = model.get_weights()
    model.set_weights([quantize_kernel(array) if array.ndim == 4 else array for array in arrays])


def randomize_weights(model: keras.Model) -> None:
    """Sample every kernel from a seeded generator, identically on each backend and machine."""
    import keras

    random_state = np.random.RandomState(0)
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.DepthwiseConv2D):
            kernel = sample_he_normal(random_state, tuple(layer.kernel.shape[:3]))
            layer.kernel.assign(kernel.reshape(layer.kernel.shape))
        elif hasattr(layer, "kernel"):
            layer.kernel.assign(sample_he_normal(random_state, tuple(layer.kernel.shape)))
        elif type(layer).__name__ == "LayerScale":
            # Its initial value of 1e-6 disables the block.
            layer.gamma.assign(np.full(layer.gamma.shape, 0.1, np.float32))


def calibrate_batch_norm(
    model: keras.Model, preprocess: Callable[[NDArray[np.uint8]], object]
) -> None:
    """Set batch normalization from the probe images; uncalibrated, activations vanish or explode."""
    import keras

    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    if not norms:
        return

    def call_layer(layer: keras.Layer, *args: object, **kwargs: object) -> object:
        if layer in norms:
            kwargs["training"] = True
        return layer(*args, **kwargs)

    original_momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
        # A random network with zero-mean activations amplifies rounding noise into the features.
        if norm.center:
            norm.beta.assign(np.ones(norm.beta.shape, np.float32))
    calibration_model = keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_layer
    )
    calibration_model(preprocess(make_probe_images(model.input_shape[1])))
    for norm, momentum in zip(norms, original_momenta, strict=True):
        norm.momentum = momentum
