"""Fitting the summary aggregator by stacking.

Five views of a bag each predict its label: the mean of its instances, the tails of their features,
their similarity to a codebook under a wide and a narrow kernel, and the soft maximum of a linear
instance score. The views are weighted by their out-of-fold performance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featboost.bags.aggregator import FittedAggregator, TrainingFold, prepend_site_shift, shift_bags
from featboost.bags.batch import Batch
from featboost.bags.instance_scorers import Whitening, fit_instance_scorers
from featboost.bags.reader import BagStatistics
from featboost.bags.segments import SHARPNESS, Segments
from featboost.bags.site_adjustment import SiteAdjuster, subtract_site_means
from featboost.bags.size_normalization import MIN_BAGS_FOR_SCORES, is_size_informative
from featboost.bags.standardization import fit_standardization
from featboost.bags.summary import SummaryAggregator
from featboost.execution import ExecutionContext
from featboost.heads.ridge import FloatArray, StandardizedMatrix, fit_ridge_regression
from featboost.samples.table import IndexArray
from featboost.store import Features
from featboost.system import open_thread_pool

_CODEWORD_COUNT = 128
# A feature's tails begin this many standard deviations from its mean.
_TAIL_STDS = 2
_NULL_SIZE_COUNT = 14
_MAX_NULL_SCORES = 2 ** (_NULL_SIZE_COUNT - 1)
_SCORE_TAIL_QUANTILE = 0.97
_MAX_PARALLEL_BYTES = 400_000_000
_MAX_SCALING_INSTANCES = 2048
# A view is used if its out-of-fold correlation exceeds this many standard errors.
_MIN_Z_SCORE = 1.5
# Where size predicts the label, a view that passes by chance could carry that association.
_MIN_Z_SCORE_WITH_INFORMATIVE_SIZE = 3
# The fraction of the mean's residual variance that the stack must explain to replace the mean.
_MIN_VARIANCE_REDUCTION = 0.05


class _View(NamedTuple):
    """One view's out-of-fold scores, and its linear model of a bag and of an instance."""

    out_of_fold_scores: FloatArray
    weights: FloatArray
    bias: FloatArray
    instance_weights: FloatArray


class _Codebook(NamedTuple):
    """An aggregator that pools but has no weights yet, and by-products of its fit."""

    aggregator: SummaryAggregator
    adjuster: SiteAdjuster | None
    score_tails: FloatArray

    def pool_instances(self, batch: Batch) -> Features:
        return self.aggregator.pool_instances(shift_bags(batch, self.adjuster))


