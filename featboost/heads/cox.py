"""Ridge-penalized Cox regression, with the penalty chosen by grouped cross-validation."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featboost.heads.ridge import (
    PENALTY_BASE,
    PENALTY_EXPONENTS,
    FloatArray,
    Ridge,
    StandardizedMatrix,
    search_penalty,
)
from featboost.samples.table import IndexArray


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Rows by descending time. Sorted rows `tie_starts[i]` to `tie_ends[i]` share row `i`'s time."""

    order: IndexArray
    events: FloatArray
    tie_starts: IndexArray
    tie_ends: IndexArray

    @classmethod
    def from_outcomes(cls, times: FloatArray, events: FloatArray) -> Self:
        order = np.argsort(-times, kind="stable")
        sort_keys = -times[order]
        tie_starts = np.searchsorted(sort_keys, sort_keys)
        tie_ends = np.searchsorted(sort_keys, sort_keys, "right") - 1
        return cls(order, events[order, None].astype(float), tie_starts, tie_ends)

    def compute_likelihood(
        self, risks: FloatArray, row_mask: FloatArray | float = 1
    ) -> tuple[FloatArray, FloatArray]:
        """Return Breslow's negative log partial likelihood, and each row's expected event count.

        Each column of `risks` is one model, of the rows where that column of `row_mask` is 1.
        """
        row_mask = np.broadcast_to(row_mask, risks.shape)[self.order]
        log_hazards = (risks[self.order] - risks.max(axis=0)).clip(-200)
        hazards = np.exp(log_hazards) * row_mask
        events = self.events * row_mask
        risk_set_sums = np.maximum(hazards.cumsum(axis=0)[self.tie_ends], 1e-100)
        baseline_hazards = (events / risk_set_sums)[::-1].cumsum(axis=0)[::-1][self.tie_starts]
        expected_events = np.empty(risks.shape)
        expected_events[self.order] = hazards * baseline_hazards
        return (events * (np.log(risk_set_sums) - log_hazards)).sum(axis=0), expected_events


def fit_cox(
    matrix: StandardizedMatrix, times: FloatArray, events: FloatArray, folds: list[IndexArray]
) -> tuple[Ridge, NDArray[np.float64]]:
    """Return the model of the log relative hazard, and each row's out-of-fold prediction."""
    from scipy.optimize import minimize

    risk_sets = RiskSets.from_outcomes(times, events)
    features = matrix[np.arange(len(times))]
    features[:, -1] = 0  # The partial likelihood has no intercept.
    eigenvalues, axes = _compute_principal_axes(features)
    # One column per fold and a last one for all rows: the models share every matrix product.
    row_mask = np.ones((len(times), len(folds) + 1))
    for fold_index, rows in enumerate(folds):
        row_mask[rows, fold_index] = 0
    observed_events = row_mask * events[:, None]
    warm_start = np.zeros((len(eigenvalues), len(folds) + 1))

    def predict_risks(weights: FloatArray) -> FloatArray:
        return (features @ (axes @ weights.astype(features.dtype))).astype(float)

    @cache
    def solve_weights(exponent: int) -> FloatArray:
        nonlocal warm_start
        penalty = len(matrix.scale) * PENALTY_BASE**exponent
        # On principal axes the Hessian is nearly diagonal, so about 12 iterations converge.
        preconditioner = 1 / np.sqrt(events.mean() * eigenvalues[:, None] + penalty)

        def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
            weights = parameters.reshape(warm_start.shape) * preconditioner
            losses, expected_events = risk_sets.compute_likelihood(predict_risks(weights), row_mask)
            residuals = (expected_events - observed_events).T.astype(features.dtype)
            gradient = axes.T @ (residuals @ features).T + penalty * weights
            loss = losses.sum() + penalty / 2 * np.square(weights).sum()
            return loss, (gradient * preconditioner).ravel()

        if warm_start.size:
            solution = minimize(
                compute_objective,
                (warm_start / preconditioner).ravel(),
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": 100, "gtol": 0.01, "ftol": 1e-7},
            )
            warm_start = solution.x.reshape(warm_start.shape) * preconditioner
        return warm_start

    def predict_fold_risks(exponent: int) -> FloatArray:
        return predict_risks(solve_weights(exponent)[:, :-1])

    @cache
    def compute_validation_loss(exponent: int) -> float:
        """Sum each fold's contribution to the loss of all rows: its own risk sets are too small."""
        risks = predict_fold_risks(exponent)
        total_losses = risk_sets.compute_likelihood(risks)[0]
        training_losses = risk_sets.compute_likelihood(risks, row_mask[:, :-1])[0]
        return float((total_losses - training_losses).sum())

    exponent = search_penalty(compute_validation_loss, PENALTY_EXPONENTS)
    held_out = (predict_fold_risks(exponent) * (1 - row_mask[:, :-1])).sum(axis=1, keepdims=True)
    return matrix.to_ridge(axes @ solve_weights(exponent)[:, -1:]), held_out


def _compute_principal_axes(features: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the non-zero eigenvalues of the Gram matrix, and their eigenvectors as columns."""
    is_wide = len(features) < features.shape[1]
    gram = features @ features.T if is_wide else features.T @ features
    eigenvalues, axes = np.linalg.eigh(gram.astype(float))
    is_nonzero = eigenvalues > 10 * np.finfo(features.dtype).eps * eigenvalues[-1]
    eigenvalues = eigenvalues[is_nonzero]
    axes = axes[:, is_nonzero].astype(features.dtype)
    if is_wide:
        axes = features.T @ (axes / np.sqrt(eigenvalues).astype(features.dtype))
    return eigenvalues, axes
