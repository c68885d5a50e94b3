"""Removing the effect of the site, such as a hospital's scanner or stain, from features.

Features are modelled as a site's offset plus a linear effect of the label. Only differences within
a site identify the label's effect, and under strong confounding few rows have them. So that effect
is denoised by empirical Bayes, and the rest of the differences between sites is their offsets.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from featboost.bags.batch import Batch
from featboost.bags.standardization import fit_standardization
from featboost.heads.ridge import (
    FloatArray,
    Ridge,
    StandardizedMatrix,
    assign_round_robin_folds,
    fit_ridge_regression,
)
from featboost.samples.table import GroupIdArray, IndexArray
from featboost.store import Features

_MAX_COMPONENTS = 96
_MAX_FITTING_ROWS = 2048
# The prior variance of the label's effect along a component is `scale * variance ** exponent`.
_PRIOR_SCALES = np.exp(np.linspace(-9, 3, 25))
_PRIOR_EXPONENTS = np.linspace(0.5, 2, 7)
# In the prior's likelihood, all remaining dimensions count as at most this many components.
_MAX_REMAINDER_WEIGHT = 32
# An offset is shrunk as if its site had this many more rows without one.
_PRIOR_ROW_COUNT = 1
# A noisy label is assumed to understate its effect by at most this factor.
_MAX_ATTENUATION = 8
# Adjusting costs some accuracy, so it needs this much evidence of a site effect: deliberately little.
_MIN_Z_SCORE = 1
# A site that explains less of the label's variance than this is no useful shortcut.
_MIN_EXPLAINED_VARIANCE = 0.03
# Linear scores reach a head correlated with the label by at least this many standard errors.
_MIN_SCORE_Z = 6
_MAX_IMPOSED_CORRELATION = 0.3


@dataclass(frozen=True, eq=False)
class SiteAdjuster:
    """Estimates a row's site offset from its own features, and subtracts it. It needs no site.

    The offset is `(features - mean) @ weights @ offsets`. If `score_layer` is not empty, a linear
    layer follows, with its bias as the last row.
    """

    mean: Features
    weights: Features
    offsets: Features
    score_layer: Features = field(default_factory=lambda: np.empty((0, 0), np.float32))

    def transform(self, features: Features) -> Features:
        offsets = (features @ self.weights - self.mean @ self.weights) @ self.offsets
        adjusted = (features - offsets).astype(np.float32, copy=False)
        if self.score_layer.size:
            return adjusted @ self.score_layer[:-1] + self.score_layer[-1]
        return adjusted

    def shift_bags(self, batch: Batch) -> Batch:
        """Move each bag by the offset of its mean, which keeps the differences among its instances."""
        means = batch.segments.compute_means(batch.features, float)
        features = batch.segments.repeat_rows(self.transform(means) - means)
        features += batch.features
        return replace(batch, features=features)

    def compose(self, ridge: Ridge) -> Ridge:
        """Return the linear model that applies `transform`, and then `ridge`."""
        correction = self.weights @ (self.offsets @ ridge.weights)
        return Ridge(ridge.weights - correction, ridge.bias + self.mean @ correction)


class SiteAdjustment(NamedTuple):
    """An adjuster, and its training rows' features without their known sites' offsets."""

    adjuster: SiteAdjuster
    features: Features


@dataclass(frozen=True, eq=False)
class _Covariance:
    """`variances` along principal `components`, and one last variance for all other directions."""

    components: FloatArray
    variances: FloatArray

    @classmethod
    def fit(cls, residuals: FloatArray, seed: int) -> Self:
        from sklearn.utils.extmath import randomized_svd

        rows = np.random.RandomState(seed).permutation(len(residuals))[:_MAX_FITTING_ROWS]
        # Variances are measured on other rows, since those that gave the components inflate them.
        fitting, held_out = residuals[rows[::2]], residuals[rows[1::2]]
        component_count = min(_MAX_COMPONENTS, *fitting.shape)
        *_, components = randomized_svd(fitting, component_count, n_iter=1, random_state=seed)
        variances = np.square(held_out @ components.T).mean(axis=0)
        total = np.square(held_out).sum(axis=1).mean()
        remainder = (total - variances.sum()) / max(residuals.shape[1] - component_count, 1)
        return cls(
            components, np.maximum(np.r_[variances, remainder], 1e-4 * variances.mean() + 1e-9)
        )

    def scale_components(self, vectors: FloatArray, factors: FloatArray) -> FloatArray:
        """Multiply `vectors` by one of `factors` along each direction that `variances` has."""
        excess = (vectors @ self.components.T) * (factors[:-1] - factors[-1])
        return excess @ self.components + factors[-1] * vectors

    def denoise(self, effect: FloatArray, noise_ratio: float) -> FloatArray:
        """Return the posterior mean of `effect`, whose error has `noise_ratio` times this covariance."""
        squares = np.square(self.components @ effect)
        remainder_count = len(effect) - len(squares)
        squares = np.r_[squares, max(effect @ effect - squares.sum(), 0) / max(remainder_count, 1)]
        counts = np.r_[np.ones(len(squares) - 1), min(remainder_count, _MAX_REMAINDER_WEIGHT)]
        unit = np.exp(np.average(np.log(self.variances), weights=counts))
        shapes = unit * (self.variances / unit) ** _PRIOR_EXPONENTS[:, None]
        priors = np.multiply.outer(_PRIOR_SCALES, shapes).reshape(-1, len(squares))
        totals = priors + noise_ratio * self.variances
        best = ((np.log(totals) + squares / totals) @ counts).argmin()
        return self.scale_components(effect, priors[best] / totals[best])


def subtract_site_means(values: FloatArray, sites: IndexArray) -> FloatArray:
    """Return the part of each column of `values` that varies within sites."""
    site_indices = np.unique(sites, return_inverse=True)[1]
    return values - _compute_site_means(values, site_indices)[site_indices]


def fit_site_adjustment(
    features: Features,
    response: FloatArray,
    sites: IndexArray,
    groups: GroupIdArray,
    seed: int,
    is_noisy: bool = False,
) -> SiteAdjustment | None:
    """Fit on training rows, whose labels are the numeric columns of `response`.

    `is_noisy` says that the one column measures what the features show with error, as a survival
    time measures risk. Returns None if the features do not show the site among rows of the same label.
    """
    _, site_indices, site_sizes = np.unique(sites, return_inverse=True, return_counts=True)
    if len(site_sizes) < 2 or not _has_site_effect(features, response, site_indices, groups, seed):
        return None
    mean, scale = fit_standardization(features)
    standardized = (features - mean) * scale
    labels, within_labels = _decorrelate_labels(response, site_indices)
    site_means = _compute_site_means(standardized, site_indices)
    information = np.square(within_labels).sum(axis=0) + 1e-6
    effects = within_labels.T @ standardized / information[:, None]
    residuals = standardized
    residuals -= site_means[site_indices]
    residuals -= within_labels @ effects
    covariance = _Covariance.fit(residuals, seed)
    for column, effect in enumerate(effects):
        design_effect = _compute_design_effect(within_labels[:, column], residuals, groups)
        effects[column] = covariance.denoise(effect, design_effect / information[column])
    label_means = _compute_site_means(labels, site_indices)
    if is_noisy:
        label_variance = float(information[0]) / len(sites)
        label_means = _disattenuate(label_means, site_means, effects[0], label_variance, covariance)
    offsets = site_means - label_means @ effects
    offsets *= (site_sizes / (site_sizes + _PRIOR_ROW_COUNT))[:, None]
    # The posterior mean of a row's offset, with a flat prior on its label so as to leave that alone.
    factors = offsets * np.sqrt(site_sizes / len(sites))[:, None]
    directions = np.vstack([factors, effects / np.maximum(np.abs(effects).max(), 1e-20)])
    whitened = covariance.scale_components(directions, 1 / covariance.variances)
    prior_precisions = np.r_[np.ones(len(factors)), np.full(len(effects), 1e-6)]
    weights = np.linalg.solve(whitened @ directions.T + np.diag(prior_precisions), whitened)
    adjuster = SiteAdjuster(
        mean,
        (weights[: len(factors)] * scale).T.astype(np.float32),
        (factors / scale).astype(np.float32),
    )
    known_offsets = (offsets / scale).astype(np.float32)[site_indices]
    return SiteAdjustment(adjuster, adjuster.transform(features - known_offsets))


def is_site_informative(response: FloatArray, sites: IndexArray) -> bool:
    """Whether `sites` explain clearly more of a column of `response` than they would by chance."""
    residual_variances = subtract_site_means(response, sites).var(axis=0)
    explained = 1 - residual_variances / np.maximum(response.var(axis=0), 1e-12)
    degrees_of_freedom = len(np.unique(sites)) - 1
    margin = max(3 * np.sqrt(2 * degrees_of_freedom) / len(sites), _MIN_EXPLAINED_VARIANCE)
    return bool(explained.max() > degrees_of_freedom / len(sites) + margin)


def reduce_to_scores(
    adjustment: SiteAdjustment, response: FloatArray, folds: list[IndexArray]
) -> SiteAdjustment:
    """Replace the adjusted features by a ridge regression's scores, out-of-fold for training rows.

    A site still shows in the adjusted features' variances and tails, which trees and kernels find.
    `response` is standardized.
    """
    matrix = StandardizedMatrix.from_features(adjustment.features, np.ones(len(response)))
    ridge, scores = fit_ridge_regression(matrix, response, folds)
    # Denoising can shrink the label's effect below its sampling error, which turns out-of-fold scores
    # against the label. A head would then invert a score that is right on new rows.
    min_correlation = min(_MIN_SCORE_Z / np.sqrt(len(response)), _MAX_IMPOSED_CORRELATION)
    min_covariances = min_correlation * scores.std(axis=0)
    scores += np.maximum(min_covariances - (scores * response).mean(axis=0), 0) * response
    score_layer = np.vstack([ridge.weights, ridge.bias]).astype(np.float32)
    return SiteAdjustment(
        replace(adjustment.adjuster, score_layer=score_layer), scores.astype("f4")
    )


def _disattenuate(
    label_means: FloatArray,
    site_means: FloatArray,
    effect: FloatArray,
    label_variance: float,
    covariance: _Covariance,
) -> FloatArray:
    """Return how far along `effect` each site's case mix moves it.

    An effect that is fitted to a noisy label is too small, so `label_means` understate that, by up to
    the label's reliability. A second estimate is the projection of `site_means` on the effect, with
    which an offset aligns only by chance. This is their precision-weighted mean.
    """
    whitened = covariance.scale_components(
        np.vstack([effect, site_means]), 1 / covariance.variances
    )
    effect_norm = float(whitened[0] @ effect) + 1e-12
    projections = site_means @ whitened[0] / effect_norm
    # The variance of an offset along the effect, relative to the noise, if it is like that along
    # the principal components.
    squares = np.square(site_means @ covariance.components.T) / covariance.variances[:-1]
    projection_variances = squares.mean(axis=1) / effect_norm
    max_excess = min(1 / (effect_norm * label_variance), _MAX_ATTENUATION - 1)
    prior_variances = np.square(max_excess * label_means[:, 0])
    gains = prior_variances / (prior_variances + projection_variances + 1e-12)
    return label_means + gains[:, None] * (projections[:, None] - label_means)


def _has_site_effect(
    features: Features,
    response: FloatArray,
    site_indices: IndexArray,
    groups: GroupIdArray,
    seed: int,
) -> bool:
    """Test whether out-of-fold predictions of the site correlate with it, given the label."""
    rows = np.random.RandomState(seed).permutation(len(features))[:_MAX_FITTING_ROWS]
    design = np.column_stack([np.ones(len(rows)), response[rows]])
    indicators = np.eye(site_indices.max() + 1)[site_indices[rows]]
    indicators -= indicators.mean(axis=0)
    matrix = StandardizedMatrix.from_features(features[rows], np.ones(len(rows)))
    folds = assign_round_robin_folds(site_indices[rows], groups[rows], seed)
    _, scores = fit_ridge_regression(matrix, indicators, folds)
    site_residuals, score_residuals = (
        values - design @ np.linalg.lstsq(design, values)[0] for values in (indicators, scores)
    )
    products = (site_residuals * score_residuals).sum(axis=1)
    return bool(products.sum() > _MIN_Z_SCORE * np.linalg.norm(products) + 1e-6)


def _compute_site_means(values: FloatArray, site_indices: IndexArray) -> FloatArray:
    site_count = site_indices.max() + 1
    return np.array([values[site_indices == index].mean(axis=0) for index in range(site_count)])


def _decorrelate_labels(
    response: FloatArray, site_indices: IndexArray
) -> tuple[Features, Features]:
    """Return `response` and its within-site part, in a basis where both have orthogonal columns."""
    basis, singular_values, _ = np.linalg.svd(response - response.mean(axis=0), full_matrices=False)
    labels = basis[:, singular_values >= 1e-6 * singular_values[0]] * np.sqrt(len(response))
    within_labels = subtract_site_means(labels, site_indices)
    _, rotation = np.linalg.eigh(within_labels.T @ within_labels)
    return (labels @ rotation).astype(np.float32), (within_labels @ rotation).astype(np.float32)


def _compute_design_effect(
    labels: FloatArray, residuals: FloatArray, groups: GroupIdArray
) -> float:
    """Return the factor by which the rows of a group, being alike, inflate an effect's variance."""
    from scipy.sparse import csr_array

    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sums = csr_array((labels, (group_indices, np.arange(len(labels))))) @ residuals
    independent = np.square(labels) @ np.einsum("ij,ij->i", residuals, residuals)
    return max(float(np.square(group_sums).sum() / (independent + 1e-20)), 1)
