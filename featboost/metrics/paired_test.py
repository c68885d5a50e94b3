"""Paired tests of classification scores on grouped rows."""

from typing import NamedTuple

import numpy as np

from featboost.metrics.classification import ClassificationMetrics, FloatArray
from featboost.samples.table import GroupIdArray


class PairedTest(NamedTuple):
    """A score difference, the half-width of its 95% interval, and its two-sided p-value."""

    difference: float
    half_width: float
    p_value: float


def run_paired_test(
    baseline: ClassificationMetrics, candidate: ClassificationMetrics, groups: GroupIdArray
) -> dict[str, PairedTest]:
    """Test each score of `candidate` minus that of `baseline`.

    Each score is a weighted mean over rows, to first order, so its variance is a sum over groups.
    For the AUC of independent images, this is DeLong's test.
    """
    from scipy.special import stdtr, stdtrit

    y_true = baseline.y_true
    group_indices = np.unique(groups, return_inverse=True)[1]
    sizes = baseline.sum_by_group(group_indices).actual
    group_count, class_count = sizes.shape
    support = np.maximum(sizes.sum(axis=0), 1)
    leverages = sizes / support
    # HC2 correction: a large group pulls its class's mean towards itself, which shrinks its residual.
    corrections = 1 / np.sqrt(np.maximum(1 - leverages[group_indices, y_true], 1e-12))
    class_degrees = np.maximum(1 / np.maximum(np.square(leverages).sum(axis=0), 1e-12) - 1, 1)
    baseline_scores = baseline.compute_scores()
    candidate_scores = candidate.compute_scores()
    baseline_terms = _compute_row_terms(baseline)
    tests = {}
    for name, terms in _compute_row_terms(candidate).items():
        difference = candidate_scores[name] - baseline_scores[name]
        if np.isnan(difference):
            continue
        residuals = terms - baseline_terms[name]
        residuals -= (np.bincount(y_true, residuals, class_count) / support)[y_true]
        cells = group_indices * class_count + y_true
        sums = np.bincount(cells, residuals * corrections, sizes.size).reshape(sizes.shape)
        standard_error = np.sqrt(np.square(sums.sum(axis=1)).sum())
        if standard_error < 1e-12:
            # The variance is 0, so use the sign test and the exact binomial bound.
            p_value = 1.0 if abs(difference) < 1e-12 else 0.5 ** (group_count - 1)
            tests[name] = PairedTest(difference, 1 - 0.025 ** (1 / group_count), p_value)
            continue
        # Satterthwaite's degrees of freedom, since a rare class may hold most of the variance.
        variances = np.square(sums).sum(axis=0)
        degrees = variances.sum() ** 2 / (np.square(variances) / class_degrees).sum()
        tests[name] = PairedTest(
            difference,
            half_width=float(stdtrit(degrees, 0.975) * standard_error),
            p_value=float(2 * stdtr(degrees, -abs(difference) / standard_error)),
        )
    return tests


def _compute_row_terms(metrics: ClassificationMetrics) -> dict[str, FloatArray]:
    """Return each row's additive contribution to each score."""
    y_true = metrics.y_true
    positive_index = metrics.positive_index
    support = metrics.total.actual
    present = np.flatnonzero(support)
    is_correct = metrics.y_pred == y_true
    recall_terms = is_correct / support[y_true]
    auc_terms = [
        metrics.placements[index]
        / np.where(y_true == index, support[index], len(y_true) - support[index])
        for index in (present.tolist() if positive_index is None else [positive_index])
    ]
    terms = {
        "balanced_accuracy": recall_terms / len(present),
        "accuracy": is_correct / len(y_true),
        "auc": np.mean(auc_terms, axis=0),
    }
    if positive_index is not None:
        terms["sensitivity"] = recall_terms * (y_true == positive_index)
        terms["specificity"] = recall_terms * (y_true != positive_index)
    return terms
