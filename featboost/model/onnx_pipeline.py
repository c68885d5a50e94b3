"""A pipeline's steps as ONNX nodes. An aggregator reduces all of its input rows to one bag."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from featboost.bags.aggregator import Aggregator, IdentityAggregator, SiteShiftedAggregator
from featboost.bags.attention import AttentionAggregator
from featboost.bags.batch import Batch
from featboost.bags.segments import SHARPNESS
from featboost.bags.site_adjustment import SiteAdjuster
from featboost.bags.size_normalization import SizeNormalizedAggregator, SizeNormalizer
from featboost.bags.summary import SummaryAggregator
from featboost.engines.onnx_converter import OnnxGraphBuilder
from featboost.errors import FeatboostError, Option
from featboost.heads.scoring import compute_grade_logits
from featboost.model.covariates import CovariateEncoder
from featboost.model.out_of_distribution import TrainingDistribution
from featboost.model.pipeline import Pipeline
from featboost.model.predictors import (
    BoostedRidgePredictor,
    LinearPredictor,
    TreePredictor,
    ValuePredictor,
)

_AGGREGATOR_KINDS = ("identity", "mean", "summary", "attention")


def check_is_convertible(pipeline: Pipeline, head_name: str) -> None:
    if not isinstance(pipeline.predictor, LinearPredictor | TreePredictor):
        raise FeatboostError(
            f"The head {head_name} cannot be exported.\n"
            f"Fit the model again with {Option('head', 'lightgbm')} or {Option('head', 'linear')}."
        )
    if pipeline.aggregator.kind not in _AGGREGATOR_KINDS:
        raise FeatboostError(
            f"The aggregator {pipeline.aggregator.kind} cannot be exported.\n"
            f"Fit the model again with {Option('head', 'lightgbm')} or {Option('head', 'linear')}."
        )


def add_pipeline(
    builder: OnnxGraphBuilder,
    pipeline: Pipeline,
    features: str,
    covariates: str,
    distribution: TrainingDistribution,
) -> str:
    """Add the nodes of `pipeline.predict` on the tensors `features` and `covariates`."""
    encoder, predictor = pipeline.covariate_encoder, pipeline.predictor
    assert isinstance(predictor, LinearPredictor | TreePredictor)
    inputs = _add_aggregator(builder, pipeline.aggregator, features)
    if adjuster := pipeline.site_adjuster:
        inputs = builder.add_node("Sub", inputs, _add_site_offsets(builder, adjuster, inputs))
        if adjuster.score_layer.size:
            inputs = _add_affine(
                builder, inputs, adjuster.score_layer[:-1], adjuster.score_layer[-1]
            )
    if encoder.covariates:
        inputs = builder.add_node(
            "Concat", inputs, *_add_encoder(builder, encoder, covariates), axis=1
        )
    typical = pipeline.aggregator.transform(Batch.from_instances(distribution.detector.mean[None]))
    if adjuster:
        typical = adjuster.transform(typical)
    (center,) = encoder.append_to(typical, encoder.make_missing(1))
    scores = _add_scores(builder, predictor, inputs, center)
    if isinstance(predictor, ValuePredictor):
        if not len(predictor.cuts):
            return scores
        intercepts, at_one = compute_grade_logits(np.array([0.0, 1.0]), predictor.cuts)
        scores = builder.add_node("Mul", scores, _to_float32(np.rint(at_one - intercepts)))
        scores = builder.add_node("Add", scores, _to_float32(intercepts))
    elif (predictor.roots if isinstance(predictor, TreePredictor) else predictor.weights).shape[
        1
    ] == 1:
        # A single score is the second class's logit.
        scores = builder.add_node("Mul", scores, _to_float32([0, 1]))
    inverse_temperature = _to_float32(1 / (pipeline.postprocessor.temperature or 1))
    return builder.add_node("Softmax", builder.add_node("Mul", scores, inverse_temperature), axis=1)


def _add_aggregator(builder: OnnxGraphBuilder, aggregator: Aggregator, features: str) -> str:
    if isinstance(aggregator, IdentityAggregator):
        return features
    if isinstance(aggregator, SizeNormalizedAggregator):
        values = _add_aggregator(builder, aggregator.aggregator, features)
        return _add_normalizer(builder, aggregator.normalizer, values, _add_size(builder, features))
    if isinstance(aggregator, SiteShiftedAggregator):
        mean = builder.add_node("ReduceMean", features, axes=[0])
        offset = _add_site_offsets(builder, aggregator.adjuster, mean)
        return _add_aggregator(
            builder, aggregator.aggregator, builder.add_node("Sub", features, offset)
        )
    if aggregator.is_mean:
        return builder.add_node("ReduceMean", features, axes=[0])
    if isinstance(aggregator, SummaryAggregator):
        return _add_summary(builder, aggregator, features)
    assert isinstance(aggregator, AttentionAggregator)
    return _add_attention(builder, aggregator, features)


def _add_site_offsets(builder: OnnxGraphBuilder, adjuster: SiteAdjuster, features: str) -> str:
    add = builder.add_node
    factors = add("MatMul", add("Sub", features, adjuster.mean), adjuster.weights)
    return add("MatMul", factors, adjuster.offsets)


def _add_size(builder: OnnxGraphBuilder, features: str) -> str:
    return builder.add_node(
        "Cast", builder.add_node("Shape", features, end=1), to=TensorProto.FLOAT
    )


def _add_normalizer(
    builder: OnnxGraphBuilder, normalizer: SizeNormalizer, values: str, size: str
) -> str:
    add = builder.add_node
    if normalizer.score_layer.size:
        values = _add_affine(
            builder, values, normalizer.score_layer[:-1], normalizer.score_layer[-1]
        )
    size = add("Clip", size, _to_float32(normalizer.min_size), _to_float32(normalizer.max_size))
    factors = add(
        "Pow", add("Div", size, _to_float32(normalizer.reference_size)), normalizer.exponents
    )
    return add("Add", add("Mul", add("Sub", values, normalizer.center), factors), normalizer.center)


def _add_summary(builder: OnnxGraphBuilder, summary: SummaryAggregator, features: str) -> str:
    add = builder.add_node
    codewords = summary.codewords
    centered = add("Sub", features, summary.mean)
    coordinate_weights, scorer_weights = np.split(summary.projection, [codewords.shape[1]], axis=1)
    coordinates = add("MatMul", centered, coordinate_weights)
    exponents = _add_affine(
        builder, coordinates, 2 * codewords.T, -np.square(codewords).sum(axis=1)
    )
    exponents = add("Sub", exponents, add("ReduceSumSquare", coordinates, axes=[1]))
    similarities = add("Exp", add("Clip", exponents, _to_float32(-40), _to_float32(0)))
    size = _add_size(builder, features)
    scores = add("MatMul", centered, scorer_weights)
    shrinkage = add("Sub", _to_float32(1), add("Pow", size, _to_float32(-0.5)))
    scores = add("Sub", scores, add("Mul", shrinkage, add("ReduceMean", scores, axes=[0])))
    log_sums = add("ReduceLogSumExp", add("Mul", scores, _to_float32(SHARPNESS)), axes=[0])
    soft_maxima = add("Div", add("Sub", log_sums, add("Log", size)), _to_float32(SHARPNESS))
    if summary.pools_extrema:
        tails = [add(name, features, axes=[0]) for name in ("ReduceMax", "ReduceMin")]
        narrow = add("ReduceMax", similarities, axes=[0])
    else:
        tails = [
            add("ReduceMean", add(name, add("Sub", features, bound), _to_float32(0)), axes=[0])
            for name, bound in zip(("Max", "Min"), summary.tail_bounds, strict=True)
        ]
        narrow = add("ReduceMean", add("Pow", similarities, _to_float32(4)), axes=[0])
        null = _add_interpolation(builder, summary.null_soft_maxima, size)
        soft_maxima = add("Sub", soft_maxima, null)
    means, wide = (add("ReduceMean", values, axes=[0]) for values in (centered, similarities))
    statistics = add("Concat", means, *tails, wide, narrow, soft_maxima, axis=1)
    bias = summary.bias + summary.mean @ summary.weights[: len(summary.mean)]
    return _add_affine(builder, statistics, summary.weights, bias)


def _add_interpolation(builder: OnnxGraphBuilder, table: NDArray[np.float32], size: str) -> str:
    """Interpolate `table`, whose row `i` is for a size of 2**i."""
    add = builder.add_node
    level = add("Div", add("Log", size), _to_float32(np.log(2)))
    level = add("Min", level, _to_float32(len(table) - 1))
    distances = add("Abs", add("Sub", level, _to_float32([np.arange(len(table))])))
    return add("MatMul", add("Relu", add("Sub", _to_float32(1), distances)), table)


def _add_attention(builder: OnnxGraphBuilder, network: AttentionAggregator, features: str) -> str:
    add = builder.add_node

    def add_dense(values: str, layer: NDArray[np.floating]) -> str:
        return _add_affine(builder, values, layer[:-1], layer[-1])

    hidden = add("Relu", add_dense(features, network.embed))
    values, gates = (add_dense(hidden, layer) for layer in np.split(network.gates, 2, axis=1))
    logits = add_dense(add("Mul", add("Tanh", values), add("Sigmoid", gates)), network.attend)
    weights = add("Transpose", add("Softmax", logits, axis=0))
    return add("MatMul", weights, add_dense(hidden, network.classify))


def _add_encoder(
    builder: OnnxGraphBuilder, encoder: CovariateEncoder, covariates: str
) -> list[str]:
    """Each column of `covariates` is a number or the index of a level, and NaN where missing."""
    add = builder.add_node
    columns = []
    for index, covariate in enumerate(encoder.covariates):
        values = add("Gather", covariates, np.array([index]), axis=1)
        if covariate.levels is None:
            is_missing = add("IsNaN", values)
            columns.append(add("Where", is_missing, _to_float32(covariate.median), values))
            columns.append(add("Cast", is_missing, to=TensorProto.FLOAT))
        else:
            is_level = add("Equal", values, _to_float32(np.arange(len(covariate.levels))))
            columns.append(add("Cast", is_level, to=TensorProto.FLOAT))
            columns.append(add("Sub", _to_float32(1), add("ReduceSum", columns[-1], np.array([1]))))
    return columns


def _add_scores(
    builder: OnnxGraphBuilder,
    predictor: LinearPredictor | TreePredictor,
    inputs: str,
    center: NDArray[np.floating],
) -> str:
    terms = []
    if isinstance(predictor, LinearPredictor | BoostedRidgePredictor):
        # Centered first, since large terms would otherwise cancel in float32.
        centered = builder.add_node("Sub", inputs, _to_float32(center))
        bias = predictor.bias + center @ predictor.weights
        terms.append(_add_affine(builder, centered, predictor.weights, bias))
    if isinstance(predictor, TreePredictor):
        terms.append(_add_trees(builder, predictor, inputs))
    return builder.add_node("Sum", *terms)


def _add_trees(builder: OnnxGraphBuilder, trees: TreePredictor, inputs: str) -> str:
    """Traverse all trees at once with standard operators. A leaf is a node that is its own child."""
    add = builder.add_node
    split_count, leaf_count = len(trees.features), len(trees.leaves)
    leaf_nodes = split_count + np.arange(leaf_count)
    split_children = np.where(trees.children < 0, split_count + ~trees.children, trees.children)
    children = np.vstack([split_children, np.c_[leaf_nodes, leaf_nodes]])
    roots = np.where(trees.roots < 0, split_count + ~trees.roots, trees.roots).reshape(1, -1)
    # The largest float32 that does not exceed a threshold splits float32 inputs as it does.
    rounded = trees.thresholds.astype(np.float32)
    rounded = np.where(rounded > trees.thresholds, np.nextafter(rounded, -np.inf), rounded)
    columns = builder.add_constant(np.pad(trees.features, (0, leaf_count)))
    thresholds = builder.add_constant(np.pad(rounded, (0, leaf_count)))
    child_table = builder.add_constant(children.ravel())
    shape = add("Concat", add("Shape", inputs, end=1), np.array([roots.size]), axis=0)
    nodes = add("Expand", roots, shape)
    reachable = roots.ravel()
    while (reachable < split_count).any():
        reachable = np.unique(children[reachable])
        values = add("GatherElements", inputs, add("Gather", columns, nodes), axis=1)
        goes_right = add("Greater", values, add("Gather", thresholds, nodes))
        branches = add("Cast", goes_right, to=TensorProto.INT64)
        nodes = add("Gather", child_table, add("Add", add("Add", nodes, nodes), branches))
    leaves = add("Gather", _to_float32(np.pad(trees.leaves, (split_count, 0))), nodes)
    rounds = add("Reshape", leaves, np.array([-1, *trees.roots.shape]))
    return add("ReduceSum", rounds, np.array([1]), keepdims=0)


def _add_affine(
    builder: OnnxGraphBuilder,
    values: str,
    weights: NDArray[np.floating],
    bias: NDArray[np.floating],
) -> str:
    product = builder.add_node("MatMul", values, _to_float32(weights))
    return builder.add_node("Add", product, _to_float32(bias))


def _to_float32(values: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(values, np.float32)
