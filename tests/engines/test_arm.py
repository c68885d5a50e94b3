"""The code path for ARM CPUs, which is valid on any CPU."""

import numpy as np
import pytest
from msgspec import structs

from featboost.backbones import make_probe_images
from featboost.config import ExtractorOptions
from featboost.engines import Graph, OpenVinoEngine, cpu, find_graph, open_model_engine
from featboost.engines.graph import serialize_model
from featboost.engines.int8 import widen_3x3_kernels
from featboost.errors import FeatboostWarning
from featboost.store.card import compute_relative_error


@pytest.fixture
def arm_cpu(monkeypatch):
    monkeypatch.setattr(cpu, "is_arm", lambda: True)
    monkeypatch.setattr(cpu, "has_cpu_support", lambda precision: precision != "bf16")


def count_winograd_convolutions(model):
    return sum(
        node.get_strides() == [1, 1] and list(node.input_value(1).shape)[2:] == [3, 3]
        for node in model.get_ordered_ops()
        if node.get_type_name() == "Convolution"
    )


def test_widen_3x3_kernels_leaves_no_winograd_convolution():
    model = find_graph(ExtractorOptions()).load_model()
    assert count_winograd_convolutions(model) > 0
    widen_3x3_kernels(model)
    assert count_winograd_convolutions(model) == 0


@pytest.mark.parametrize(("requested", "expected"), [(None, "int8"), ("f16", "f16")])
def test_integer_network_is_exact_on_arm(arm_cpu, requested, expected):
    graph = find_graph(ExtractorOptions())
    engine = OpenVinoEngine(graph, requested, 1)
    assert compute_relative_error(engine(make_probe_images(graph.card.size)), graph.probes) < 1e-4
    assert engine.precision == expected


def test_model_made_in_f16_runs_in_f32_on_arm(arm_cpu):
    assert open_model_engine(find_graph(ExtractorOptions()), "f16", 1, "cpu").precision == "f32"


def test_f16_features_are_computed_in_f32_on_a_cpu_without_f16(monkeypatch):
    import openvino
    from openvino import opset13 as ops

    monkeypatch.setattr(cpu, "has_cpu_support", lambda precision: False)
    graph = find_graph(ExtractorOptions())
    images = make_probe_images(graph.card.size)
    pixels = ops.parameter([1, *images.shape[1:]], np.uint8)
    means = ops.reduce_mean(ops.convert(pixels, "f32"), np.array([1, 2]))
    expected = images.mean(axis=(1, 2)).astype(np.float32)
    card = structs.replace(graph.card, n_features=3)
    mean_graph = Graph(card, expected, *serialize_model(openvino.Model([means], [pixels])))
    engine = OpenVinoEngine(mean_graph, "f16", 1)
    with pytest.warns(FeatboostWarning, match="computes the same features in f32"):
        np.testing.assert_allclose(engine(images), expected, rtol=1e-4)
    assert engine.precision == "f16"
