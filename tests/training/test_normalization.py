"""Bases whose batch normalization statistics do not match the training images."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import featboost
from featboost.backbones.applications import APPLICATIONS
from featboost.config import PixelOptions
from featboost.images import read_pixels

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_report")]

SIZE = 32


def build_colour_network(input_shape, **_):
    """Return a network that normalizes the raw colours with very different statistics."""
    import keras

    norm = keras.layers.BatchNormalization(momentum=0.999)
    model = keras.Sequential([keras.Input(input_shape), norm, keras.layers.ReLU()])
    norm.moving_mean.assign(np.full(3, 1e4))
    norm.moving_variance.assign(np.full(3, 1e-3))
    return model


def test_fit_statistics_pools_all_batches():
    from featboost.training.normalization import fit_statistics, list_batch_norm_layers

    random = np.random.default_rng(0)
    batches = [random.normal(centre, 2, (4, 8, 8, 3)).astype("f4") for centre in (-5, 0, 20)]
    base = build_colour_network((8, 8, 3))
    base.trainable = False
    fit_statistics(base, batches)
    (norm,) = list_batch_norm_layers(base)
    scale, shift, mean, variance = norm.get_weights()
    values = np.reshape(batches, (-1, 3))
    assert mean == pytest.approx(values.mean(axis=0), rel=1e-4)
    assert variance == pytest.approx(values.var(axis=0), rel=1e-4)
    assert (scale == 1).all() and not shift.any()
    assert (norm.momentum, norm.trainable) == (0.999, False)


@pytest.mark.parametrize(
    ("mean", "variance", "is_retained"),
    [(1, 9, True), (1e4, 4, False), (0, 1e-6, False), (0, -1, False)],
    ids=["domain-shift", "vanishing", "exploding", "negative"],
)
def test_repair_statistics_replaces_only_degenerate_values(mean, variance, is_retained):
    from featboost.training.normalization import repair_statistics

    images = np.random.default_rng(0).normal(0, 2, (16, 8, 8, 3)).astype("f4")
    base = build_colour_network((8, 8, 3))
    base.set_weights([np.full(3, value) for value in (1, 0, mean, variance)])
    repair_statistics(base, [images])
    expected = np.full(3, variance) if is_retained else images.var(axis=(0, 1, 2))
    assert base.get_weights()[3] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("freeze", [True, False])
def test_train_reestimates_pretrained_statistics(tiles, monkeypatch, freeze):
    name = "mobilenet-v3-small"
    monkeypatch.setattr("keras.applications.MobileNetV3Small", build_colour_network)
    monkeypatch.setitem(APPLICATIONS, name, replace(APPLICATIONS[name], stage_layer_names=()))
    options = {"size": SIZE, "epochs": 1, "batch_size": 8, "augment": False, "no_pictures": True}
    featboost.train(tiles, output="run", backbone=name, freeze=freeze, **options)

    images = [read_pixels(file, SIZE, PixelOptions())[0] for file in tiles.glob("*/*")]
    colours = np.reshape(images, (-1, 3))
    with np.load("run/weights.npz") as weights:
        scale, _, mean, variance = (weights[f"arr_{number}"] for number in range(4))
    # The statistics come from the training images, which are most of `images`.
    assert mean == pytest.approx(colours.mean(axis=0), rel=0.05)
    assert variance == pytest.approx(colours.var(axis=0), rel=0.2)
    assert (scale == 1).all() == freeze


@pytest.mark.parametrize("training", [False, True])
def test_converted_batch_norm_matches_torch_on_low_variance_channel(training):
    pytest.importorskip("timm")
    import keras
    import torch

    copy_weights = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/keras_weights.py"))[
        "copy_weights"
    ]
    torch_model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.BatchNorm2d(1))
    torch.nn.init.constant_(torch_model[0].weight, 1e-3)
    torch_model[1].running_var.fill_(1e-6)
    layers = [keras.layers.Conv2D(1, 1, use_bias=False), keras.layers.BatchNormalization()]
    keras_model = keras.Sequential([keras.Input((4, 4, 1)), *layers])
    copy_weights(layers, list(torch_model), is_rotated=False)
    assert layers[1].get_weights()[3] > 0

    values = np.random.default_rng(0).normal(size=(8, 4, 4, 1)).astype("f4")
    expected = (
        torch_model.train(training)(torch.from_numpy(values).permute(0, 3, 1, 2)).detach().numpy()
    )
    actual = keras.ops.convert_to_numpy(keras_model(values, training=training))
    assert actual.ravel() == pytest.approx(expected.ravel(), abs=1e-5)
