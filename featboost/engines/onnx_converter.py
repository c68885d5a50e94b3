"""Converting a graph to ONNX operators. OpenVINO reads ONNX, but does not write it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from featboost.engines.constant_folding import fold_constants
from featboost.engines.graph import Graph
from featboost.errors import FeatboostError, Option

if TYPE_CHECKING:
    from openvino import Node

# The name of a computed value, or a constant.
type Operand = str | NDArray[np.generic] | np.generic
# Called with a builder, an OpenVINO node and its operands. Returns the name of each output.
type Converter = Callable[..., str | list[str]]

_UNBOUNDED_INDEX = 2**62
_MAX_RANK = 8
_MASK_PENALTY = np.float32(1e9)


class UnsupportedOperationError(FeatboostError):
    """The graph has an OpenVINO operation of type `op_type`, for which there is no converter."""

    op_type: str


class NodeBuilder(Protocol):
    """The receiver of the ONNX operators that a graph is converted to."""

    def add_node(self, op_type: str, *inputs: Operand, **attributes: object) -> str:
        """Append an ONNX operator, and return the name of its output."""


@dataclass
class OnnxGraphBuilder:
    """Collects ONNX nodes and constants under unique names."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    names: Iterator[str] = field(default_factory=lambda: (f"v{index}" for index in count()))

    def add_constant(self, value: Operand) -> str:
        """Return the name of `value`, adding it as an initializer if it is an array."""
        if isinstance(value, str):
            return value
        name = next(self.names)
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_node(self, op_type: str, *inputs: Operand, **attributes: object) -> str:
        """Append an ONNX operator, and return the name of its output."""
        output_name = next(self.names)
        input_names = [self.add_constant(value) for value in inputs]
        node = helper.make_node(op_type, input_names, [output_name])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self.nodes.append(node)
        return output_name


def convert_to_onnx(graph: Graph, outer_builder: OnnxGraphBuilder) -> onnx.GraphProto:
    """Return a subgraph from one H × W × 3 image to its features.

    Its constants are added to `outer_builder`, so that several uses share them.
    """
    builder = OnnxGraphBuilder(constants=outer_builder.constants, names=outer_builder.names)
    image_name = next(builder.names)
    batch_name = builder.add_node("Unsqueeze", image_name, np.array([0]))
    features_name = convert_nodes(graph, builder, batch_name, CONVERTERS)
    size = graph.card.size
    return helper.make_graph(
        builder.nodes,
        "network",
        [helper.make_tensor_value_info(image_name, TensorProto.UINT8, [size, size, 3])],
        [helper.make_tensor_value_info(features_name, TensorProto.FLOAT, [graph.card.n_features])],
    )


def convert_nodes(
    graph: Graph, builder: NodeBuilder, input_name: str, converters: Mapping[str, Converter]
) -> str:
    """Add `graph` to `builder`, from a 1 × H × W × 3 input. Return the feature vector's name."""
    model = graph.load_model()
    fold_constants(model)
    values: dict[object, Operand] = {model.get_parameters()[0].output(0): input_name}
    for node in model.get_ordered_ops():
        op_type = node.get_type_name()
        inputs = [values[port] for port in node.input_values()]
        if op_type == "Constant":
            values[node.output(0)] = np.array(node.data)
        elif op_type in _EQUIVALENT_OPS:
            values[node.output(0)] = builder.add_node(_EQUIVALENT_OPS[op_type], *inputs)
        elif op_type in converters:
            names = converters[op_type](builder, node, *inputs)
            # MaxPool has a second output, the indices, which no network uses.
            values |= zip(
                node.outputs(), [names] if isinstance(names, str) else names, strict=False
            )
        elif op_type not in ("Parameter", "Result"):
            error = UnsupportedOperationError(
                f"The network {graph.card.backbone} cannot be exported: it uses the operation "
                f"{op_type}.\nFit the model again with another {Option('backbone')}."
            )
            error.op_type = op_type
            raise error
    features = values[model.get_results()[0].input_value(0)]
    return builder.add_node("Reshape", features, np.array([-1]))


