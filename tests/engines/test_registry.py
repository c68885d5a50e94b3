"""Every registered backbone, in every engine, against its own framework."""

import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from featboost.backbones import backbones
from featboost.backbones.applications import APPLICATIONS
from featboost.config import ExtractorOptions
from featboost.engines import Graph, Network, OpenVinoEngine, open_engine
from featboost.engines.gpu import GpuEngine
from featboost.engines.keras_model import KerasModel
from featboost.engines.torch_model import TorchModel
from featboost.images import read_pixels
from featboost.store.card import compute_relative_error

SMALL_SIZE = 112
# These repeat the blocks of vgg16 and efficientnet-b5, so converting them would test nothing new.
DEEPER_VARIANTS = ("vgg19", "efficientnet-b7")


@pytest.fixture
def load_images(tiles):
    """Load two images at a given size: real tissue and CT if they are available."""
    paths = sorted(tiles.rglob("*.jpg"))[::45]
    if directory := os.environ.get("FEATBOOST_TEST_DATA"):
        paths = [
            f"{directory}/lc25000-lung-224/lung_aca/lungaca1.jpeg",
            f"{directory}/chest-ct-224/test/normal/6.png",
        ]
    return lambda size: np.stack([read_pixels(str(path), size)[0] for path in paths])


def open_keras_engine(backbone, precision):
    network = Network.from_options(ExtractorOptions(backbone=backbone))
    return GpuEngine([KerasModel.build(network, gpu=False)], network, precision, 1)


def resolve_small_network(name):
    """Return the network with weights that need no download, and a small input if it allows one."""
    weights = None if name.startswith("proposed") else "random"
    network = Network.from_options(ExtractorOptions(backbone=name, weights=weights))
    if name not in APPLICATIONS:
        return network
    build = replace(APPLICATIONS[name], size=SMALL_SIZE).build
    return replace(network, backbone=replace(network.backbone, build=build))


def compute_keras_features(keras_model, images):
    features = np.asarray(keras_model.model(images))
    assert np.abs(features).mean() > 0.01
    assert compute_relative_error(features[0], features[1]) > 0.02
    return features


@pytest.mark.slow
@pytest.mark.parametrize("name", DEEPER_VARIANTS)
def test_deeper_variant_gives_distinct_features(name, load_images):
    keras_model = KerasModel.build(resolve_small_network(name), gpu=False)
    assert len(compute_keras_features(keras_model, load_images(SMALL_SIZE))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in backbones if name not in DEEPER_VARIANTS])
def test_graph_matches_keras_at_any_batch_size(name, load_images):
    network = resolve_small_network(name)
    keras_model = KerasModel.build(network, gpu=False)
    graph = Graph.export(network, keras_model)
    images = load_images(keras_model.size)
    expected = compute_keras_features(keras_model, images)

    engine = OpenVinoEngine(graph, None, 1)
    features = engine(images)
    assert compute_relative_error(features, expected) < 0.002
    np.testing.assert_array_equal(engine(images[1:]), features[1:])

    if find_spec("torch"):
        from featboost.engines.torch_graph import GraphModule

        forward = TorchModel(GraphModule(graph)).make_forward("f32")
        assert compute_relative_error(forward(images), expected) < 0.002


@pytest.mark.parametrize("name", ["proposed", "proposed-paper"])
def test_keras_engine_matches_openvino(name, load_images):
    keras_engine = open_keras_engine(name, "f32")
    openvino_engine = open_engine(ExtractorOptions(backbone=name, device="cpu"), 1)
    images = np.tile(load_images(keras_engine.card.size), (3, 1, 1, 1))
    assert compute_relative_error(keras_engine(images), openvino_engine(images)) < 0.002
    assert keras_engine.card.weights_id == openvino_engine.card.weights_id


def test_keras_half_precision_is_close_to_f32_but_not_equal(load_images):
    images = load_images(256)
    half, full = (open_keras_engine("proposed-paper", precision) for precision in ("bf16", "f32"))
    assert 1e-4 < compute_relative_error(half(images), full(images)) < 0.05
