"""int8 for transformers, with one activation scale per token that is computed at run time.

A few tokens and channels of a transformer have activations far above the rest. The one calibrated
range per layer that suits a convolutional network would round all the others to zero.
"""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from featboost.backbones.initializers import WEIGHT_LIMIT
from featboost.engines.constant_folding import fold_constants
from featboost.images import Pixels

if TYPE_CHECKING:
    from openvino import Model, Node, Output

_ZERO_POINT = 128
_MAX_LEVEL = 127
_EPSILON = np.float32(1e-8)


def quantize_linear_layers(model: Model, calibration_images: Pixels) -> None:
    """Rewrite each linear layer of `model` to multiply 8-bit activations by 7-bit weights."""
    fold_constants(model)
    # The query, key and value layers share their input, and become one layer.
    layers_by_input: dict[Output, list[Node]] = defaultdict(list)
    for node in model.get_ordered_ops():
        if _is_linear_layer(node):
            layers_by_input[node.input_value(0)].append(node)
    moments = _measure_channel_moments(model, list(layers_by_input), calibration_images)
    for layers, (mean, mean_square) in zip(layers_by_input.values(), moments, strict=True):
        _quantize_layers(layers, mean, np.sqrt(np.maximum(mean_square - mean**2, 0)))
    model.validate_nodes_and_infer_types()


def _is_linear_layer(node: Node) -> bool:
    """Return whether `node` multiplies 1 × tokens × channels by a constant matrix."""
    if node.get_type_name() != "MatMul" or node.get_attributes()["transpose_a"]:
        return False
    tokens, weights = node.input_values()
    is_constant = weights.get_node().get_type_name() == "Constant"
    return is_constant and len(weights.shape) == 2 and list(tokens.shape)[:-2] == [1]


def _measure_channel_moments(
    model: Model, outputs: list[Output], images: Pixels
) -> list[NDArray[np.float32]]:
    """Return the mean and the mean square of each channel of each output, as 2 × channels."""
    import openvino
    from openvino import opset13 as ops

    moments = [
        ops.reduce_mean(ops.concat([output, ops.multiply(output, output)], 0), np.array([1]))
        for output in outputs
    ]
    compiled_model = openvino.Core().compile_model(
        openvino.Model(moments, model.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    results = [compiled_model(image[None]).to_tuple() for image in images]
    return [np.mean(values, axis=0) for values in zip(*results, strict=True)]


def _quantize_layers(
    layers: list[Node], mean: NDArray[np.float32], std: NDArray[np.float32]
) -> None:
    """Replace `layers`, whose common input has the channel statistics `mean` and `std`."""
    from openvino import opset13 as ops

    matrices = [_get_weight_matrix(layer) for layer in layers]
    weights = np.vstack(matrices)
    # As in SmoothQuant, activations and weights each take half of the imbalance between channels.
    weight_rms = np.sqrt(np.mean(weights**2, axis=0))
    channel_scales = np.sqrt((std + 1e-3 * std.mean() + _EPSILON) / (weight_rms + _EPSILON))
    tokens = ops.multiply(ops.subtract(layers[0].input_value(0), mean), 1 / channel_scales)
    token_maxima = ops.reduce_max(ops.abs(tokens), np.array([-1]), keep_dims=True)
    token_scales = ops.add(token_maxima, _EPSILON)
    products = _multiply_in_int8(ops.divide(tokens, token_scales), weights * channel_scales)
    outputs = ops.add(ops.multiply(products, token_scales), weights @ mean).outputs()
    if len(layers) > 1:
        widths = np.array([len(matrix) for matrix in matrices])
        outputs = ops.variadic_split(outputs[0], np.array(2), widths).outputs()
    for layer, output in zip(layers, outputs, strict=True):
        layer.output(0).replace(output)


def _get_weight_matrix(layer: Node) -> NDArray[np.float32]:
    """Return the weights as outputs × inputs."""
    weights = np.array(layer.input_value(1).get_node().data)
    return weights if layer.get_attributes()["transpose_b"] else weights.T


def _multiply_in_int8(tokens: Node, weights: NDArray[np.float32]) -> Node:
    """Return `tokens`, which lie between -1 and 1, times the transpose of `weights`.

    It is a 1×1 convolution: without VNNI, OpenVINO's int8 MatMul is no faster than its f32 one.
    """
    from openvino import opset13 as ops

    row_scales = (np.abs(weights).max(axis=1, keepdims=True) + _EPSILON) / WEIGHT_LIMIT
    weight_levels = np.ascontiguousarray(np.round(weights / row_scales), np.int8)
    output_scales = row_scales / np.float32(_MAX_LEVEL)
    kernel = ops.multiply(
        ops.convert(ops.constant(weight_levels[..., None, None]), "f32"),
        output_scales[..., None, None],
    )
    _, token_count, _ = tokens.shape
    maps = ops.reshape(tokens, np.array([1, 1, token_count, -1]), special_zero=False)
    maps = ops.transpose(maps, np.array([0, 3, 1, 2]))
    bounds = np.array([-_ZERO_POINT / _MAX_LEVEL, 1, 0, 255], np.float32)
    levels = ops.fake_quantize(maps, *bounds, levels=256)
    products = ops.convolution(levels, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    offsets = -_ZERO_POINT * weight_levels.sum(axis=1, keepdims=True) * output_scales
    products = ops.add(products, offsets.astype(np.float32).reshape(1, -1, 1, 1))
    products = ops.transpose(products, np.array([0, 2, 3, 1]))
    return ops.reshape(products, np.array([1, token_count, -1]), special_zero=False)
