"""Graph rewrites that make an integer network's convolutions fast and exact."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from featboost.backbones.initializers import compute_weight_scales

if TYPE_CHECKING:
    import openvino

_VALUE_PRESERVING_OPS = ("Transpose", "Convert")


def lower_integer_convolutions(model: openvino.Model) -> bool:
    """Lower to int8 the convolutions for which that is exact, and return whether there were any.

    Those have raw pixels or rounded activations as input, and weights on a 7-bit grid.
    """
    is_lowered = False
    for convolution in _iter_convolutions(model):
        source, weights = (port.get_node() for port in convolution.input_values())
        while source.get_type_name() in _VALUE_PRESERVING_OPS:
            source = source.input_value(0).get_node()
        if source.get_type_name() in ("Parameter", "Round") and hasattr(weights, "data"):
            kernel = np.array(weights.data)
            scales = compute_weight_scales(kernel, axis=(1, 2, 3))
            if not (kernel / scales % 1).any():
                _lower_convolution(convolution, source, (kernel / scales).astype(np.int8), scales)
                is_lowered = True
    model.validate_nodes_and_infer_types()
    return is_lowered


def widen_3x3_kernels(model: openvino.Model) -> None:
    """Pad each 3×3 stride-1 kernel to 3×4 with zeros, which leaves its result unchanged.

    On ARM, OpenVINO runs 3×3 stride-1 convolutions by Winograd's algorithm, whose rounding errors
    change an integer network's activations.
    """
    from openvino import opset13 as ops

    for convolution in _iter_convolutions(model):
        values, kernel = convolution.input_values()
        is_dense = convolution.get_strides() == convolution.get_dilations() == [1, 1]
        if not is_dense or list(kernel.shape)[2:] != [3, 3]:
            continue
        bottom, right = convolution.get_pads_end()
        widened = ops.convolution(
            values,
            ops.pad(kernel, np.array([0, 0, 0, 0]), np.array([0, 0, 0, 1]), "constant"),
            strides=[1, 1],
            pads_begin=convolution.get_pads_begin(),
            pads_end=[bottom, right + 1],
            dilations=[1, 1],
        )
        convolution.output(0).replace(widened.output(0))
    model.validate_nodes_and_infer_types()


def _iter_convolutions(model: openvino.Model) -> Iterator[openvino.Node]:
    return (node for node in model.get_ordered_ops() if node.get_type_name() == "Convolution")


def _lower_convolution(
    convolution: openvino.Node,
    source: openvino.Node,
    kernel: NDArray[np.int8],
    scales: NDArray[np.float32],
) -> None:
    from openvino import opset13 as ops

    values = convolution.input_value(0)
    strides = convolution.get_strides()
    pads_begin = convolution.get_pads_begin()
    pads_end = convolution.get_pads_end()
    _, channel_count, height, width = values.shape
    stride = strides[1]
    is_padded = any(pads_begin + pads_end)
    if source.get_type_name() == "Parameter" and not is_padded and width % stride == 0:
        # int8 kernels process four channels at a time, so RGB wastes a quarter of the work.
        # Folding `stride` adjacent pixels into the channel axis wastes less.
        kernel = np.pad(kernel, [(0, 0), (0, 0), (0, 0), (0, -kernel.shape[3] % stride)])
        folded_shape = (len(kernel), kernel.shape[2], -1, stride * channel_count)
        kernel = kernel.transpose(0, 2, 3, 1).reshape(folded_shape).transpose(0, 3, 1, 2)
        folded = ops.reshape(source, np.array([1, height, width // stride, -1]), special_zero=False)
        values = ops.convert(ops.transpose(folded, np.array([0, 3, 1, 2])), "f32")
        strides = [strides[0], 1]
    low = np.float32(0)
    high = np.float32(255)
    lowered = ops.convolution(
        ops.fake_quantize(values, low, high, low, high, levels=256),
        ops.multiply(ops.convert(ops.constant(np.ascontiguousarray(kernel)), "f32"), scales),
        strides,
        pads_begin,
        pads_end,
        convolution.get_dilations(),
    )
    convolution.output(0).replace(lowered.output(0))
