"""Weighted ridge regression and classification, with the penalty chosen by grouped cross-validation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from featboost.heads.scoring import fit_scale
from featboost.samples.table import IndexArray

type FloatArray = NDArray[np.floating]

# The penalty is `feature_count * PENALTY_BASE**exponent`.
PENALTY_BASE = 3.0
PENALTY_EXPONENTS = range(-6, 7)

_FOLD_COUNT = 5
_BLOCK_SIZE = 1024
# This many held-out rows choose the penalty as well as all rows do.
_MAX_VALIDATION_ROWS = 2000
# A covariate is scaled by this times sqrt(feature_count), which leaves it almost unpenalized.
_COVARIATE_SCALE = 10


@dataclass(frozen=True, eq=False)
class Ridge:
    """A linear model: one score per class, or one for a binary or continuous label.

    joblib files hold this class's import path and field names.
    """

    weights: NDArray[np.float64]
    bias: NDArray[np.float64]

    def __call__(self, features: FloatArray) -> NDArray[np.float64]:
        blocks = np.array_split(features, len(features) // _BLOCK_SIZE + 1)
        return np.concatenate([block @ self.weights for block in blocks]) + self.bias


@dataclass(frozen=True, eq=False)
class StandardizedMatrix:
    """Standardized features and an intercept column, with each row times the root of its weight.

    Rows are computed on indexing, so that `features` is never copied in full.
    """

    features: FloatArray
    sqrt_weights: FloatArray
    mean: FloatArray
    scale: FloatArray

    @classmethod
    def from_features(
        cls, features: FloatArray, sample_weights: FloatArray, covariate_count: int = 0
    ) -> Self:
        """Standardize `features`, whose last `covariate_count` columns are covariates."""
        fractions = (sample_weights / sample_weights.sum()).astype(features.dtype)
        mean = fractions @ features
        variance = np.zeros(features.shape[1])
        for start in range(0, len(features), _BLOCK_SIZE):
            block = features[start : start + _BLOCK_SIZE] - mean
            variance += fractions[start : start + _BLOCK_SIZE] @ np.square(block, out=block)
        std = np.sqrt(variance)
        # A channel that is nearly constant in training would dominate the score once it activates.
        min_std = np.maximum(0.02 * np.median(std), 1e-4 * np.abs(mean) + 1e-20)
        scale = (std > 0) / np.maximum(std, min_std)
        sqrt_weights = np.sqrt(sample_weights)[:, None]
        if not 0 < covariate_count < len(scale):
            return cls(features, sqrt_weights.astype("f4"), mean, scale.astype("f4"))
        covariate_std = std[-covariate_count:]
        scale[-covariate_count:] = _COVARIATE_SCALE * np.sqrt(len(scale)) * (covariate_std > 1e-6)
        scale[-covariate_count:] /= np.maximum(covariate_std, 1e-6)
        # Columns of such different magnitudes need float64.
        return cls(features, sqrt_weights, mean, scale)

    @property
    def intercept_scale(self) -> float:
        """The intercept column's value, which is large so that it is almost unpenalized."""
        return float(np.sqrt(len(self.scale)))

    def __getitem__(self, rows: IndexArray) -> FloatArray:
        block = np.empty((len(rows), len(self.scale) + 1), self.scale.dtype)
        np.subtract(self.features[rows], self.mean, out=block[:, :-1])
        block[:, :-1] *= self.scale
        block[:, -1] = self.intercept_scale
        return np.multiply(block, self.sqrt_weights[rows], out=block)

    def to_ridge(self, coefficients: FloatArray) -> Ridge:
        """Convert `coefficients` of this matrix's columns to a model of the raw features."""
        weights = coefficients[:-1].astype(float) * self.scale[:, None]
        return Ridge(weights, coefficients[-1] * self.intercept_scale - self.mean @ weights)


class _Solver(NamedTuple):
    """`solve(penalty)` fits all rows; `predict_fold(penalty, fold_index)` fits the other folds."""

    solve: Callable[[float], FloatArray]
    predict_fold: Callable[[float, int], FloatArray]


