"""Metrics whose intervals and paired tests come from the delete-one-group jackknife."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from featboost.heads.concordance import count_concordant_pairs
from featboost.heads.ridge import FloatArray
from featboost.metrics.protocol import Bounds, ScoreDifference
from featboost.samples.table import GroupIdArray

_MIN_GROUPS = 3
_MAX_EXPONENT = 50


@dataclass(frozen=True, eq=False)
class JackknifeMetric:
    """One score that is a function of sums over rows.

    Parameters
    ----------
    name : str
    terms : array of shape (row_count, term_count)
    formula : callable
        Takes the sum of each column of `terms`, and returns the score.
    bounds : (float, float)
        The score's range.
    null_score : float
        The score of uninformative predictions.
    """

    name: str
    terms: FloatArray
    formula: Callable[..., FloatArray]
    bounds: Bounds
    null_score: float = 0

    @property
    def value(self) -> float:
        return float(self._apply_formula(self.terms.sum(axis=0)))

    def compute_scores(self) -> dict[str, float]:
        return {self.name: self.value}

    def compute_intervals(self, groups: GroupIdArray, seed: int = 0) -> dict[str, Bounds]:
        """Return the 95% interval, computed on a logarithmic or logit scale."""
        return {self.name: self._compute_interval(self._compute_replicates(groups))}

    def compute_differences(
        self, baseline: Self, groups: GroupIdArray
    ) -> dict[str, ScoreDifference]:
        from scipy.special import stdtr

        replicates = self._compute_replicates(groups) - baseline._compute_replicates(groups)
        if len(replicates) < _MIN_GROUPS or not np.isfinite(replicates).all():
            return {}
        difference = self.value - baseline.value
        half_width, standard_error, degrees_of_freedom = _estimate_error(replicates)
        statistic = abs(difference) / max(standard_error, 1e-12)
        return {
            self.name: ScoreDifference(
                difference,
                low=difference - half_width,
                high=difference + half_width,
                p_value=float(2 * stdtr(degrees_of_freedom, -statistic)),
                score=self.value,
                baseline_score=baseline.value,
            )
        }

    def _compute_replicates(self, groups: GroupIdArray) -> FloatArray:
        """Return the score without each group in turn."""
        group_indices = np.unique(groups, return_inverse=True)[1]
        sums = np.array([np.bincount(group_indices, column) for column in self.terms.T])
        return self._apply_formula(sums.sum(axis=1, keepdims=True) - sums)

    def _compute_interval(self, replicates: FloatArray) -> Bounds:
        value = self.value
        if len(replicates) < _MIN_GROUPS or np.isnan(replicates).any() or np.isnan(value):
            return np.nan, np.nan
        minimum, maximum = self.bounds
        lower_margin = value - minimum
        upper_margin = maximum - value
        if min(lower_margin, upper_margin) < 1e-12:
            # The variance is 0, so use the exact binomial bound on the fraction of deviating groups.
            shift = (1 - 0.025 ** (1 / len(replicates))) * (self.null_score - value)
            return value + min(shift, 0), value + max(shift, 0)
        half_width = _estimate_error(replicates).half_width
        # An infinite margin contributes 0, which turns the logit scale into a logarithmic one.
        factor = np.exp(min(half_width / lower_margin + half_width / upper_margin, _MAX_EXPONENT))
        if np.isinf(maximum):
            return minimum + lower_margin / factor, minimum + lower_margin * factor
        if np.isinf(minimum):
            return maximum - upper_margin * factor, maximum - upper_margin / factor
        odds = lower_margin / upper_margin
        width = maximum - minimum
        return maximum - width / (1 + odds / factor), maximum - width / (1 + odds * factor)

    def _apply_formula(self, sums: FloatArray) -> FloatArray:
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.formula(*sums)
        return np.where(np.isfinite(values), np.clip(values, *self.bounds), np.nan)


class _JackknifeError(NamedTuple):
    half_width: float
    standard_error: float
    degrees_of_freedom: float


def _estimate_error(replicates: FloatArray) -> _JackknifeError:
    from scipy.special import stdtrit

    squares = np.square(replicates - replicates.mean())
    degrees_of_freedom = len(replicates) - 1.0
    standard_error = float(np.sqrt(degrees_of_freedom * squares.mean()))
    # Satterthwaite's approximation: a few groups may hold most of the variance.
    dispersion = np.square(squares - squares.mean()).sum()
    if dispersion > 0:
        degrees_of_freedom = min(degrees_of_freedom, float(2 * squares.sum() ** 2 / dispersion))
    half_width = float(stdtrit(degrees_of_freedom, 0.975) * standard_error)
    return _JackknifeError(half_width, standard_error, degrees_of_freedom)


class _Moments(NamedTuple):
    true_variance: FloatArray
    predicted_variance: FloatArray
    covariance: FloatArray
    squared_bias: FloatArray


def build_mae(y_true: FloatArray, y_pred: FloatArray) -> JackknifeMetric:
    """Build the mean absolute error."""
    terms = np.column_stack([np.ones(len(y_true)), np.abs(y_pred - y_true)])
    return JackknifeMetric("mae", terms, lambda count, error: error / count, (0, np.inf))


def build_r2(y_true: FloatArray, y_pred: FloatArray) -> JackknifeMetric:
    """Build the coefficient of determination."""

    def compute_r2(moments: _Moments) -> FloatArray:
        explained = 2 * moments.covariance - moments.predicted_variance - moments.squared_bias
        return explained / moments.true_variance

    return _build_moment_metric("r2", y_true, y_pred, compute_r2, minimum=-np.inf)


def build_pearson(y_true: FloatArray, y_pred: FloatArray) -> JackknifeMetric:
    """Build Pearson's correlation coefficient."""

    def compute_correlation(moments: _Moments) -> FloatArray:
        return moments.covariance / np.sqrt(moments.true_variance * moments.predicted_variance)

    return _build_moment_metric("pearson", y_true, y_pred, compute_correlation, minimum=-1)


