"""The layers of `proposed`, whose activations are integers from 0 to 255. Importing this loads Keras.

With kernels on a 7-bit grid every sum is exact, so int8 and f32 give the same activations on any
machine. Training omits the rounding, which has no gradient.
"""

from collections.abc import Sequence

import keras
import numpy as np
from keras import KerasTensor, ops

from featboost.backbones.initializers import UNIT
from featboost.backbones.spec import select_stages
from featboost.config import Pooling

# Keeps the square root's gradient finite on a constant channel.
_VARIANCE_EPSILON = 1e-4


@keras.saving.register_keras_serializable("featboost")
class ByteConvolution(keras.layers.Layer):
    """A convolution with a `side` × `side` kernel, and a ReLU that saturates at 255."""

    def __init__(self, side: int, stride: int, filters: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.side = side
        self.stride = stride
        self.filters = filters

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (self.side, self.side, input_shape[-1], self.filters)
        self.kernel = self.add_weight(shape, "he_normal", name="kernel")
        self.bias = self.add_weight((self.filters,), "zeros", name="bias")

    def call(self, maps: KerasTensor, training: bool = False) -> KerasTensor:
        if training:
            return ops.relu6((self.convolve(maps) + self.bias * UNIT) * (6 / 255)) * (255 / 6)
        return ops.round(ops.clip(self.convolve(maps) + ops.round(self.bias * UNIT), 0, 255))

    def convolve(self, maps: KerasTensor) -> KerasTensor:
        return ops.conv(maps, self.kernel, self.stride, "same")

    def get_config(self) -> dict[str, object]:
        arguments = {"side": self.side, "stride": self.stride, "filters": self.filters}
        return super().get_config() | arguments


@keras.saving.register_keras_serializable("featboost")
class ContrastStem(ByteConvolution):
    """A ByteConvolution of the centered, contrast-normalized image, which cancels brightness.

    Convolution is linear, so the raw pixels are convolved, exactly in int8, and scaled afterwards.
    """

    def convolve(self, pixels: KerasTensor) -> KerasTensor:
        # The subsample is small enough that its sums are exact in f32, in any order.
        sample = ops.reshape(pixels[:, 1::4, 1::4], (-1, 1, 1, pixels.shape[1] ** 2 * 3 // 16))
        count = sample.shape[-1]
        mean = ops.round(ops.sum(sample, axis=3, keepdims=True) * (1 / count))
        deviation = ops.sum(ops.abs(sample - mean), axis=3, keepdims=True)
        # Adding a fraction of the mean bounds the gain of a nearly constant image.
        gain = ops.round(2**16 * count / (deviation + (mean + 4) * (count / 16))) * (UNIT / 2**16)
        mean_response = mean * ops.sum(self.kernel, axis=(0, 1, 2))
        return (super().convolve(pixels) - mean_response) * gain


def pool_center_weighted(stages: Sequence[KerasTensor], pooling: Pooling) -> KerasTensor:
    """Return each channel's std, and its mean weighted to the center, where lesions are framed.

    The last stage's means add no information to its standard deviations, and are omitted.
    """
    statistics = []
    for stage in select_stages(stages, pooling):
        _, edge_length, _, channel_count = stage.shape
        gaussian = np.exp(-4 * ((np.arange(edge_length) + 0.5) * 2 / edge_length - 1) ** 2)
        weights = np.stack([np.ones(edge_length**2), np.outer(gaussian, gaussian).ravel()])
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        flattened = ops.reshape(stage, (-1, edge_length**2, channel_count))
        means = ops.matmul(weights, flattened)
        variance = ops.matmul(weights[:1], ops.square(flattened - means[:, :1]))
        statistics.append(ops.sqrt(variance + _VARIANCE_EPSILON))
        if stage is not stages[-1]:
            statistics.append(means[:, 1:])
    return ops.squeeze(ops.concatenate(statistics, axis=2), axis=1) * (1 / UNIT)