def fit_ridge_classifier(
    features: FloatArray,
    class_indices: IndexArray,
    sample_weights: FloatArray,
    groups: IndexArray,
    seed: int,
    covariate_count: int = 0,
) -> tuple[Ridge, NDArray[np.float64]]:
    """Return the classifier and each row's out-of-fold scores, both as logits."""
    priors = np.bincount(class_indices, sample_weights) / sample_weights.sum()
    targets = np.eye(len(priors))[class_indices] - priors
    log_priors = np.log(priors)
    if len(priors) == 2:
        targets = 2 * targets[:, 1:]
        log_priors = np.diff(log_priors)
    ridge, held_out = fit_ridge_regression(
        StandardizedMatrix.from_features(features, sample_weights, covariate_count),
        targets,
        assign_round_robin_folds(class_indices, groups, seed),
    )
    # At least 1: without signal, out-of-fold scores are anticorrelated and would be scaled to 0.
    scale = max(fit_scale(held_out, class_indices, len(np.unique(groups)), sample_weights), 1.0)
    classifier = Ridge(scale * ridge.weights, scale * ridge.bias + log_priors)
    return classifier, scale * held_out + log_priors


def fit_ridge_regression(
    matrix: StandardizedMatrix, targets: FloatArray, folds: list[IndexArray]
) -> tuple[Ridge, NDArray[np.float64]]:
    """Return the regression of the centred `targets`, and each row's out-of-fold prediction."""
    return fit_ridge_regressions(matrix, [targets], folds)[0]


def fit_ridge_regressions(
    matrix: StandardizedMatrix, task_targets: Sequence[FloatArray], folds: list[IndexArray]
) -> list[tuple[Ridge, NDArray[np.float64]]]:
    """As `fit_ridge_regression`, for tasks that share the Gram matrix and its factorizations.

    Each task chooses its own penalty.
    """
    targets = np.hstack(task_targets)
    sample_weights = np.square(matrix.sqrt_weights[:, 0], dtype=float)
    row_count, feature_count = matrix.features.shape
    make_solver = _make_primal_solver if row_count > feature_count else _make_dual_solver
    solver = make_solver(matrix, targets, folds)
    validation_folds = select_validation_folds(folds, _MAX_VALIDATION_ROWS)
    validation_rows = np.concatenate(validation_folds)
    # A smaller penalty is below the rounding error of a float32 Gram matrix.
    exponents = [value for value in PENALTY_EXPONENTS if PENALTY_BASE**value > 5e-7 * row_count]

    @cache
    def solve(exponent: int) -> FloatArray:
        return solver.solve(feature_count * PENALTY_BASE**exponent)

    @cache
    def predict_fold(exponent: int, fold_index: int) -> FloatArray:
        return solver.predict_fold(feature_count * PENALTY_BASE**exponent, fold_index)

    @cache
    def compute_column_losses(exponent: int) -> FloatArray:
        predictions = [predict_fold(exponent, index) for index in range(len(validation_folds))]
        squared_errors = np.square(np.concatenate(predictions) - targets[validation_rows])
        return sample_weights[validation_rows] @ squared_errors

    def fit_task(columns: slice) -> tuple[Ridge, NDArray[np.float64]]:
        exponent = search_penalty(
            lambda value: float(compute_column_losses(value)[columns].sum()), exponents
        )
        held_out = np.empty(targets[:, columns].shape)
        for fold_index, rows in enumerate(folds):
            held_out[rows] = predict_fold(exponent, fold_index)[:, columns]
        return matrix.to_ridge(solve(exponent)[:, columns]), held_out

    offsets = np.cumsum([0, *(task.shape[1] for task in task_targets)])
    return [fit_task(slice(start, stop)) for start, stop in pairwise(offsets)]


def search_penalty(compute_loss: Callable[[int], float], exponents: Sequence[int]) -> int:
    """Return the exponent of a local minimum. The loss is unimodal, so few solves are needed."""
    exponent = max(0, exponents[0])
    for step in (-1, 1):
        while exponent + step in exponents and compute_loss(exponent + step) < compute_loss(
            exponent
        ):
            exponent += step
    return exponent


