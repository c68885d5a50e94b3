"""Removing a bag's size from the variance of its aggregated features.

A mean of few instances is noisier than a mean of many. If size is associated with the label, a
nonlinear head learns the label from that noise: on bags of pure noise, with an AUC of up to 0.98.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from featboost.bags.aggregator import AggregatorWrapper, FittedAggregator, TrainingFold
from featboost.bags.batch import Batch
from featboost.heads.ridge import FloatArray, StandardizedMatrix, fit_ridge_regression
from featboost.samples.table import IndexArray
from featboost.store import Features

# Size counts as associated with the label above this many standard errors of a correlation.
_MIN_Z_SCORE = 2
# With fewer training bags, out-of-fold scores are too noisy to fit a head on.
MIN_BAGS_FOR_SCORES = 16
_ITERATIONS = 12
# Pure sampling noise has an exponent of 0.5. The bounds only contain failed estimates.
_EXPONENT_BOUNDS = (-0.5, 1.0)


@dataclass(frozen=True, eq=False)
class SizeNormalizer:
    """Multiplies each column's deviation from `center` by `(size / reference_size) ** exponent`.

    Sizes are clipped to those of training. If `score_layer` is not empty, that linear layer, whose
    last row is its bias, comes first.
    """

    center: Features
    exponents: Features
    reference_size: float
    min_size: int
    max_size: int
    score_layer: Features = field(default_factory=lambda: np.empty((0, 0), np.float32))

    def transform(self, features: Features, sizes: IndexArray) -> Features:
        if self.score_layer.size:
            features = features @ self.score_layer[:-1] + self.score_layer[-1]
        ratios = sizes.clip(self.min_size, self.max_size) / self.reference_size
        factors = ratios.astype(np.float32)[:, None] ** self.exponents
        return self.center + (features - self.center) * factors


@dataclass(frozen=True, eq=False)
class SizeNormalizedAggregator(AggregatorWrapper):
    """Another aggregator, followed by a `SizeNormalizer`."""

    normalizer: SizeNormalizer

    def transform(self, batch: Batch) -> Features:
        return self.normalizer.transform(self.aggregator.transform(batch), batch.sizes)


def is_size_informative(sizes: IndexArray, response: FloatArray) -> bool:
    """Whether the training bags' `sizes`, or their distances from the median, predict `response`."""
    ordered = np.sort(sizes)
    if ordered[0] == ordered[-1]:
        return False
    ranks = np.searchsorted(ordered, sizes, "left") + np.searchsorted(ordered, sizes, "right")
    columns = np.column_stack([ranks, np.abs(ranks - len(sizes)), np.log(sizes)])
    columns -= columns.mean(axis=0)
    correlations = (
        columns.T @ response / len(sizes) / np.maximum(columns.std(axis=0), 1e-9)[:, None]
    )
    return bool(np.abs(correlations).max() > _MIN_Z_SCORE / np.sqrt(len(sizes)))


def find_uninformative_cap(sizes: IndexArray, response: FloatArray) -> int:
    """Return the largest decile of `sizes` such that sizes capped at it do not predict `response`."""
    caps = np.quantile(sizes, np.linspace(1, 0, 11), method="lower")
    return next(int(cap) for cap in caps if not is_size_informative(sizes.clip(max=cap), response))


def normalize_by_size(
    fitted: FittedAggregator, sizes: IndexArray, fold: TrainingFold, seed: int
) -> FittedAggregator:
    """Append a `SizeNormalizer` to `fitted`, if size is informative among the bags of `fold`."""
    training_sizes = sizes[fold.bag_indices]
    if not is_size_informative(training_sizes, fold.response):
        return fitted
    training_features = fitted.features[fold.bag_indices]
    has_many_columns = training_features.shape[1] > fold.response.shape[1]
    if has_many_columns and len(training_sizes) >= MIN_BAGS_FOR_SCORES:
        # Trees would read a bag's size from the skewness of its mean, which a linear score averages out.
        score_layer, scores = _fit_score_layer(training_features, fold, seed)
        normalizer = _fit_normalizer(scores, training_sizes, fold.response)
        training_features = normalizer.transform(scores, training_sizes)
        normalizer = replace(normalizer, score_layer=score_layer)
    else:
        normalizer = _fit_normalizer(training_features, training_sizes, fold.response)
        training_features = normalizer.transform(training_features, training_sizes)
    features = normalizer.transform(fitted.features, sizes)
    features[fold.bag_indices] = training_features
    return FittedAggregator(SizeNormalizedAggregator(fitted.aggregator, normalizer), features)


def _fit_score_layer(
    features: Features, fold: TrainingFold, seed: int
) -> tuple[Features, Features]:
    """Return a ridge regression of the response as one layer, and its out-of-fold scores."""
    adjuster, features = fold.adjust_for_sites(features, seed) or (None, features)
    matrix = StandardizedMatrix.from_features(features, np.ones(len(features)))
    ridge, scores = fit_ridge_regression(matrix, fold.response, fold.inner_folds)
    if adjuster:
        ridge = adjuster.compose(ridge)
    return np.vstack([ridge.weights, ridge.bias]).astype(np.float32), scores.astype(np.float32)


def _fit_normalizer(features: Features, sizes: IndexArray, response: FloatArray) -> SizeNormalizer:
    """Fit each column's variance as a power of the size, by gamma regression."""
    log_reference = np.log(sizes).mean()
    log_ratios = (np.log(sizes) - log_reference)[:, None]
    # What the label explains is signal, and must not be mistaken for noise and shrunk.
    design = np.column_stack([np.ones(len(sizes)), response])
    residuals = features - design @ np.linalg.lstsq(design, features)[0]
    squared_residuals = np.square(residuals) + 1e-30
    exponents = np.zeros(features.shape[1])
    for _ in range(_ITERATIONS):
        normalized = squared_residuals * np.exp(2 * log_ratios * exponents)
        gradients = (normalized * log_ratios).sum(axis=0) / normalized.sum(axis=0)
        exponents = (exponents - gradients / (2 * log_ratios.var())).clip(*_EXPONENT_BOUNDS)
    # Any other center than the precision-weighted mean would shift large bags against small ones.
    precisions = np.exp(2 * log_ratios * exponents)
    center = np.average(features, axis=0, weights=precisions)
    return SizeNormalizer(
        center.astype(np.float32),
        exponents.astype(np.float32),
        float(np.exp(log_reference)),
        int(sizes.min()),
        int(sizes.max()),
    )