def _get_output_shape(node: Node) -> NDArray[np.int64]:
    return np.array(list(node.output(0).shape), np.int64)


def _to_int_list(values: Operand) -> list[int]:
    return np.ravel(values).astype(int).tolist()


def _get_window_attributes(node: Node) -> dict[str, list[int]]:
    """Return the strides, and the explicit padding that OpenVINO has inferred."""
    attributes = node.get_attributes()
    pads = attributes["pads_begin"] + attributes["pads_end"]
    return {"strides": attributes["strides"], "pads": pads}


def _swap_last_axes(builder: NodeBuilder, values: Operand, rank: int) -> str:
    return builder.add_node("Transpose", values, perm=[*range(rank - 2), rank - 1, rank - 2])


def _convert_convolution(builder: NodeBuilder, node: Node, maps: Operand, kernel: Operand) -> str:
    *group_axis, _, channel_count, height, width = node.input_value(1).shape
    if group_axis:
        kernel = builder.add_node("Reshape", kernel, np.array([-1, channel_count, height, width]))
    return builder.add_node(
        "Conv",
        maps,
        kernel,
        group=group_axis[0] if group_axis else 1,
        dilations=node.get_attributes()["dilations"],
        **_get_window_attributes(node),
    )


def _convert_pool(builder: NodeBuilder, node: Node, maps: Operand) -> str:
    attributes = node.get_attributes()
    window = {
        **_get_window_attributes(node),
        "kernel_shape": attributes["kernel"],
        "ceil_mode": int(attributes["rounding_type"] != "floor"),
    }
    if node.get_type_name() == "MaxPool":
        return builder.add_node("MaxPool", maps, **window)
    count_include_pad = int(not attributes["exclude-pad"])
    return builder.add_node("AveragePool", maps, count_include_pad=count_include_pad, **window)


def _convert_reduce(builder: NodeBuilder, node: Node, values: Operand, axes: Operand) -> str:
    op_type = node.get_type_name()
    keepdims = int(node.get_attributes()["keep_dims"])
    if op_type == "ReduceSum":
        return builder.add_node(op_type, values, np.array(_to_int_list(axes)), keepdims=keepdims)
    return builder.add_node(op_type, values, axes=_to_int_list(axes), keepdims=keepdims)


def _convert_matmul(builder: NodeBuilder, node: Node, *operands: Operand) -> str:
    inputs = list(operands)
    for index, attribute in enumerate(("transpose_a", "transpose_b")):
        rank = len(node.input_value(index).shape)
        if node.get_attributes()[attribute] and rank > 1:
            inputs[index] = _swap_last_axes(builder, inputs[index], rank)
    return builder.add_node("MatMul", *inputs)


def _convert_strided_slice(
    builder: NodeBuilder,
    node: Node,
    values: Operand,
    begin: Operand,
    end: Operand,
    strides: Operand | None = None,
) -> str:
    masks = {
        name: np.pad(node.get_attributes()[f"{name}_mask"], (0, _MAX_RANK))
        for name in ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
    }
    starts = _to_int_list(begin)
    steps = [1] * len(starts) if strides is None else _to_int_list(strides)
    rank = len(node.input_value(0).shape)
    ranges = []
    axis = 0
    for index, (start, stop, step) in enumerate(zip(starts, _to_int_list(end), steps, strict=True)):
        if masks["ellipsis"][index]:
            later_axis_count = len(starts) - index - 1 - int(masks["new_axis"][index + 1 :].sum())
            axis = rank - later_axis_count
            continue
        if masks["new_axis"][index]:
            continue
        if masks["shrink_axis"][index]:
            ranges.append((start, start + 1 or _UNBOUNDED_INDEX, axis, 1))
        else:
            if masks["begin"][index]:
                start = 0 if step > 0 else -1
            if masks["end"][index]:
                stop = _UNBOUNDED_INDEX if step > 0 else -_UNBOUNDED_INDEX
            ranges.append((start, stop, axis, step))
        axis += 1
    if ranges:
        values = builder.add_node("Slice", values, *np.array(ranges).T)
    return builder.add_node("Reshape", values, _get_output_shape(node))