def assign_round_robin_folds(strata: IndexArray, groups: IndexArray, seed: int) -> list[IndexArray]:
    """Return each fold's rows, with groups dealt in turn per stratum. A single group is split."""
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    if len(first_rows) < 2:
        first_rows = group_indices = np.arange(len(strata))
    tie_breakers = np.random.RandomState(seed).permutation(len(first_rows))
    order = np.lexsort((tie_breakers, strata[first_rows]))
    fold_indices = (np.argsort(order) % _FOLD_COUNT)[group_indices]
    return [np.flatnonzero(fold_indices == index) for index in np.unique(fold_indices)]


def select_validation_folds(folds: list[IndexArray], row_count: int) -> list[IndexArray]:
    """Return the first folds that together hold `row_count` rows, or all folds."""
    return folds[: np.searchsorted(np.cumsum([len(rows) for rows in folds]), row_count) + 1]


def _make_primal_solver(
    matrix: StandardizedMatrix, targets: FloatArray, folds: list[IndexArray]
) -> _Solver:
    """Compute one Gram matrix per fold, so that a fold is held out by subtraction."""
    column_count = len(matrix.scale) + 1
    dtype = matrix.scale.dtype
    fold_grams = np.zeros((len(folds), column_count, column_count), dtype)
    fold_moments = np.zeros((len(folds), column_count, targets.shape[1]), dtype)
    for fold_gram, fold_moment, fold in zip(fold_grams, fold_moments, folds, strict=True):
        for rows in _iter_blocks(fold, 4 * _BLOCK_SIZE):
            block = matrix[rows]
            fold_gram += block.T @ block
            fold_moment += block.T @ (targets[rows] * matrix.sqrt_weights[rows]).astype(dtype)
    gram = fold_grams.sum(axis=0)
    moment = fold_moments.sum(axis=0)

    def solve(penalty: float) -> FloatArray:
        return _solve_penalized(gram.copy(), moment, penalty)

    def predict_fold(penalty: float, fold_index: int) -> FloatArray:
        coefficients = _solve_penalized(
            gram - fold_grams[fold_index], moment - fold_moments[fold_index], penalty
        )
        ridge = matrix.to_ridge(coefficients)
        blocks = _iter_blocks(folds[fold_index])
        return np.concatenate([ridge(matrix.features[rows]) for rows in blocks])

    return _Solver(solve, predict_fold)


def _make_dual_solver(
    matrix: StandardizedMatrix, targets: FloatArray, folds: list[IndexArray]
) -> _Solver:
    """Solve in the kernel matrix, which is the smaller one with fewer rows than features."""
    all_rows = np.arange(len(targets))
    block = matrix[all_rows]
    kernel = block @ block.T
    weighted_targets = (targets * matrix.sqrt_weights).astype(block.dtype)

    @cache
    def split_kernel(fold_index: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        test_rows = folds[fold_index]
        train_rows = np.delete(all_rows, test_rows)
        columns = kernel.take(train_rows, axis=1)
        test_kernel = columns[test_rows] / matrix.sqrt_weights[test_rows]
        return columns[train_rows], weighted_targets[train_rows], test_kernel

    def solve(penalty: float) -> FloatArray:
        return block.T @ _solve_penalized(kernel.copy(), weighted_targets, penalty)

    def predict_fold(penalty: float, fold_index: int) -> FloatArray:
        train_kernel, train_targets, test_kernel = split_kernel(fold_index)
        return test_kernel @ _solve_penalized(train_kernel.copy(), train_targets, penalty)

    return _Solver(solve, predict_fold)


def _solve_penalized(matrix: FloatArray, right_hand_side: FloatArray, penalty: float) -> FloatArray:
    """Solve `(matrix + penalty * I) x = right_hand_side`, overwriting `matrix`."""
    from scipy.linalg import lapack

    matrix.flat[:: len(matrix) + 1] += penalty
    solve = lapack.sposv if matrix.dtype == np.float32 else lapack.dposv
    # `matrix` is symmetric, and its transpose is in Fortran order, which avoids a copy.
    _, solution, status = solve(matrix.T, right_hand_side, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(f"the Gram matrix is not positive definite at {penalty=}")
    return solution


def _iter_blocks(rows: IndexArray, block_size: int = _BLOCK_SIZE) -> Iterator[IndexArray]:
    return (rows[start : start + block_size] for start in range(0, len(rows), block_size))
