"""Kaplan-Meier curves, time-dependent AUC and hazard ratios, for right-censored times."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featboost.metrics.classification import FloatArray
from featboost.metrics.jackknife import JackknifeMetric
from featboost.samples.table import GroupIdArray, IndexArray

_MAX_NEWTON_STEPS = 50
_LIKELIHOOD_TOLERANCE = 1e-10
# Per standard deviation of a column. A larger error means that the likelihood has no maximum.
_MAX_STANDARD_ERROR = 100


class SurvivalCurve(NamedTuple):
    """A step function that starts at time 0, with its pointwise 95% confidence band."""

    times: FloatArray
    survival: FloatArray
    low: FloatArray
    high: FloatArray


class CoxEstimates(NamedTuple):
    """Log hazard ratios and their standard errors, both NaN where one is not estimable."""

    coefficients: FloatArray
    standard_errors: FloatArray


def estimate_kaplan_meier(times: FloatArray, events: FloatArray) -> SurvivalCurve:
    """Return the Kaplan-Meier curve, with Greenwood's band on the log-log scale."""
    from scipy.stats import CensoredData, ecdf

    curve = ecdf(CensoredData.right_censored(times, events == 0)).sf
    # The band is undefined where the curve is 0 or 1, and is given no width there.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        band = curve.confidence_interval(method="log-log")
    low, high = (
        np.where(np.isnan(bound.probabilities), curve.probabilities, bound.probabilities)
        for bound in band
    )
    return SurvivalCurve(
        np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], np.r_[1, low], np.r_[1, high]
    )


def build_time_dependent_auc(
    times: FloatArray, events: FloatArray, risks: FloatArray, horizon: float
) -> JackknifeMetric:
    """Build the cumulative/dynamic AUC at `horizon` (Uno et al. 2007).

    It compares rows with an event by `horizon`, weighted by the inverse probability of being
    uncensored, with the rows that are still at risk after it.
    """
    is_case = (times <= horizon) & (events > 0)
    is_control = times > horizon
    case_weights = np.zeros(len(times))
    case_weights[is_case] = 1 / _estimate_censoring_survival(times, events)[is_case]
    ranks = np.unique(risks, return_inverse=True)[1]
    cases = np.bincount(ranks, case_weights)
    controls = np.bincount(ranks, is_control)
    controls_below = (controls.cumsum() - controls / 2)[ranks]
    cases_above = cases.sum() - (cases.cumsum() - cases / 2)[ranks]
    concordant = case_weights * controls_below + is_control * cases_above
    total_concordant = concordant.sum() / 2
    totals = cases.sum(), controls.sum()

    def compute_auc(
        concordant: FloatArray, case_weight: FloatArray, control_count: FloatArray
    ) -> FloatArray:
        # Each pair is counted at both of its rows, and deleting either row removes it.
        pair_weight = case_weight * totals[1] + control_count * totals[0] - totals[0] * totals[1]
        pair_weight = np.where(pair_weight > 1e-9 * totals[0] * totals[1], pair_weight, np.nan)
        return (concordant - total_concordant) / pair_weight

    terms = np.column_stack([concordant, case_weights, is_control])
    return JackknifeMetric("auc", terms, compute_auc, (0, 1), null_score=0.5)


def fit_hazard_ratios(
    matrix: FloatArray, times: FloatArray, events: FloatArray, groups: GroupIdArray
) -> CoxEstimates:
    """Fit an unpenalized Cox model of the columns of `matrix`, with Efron's correction for ties.

    If rows share a group, the standard errors are cluster-robust (Lin and Wei 1989).
    """
    coefficients = np.full(matrix.shape[1], np.nan)
    standard_errors = coefficients.copy()
    centered = matrix - matrix.mean(axis=0)
    columns = _find_independent_columns(centered)
    if not columns or not events.any():
        return CoxEstimates(coefficients, standard_errors)
    scales = centered[:, columns].std(axis=0)
    likelihood = _EfronLikelihood(centered[:, columns] / scales, times, events > 0)
    weights, state = _maximize_likelihood(likelihood, len(columns))
    # The small ridge gives a flat direction an infinite variance, where a pseudo-inverse gives 0.
    covariance = np.linalg.inv(state.information + 1e-9 * np.eye(len(columns)))
    errors = np.sqrt(np.abs(np.diag(covariance)))
    is_estimable = errors < _MAX_STANDARD_ERROR
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    if len(group_ids) < len(groups):
        influence = np.zeros((len(group_ids), len(columns)))
        np.add.at(influence, group_indices, state.score_residuals @ covariance)
        errors = np.linalg.norm(influence, axis=0)
        is_estimable &= len(group_ids) > len(columns) + 1
    coefficients[columns] = np.where(is_estimable, weights / scales, np.nan)
    standard_errors[columns] = np.where(is_estimable, errors / scales, np.nan)
    return CoxEstimates(coefficients, standard_errors)


