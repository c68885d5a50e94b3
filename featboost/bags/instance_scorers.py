"""Linear scores of single instances, fitted to the labels of their bags."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from featboost.bags.batch import Batch
from featboost.store import Features

_MAX_COMPONENTS = 64
_MAX_SVD_ROWS = 8192
_MAX_CANDIDATES = 256
_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class Whitening:
    """The instances' inverse covariance: exact along principal `components`, isotropic elsewhere."""

    components: Features
    component_precisions: Features
    residual_precision: float

    @classmethod
    def fit(cls, features: Features, random: np.random.RandomState) -> Self:
        from sklearn.utils.extmath import randomized_svd

        sample = features[:: len(features) // _MAX_SVD_ROWS + 1]
        row_count, feature_count = sample.shape
        _, singular_values, components = randomized_svd(
            sample,
            min(_MAX_COMPONENTS, row_count, feature_count),
            n_oversamples=0,
            n_iter=1,
            power_iteration_normalizer="LU",
            random_state=random,
            flip_sign=False,
        )
        variances = singular_values**2 / row_count
        total_variance = float(np.vdot(sample, sample)) / row_count
        residual_dimensions = max(feature_count - len(components), 1)
        residual_variance = max(total_variance - variances.sum(), 0) / residual_dimensions
        # Few rows underestimate the small variances, so the regularization grows as they decrease.
        ridge = (0.3 + 5 * feature_count / row_count) * total_variance / feature_count + 1e-6
        return cls(components.T, 1 / (variances + ridge), float(1 / (residual_variance + ridge)))

    def compute_discriminants(self, differences: Features) -> Features:
        """Return Fisher's discriminant for each column of mean `differences`, at unit variance."""
        excess_precisions = (self.component_precisions - self.residual_precision)[:, None]
        principal = self.components @ (excess_precisions * (self.components.T @ differences))
        discriminants = self.residual_precision * differences + principal
        variances = (discriminants * differences).sum(axis=0)
        discriminants /= np.sqrt(np.maximum(variances, 1e-12))
        return discriminants

    def compute_squared_norms(self, features: Features) -> Features:
        """Return each row's squared Mahalanobis distance from the origin."""
        excess_precisions = self.component_precisions - self.residual_precision
        principal = np.square(features @ self.components) @ excess_precisions
        return self.residual_precision * np.einsum("ij,ij->i", features, features) + principal


def fit_instance_scorers(
    batch: Batch, whitening: Whitening, contrasts: Features, random: np.random.RandomState
) -> Features:
    """For each column of `contrasts`, fit a direction whose top instances are in its positive bags.

    A column has one row per bag, sums to 0, and is 0 for held-out bags. `batch` is centered.
    """
    features, segments = batch.features, batch.segments
    # The bags' means do not show a rare kind of instance, so an outlier is a second initialization.
    outliers = _select_outliers(batch, whitening, contrasts, random)
    differences = np.hstack([outliers, segments.compute_means(features).T @ contrasts])
    tiled_contrasts = np.tile(contrasts, 2)
    instance_contrasts = segments.repeat_rows(tiled_contrasts)
    for _ in range(_ITERATIONS):
        scores = features @ whitening.compute_discriminants(differences)
        _, weights = segments.compute_soft_maxima(scores)
        differences = features.T @ (weights * instance_contrasts)
    directions = whitening.compute_discriminants(differences)
    soft_maxima, _ = segments.compute_soft_maxima(features @ directions)
    best_initializations = _correlate_columns(soft_maxima, tiled_contrasts).reshape(2, -1).argmax(0)
    column_count = contrasts.shape[1]
    return directions[:, np.arange(column_count) + column_count * best_initializations]


def _select_outliers(
    batch: Batch, whitening: Whitening, contrasts: Features, random: np.random.RandomState
) -> Features:
    """For each contrast, select the bag outlier whose similarity to other bags predicts it best."""
    features, segments = batch.features, batch.segments
    bag_indices = np.arange(len(batch))
    norms = whitening.compute_squared_norms(features)
    outlier_rows = np.lexsort((-norms, segments.repeat_rows(bag_indices)))[segments.starts]
    candidate_bags = random.permutation(len(batch))[:_MAX_CANDIDATES]
    candidates = features[outlier_rows[candidate_bags]].T
    projections = features @ whitening.compute_discriminants(candidates)
    # A candidate is trivially similar to its own bag, which is excluded.
    is_other_bag = bag_indices[:, None] != candidate_bags
    similarities = segments.reduce(np.maximum, projections) * is_other_bag
    is_used = (contrasts != 0).astype(np.float32)
    counts = np.maximum(is_other_bag.T @ is_used, 1)
    sums = similarities.T @ is_used
    squares = np.square(similarities).T @ is_used
    covariances = similarities.T @ contrasts - sums / counts * (is_other_bag.T @ contrasts)
    correlations = covariances / np.sqrt(np.maximum(squares - sums**2 / counts, 1e-12))
    is_positive = contrasts[candidate_bags] > 0
    return candidates[:, np.where(is_positive, correlations, -np.inf).argmax(axis=0)]


def _correlate_columns(values: Features, contrasts: Features) -> Features:
    """Return the columns' correlations, up to a factor, over the bags whose contrast is not 0."""
    is_used = contrasts != 0
    means = (values * is_used).sum(axis=0) / np.maximum(is_used.sum(axis=0), 1)
    centered = (values - means) * is_used
    return (centered * contrasts).sum(axis=0) / np.maximum(np.linalg.norm(centered, axis=0), 1e-12)
