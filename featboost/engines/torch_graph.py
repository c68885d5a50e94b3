"""Running an OpenVINO graph in torch, which puts any network on a GPU. Importing this loads torch.

The graph is first lowered to ONNX operators, of which there are few, by `onnx_converter`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from featboost.engines.graph import Graph
from featboost.engines.onnx_converter import CONVERTERS, Converter, Operand, convert_nodes

if TYPE_CHECKING:
    import openvino

_INPUT_NAME = "pixels"
# The operands of these after the first are shapes, axes or bounds, and stay on the host.
_STATIC_OPERAND_OPS = frozenset(
    ("Clip", "Expand", "LayerNormalization", "Pad", "ReduceSum", "Reshape", "Slice")
)


@dataclass(frozen=True)
class _Instruction:
    function: Callable[..., Tensor]
    input_names: list[str]
    output_name: str


class GraphModule(torch.nn.Module):
    """A graph as a torch module from N × size × size × 3 uint8 pixels to N × D features.

    Raises
    ------
    UnsupportedOperationError
        If the graph has an operation without a converter.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.size = graph.card.size
        self._operators = _OPERATORS | (_EXACT_OPERATORS if graph.is_integer_network else {})
        self._instructions: list[_Instruction] = []
        self._output_name = convert_nodes(graph, self, _INPUT_NAME, CONVERTERS | _FUSED_CONVERTERS)
        self._last_uses = {
            name: instruction
            for instruction in self._instructions
            for name in instruction.input_names
        }

    def add_node(self, op_type: str, *inputs: Operand, **attributes: object) -> str:
        """Append an ONNX operator, and return the name of its output."""
        tensor_count = 1 if op_type in _STATIC_OPERAND_OPS else len(inputs)
        if static_operands := [np.asarray(value).tolist() for value in inputs[tensor_count:]]:
            attributes["operands"] = static_operands
        instruction = _Instruction(
            partial(self._operators[op_type], **attributes),
            [self._add_constant(value) for value in inputs[:tensor_count]],
            f"value{len(self._instructions)}",
        )
        self._instructions.append(instruction)
        return instruction.output_name

    def forward(self, pixels: Tensor) -> Tensor:
        # The graph's shapes are static, with a batch size of 1.
        return torch.vmap(self._embed_image)(pixels)

    def _add_constant(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        name = f"constant{len(self._buffers)}"
        self.register_buffer(name, torch.from_numpy(np.array(value)))
        return name

    def _embed_image(self, image: Tensor) -> Tensor:
        values = {**self._buffers, _INPUT_NAME: image[None]}
        for instruction in self._instructions:
            inputs = [values[name] for name in instruction.input_names]
            values[instruction.output_name] = instruction.function(*inputs)
            for name in set(instruction.input_names):
                if self._last_uses[name] is instruction:
                    del values[name]
        return values[self._output_name]


def _pad_spatial_axes(maps: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    top, left, bottom, right = pads
    return functional.pad(maps, (left, right, top, bottom), value=value) if any(pads) else maps


def _convolve(
    maps: Tensor,
    kernel: Tensor,
    group: int,
    dilations: list[int],
    strides: list[int],
    pads: list[int],
) -> Tensor:
    if pads[:2] != pads[2:]:
        maps = _pad_spatial_axes(maps, pads)
        pads = [0, 0]
    return functional.conv2d(maps, kernel, None, strides, pads[:2], dilations, group)


def _convolve_exactly(
    maps: Tensor,
    kernel: Tensor,
    group: int,
    dilations: list[int],
    strides: list[int],
    pads: list[int],
) -> Tensor:
    """Convolve by a matrix product: cuDNN can select Winograd or FFT, which round integer sums."""
    if group > 1 or max(dilations) > 1:
        return _convolve(maps, kernel, group, dilations, strides, pads)
    filter_count, _, height, width = kernel.shape
    maps = _pad_spatial_axes(maps, pads)
    patches = maps.unfold(2, height, strides[0]).unfold(3, width, strides[1])
    columns = patches.permute(0, 2, 3, 4, 5, 1).flatten(3)
    weights = kernel.permute(0, 2, 3, 1).reshape(filter_count, -1)
    return functional.linear(columns, weights).permute(0, 3, 1, 2)


def _max_pool(
    maps: Tensor, strides: list[int], pads: list[int], kernel_shape: list[int], ceil_mode: int
) -> Tensor:
    if pads[:2] != pads[2:]:
        maps = _pad_spatial_axes(maps, pads, -torch.inf)
        pads = [0, 0]
    return functional.max_pool2d(maps, kernel_shape, strides, pads[:2], ceil_mode=bool(ceil_mode))


def _average_pool(
    maps: Tensor,
    count_include_pad: int,
    strides: list[int],
    pads: list[int],
    kernel_shape: list[int],
    ceil_mode: int,
) -> Tensor:
    def pool(values: Tensor) -> Tensor:
        padded = _pad_spatial_axes(values, pads)
        return functional.avg_pool2d(padded, kernel_shape, strides, ceil_mode=bool(ceil_mode))

    if count_include_pad or not any(pads):
        return pool(maps)
    return pool(maps) / pool(torch.ones((1, 1, *maps.shape[2:]), device=maps.device))


def _slice(values: Tensor, operands: list[list[int]]) -> Tensor:
    for start, stop, axis, step in zip(*operands, strict=True):
        length = values.shape[axis]
        indices = range(length)[start:stop:step]
        if step < 0:  # torch has no negative strides.
            values = values.flip(axis)
            indices = range(length - 1 - indices.start, length - 1 - indices.stop, -step)
        selection = slice(indices.start, indices.stop, indices.step)
        values = values[(slice(None),) * (axis % values.ndim) + (selection,)]
    return values


def _pad(values: Tensor, operands: list[list[int]]) -> Tensor:
    pads, *fill_value = operands
    widths = np.reshape(pads, (2, -1)).T[::-1].ravel().tolist()
    return functional.pad(values, widths, value=float(np.sum(fill_value)))


def _gather(values: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis %= values.ndim
    selected = values.index_select(axis, indices.flatten() % values.shape[axis])
    return selected.reshape(*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])


def _cast(values: Tensor, to: int) -> Tensor:
    return values.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name))