def _convert_slice(builder: NodeBuilder, node: Node, values: Operand, *bounds: Operand) -> str:
    starts, stops, steps, *explicit_axes = map(_to_int_list, bounds)
    axes = explicit_axes[0] if explicit_axes else list(range(len(starts)))
    return builder.add_node("Slice", values, *np.array([starts, stops, axes, steps]))


def _convert_reverse(builder: NodeBuilder, node: Node, values: Operand, _lengths: Operand) -> str:
    # TensorFlow's flip converts to a ReverseSequence whose lengths span the axis.
    axis = node.get_attributes()["seq_axis"]
    return builder.add_node("Slice", values, *np.array([[-1], [-_UNBOUNDED_INDEX], [axis], [-1]]))


def _convert_split(
    builder: NodeBuilder, node: Node, values: Operand, axis: Operand, *_: Operand
) -> list[str]:
    (axis_index,) = _to_int_list(axis)
    offsets = np.cumsum([0, *(list(port.shape)[axis_index] for port in node.outputs())])
    return [
        builder.add_node("Slice", values, *np.array([[start], [stop], [axis_index], [1]]))
        for start, stop in pairwise(offsets)
    ]


def _convert_fake_quantize(
    builder: NodeBuilder, node: Node, values: Operand, *bounds: NDArray[np.float32]
) -> str:
    input_low, input_high, output_low, output_high = bounds
    step_count = np.float32(node.get_attributes()["levels"] - 1)
    clipped = builder.add_node("Min", builder.add_node("Max", values, input_low), input_high)
    shifted = builder.add_node("Sub", clipped, input_low)
    scaled = builder.add_node("Mul", shifted, step_count / (input_high - input_low))
    levels = builder.add_node("Round", scaled)
    rescaled = builder.add_node("Mul", levels, (output_high - output_low) / step_count)
    return builder.add_node("Add", rescaled, output_low)


def _convert_mvn(builder: NodeBuilder, node: Node, values: Operand, axes: Operand) -> str:
    mean = builder.add_node("ReduceMean", values, axes=_to_int_list(axes))
    centered = builder.add_node("Sub", values, mean)
    squares = builder.add_node("Mul", centered, centered)
    variance = builder.add_node("ReduceMean", squares, axes=_to_int_list(axes))
    epsilon = np.float32(node.get_attributes()["eps"])
    std = builder.add_node("Sqrt", builder.add_node("Add", variance, epsilon))
    return builder.add_node("Div", centered, std)


def _convert_gelu(builder: NodeBuilder, node: Node, values: Operand) -> str:
    erf = builder.add_node("Erf", builder.add_node("Mul", values, np.float32(0.5**0.5)))
    halves = builder.add_node("Mul", values, np.float32(0.5))
    return builder.add_node("Mul", halves, builder.add_node("Add", erf, np.float32(1)))


def _convert_attention(
    builder: NodeBuilder,
    node: Node,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    scale: Operand | None = None,
) -> str:
    shape = list(node.input_value(0).shape)
    if scale is None:
        scale = np.float32(shape[-1] ** -0.5)
    scaled_query = builder.add_node("Mul", query, scale)
    scores = builder.add_node("MatMul", scaled_query, _swap_last_axes(builder, key, len(shape)))
    if mask is not None:
        if node.input_value(3).element_type.to_dtype() == np.bool_:
            # A boolean mask is true where a token may attend; a float mask is added to the scores.
            offsets = builder.add_node(
                "Sub", builder.add_node("Cast", mask, to=TensorProto.FLOAT), np.float32(1)
            )
            mask = builder.add_node("Mul", offsets, _MASK_PENALTY)
        scores = builder.add_node("Add", scores, mask)
    return builder.add_node("MatMul", builder.add_node("Softmax", scores, axis=-1), value)


def _convert_reshape(builder: NodeBuilder, node: Node, values: Operand, *_: Operand) -> str:
    # Every shape is static, so the output's shape replaces the operands that compute it.
    return builder.add_node("Reshape", values, _get_output_shape(node))