def fit_summaries(
    statistics: BagStatistics, folds: Sequence[TrainingFold], seed: int, context: ExecutionContext
) -> list[FittedAggregator]:
    """Fit one summary per fold, with one shared pass over the store."""
    from featboost.heads.head import limit_threads

    max_workers = _MAX_PARALLEL_BYTES // statistics.retained.features.nbytes
    worker_count = max(min(context.thread_count, max_workers), 1)
    with (
        limit_threads(context.thread_count // worker_count),
        open_thread_pool(worker_count) as pool,
    ):
        codebooks = list(pool.map(lambda fold: _fit_codebook(statistics, fold, seed), folds))
    pooled = statistics.apply_transforms(
        [codebook.pool_instances for codebook in codebooks], context
    )
    with limit_threads(1):
        return [
            _stack_views(statistics, fold, codebook, encodings, seed)
            for fold, codebook, encodings in zip(folds, codebooks, pooled, strict=True)
        ]


def _get_signs(fold: TrainingFold) -> tuple[int, ...]:
    """With one response column, the key instances may indicate either its high or its low end."""
    return (1, -1) if fold.response.shape[1] == 1 else (1,)


def _fit_codebook(statistics: BagStatistics, fold: TrainingFold, seed: int) -> _Codebook:
    random = np.random.RandomState(seed)
    adjuster = fold.fit_site_adjuster(statistics, seed)
    batch = shift_bags(statistics.retained.subset(fold.bag_indices), adjuster)
    features = batch.features
    sample = features[random.permutation(len(features))[:_MAX_SCALING_INSTANCES]]
    mean, scale = fit_standardization(sample)
    features -= mean
    features *= scale
    batch = Batch(batch.segments.subtract_means(features), batch.offsets)
    del features
    whitening = Whitening.fit(batch.features, random)
    coordinates = (sample - mean) * scale @ whitening.components
    # Two instances at the typical distance then have a similarity of exp(-2).
    kernel_scale = np.float32(1 / np.sqrt(coordinates.var(axis=0).sum() + 1e-12))
    contrasts = [sign * contrast for sign in _get_signs(fold) for contrast in _iter_contrasts(fold)]
    scorers = fit_instance_scorers(batch, whitening, np.hstack(contrasts), random)
    projection = scale[:, None] * np.hstack([kernel_scale * whitening.components, scorers])
    codewords = kernel_scale * coordinates[:_CODEWORD_COUNT]
    tail_bounds = np.array([mean + _TAIL_STDS / scale, mean - _TAIL_STDS / scale], np.float32)
    scores = _score_out_of_fold(batch, scorers, fold)
    null_soft_maxima = _estimate_null_soft_maxima(scores, batch.segments, fold, random)
    aggregator = SummaryAggregator(
        mean, projection.astype(np.float32), codewords, tail_bounds, null_soft_maxima
    )
    return _Codebook(aggregator, adjuster, _compute_score_tails(scores, batch.segments, fold))


def _score_out_of_fold(batch: Batch, scorers: Features, fold: TrainingFold) -> Features:
    """Score each instance by the scorers that left its bag out, for each sign and response column."""
    segments = batch.segments
    inner_fold_indices = np.empty(len(batch), np.intp)
    for index, held_out in enumerate(fold.inner_folds):
        inner_fold_indices[held_out] = index
    scores = (batch.features @ scorers).reshape(
        len(batch.features), -1, len(fold.inner_folds), fold.response.shape[1]
    )
    scores = scores[np.arange(len(scores)), :, segments.repeat_rows(inner_fold_indices)]
    # Subtracting its own mean took some of the variance from a small bag.
    stds = np.sqrt(1 - (1 - 1 / batch.sizes) / batch.sizes).astype(np.float32)
    return scores / segments.repeat_rows(stds)[:, None, None]


def _compute_score_tails(scores: Features, segments: Segments, fold: TrainingFold) -> FloatArray:
    """Return each bag's mean excess of `scores` over a high quantile, signed as the views are.

    It detects fewer key instances than a soft maximum does, but is unbiased at any bag size.
    """
    excess = np.maximum(scores - np.quantile(scores, _SCORE_TAIL_QUANTILE, axis=0), 0)
    tails = [segments.compute_means(values) for values in excess.transpose(1, 0, 2)]
    return np.array(_get_signs(fold))[:, None, None] * tails


def _estimate_null_soft_maxima(
    scores: Features, segments: Segments, fold: TrainingFold, random: np.random.RandomState
) -> Features:
    """Return each scorer's expected soft maximum in a negative bag of size 1, 2, 4 and so on.

    Such bags are resampled from the out-of-fold `scores` of the bags that are negative for the
    scorer's sign and response column.
    """
    signs, response_count = _get_signs(fold), fold.response.shape[1]
    table = np.empty((_NULL_SIZE_COUNT, len(signs), len(fold.inner_folds), response_count), "f4")
    for sign_index, column in np.ndindex(len(signs), response_count):
        is_negative = segments.repeat_rows(signs[sign_index] * fold.response[:, column] <= 0)
        null_scores = random.permutation(scores[is_negative, sign_index, column])[:_MAX_NULL_SCORES]
        logits = SHARPNESS * null_scores.astype(float)
        for level in range(_NULL_SIZE_COUNT):
            # Each logit is the log-mean-exp of a window of 2**level shuffled scores.
            table[level, sign_index, :, column] = logits.mean() / SHARPNESS
            if 2**level < len(logits):
                logits = np.logaddexp(logits, np.roll(logits, 2**level)) - np.log(2)
    return table.reshape(_NULL_SIZE_COUNT, -1)


def _iter_contrasts(fold: TrainingFold) -> Iterator[Features]:
    """Yield the response, centered within any sites, with each inner fold set to 0 in turn."""
    sites = np.zeros(len(fold.response), np.intp) if fold.sites is None else fold.sites
    for held_out in fold.inner_folds:
        rows = np.delete(np.arange(len(sites)), held_out)
        contrast = np.zeros(fold.response.shape, np.float32)
        contrast[rows] = subtract_site_means(fold.response[rows], sites[rows])
        yield contrast


def _fit_views(
    values: Features, codebook: SummaryAggregator, fold: TrainingFold, seed: int
) -> Iterator[_View]:
    """`values` are the training bags' means, followed by what `codebook` pools."""
    feature_count, codeword_count = len(codebook.mean), len(codebook.codewords)
    response_count = fold.response.shape[1]
    bag_shape = (values.shape[1], response_count)
    instance_shape = (values.shape[1] - 2 * feature_count - codeword_count, response_count)
    tail_units = np.tile(np.ptp(codebook.tail_bounds, axis=0), 2)
    # Each view's offset in `values`, its width, its offset in an instance's values, and its units.
    for offset, width, instance_offset, units in (
        (0, feature_count, 0, None),
        (feature_count, 2 * feature_count, None, tail_units),
        (3 * feature_count, codeword_count, feature_count, None),
        (
            3 * feature_count + codeword_count,
            codeword_count,
            feature_count,
            np.ones(codeword_count),
        ),
    ):
        columns = np.ascontiguousarray(values[:, offset : offset + width])
        if adjustment := fold.adjust_for_sites(columns, seed):
            columns = adjustment.features
        matrix = StandardizedMatrix.from_features(columns, np.ones(len(columns)))
        if units is not None:
            # In sparse columns, a held-out bag's own value would decide its column's variance, which
            # biases the out-of-fold scores of small bags. So all columns share one scale.
            std = np.sqrt((columns / units).var(axis=0).mean()) + 1e-20
            matrix = replace(matrix, scale=(1 / (units * std)).astype(np.float32))
        ridge, out_of_fold_scores = fit_ridge_regression(matrix, fold.response, fold.inner_folds)
        if adjustment:
            ridge = adjustment.adjuster.compose(ridge)
        weights, instance_weights = np.zeros(bag_shape), np.zeros(instance_shape)
        weights[offset : offset + width] = ridge.weights
        if instance_offset is not None:
            instance_weights[instance_offset : instance_offset + width] = ridge.weights
        yield _View(out_of_fold_scores, weights, ridge.bias, instance_weights)
    offset = 3 * feature_count + 2 * codeword_count
    scores = values[:, offset:].astype(float)
    means, scales = scores.mean(axis=0), 1 / np.maximum(scores.std(axis=0), 1e-6)
    signs = _get_signs(fold)
    scorer_indices = np.arange(scores.shape[1]).reshape(len(signs), -1, response_count)
    for sign, fold_scorers in zip(signs, scorer_indices, strict=True):
        out_of_fold_scores = np.empty_like(fold.response)
        weights, instance_weights = np.zeros(bag_shape), np.zeros(instance_shape)
        for held_out, scorers in zip(fold.inner_folds, fold_scorers, strict=True):
            out_of_fold_scores[held_out] = sign * ((scores[held_out] - means) * scales)[:, scorers]
            weights[offset + scorers, np.arange(response_count)] = (
                sign * scales[scorers] / len(fold_scorers)
            )
        instance_weights[feature_count + codeword_count :] = weights[offset:]
        yield _View(out_of_fold_scores, weights, -means @ weights[offset:], instance_weights)


def _stack_views(
    statistics: BagStatistics, fold: TrainingFold, codebook: _Codebook, pooled: Features, seed: int
) -> FittedAggregator:
    aggregator, adjuster = codebook.aggregator, codebook.adjuster
    means = adjuster.transform(statistics.means) if adjuster else statistics.means
    bag_indices = fold.bag_indices
    # With sites, a view is judged by how it ranks the bags of one site.
    response = fold.remove_site_means(fold.response)
    response = response / np.maximum(response.std(axis=0), 1e-12)
    values = np.hstack([means[bag_indices], pooled[bag_indices]])
    views = _fit_views(values, aggregator, fold, seed)
    view_scores, weights, biases, instance_weights = map(np.array, zip(*views, strict=True))
    within_scores = np.array([fold.remove_site_means(scores) for scores in view_scores])
    correlations = _correlate_with_response(within_scores, response)
    standard_error = 1 / np.sqrt(len(bag_indices))
    is_significant = correlations > _MIN_Z_SCORE * standard_error
    has_informative_size = is_size_informative(statistics.sizes[bag_indices], fold.response)
    if has_informative_size:
        # The soft maxima's correction for size is an estimate, so unbiased scores must confirm them.
        unbiased = np.concatenate(
            [within_scores[: -len(codebook.score_tails)], codebook.score_tails]
        )
        min_correlation = _MIN_Z_SCORE_WITH_INFORMATIVE_SIZE * standard_error
        is_significant &= _correlate_with_response(unbiased, response) > min_correlation
    coefficients = _fit_stacking_coefficients(within_scores, is_significant, response)
    scores = (view_scores * coefficients[:, None]).sum(axis=0)
    stack_residual = (
        1 - _correlate_with_response(fold.remove_site_means(scores), response) ** 2
    ).sum()
    mean_residual = (1 - correlations[0] ** 2).sum()
    is_improvement = stack_residual < (1 - _MIN_VARIANCE_REDUCTION) * mean_residual
    # Trees would read a bag's size from the skewness of its mean, which a linear score averages out.
    use_stack = (is_improvement or has_informative_size) and len(bag_indices) >= MIN_BAGS_FOR_SCORES
    importances = np.where(is_significant, correlations, 0) ** 4
    importances[0] += 1e-4
    tile_weights, tile_bias = _combine_instance_weights(
        statistics, bag_indices, codebook, instance_weights, importances
    )
    aggregator = replace(aggregator, tile_weights=tile_weights, tile_bias=tile_bias)
    if not use_stack:
        return FittedAggregator(prepend_site_shift(aggregator, adjuster), means)
    aggregator = replace(
        aggregator,
        weights=(weights * coefficients[:, None]).sum(axis=0),
        bias=(biases * coefficients).sum(axis=0),
    )
    features = aggregator.compute_scores(means, pooled)
    features[bag_indices] = scores
    return FittedAggregator(prepend_site_shift(aggregator, adjuster), features)


def _correlate_with_response(scores: FloatArray, response: FloatArray) -> FloatArray:
    """Return the correlations along the bag axis, which is the last but one, clipped at 0."""
    centered = scores - scores.mean(axis=-2, keepdims=True)
    return ((centered * response).mean(axis=-2) / np.maximum(scores.std(axis=-2), 1e-9)).clip(0)


def _fit_stacking_coefficients(
    view_scores: FloatArray, is_significant: NDArray[np.bool_], response: FloatArray
) -> FloatArray:
    """Return a coefficient for each view and response column, by non-negative ridge regression.

    Without signal, out-of-fold scores correlate negatively, which must not count as evidence.
    """
    from scipy.optimize import nnls

    view_count, bag_count, response_count = view_scores.shape
    scales = 1 / np.maximum(view_scores.std(axis=1), 1e-9)
    standardized = (view_scores - view_scores.mean(axis=1, keepdims=True)) * scales[:, None]
    standardized *= is_significant[:, None]
    penalty = np.sqrt(0.1 * bag_count) * np.eye(view_count)
    coefficients = np.empty((view_count, response_count))
    for column in range(response_count):
        matrix = np.vstack([standardized[:, :, column].T, penalty])
        coefficients[:, column], _ = nnls(matrix, np.r_[response[:, column], np.zeros(view_count)])
    # The mean always contributes, so that no score is constant.
    coefficients[0] += 0.01
    return coefficients * scales


def _combine_instance_weights(
    statistics: BagStatistics,
    bag_indices: IndexArray,
    codebook: _Codebook,
    view_weights: FloatArray,
    importances: FloatArray,
) -> tuple[Features, Features]:
    """Return the weights and bias of one standardized sum of the views' instance scores."""
    stride = statistics.retained.sizes[bag_indices].sum() // _MAX_SCALING_INSTANCES + 1
    batch = shift_bags(statistics.retained.subset(bag_indices[::stride]), codebook.adjuster)
    values = np.hstack([batch.features, *codebook.aggregator.encode_instances(batch)])
    view_scores = values @ view_weights.astype(np.float32)
    coefficients = (importances / np.maximum(view_scores.std(axis=1), 1e-9))[:, None]
    scores = (view_scores * coefficients).sum(axis=0)
    std = np.maximum(scores.std(axis=0), 1e-12)
    weights = (view_weights * coefficients).sum(axis=0) / std
    return weights.astype(np.float32), (-scores.mean(axis=0) / std).astype(np.float32)