def _normalize_batch(
    maps: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    return functional.batch_norm(maps, mean, variance, scale, bias, eps=epsilon)


def _normalize_layer(values: Tensor, operands: list[float]) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:], eps=operands[0])


def _convert_mvn(
    builder: GraphModule, node: openvino.Node, values: Operand, axes: Operand
) -> str | list[str]:
    if np.ravel(axes).tolist() in ([-1], [len(node.output(0).shape) - 1]):
        return builder.add_node("LayerNormalization", values, node.get_attributes()["eps"])
    return CONVERTERS["MVN"](builder, node, values, axes)


def _convert_gelu(builder: GraphModule, node: openvino.Node, values: Operand) -> str:
    is_tanh = node.get_attributes().get("approximation_mode", "").lower() == "tanh"
    return builder.add_node("Gelu", values, approximate="tanh" if is_tanh else "none")


# The ONNX converter expands these into elementwise operators; torch has a fused kernel for each.
_FUSED_CONVERTERS: dict[str, Converter] = {"MVN": _convert_mvn, "Gelu": _convert_gelu}

_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower()) for name in ("Add", "Div", "MatMul", "Mul", "Pow", "Sub")
    },
    **{
        name: getattr(torch, name.lower()) for name in ("Abs", "Erf", "Exp", "Neg", "Relu", "Round")
    },
    **{name: getattr(torch, name.lower()) for name in ("Sigmoid", "Sqrt", "Tanh")},
    "AveragePool": _average_pool,
    "BatchNormalization": _normalize_batch,
    "Cast": _cast,
    "Clip": lambda values, operands: values.clamp(*operands),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _convolve,
    "Expand": lambda values, operands: values.expand(*operands),
    "Gather": _gather,
    "Gelu": functional.gelu,
    "HardSigmoid": lambda values, alpha: (alpha * values + 0.5).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "LayerNormalization": _normalize_layer,
    "Max": torch.maximum,
    "MaxPool": _max_pool,
    "Min": torch.minimum,
    "Pad": _pad,
    "PRelu": lambda values, slope: torch.where(values < 0, values * slope, values),
    "ReduceMax": lambda values, axes, keepdims: values.amax(axes, bool(keepdims)),
    "ReduceMean": lambda values, axes, keepdims=1: values.float().mean(axes, bool(keepdims)),
    "ReduceMin": lambda values, axes, keepdims: values.amin(axes, bool(keepdims)),
    "ReduceSum": lambda values, operands, keepdims: values.sum(*operands, bool(keepdims)),
    "Reshape": lambda values, operands: values.reshape(*operands),
    "Slice": _slice,
    "Softmax": lambda values, axis: values.softmax(axis),
    "Transpose": lambda values, perm: values.permute(perm),
}
_EXACT_OPERATORS: dict[str, Callable[..., Tensor]] = {"Conv": _convolve_exactly}
