"""Re-estimation of a base's batch normalization statistics. Importing this imports Keras."""

from collections.abc import Sequence

import keras
import numpy as np

from featboost.engines import Pixels

# With Keras's 0.99 or 0.999, the moving statistics lag the weights by hundreds of steps.
MOMENTUM = 0.9
_MAX_STD_RATIO = 10


def list_batch_norm_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    layers = model._flatten_layers()
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


def fit_statistics(base: keras.Model, batches: Sequence[Pixels]) -> None:
    """Set each batch normalization layer, frozen or not, to the mean and variance of its input.

    All `batches` must have the same size. No other weight changes.
    """
    layers = list_batch_norm_layers(base)
    if not layers:
        return
    original_settings = [(layer.momentum, layer.trainable) for layer in layers]
    model = _TrainingModeModel(base)
    for layer in layers:
        layer.momentum = 0.0
        layer.trainable = True
    batch_moments = []
    for batch in batches:
        model.predict_on_batch(batch)
        batch_moments.append(
            [[layer.moving_mean.numpy(), layer.moving_variance.numpy()] for layer in layers]
        )
    layer_moments = zip(*batch_moments, strict=True)
    for layer, settings, moments in zip(layers, original_settings, layer_moments, strict=True):
        means, variances = np.swapaxes(moments, 0, 1)
        layer.moving_mean.assign(means.mean(axis=0))
        layer.moving_variance.assign(variances.mean(axis=0) + means.var(axis=0))
        layer.momentum, layer.trainable = settings


def repair_statistics(base: keras.Model, batches: Sequence[Pixels]) -> None:
    """Re-estimate a frozen base's statistics only if its output vanishes or explodes with its own.

    Frozen kernels give better features with the statistics that they were trained with.
    """
    original_weights = base.get_weights()
    original_std = _compute_output_std(base, batches[0])
    fit_statistics(base, batches)
    fitted_std = _compute_output_std(base, batches[0])
    if fitted_std / _MAX_STD_RATIO <= original_std <= fitted_std * _MAX_STD_RATIO:
        base.set_weights(original_weights)


def _compute_output_std(base: keras.Model, batch: Pixels) -> float:
    """Return the mean over channels of the last feature map's standard deviation."""
    with np.errstate(all="ignore"):
        return float(base.predict_on_batch(batch).std(axis=(0, 1, 2)).mean())


class _TrainingModeModel(keras.Model):
    """`predict_on_batch` compiles this; an eager call would keep every activation in memory."""

    def __init__(self, base: keras.Model) -> None:
        super().__init__(name="training_mode")
        self.base = base
        self.built = True

    def call(self, pixels: keras.KerasTensor) -> keras.KerasTensor:
        return self.base(pixels, training=True)