def _estimate_censoring_survival(times: FloatArray, events: FloatArray) -> FloatArray:
    """Return the reverse Kaplan-Meier estimate at each row's time. At a tie, events come first."""
    _, ranks, counts = np.unique(times, return_inverse=True, return_counts=True)
    event_counts = np.bincount(ranks, events > 0)
    at_risk_counts = counts[::-1].cumsum()[::-1] - event_counts
    survival: FloatArray = np.cumprod(1 - (counts - event_counts) / np.maximum(at_risk_counts, 1))
    return survival[ranks]


def _find_independent_columns(centered: FloatArray) -> list[int]:
    """Return the columns that are not constant or a linear combination of earlier ones."""
    columns: list[int] = []
    basis = np.empty((len(centered), 0))
    for index, column in enumerate(centered.T):
        residual = column - basis @ (basis.T @ column)
        norm = np.linalg.norm(residual)
        if np.ptp(column) > 0 and norm > 1e-7 * np.linalg.norm(column):
            columns.append(index)
            basis = np.column_stack([basis, residual / norm])
    return columns


class _LikelihoodState(NamedTuple):
    value: float
    information: FloatArray
    score_residuals: FloatArray


class _EfronLikelihood:
    """Cox's log partial likelihood. It has one term per event, in order of time."""

    def __init__(self, matrix: FloatArray, times: FloatArray, is_event: NDArray[np.bool_]) -> None:
        self.matrix = matrix
        self.is_event = is_event
        self.ranks = np.unique(times, return_inverse=True)[1]
        self.rank_count = int(self.ranks.max()) + 1
        self.term_ranks = np.sort(self.ranks[is_event])
        self.tie_counts = np.bincount(self.term_ranks, minlength=self.rank_count)
        tie_positions = np.arange(len(self.term_ranks)) - np.searchsorted(
            self.term_ranks, self.term_ranks
        )
        # The fraction of the tied events that has left the risk set in each term.
        self.fractions = (tie_positions / self.tie_counts[self.term_ranks])[:, None]

    def evaluate(self, weights: FloatArray) -> _LikelihoodState:
        log_hazards = self.matrix @ weights
        log_hazards = np.maximum(log_hazards - log_hazards.max(), -300)
        hazards = np.exp(log_hazards)[:, None]
        moments = np.hstack([hazards, hazards * self.matrix])
        at_risk = self._sum_by_rank(self.ranks, moments)[::-1].cumsum(axis=0)[::-1]
        tied = self._sum_by_rank(self.ranks[self.is_event], moments[self.is_event])
        sums = at_risk[self.term_ranks] - self.fractions * tied[self.term_ranks]
        denominators = sums[:, :1]
        means = sums[:, 1:] / denominators
        expected_events = hazards * self._accumulate_terms(1 / denominators)
        rank_means = self._sum_by_rank(self.term_ranks, means)
        rank_means /= np.maximum(self.tie_counts, 1)[:, None]
        residuals = self.is_event[:, None] * (self.matrix - rank_means[self.ranks])
        residuals -= expected_events * self.matrix
        residuals += hazards * self._accumulate_terms(means / denominators)
        return _LikelihoodState(
            value=float(log_hazards[self.is_event].sum() - np.log(denominators).sum()),
            information=(expected_events * self.matrix).T @ self.matrix - means.T @ means,
            score_residuals=residuals,
        )

    def _accumulate_terms(self, values: FloatArray) -> FloatArray:
        """Return, for each row, the sum of `values` weighted by its membership in each risk set."""
        totals = self._sum_by_rank(self.term_ranks, values).cumsum(axis=0)
        departed = self._sum_by_rank(self.term_ranks, self.fractions * values)
        return totals[self.ranks] - self.is_event[:, None] * departed[self.ranks]

    def _sum_by_rank(self, ranks: IndexArray, values: FloatArray) -> FloatArray:
        return np.column_stack([np.bincount(ranks, column, self.rank_count) for column in values.T])


def _maximize_likelihood(
    likelihood: _EfronLikelihood, column_count: int
) -> tuple[FloatArray, _LikelihoodState]:
    """Run Newton's method from 0, halving any step that lowers the likelihood."""
    weights = np.zeros(column_count)
    state = likelihood.evaluate(weights)
    step_size = 1.0
    for _ in range(_MAX_NEWTON_STEPS):
        gradient = state.score_residuals.sum(axis=0)
        step = np.linalg.lstsq(state.information, gradient)[0]
        if step @ gradient < _LIKELIHOOD_TOLERANCE:
            break
        candidate = likelihood.evaluate(weights + step_size * step)
        if candidate.value >= state.value:
            weights = weights + step_size * step
            state = candidate
            step_size = 1.0
        else:
            step_size /= 2
    return weights, state
