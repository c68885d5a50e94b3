"""Features per grid cell, for networks whose features are the mean and std of their feature maps."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from featboost.backbones import make_probe_images
from featboost.engines.cpu import OpenVinoEngine
from featboost.images import Pixels
from featboost.store import Features
from featboost.store.card import compute_relative_error

if TYPE_CHECKING:
    from openvino import Model, Node, Output

GRID_SIZE = 7
CELL_COUNT = GRID_SIZE * GRID_SIZE
# Cells overlap slightly if a map's edge length is not a multiple of GRID_SIZE.
_TOLERANCE = 0.1
# The remaining features can be a transformer's class token, which has no location.
_MIN_POOLED_FRACTION = 0.85
_VALUE_PRESERVING_OPS = ("Reshape", "Squeeze", "Convert", "FakeQuantize")

# The mean and the mean square of each feature's channel: ... × 2 × features.
type Moments = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class SpatialFeatures:
    """Runs a network, and also returns the moments of each grid cell.

    Attributes
    ----------
    engine : OpenVinoEngine
        Returns the moments after the features.
    weights : ndarray of shape (CELL_COUNT, n_pooled_features)
        The weight of each cell in each feature.
    is_deviation : ndarray of shape (n_pooled_features,)
        Whether a feature is a standard deviation, rather than a mean.
    scale : float
        The constant factor that the network applies to its pooled features.
    """

    engine: OpenVinoEngine
    weights: NDArray[np.float32]
    is_deviation: NDArray[np.bool_]
    scale: float = 1.0

    @classmethod
    def from_engine(cls, engine: OpenVinoEngine) -> Self | None:
        """Return None if the features are not pooled maps, such as a dense layer's output."""
        groups = _find_feature_groups(engine.graph.load_model())
        widths = [group.maps.shape[1] for group in groups]
        if not _MIN_POOLED_FRACTION <= sum(widths) / engine.card.n_features <= 1:
            return None
        unscaled = cls(
            _CellMomentsEngine(engine.graph, engine.precision, engine.threads),
            np.repeat(np.stack([group.weights for group in groups], axis=1), widths, axis=1),
            np.repeat([group.is_deviation for group in groups], widths),
        )
        # A graph can match the pooling pattern and still compute something else.
        (features,), (moments,) = unscaled(make_probe_images(engine.card.size)[:1])
        expected = features[: sum(widths)]
        actual = unscaled.compute_features(unscaled.pool_moments(moments))
        scale = float(expected @ actual / max(actual @ actual, 1e-30))
        if compute_relative_error(scale * actual, expected) > _TOLERANCE:
            return None
        return replace(unscaled, scale=scale)

    def __call__(self, pixels: Pixels) -> tuple[Features, Moments]:
        """Return each image's features, and the moments of its cells."""
        rows = self.engine(pixels)
        feature_count = self.engine.card.n_features
        moments = rows[:, feature_count:].reshape(len(rows), 2, CELL_COUNT, -1).swapaxes(1, 2)
        return rows[:, :feature_count], moments

    def pool_moments(self, moments: Moments) -> Moments:
        """Return the moments of a whole image from the `moments` of its cells."""
        return np.einsum("cmf,cf->mf", moments, self.weights)

    def compute_features(self, moments: Moments) -> Features:
        """Return the pooled features that correspond to `moments`."""
        means = moments[..., 0, :]
        mean_squares = moments[..., 1, :]
        deviations = np.sqrt(np.maximum(mean_squares - means * means, 0))
        return np.where(self.is_deviation, deviations, means) * np.float32(self.scale)


@dataclass(frozen=True, eq=False)
class _FeatureGroup:
    """Consecutive features: one statistic of each channel of the 1 × C × H × W `maps`."""

    maps: Output
    weights: NDArray[np.float32]
    is_deviation: bool


class _CellMomentsEngine(OpenVinoEngine):
    """Appends every cell's means, and then its mean squares, to each row of features."""

    def _load_model(self) -> Model:
        import openvino
        from openvino import opset13 as ops

        model = super()._load_model()
        group_maps = [group.maps for group in _find_feature_groups(model)]
        means = {maps: _pool_to_grid(maps) for maps in dict.fromkeys(group_maps)}
        mean_squares = {maps: _pool_to_grid(ops.multiply(maps, maps).output(0)) for maps in means}
        outputs = [model.get_results()[0].input_value(0)]
        for moment in (means, mean_squares):
            concatenated = ops.concat([moment[maps] for maps in group_maps], axis=3)
            flattened = ops.reshape(concatenated, np.array([1, -1]), special_zero=False)
            outputs.append(flattened.output(0))
        return openvino.Model([ops.concat(outputs, axis=1)], model.get_parameters())


