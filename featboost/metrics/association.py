"""A test of whether held-out predictions are associated with their labels."""

import numpy as np

from featboost.heads.ridge import FloatArray
from featboost.samples.table import IndexArray


def compute_association_p_value(
    response: FloatArray,
    scores: FloatArray,
    groups: IndexArray,
    fold_indices: IndexArray,
    is_cross_validated: bool,
) -> float:
    """Return the one-sided p-value of the covariance between `response` and the ranks of `scores`.

    For a binary label, independent rows and one test set, this is the Mann-Whitney test of the AUC.

    Parameters
    ----------
    response, scores : array of shape (row_count, column_count)
        The labels as numbers, and the outputs that should grow with them.
    groups : array of int
        Rows with equal values are correlated, which increases the variance (Moulton 1986).
    fold_indices : array of int
        Rows are compared within their fold, since each fold has its own model.
    is_cross_validated : bool
        Whether each fold's test rows trained the other folds' models. Every pair of rows then enters
        the statistic twice, which doubles its variance.
    """
    from scipy.special import ndtr
    from scipy.stats import rankdata

    labels = np.empty(response.shape)
    ranks = np.empty(scores.shape)
    for fold_index in np.unique(fold_indices):
        rows = fold_indices == fold_index
        labels[rows] = response[rows] - response[rows].mean(axis=0)
        ranks[rows] = rankdata(scores[rows], axis=0) / (rows.sum() + 1) - 0.5
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)

    def sum_products(values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Sum the outer products of each row with itself, and with the other rows of its group."""
        group_sums = np.column_stack([np.bincount(group_indices, column) for column in values.T])
        same_row = values.T @ values
        return same_row, group_sums.T @ group_sums - same_row

    label_variance, label_covariance = sum_products(labels)
    rank_variance, rank_covariance = sum_products(ranks)
    degrees_of_freedom = max(len(groups) - len(np.unique(fold_indices)), 1)
    variance = np.sum(label_variance * rank_variance) / degrees_of_freedom
    if pair_count := np.sum(group_sizes * (group_sizes - 1.0)):
        variance += max(np.sum(label_covariance * rank_covariance), 0) / pair_count
    if variance <= 1e-12 * np.trace(label_variance):
        return 1.0
    if is_cross_validated:
        variance *= 2
    return float(ndtr(-np.sum(labels * ranks) / np.sqrt(variance)))
