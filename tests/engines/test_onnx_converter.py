"""Operations that convert to ONNX and to torch, against OpenVINO's own results."""

import numpy as np
import onnxruntime
import openvino
import pytest
from msgspec import structs
from onnx import helper
from openvino import opset13 as ops

from featboost.config import ExtractorOptions
from featboost.engines import Graph, find_graph
from featboost.engines.graph import serialize_model
from featboost.engines.onnx_converter import OnnxGraphBuilder, convert_to_onnx

SIZE = 4
IMAGE = np.random.RandomState(0).randint(0, 256, (1, SIZE, SIZE, 3), np.uint8)
LOWER_TRIANGLE = np.tril(np.ones((SIZE, SIZE), bool))


def attend(values, mask):
    return ops.scaled_dot_product_attention(
        values, ops.tanh(values), ops.sqrt(values), ops.constant(mask)
    )


OPERATIONS = {
    "boolean mask": lambda values: attend(values, LOWER_TRIANGLE),
    "float mask": lambda values: attend(values, LOWER_TRIANGLE.astype(np.float32)),
    "flip": lambda values: ops.reverse_sequence(values, np.array([3]), 0, 3),
    "split": lambda values: ops.variadic_split(values, np.array(3), np.array([1, 2])).output(1),
    "backward slice": lambda values: ops.slice(values, [-1], [0], [-2], [1]),
}


@pytest.fixture(params=OPERATIONS)
def graph(request):
    """A graph of one operation, whose `probes` are OpenVINO's output for IMAGE."""
    pixels = ops.parameter(list(IMAGE.shape), np.uint8)
    output = OPERATIONS[request.param](ops.divide(ops.convert(pixels, "f32"), np.float32(100)))
    model = openvino.Model([ops.reshape(output, np.array([1, -1]), False)], [pixels])
    compiled_model = openvino.Core().compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    expected = compiled_model(IMAGE)[0]
    card = structs.replace(find_graph(ExtractorOptions()).card, size=SIZE, n_features=expected.size)
    return Graph(card, expected, *serialize_model(model))


def test_onnx_graph_matches_openvino(graph):
    builder = OnnxGraphBuilder()
    onnx_graph = convert_to_onnx(graph, builder)
    onnx_graph.initializer.extend(builder.constants)
    model = helper.make_model(onnx_graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (actual,) = session.run(None, {onnx_graph.input[0].name: IMAGE[0]})
    np.testing.assert_allclose(actual, graph.probes[0], atol=1e-5)


def test_torch_module_matches_openvino(graph):
    torch = pytest.importorskip("torch")
    from featboost.engines.torch_graph import GraphModule

    np.testing.assert_allclose(GraphModule(graph)(torch.from_numpy(IMAGE)), graph.probes, atol=1e-5)
