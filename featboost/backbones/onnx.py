"""A user's own network, from an ONNX file."""

from typing import TYPE_CHECKING

import numpy as np

from featboost.backbones.spec import BUILT_IN, select_stages
from featboost.config import Pooling
from featboost.errors import FeatboostError, Option

if TYPE_CHECKING:
    import openvino


def build_onnx_network(path: str, weights: str, pooling: Pooling) -> openvino.Model:
    """Wrap a network that takes RGB as floats from 0 to 1 or as uint8, channels first or last."""
    import openvino
    from openvino import opset13 as ops

    if weights != BUILT_IN:
        raise FeatboostError(f"{path} holds its own weights. Omit {Option('weights')}.")
    try:
        model = openvino.Core().read_model(path)
    except RuntimeError as error:
        raise FeatboostError(
            f"{path} is not an ONNX network that OpenVINO can read. Export it again."
        ) from error
    image = model.get_parameters()[0]
    dimensions = [axis.get_length() if axis.is_static else 0 for axis in image.partial_shape][1:]
    is_channels_first = dimensions[:1] == [3]
    size = dimensions[1] if len(dimensions) == 3 else 0
    if len(model.inputs) != 1 or not size or sorted(dimensions) != [3, size, size]:
        raise FeatboostError(
            f"{path} takes {[str(port.partial_shape) for port in model.inputs]}, "
            "not one square RGB image. Export it with a fixed size such as 1×3×224×224."
        )
    model.reshape([1, *dimensions])

    pixels = ops.parameter([1, size, size, 3], openvino.Type.u8)
    values = pixels
    if image.element_type != openvino.Type.u8:
        values = ops.divide(ops.convert(values, "f32"), np.float32(255))
        values = ops.convert(values, image.element_type)
    if is_channels_first:
        values = ops.transpose(values, np.array([0, 3, 1, 2]))
    for consumer in image.output(0).get_target_inputs():
        consumer.replace_source_output(values.output(0))

    outputs = [ops.convert(result.input_value(0), "f32") for result in model.get_results()]
    rows = [
        ops.reshape(statistic, np.array([1, -1]), special_zero=False)
        for output in (outputs[-1:] if pooling == "last" else select_stages(outputs, pooling))
        for statistic in _pool_output(output, pooling, is_channels_first)
    ]
    return openvino.Model([ops.concat(rows, 1)], [pixels])


def _pool_output(
    output: openvino.Node, pooling: Pooling, is_channels_first: bool
) -> list[openvino.Node]:
    """Return a vector unchanged, and of a map each channel's mean and standard deviation."""
    from openvino import opset13 as ops

    rank = len(output.shape)
    if rank <= 2:
        return [output]
    spatial_axes = np.arange(2, rank) if is_channels_first and rank == 4 else np.arange(1, rank - 1)
    mean = ops.reduce_mean(output, spatial_axes, keep_dims=True)
    if pooling == "last":
        return [mean]
    return [mean, ops.sqrt(ops.reduce_mean(ops.squared_difference(output, mean), spatial_axes))]