def _pool_to_grid(maps: Output) -> Node:
    """Return the mean of each cell, with channels last."""
    from openvino import opset13 as ops

    _, _, height, width = maps.shape
    if height % GRID_SIZE or width % GRID_SIZE:
        means = ops.adaptive_avg_pool(maps, np.array([GRID_SIZE, GRID_SIZE], np.int32))
    else:
        cell_shape = [height // GRID_SIZE, width // GRID_SIZE]
        means = ops.avg_pool(maps, cell_shape, [0, 0], [0, 0], cell_shape, exclude_pad=True)
    return ops.transpose(means, np.array([0, 2, 3, 1]))


def _find_feature_groups(model: Model) -> list[_FeatureGroup]:
    """Return the groups in order, up to the first feature that is not pooled from a map."""
    if model.is_dynamic():
        return []
    output = _skip_ops(model.get_results()[0].input_value(0), "Multiply", *_VALUE_PRESERVING_OPS)
    outputs = output.get_node().input_values() if _get_op_type(output) == "Concat" else [output]
    return [group for group in takewhile(bool, map(_match_feature_group, outputs)) if group]


def _match_feature_group(output: Output) -> _FeatureGroup | None:
    """Match `output` to a spatial mean, or to the root of a spatial mean of squared differences."""
    from openvino import opset13 as ops

    mean = _skip_ops(output, "StridedSlice", *_VALUE_PRESERVING_OPS)
    if is_deviation := _get_op_type(mean) in ("Sqrt", "Power"):
        mean = _skip_ops(mean, "Sqrt", "Power", "Add", *_VALUE_PRESERVING_OPS)
    if _get_op_type(mean) not in ("ReduceMean", "MatMul"):
        return None
    # `proposed` computes its means as a product with a row of weights, one per location.
    is_weighted = _get_op_type(mean) == "MatMul"
    inputs = mean.get_node().input_values()
    maps, constant = reversed(inputs) if is_weighted else inputs
    if _get_op_type(constant) != "Constant":
        return None
    constant_values = np.array(constant.get_node().data)
    if is_deviation:
        centered = _skip_ops(maps, "Multiply", "Power", *_VALUE_PRESERVING_OPS)
        if _get_op_type(centered) != "Subtract":
            return None
        maps = centered.get_node().input_value(0)
    maps = _skip_ops(maps, "FakeQuantize")
    if is_weighted:
        maps = _skip_ops(maps, "Reshape", "Transpose")
        location_weights = constant_values.reshape(-1, constant_values.shape[-1])[-1]
        edge_length = math.isqrt(len(location_weights))
        if list(maps.shape)[2:] != [edge_length, edge_length]:
            return None
        weights = _sum_weights_per_cell(location_weights.reshape(edge_length, edge_length))
    else:
        if len(maps.shape) != 4 or sorted(constant_values.ravel() % 4) not in ([1, 2], [2, 3]):
            return None
        if 1 in constant_values % 4:
            maps = ops.transpose(maps, np.array([0, 3, 1, 2])).output(0)
        weights = np.full(CELL_COUNT, 1 / CELL_COUNT, np.float32)
    _, channel_count, height, width = maps.shape
    if width == 1 and (edge_length := math.isqrt(height)) ** 2 == height:
        # A transformer's patches form one column, in row-major order.
        square_shape = np.array([1, channel_count, edge_length, edge_length])
        maps = ops.reshape(maps, square_shape, special_zero=False).output(0)
    return _FeatureGroup(maps, weights, is_deviation) if min(list(maps.shape)[2:]) > 1 else None


def _sum_weights_per_cell(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Sum square `weights` over each cell. A location on a cell boundary is split by area."""
    edge_length = len(weights)
    if edge_length % GRID_SIZE:
        weights = np.kron(weights, np.full((GRID_SIZE, GRID_SIZE), 1 / CELL_COUNT, np.float32))
    cell_length = len(weights) // GRID_SIZE
    return weights.reshape(GRID_SIZE, cell_length, GRID_SIZE, -1).sum(axis=(1, 3)).ravel()


def _get_op_type(output: Output) -> str:
    return str(output.get_node().get_type_name())


def _skip_ops(output: Output, *op_types: str) -> Output:
    """Return the first input of the chain of `op_types` operations that ends in `output`."""
    while _get_op_type(output) in op_types:
        output = output.get_node().input_value(0)
    return output
