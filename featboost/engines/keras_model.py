"""Running and converting a Keras network, on any backend."""

import io
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from featboost.backbones import import_keras
from featboost.config import Precision
from featboost.engines.constant_folding import fold_constants
from featboost.engines.network import Forward, Network
from featboost.engines.torch_model import HALF_DTYPES, convert_torch_module, disable_torch_tf32
from featboost.errors import MissingTensorFlowError
from featboost.images import Pixels
from featboost.store import Features

if TYPE_CHECKING:
    import keras
    import openvino

# Keras has no memory query that works on every backend; an out-of-memory error reduces this.
_BATCH_SIZE = 64

# By default TensorFlow reserves all of a GPU's memory, leaving none for torch or other users.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


class KerasModel:
    """A Keras network from uint8 pixels to features, on the first GPU if `gpu` is true."""

    def __init__(self, model: keras.Model, gpu: bool = False) -> None:
        self.model = model
        self.gpu = gpu
        self.size: int = model.input_shape[1]

    @classmethod
    def build(cls, network: Network, gpu: bool) -> Self:
        import_keras()
        # Keras prints download progress bars, and warnings about non-default input sizes.
        with _select_device(gpu), redirect_stdout(io.StringIO()):
            return cls(network.build(), gpu)

    @staticmethod
    def has_gpu() -> bool:
        """Return whether Keras's backend is installed and finds a GPU."""
        try:
            backend = import_keras().backend.backend()
        except MissingTensorFlowError:
            return False
        if backend == "torch":
            import torch

            return bool(torch.cuda.is_available())
        if backend == "jax":
            import jax

            return bool(jax.default_backend() == "gpu")
        import tensorflow as tf

        return bool(tf.config.list_physical_devices("GPU"))

    def iter_weights(self) -> Iterator[NDArray[np.generic]]:
        return iter(self.model.get_weights())

    def estimate_batch_size(self) -> int:
        return _BATCH_SIZE

    def allocate_pixels(self, image_count: int) -> Pixels:
        return np.empty((image_count, self.size, self.size, 3), np.uint8)

    def make_forward(self, precision: Precision) -> Forward:
        import keras

        model = self.model
        if precision != "f32":
            with _select_device(self.gpu):
                model = keras.models.clone_model(
                    model,
                    clone_function=lambda layer: _clone_mixed_precision(layer, precision),
                    recursive=True,
                )
                model.set_weights(self.model.get_weights())
        lock = threading.Lock()

        def forward(pixels: Pixels) -> Features:
            image_count = len(pixels)
            if self.gpu:
                # Each batch size is compiled separately, so only powers of two are used.
                padding = 2 ** (image_count - 1).bit_length() - image_count
                pixels = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
            with lock, _select_device(self.gpu), _disable_tf32():
                return np.asarray(model.predict_on_batch(pixels), np.float32)[:image_count]

        return forward

    def to_openvino(self) -> openvino.Model:
        import keras
        import openvino

        shape = (1, self.size, self.size, 3)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # Keras's exporter goes through a SavedModel, which takes twice as long.
            function = tf.function(lambda pixels: self.model(pixels, training=False))
            model = openvino.convert_model(
                function.get_concrete_function(tf.TensorSpec(shape, "uint8"))
            )
        else:
            model = self._convert_other_backend(shape)
            # The graph has dynamic shapes, and computes its kernels' layout at run time.
            model.reshape(shape)
            fold_constants(model)
        # The converter adds an output for each swish, from the node that carries its gradient.
        return openvino.Model(model.get_results()[:1], model.get_parameters())

    def _convert_other_backend(self, shape: tuple[int, ...]) -> openvino.Model:
        import keras
        import openvino

        if keras.backend.backend() == "torch":
            # Keras's exporter calls torch.jit.trace, which torch 2.16 removed.
            return convert_torch_module(self.model.eval(), shape)
        signature = [keras.InputSpec(dtype="uint8", shape=shape)]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "graph.xml")
            self.model.export(str(path), "openvino", verbose=False, input_signature=signature)
            xml = path.read_bytes()
            weights = path.with_suffix(".bin").read_bytes()
        return openvino.Core().read_model(xml, weights)


def _select_device(gpu: bool) -> AbstractContextManager[None]:
    import keras

    # With an index, as in "cpu:0", the torch backend copies each weight and stops tracking it.
    return keras.device("gpu" if gpu else "cpu")


def _disable_tf32() -> AbstractContextManager[None]:
    """Keep the backend from rounding f32 operands to 11 bits on recent NVIDIA GPUs."""
    import keras

    if keras.backend.backend() == "torch":
        return disable_torch_tf32()
    if keras.backend.backend() == "jax":
        import jax

        return jax.default_matmul_precision("float32")
    return _disable_tensorflow_tf32()


@contextmanager
def _disable_tensorflow_tf32() -> Iterator[None]:
    import tensorflow as tf

    settings = tf.config.experimental
    was_enabled = settings.tensor_float_32_execution_enabled()
    settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        settings.enable_tensor_float_32_execution(was_enabled)


def _clone_mixed_precision(layer: keras.Operation, precision: Precision) -> keras.Operation:
    """Copy `layer`, in mixed precision if it is one of Keras's own."""
    import keras

    config = layer.get_config()
    if isinstance(layer, keras.Layer) and type(layer).__module__.startswith("keras."):
        config["dtype"] = f"mixed_{HALF_DTYPES[precision]}"
    return type(layer).from_config(config)
