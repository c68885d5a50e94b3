import keras
import numpy as np
import pytest

from featboost.backbones.layers import NormalisedPool


@pytest.mark.parametrize("training", [True, False])
def test_normalised_pool_is_batch_normalisation_then_a_max_pool(training):
    random_state = np.random.RandomState(0)
    maps = random_state.normal(3, 2, (4, 7, 10, 5)).astype(np.float32)
    fused_layer = NormalisedPool(momentum=0.9)
    norm = keras.layers.BatchNormalization(momentum=0.9)
    weights = list(random_state.uniform(0.5, 2, (4, 5)))
    for layer in (fused_layer, norm):
        layer.build(maps.shape)
        layer.set_weights(weights)

    expected = keras.layers.MaxPool2D(2)(norm(maps, training=training))
    actual = fused_layer(maps, training=training)

    assert actual.shape == fused_layer.compute_output_shape(maps.shape) == (4, 3, 5, 5)
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (actual, expected)), atol=1e-5)
    np.testing.assert_allclose(fused_layer.get_weights(), norm.get_weights(), atol=1e-5)
