"""Quantized and concatenated graphs, from small networks with random weights."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from featboost import FeatboostError
from featboost.backbones import find_backbone, make_probe_images
from featboost.config import ExtractorOptions
from featboost.engines import Network, OpenVinoEngine
from featboost.engines.cache import export_network
from featboost.engines.concatenation import concatenate_graphs
from featboost.engines.quantization import quantize_graph
from featboost.engines.spatial_features import SpatialFeatures
from featboost.store.card import compute_relative_error

pytestmark = pytest.mark.slow

pytest.importorskip("timm")


def resolve_network(backbone):
    return Network.from_options(ExtractorOptions(backbone=backbone, weights="random"))


@pytest.fixture(scope="module")
def graphs():
    """A convolutional network and a transformer, both of 160 px."""
    return [export_network(resolve_network(f"timm:{name}")) for name in ("test_resnet", "test_vit")]


def test_dinov2_linear_layers_run_in_int8_close_to_f32(graphs):
    graph = replace(graphs[1], card=structs.replace(graphs[1].card, named="hf:tiny-dinov2"))
    quantized_graph = quantize_graph(graph)
    images = 255 - make_probe_images(graph.card.size)[:2]
    engine = OpenVinoEngine(quantized_graph, None, 1)
    error = compute_relative_error(engine(images), OpenVinoEngine(graph, "f32", 1)(images))
    assert engine.precision == "int8"
    assert 1e-4 < error < 0.05
    assert b'type="MatMul"' not in quantized_graph.xml
    assert len(quantized_graph.weights) < 0.5 * len(graph.weights)


def test_concatenated_graph_returns_each_members_features(graphs):
    graph = concatenate_graphs(resolve_network("timm:test_resnet+timm:test_vit"), graphs)
    images = 255 - make_probe_images(graph.card.size)[:2]
    engine = OpenVinoEngine(graph, "f32", 1)
    expected = np.hstack([OpenVinoEngine(member, "f32", 1)(images) for member in graphs])
    assert compute_relative_error(engine(images), expected) < 1e-5
    assert graph.card.n_features == expected.shape[1]
    assert SpatialFeatures.from_engine(engine) is not None


def test_concatenation_requires_hub_backbones_of_one_size(graphs):
    larger_graph = replace(graphs[1], card=structs.replace(graphs[1].card, size=224))
    with pytest.raises(FeatboostError, match=r"test_resnet takes 160 px.*test_vit takes 224 px"):
        concatenate_graphs(resolve_network("timm:a+timm:b"), [graphs[0], larger_graph])
    with pytest.raises(FeatboostError, match="only timm: and hf: backbones"):
        find_backbone("proposed+hf:facebook/dinov2-small")


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, ["cut", "multiscale"]),
        ("multiscale", ["cut", "multiscale"]),
        ("last", ["last", "last"]),
    ],
)
def test_members_keep_their_default_pooling(pooling, expected):
    options = ExtractorOptions(backbone="timm:resnet50+hf:facebook/dinov2-small", pooling=pooling)
    assert [member.pooling for member in Network.from_options(options).members] == expected
