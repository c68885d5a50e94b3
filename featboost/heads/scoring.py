"""Outputs of fitted estimators. Heads and model files share this, so it imports no scikit-learn."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from featboost.heads.spec import Estimator

type Probabilities = NDArray[np.float64]

# Added to vote fractions, so that a class without votes has a finite log loss.
_MIN_VOTE_FRACTION = 0.002


def softmax(scores: NDArray[np.floating]) -> Probabilities:
    """Convert rows of logits to probabilities. A single column is the second class's log-odds."""
    scores = _expand_binary_logits(scores)
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_grade_logits(
    values: NDArray[np.floating], cuts: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return logits in which grade `k` is the largest where `cuts[k - 1] < value < cuts[k]`."""
    return values.reshape(-1, 1) * np.arange(len(cuts) + 1) - np.r_[0, np.cumsum(cuts)]


def fit_scale(
    scores: NDArray[np.floating],
    class_indices: NDArray[np.intp],
    group_count: int,
    sample_weights: NDArray[np.floating] | None = None,
) -> float:
    """Return the factor on the held-out `scores` that minimizes the log loss of their softmax."""
    from scipy.optimize import minimize_scalar

    scores = _expand_binary_logits(scores)
    # Classes go on the first axis: NumPy sums slowly along a short last axis.
    scores = np.ascontiguousarray((scores - scores.max(axis=1, keepdims=True)).T)
    # Platt's label smoothing: 0 errors in n groups does not show an error rate below 1 / n.
    smoothing = 1 / (group_count + 2)
    true_scores = scores[class_indices, np.arange(len(class_indices))]
    other_scores = (scores.sum(axis=0) - true_scores) / (len(scores) - 1)
    smoothed_scores = (1 - smoothing) * true_scores + smoothing * other_scores

    def compute_log_loss(log_scale: float) -> float:
        scale = np.exp(log_scale)
        losses = np.log(np.exp(scale * scores).sum(axis=0)) - scale * smoothed_scores
        return float(np.average(losses, weights=sample_weights))

    return float(np.exp(minimize_scalar(compute_log_loss, bounds=(-6, 6), method="bounded").x))


def predict_probabilities(
    estimator: Estimator,
    features: NDArray[np.floating],
    class_weights: NDArray[np.float64],
    votes: bool,
    predict_init_scores: Callable[[NDArray[np.floating]], NDArray[np.float64]] | None,
) -> Probabilities:
    """Return a fitted classifier's probabilities.

    `class_weights` rebalance an estimator that takes no `sample_weight`. `predict_init_scores` is
    the linear model from which a booster started.
    """
    if predict_init_scores:
        scores = predict_init_scores(features)
        return softmax(scores + estimator.predict(features, raw_score=True).reshape(scores.shape))
    if hasattr(estimator, "predict_proba"):
        probabilities = np.asarray(estimator.predict_proba(features), float)
    else:
        probabilities = softmax(estimator.decision_function(features))
    probabilities = probabilities * class_weights + votes * _MIN_VOTE_FRACTION
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def predict_regressor_values(
    estimator: Estimator,
    scaler: Estimator | None,
    gain: float,
    offset: float,
    features: NDArray[np.floating],
) -> NDArray[np.float64]:
    """Return `gain * prediction + offset` per row. A classifier of grades predicts their mean."""
    if scaler is not None:
        features = scaler.transform(features)
    if hasattr(estimator, "predict_proba"):
        predictions = estimator.predict_proba(features) @ estimator.classes_
    else:
        predictions = estimator.predict(features)
    return gain * np.asarray(predictions, float).reshape(len(features)) + offset


def _expand_binary_logits(scores: NDArray[np.floating]) -> NDArray[np.float64]:
    logits = np.asarray(scores, np.float64).reshape(len(scores), -1)
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
