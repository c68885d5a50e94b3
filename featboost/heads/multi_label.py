"""The default head for several class labels at once.

The labels share the Gram matrix, its factorizations and the trees' bins, which are most of a fit.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from featboost.errors import import_with_openmp
from featboost.heads.builtin import build_lightgbm
from featboost.heads.head import limit_threads, sample_boosting_rows
from featboost.heads.ridge import (
    FloatArray,
    Ridge,
    StandardizedMatrix,
    assign_round_robin_folds,
    fit_ridge_classifier,
    fit_ridge_regressions,
)
from featboost.heads.scoring import fit_scale
from featboost.heads.spec import HeadContext
from featboost.samples.table import IndexArray

if TYPE_CHECKING:
    from lightgbm import Booster

MISSING_CLASS = -1
# In the shared regression a missing label is a target of 0, which adds noise. A label with fewer
# rows than this fraction gets a regression of its own.
_MIN_SHARED_FRACTION = 0.6
# Arguments of LightGBM's scikit-learn wrapper that `lightgbm.train` does not take.
_WRAPPER_PARAMS = ("class_weight", "importance_type", "n_estimators", "objective")


def fit_shared_classifiers(
    features: FloatArray,
    labels: Sequence[IndexArray],
    strata: IndexArray,
    groups: IndexArray,
    seed: int,
    thread_count: int,
    covariate_count: int = 0,
) -> Iterator[tuple[Ridge, Booster]]:
    """Yield, for each label, a ridge classifier and the trees whose scores are added to it.

    Parameters
    ----------
    features : array of shape (row_count, feature_count)
    labels : sequence of arrays
        Each label's class indices, with `MISSING_CLASS` where a row lacks it. Every class occurs.
    strata, groups : array
        They determine the inner folds.
    seed, thread_count, covariate_count : int
    """
    lightgbm = import_with_openmp("lightgbm")
    context = HeadContext(len(features), features.shape[1], 2, seed, thread_count, ridge=True)
    estimator_params = build_lightgbm(context).get_params()
    params = {key: value for key, value in estimator_params.items() if key not in _WRAPPER_PARAMS}
    with limit_threads(thread_count):
        classifiers = _fit_ridge_classifiers(
            features, labels, strata, groups, seed, covariate_count
        )
    binned = lightgbm.Dataset(features, np.zeros(len(features)), params=params).construct()
    for class_indices, (ridge, init_scores) in zip(labels, classifiers, strict=True):
        rows = np.flatnonzero(class_indices != MISSING_CLASS)
        y = class_indices[rows]
        weights = _compute_balanced_weights(y)
        sampled, inclusion_probabilities = sample_boosting_rows(init_scores, y, weights, seed)
        subset = binned.subset(rows[sampled].tolist(), params).construct()
        subset.set_label(y[sampled])
        subset.set_weight(weights[sampled] / inclusion_probabilities)
        subset.set_init_score(init_scores[sampled].ravel(order="F"))
        score_count = init_scores.shape[1]
        objective = "binary" if score_count == 1 else "multiclass"
        booster = lightgbm.train(
            params | {"objective": objective, "num_class": score_count},
            subset,
            estimator_params["n_estimators"],
            keep_training_booster=True,  # Otherwise the model is serialized and parsed again.
        )
        yield ridge, booster


def _compute_balanced_weights(class_indices: IndexArray) -> FloatArray:
    class_counts = np.bincount(class_indices)
    return (class_counts.mean() / class_counts)[class_indices]


def _fit_ridge_classifiers(
    features: FloatArray,
    labels: Sequence[IndexArray],
    strata: IndexArray,
    groups: IndexArray,
    seed: int,
    covariate_count: int,
) -> list[tuple[Ridge, FloatArray]]:
    """Return each label's classifier, and the out-of-fold logits of the rows that have the label."""
    is_shared = [np.mean(label != MISSING_CLASS) >= _MIN_SHARED_FRACTION for label in labels]
    targets = [_encode_targets(label) for label in compress(labels, is_shared)]
    regressions = []
    if targets:
        matrix = StandardizedMatrix.from_features(features, np.ones(len(features)), covariate_count)
        folds = assign_round_robin_folds(strata, groups, seed)
        regressions = fit_ridge_regressions(matrix, targets, folds)
    classifiers: list[tuple[Ridge, FloatArray]] = []
    for label, has_regression in zip(labels, is_shared, strict=True):
        rows = np.flatnonzero(label != MISSING_CLASS)
        y = label[rows]
        weights = _compute_balanced_weights(y)
        if not has_regression:
            classifiers.append(
                fit_ridge_classifier(
                    features[rows], y, weights, groups[rows], seed, covariate_count
                )
            )
            continue
        ridge, held_out = regressions.pop(0)
        # The regression is centred on the mean row. Equal priors put the boundary between the classes.
        offset = np.average(held_out[rows], axis=0, weights=weights)
        scores = held_out[rows] - offset
        # Without signal, out-of-fold scores are anticorrelated and would be scaled to 0.
        scale = max(
            fit_scale(scores, y, len(np.unique(groups[rows])), weights), 1 / float(weights.max())
        )
        classifier = Ridge(scale * ridge.weights, scale * (ridge.bias - offset))
        classifiers.append((classifier, scale * scores))
    return classifiers


def _encode_targets(class_indices: IndexArray) -> FloatArray:
    """Return centred one-hot targets times the class weights, as in Fisher's discriminant.

    The weights are in the targets, not in the Gram matrix, so that all labels can share it.
    """
    rows = np.flatnonzero(class_indices != MISSING_CLASS)
    y = class_indices[rows]
    class_count = y.max() + 1
    targets = np.zeros((len(class_indices), class_count))
    targets[rows] = _compute_balanced_weights(y)[:, None] * (
        np.eye(class_count)[y] - 1 / class_count
    )
    return 2 * targets[:, 1:] if class_count == 2 else targets
