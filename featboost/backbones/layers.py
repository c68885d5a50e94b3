"""The Keras layers that featboost's networks share. Importing this loads Keras."""

from collections.abc import Sequence

import keras
from keras import KerasTensor, ops

from featboost.backbones.spec import select_stages
from featboost.config import Pooling

# Keeps the square root's gradient finite on a constant channel.
VARIANCE_EPSILON = 1e-12


def make_pixel_input(size: int) -> tuple[KerasTensor, KerasTensor]:
    """Return a network's uint8 input, and the same pixels as floats from 0 to 255."""
    pixels = keras.Input((size, size, 3), dtype="uint8", name="pixels")
    return pixels, ops.cast(pixels, "float32")


def pool_stages(stages: Sequence[KerasTensor], pooling: Pooling) -> KerasTensor:
    """Return each channel's mean and std, or for pooling "last" the last stage's means."""
    stages = [ops.cast(stage, "float32") for stage in stages]
    if pooling == "last":
        return ops.mean(stages[-1], axis=(1, 2))
    statistics = []
    for stage in select_stages(stages, pooling):
        mean = ops.mean(stage, axis=(1, 2), keepdims=True)
        variance = ops.mean(ops.square(stage - mean), axis=(1, 2))
        statistics += [ops.squeeze(mean, axis=(1, 2)), ops.sqrt(variance + VARIANCE_EPSILON)]
    return ops.concatenate(statistics, axis=1)


@keras.saving.register_keras_serializable("featboost")
class RelativeStem(keras.layers.Layer):
    """Convolution, max-pool and ReLU of an image that is centered and divided by its mean.

    Convolution is linear, so the raw pixels are convolved, exactly in int8, and the mean is
    subtracted afterwards.
    """

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((11, 11, 3, 32), "he_normal", name="kernel")

    def call(self, pixels: KerasTensor) -> KerasTensor:
        response = ops.max_pool(ops.conv(pixels, self.kernel, strides=4), 2, 2)
        # The sum of one row's integers is exact in f32, in any order.
        rows = ops.reshape(pixels, (-1, pixels.shape[1], pixels.shape[2] * 3))
        total = ops.sum(ops.sum(rows, axis=2), axis=1)
        mean = ops.reshape(total, (-1, 1, 1, 1)) / (pixels.shape[1] * pixels.shape[2] * 3)
        mean_response = mean * ops.sum(self.kernel, axis=(0, 1, 2))
        return ops.relu(response - mean_response) * (1 / (mean + 1))


@keras.saving.register_keras_serializable("featboost")
class ByteStage(keras.layers.Layer):
    """3×3 convolution, max-pool and ReLU of a feature map that is first quantized to 256 levels.

    The levels range up to each image's maximum. Since the rounding is part of the network, int8 and
    f32 compute the same features. Training omits it, as it has no gradient.
    """

    def __init__(self, filters: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.filters = filters

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (3, 3, input_shape[-1], self.filters)
        self.kernel = self.add_weight(shape, "he_normal", name="kernel")

    def call(self, maps: KerasTensor, training: bool = False) -> KerasTensor:
        if training:
            return self._convolve(maps)
        maximum = ops.maximum(ops.max(maps, axis=(1, 2, 3), keepdims=True), 1e-6)
        return self._convolve(ops.round(maps * (255 / maximum))) * (maximum / 255)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "filters": self.filters}

    def _convolve(self, maps: KerasTensor) -> KerasTensor:
        return ops.relu(ops.max_pool(ops.conv(maps, self.kernel, padding="same"), 2, 2))


@keras.saving.register_keras_serializable("featboost")
class NormalisedPool(keras.layers.BatchNormalization):
    """Batch normalization and a 2×2 max-pool.

    A positive scale preserves order, so it is applied after the pool, to a quarter of the values.
    The statistics are those of the map before the pool.
    """

    def call(self, maps: KerasTensor, training: bool = False) -> KerasTensor:
        maps = ops.cast(maps, "float32")
        mean = self.moving_mean
        variance = self.moving_variance
        if training and self.trainable:
            mean, variance = ops.moments(maps, (0, 1, 2))
            for average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                average.assign(average * self.momentum + value * (1 - self.momentum))
        return ops.batch_normalization(
            ops.max_pool(maps, 2, 2), mean, variance, -1, self.beta, self.gamma, self.epsilon
        )

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], shape[1] // 2, shape[2] // 2, shape[3]
