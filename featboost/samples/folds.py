"""Assigning whole groups to folds."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featboost.samples.table import GroupIdArray, IndexArray

# Training indices and test indices.
Fold = tuple[IndexArray, IndexArray]

# Class fractions are fixed-point integers, since sums of floats differ between machines.
_FIXED_POINT_SCALE = 2**28


def assign_folds(
    class_indices: IndexArray, groups: GroupIdArray, fractions: Sequence[float], seed: int
) -> IndexArray:
    """Return each row's fold. No group is divided, and each class approximates `fractions`.

    scikit-learn's StratifiedGroupKFold has no unequal folds, and takes minutes on 10⁵ groups.
    """
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(group_ids), class_indices.max() + 1), np.int64)
    np.add.at(counts, (group_indices, class_indices), 1)
    weights = counts * _FIXED_POINT_SCALE // np.maximum(counts.sum(axis=0), 1)
    order = np.random.RandomState(seed).permutation(len(group_ids))
    # The few groups that could unbalance a fold go first. The rest stay shuffled, since sorting
    # them would give every seed the same folds.
    max_weights = weights.max(axis=1)[order] / _FIXED_POINT_SCALE
    order = order[np.argsort(-np.floor(max_weights * 4 / min(fractions)), kind="stable")]
    # The loop uses Python numbers, since NumPy's overhead dominates on so few folds.
    class_weights: list[list[tuple[int, int]]] = [[] for _ in group_ids]
    rows, columns = np.nonzero(weights)
    for group, class_index, weight in np.c_[rows, columns, weights[rows, columns]].tolist():
        class_weights[group].append((class_index, weight))
    inverse_fractions = [1 / fraction for fraction in fractions]
    fold_weights = [[0] * counts.shape[1] for _ in fractions]
    group_counts = [0] * len(fractions)
    folds = np.empty(len(group_ids), np.intp)
    for group in order.tolist():
        # Choose the fold with the least of this group's classes, and break ties by group count.
        loads = []
        for fold, scale in enumerate(inverse_fractions):
            load = 0
            for class_index, weight in class_weights[group]:
                load += fold_weights[fold][class_index] * weight
            loads.append((load * scale, group_counts[fold] * scale, fold))
        fold = min(loads)[2]
        folds[group] = fold
        group_counts[fold] += 1
        for class_index, weight in class_weights[group]:
            fold_weights[fold][class_index] += weight
    return folds[group_indices]


def count_groups_per_class(class_indices: IndexArray, groups: GroupIdArray) -> IndexArray:
    """Return the number of distinct groups that have a row of each class."""
    return np.bincount(np.unique([class_indices, groups], axis=1)[0])


def make_k_folds(
    class_indices: IndexArray, groups: GroupIdArray, count: int, seed: int
) -> list[Fold]:
    """Return up to `count` stratified, grouped folds: those that have test rows."""
    folds = assign_folds(class_indices, groups, [1 / count] * count, seed)
    return [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]


def make_holdout(
    class_indices: IndexArray, groups: GroupIdArray, test_size: float, seed: int
) -> Fold:
    """Return one stratified, grouped split with about `test_size` of the rows as its test set."""
    folds = assign_folds(class_indices, groups, [1 - test_size, test_size], seed)
    return np.flatnonzero(folds == 0), np.flatnonzero(folds == 1)


def sample_stratified(class_indices: IndexArray, count: int, seed: int) -> IndexArray:
    """Return about `count` sorted row indices, with the class proportions of all rows."""
    rows = np.arange(len(class_indices))
    if count >= len(rows):
        return rows
    return make_holdout(class_indices, rows, 1 - count / len(rows), seed)[0]


def make_inner_folds(
    class_indices: IndexArray, groups: GroupIdArray, count: int, seed: int
) -> list[Fold]:
    """Return up to `count` folds of a training set: those that train on every class."""
    class_count = len(np.unique(class_indices))
    return [
        fold
        for fold in make_k_folds(class_indices, groups, count, seed)
        if len(np.unique(class_indices[fold[0]])) == class_count
    ]


def compute_quantile_strata(values: NDArray[np.floating]) -> IndexArray:
    """Return each value's quantile bin, of up to ten bins with at least ten values each."""
    count = min(max(len(values) // 10, 1), 10)
    bin_edges = np.quantile(values, np.arange(1, count) / count)
    return np.unique(np.searchsorted(bin_edges, values), return_inverse=True)[1]
