"""95% confidence intervals of each class's one-against-rest scores.

They are Clopper-Pearson intervals at an effective sample size, which accounts for the correlation
within groups (Korn and Graubard 1998). A bootstrap per class would cost too much with many classes.
"""

import numpy as np

from featboost.metrics.classification import ClassificationMetrics, FloatArray
from featboost.samples.table import GroupIdArray

# With few events the variance estimate is unreliable, so it is shrunk towards that of fully
# correlated groups, with this weight in units of informative groups.
_PRIOR_GROUP_COUNT = 1.5


def compute_class_intervals(
    metrics: ClassificationMetrics, groups: GroupIdArray
) -> dict[str, FloatArray]:
    """Return the bounds of each score as a classes × 2 array, with NaN where it is undefined."""
    sums = metrics.sum_by_group(np.unique(groups, return_inverse=True)[1])
    negatives = sums.actual.sum(axis=1, keepdims=True) - sums.actual
    false_positives = sums.predicted - sums.correct
    # F1 is a monotonic function of the Jaccard index, which is a proportion.
    jaccard = _compute_proportion_bounds(sums.correct, sums.actual + false_positives)
    with np.errstate(invalid="ignore", divide="ignore"):
        auc = metrics.compute_class_scores()["auc"]
        residuals = (sums.positive_placements - auc * sums.actual) / sums.actual.sum(axis=0)
        residuals += (sums.negative_placements - auc * negatives) / negatives.sum(axis=0)
        min_size = np.minimum(
            _count_effective_groups(sums.actual), _count_effective_groups(negatives)
        )
        auc_size = _estimate_effective_size(auc, residuals, min_size)
    return {
        "sensitivity": _compute_proportion_bounds(sums.correct, sums.actual),
        "specificity": _compute_proportion_bounds(negatives - false_positives, negatives),
        "precision": _compute_proportion_bounds(sums.correct, sums.predicted),
        "f1": 2 * jaccard / (1 + jaccard),
        "auc": _compute_exact_bounds(auc, auc_size),
    }


def _compute_proportion_bounds(successes: FloatArray, trials: FloatArray) -> FloatArray:
    """`successes` and `trials` are groups × classes."""
    trial_counts = trials.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = successes.sum(axis=0) / trial_counts
        residuals = (successes - rates * trials) / trial_counts
        sizes = _estimate_effective_size(rates, residuals, _count_effective_groups(trials))
    return _compute_exact_bounds(rates, np.minimum(sizes, trial_counts))


def _count_effective_groups(sizes: FloatArray) -> FloatArray:
    """Return Kish's effective count of groups whose sizes are the rows of `sizes`."""
    counts: FloatArray = sizes.sum(axis=0) ** 2 / np.square(sizes).sum(axis=0)
    return counts


def _estimate_effective_size(
    rates: FloatArray, residuals: FloatArray, min_sizes: FloatArray
) -> FloatArray:
    """Return the count of independent trials with the variance of the groups' `residuals`.

    `min_sizes` applies if each group's rows are fully correlated.
    """
    squares = np.square(residuals)
    informative_groups = np.nan_to_num(_count_effective_groups(squares))
    prior_weight = _PRIOR_GROUP_COUNT / np.maximum(informative_groups, _PRIOR_GROUP_COUNT)
    unit_variance = rates * (1 - rates)
    observed = np.where(unit_variance > 1e-12, squares.sum(axis=0) / unit_variance, 1 / min_sizes)
    sizes: FloatArray = 1 / (observed + prior_weight * np.maximum(1 / min_sizes - observed, 0))
    return sizes


def _compute_exact_bounds(rates: FloatArray, sizes: FloatArray) -> FloatArray:
    from scipy.special import betaincinv

    successes = rates * sizes
    failures = sizes - successes
    low = np.where(successes < 1e-9, 0, betaincinv(successes, failures + 1, 0.025))
    high = np.where(failures < 1e-9, 1, betaincinv(successes + 1, failures, 0.975))
    return np.column_stack([low, high])