def _convert_broadcast(builder: NodeBuilder, node: Node, values: Operand, *_: Operand) -> str:
    return builder.add_node("Expand", values, _get_output_shape(node))


def _convert_cast(builder: NodeBuilder, node: Node, values: Operand) -> str:
    dtype = node.output(0).element_type.to_dtype()
    return builder.add_node("Cast", values, to=helper.np_dtype_to_tensor_dtype(dtype))


def _convert_transpose(builder: NodeBuilder, node: Node, values: Operand, order: Operand) -> str:
    return builder.add_node("Transpose", values, perm=_to_int_list(order))


def _convert_axis_op(builder: NodeBuilder, node: Node, *inputs: Operand) -> str:
    return builder.add_node(node.get_type_name(), *inputs, axis=node.get_attributes()["axis"])


def _convert_gather(
    builder: NodeBuilder, node: Node, values: Operand, indices: Operand, axis: Operand
) -> str:
    return builder.add_node("Gather", values, indices, axis=_to_int_list(axis)[0])


def _convert_clamp(builder: NodeBuilder, node: Node, values: Operand) -> str:
    attributes = node.get_attributes()
    bounds = np.float32(attributes["min"]), np.float32(attributes["max"])
    return builder.add_node("Clip", values, *bounds)


def _convert_pad(
    builder: NodeBuilder,
    node: Node,
    values: Operand,
    before: Operand,
    after: Operand,
    *fill_value: Operand,
) -> str:
    pads = np.array(_to_int_list(before) + _to_int_list(after))
    return builder.add_node("Pad", values, pads, *fill_value)


def _convert_hard_sigmoid(builder: NodeBuilder, node: Node, values: Operand) -> str:
    return builder.add_node("HardSigmoid", values, alpha=1 / 6)


def _convert_swish(builder: NodeBuilder, node: Node, values: Operand, *beta: Operand) -> str:
    logits = builder.add_node("Mul", values, *beta) if beta else values
    return builder.add_node("Mul", values, builder.add_node("Sigmoid", logits))


def _convert_squared_difference(builder: NodeBuilder, node: Node, *inputs: Operand) -> str:
    return builder.add_node("Pow", builder.add_node("Sub", *inputs), np.float32(2))


def _convert_batch_norm(builder: NodeBuilder, node: Node, *inputs: Operand) -> str:
    return builder.add_node("BatchNormalization", *inputs, epsilon=node.get_attributes()["epsilon"])


# From OpenVINO's name to ONNX's, for the operations without attributes.
_EQUIVALENT_OPS = {
    **{name: name for name in ("Abs", "Add", "Erf", "Exp", "PRelu", "Relu", "Round")},
    **{name: name for name in ("Sigmoid", "Sqrt", "Tanh")},
    "Divide": "Div",
    "HSwish": "HardSwish",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negative": "Neg",
    "Power": "Pow",
    "Subtract": "Sub",
}

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Concat", "Softmax"), _convert_axis_op),
    **dict.fromkeys(("Convolution", "GroupConvolution"), _convert_convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _convert_pool),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), _convert_reduce),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), _convert_reshape),
    **dict.fromkeys(("Split", "VariadicSplit"), _convert_split),
    "BatchNormInference": _convert_batch_norm,
    "Broadcast": _convert_broadcast,
    "Clamp": _convert_clamp,
    "Convert": _convert_cast,
    "FakeQuantize": _convert_fake_quantize,
    "Gather": _convert_gather,
    "Gelu": _convert_gelu,
    "HSigmoid": _convert_hard_sigmoid,
    "MatMul": _convert_matmul,
    "MVN": _convert_mvn,
    "Pad": _convert_pad,
    "ReverseSequence": _convert_reverse,
    "ScaledDotProductAttention": _convert_attention,
    "Slice": _convert_slice,
    "SquaredDifference": _convert_squared_difference,
    "StridedSlice": _convert_strided_slice,
    "Swish": _convert_swish,
    "Transpose": _convert_transpose,
}