def build_quadratic_kappa(y_true: FloatArray, y_pred: FloatArray) -> JackknifeMetric:
    """Build Cohen's kappa with quadratic weights, from grade indices."""

    def compute_kappa(moments: _Moments) -> FloatArray:
        total = moments.true_variance + moments.predicted_variance + moments.squared_bias
        return 2 * moments.covariance / total

    return _build_moment_metric("kappa", y_true, y_pred, compute_kappa, minimum=-1)


def build_c_index(times: FloatArray, events: FloatArray, risks: FloatArray) -> JackknifeMetric:
    """Build Harrell's concordance index."""
    terms = np.column_stack(count_concordant_pairs(times, events, risks))
    total_concordant, total_comparable = terms.sum(axis=0)

    def compute_c_index(concordant: FloatArray, comparable: FloatArray) -> FloatArray:
        # Each pair is counted at both of its rows, and deleting either row removes it.
        return (2 * concordant - total_concordant) / (2 * comparable - total_comparable)

    return JackknifeMetric("c_index", terms, compute_c_index, (0, 1), null_score=0.5)


def _build_moment_metric(
    name: str,
    y_true: FloatArray,
    y_pred: FloatArray,
    formula: Callable[[_Moments], FloatArray],
    minimum: float,
) -> JackknifeMetric:
    scale = np.abs(y_true - y_true.mean()).max() or 1
    x = (y_true - y_true.mean()) / scale
    y = (y_pred - y_true.mean()) / scale

    def score_sums(count: FloatArray, *sums: FloatArray) -> FloatArray:
        mean_x, mean_y, mean_xx, mean_yy, mean_xy = (total / count for total in sums)
        # Rounding can make the variance of a constant slightly nonzero.
        variance_x, variance_y = (
            np.where(variance > 1e-13, variance, 0)
            for variance in (mean_xx - mean_x * mean_x, mean_yy - mean_y * mean_y)
        )
        covariance = mean_xy - mean_x * mean_y
        return formula(_Moments(variance_x, variance_y, covariance, (mean_x - mean_y) ** 2))

    terms = np.column_stack([np.ones(len(x)), x, y, x * x, y * y, x * y])
    return JackknifeMetric(name, terms, score_sums, (minimum, 1))
