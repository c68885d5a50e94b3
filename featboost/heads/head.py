"""The classifier that wraps every registered head, and the helpers that regressions share with it."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Real
from typing import Self

import joblib
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    has_fit_parameter,
    validate_data,
)
from threadpoolctl import ThreadpoolController

from featboost.config import HeadOptions
from featboost.errors import FeatboostError, suggest_name
from featboost.heads.ridge import FloatArray, Ridge, fit_ridge_classifier
from featboost.heads.scoring import Probabilities, predict_probabilities, softmax
from featboost.heads.spec import HeadContext, check_head, heads
from featboost.samples.table import IndexArray
from featboost.system import resolve_thread_count

FLOAT_DTYPES = [np.float32, np.float64]
# On a smaller matrix threads gain nothing, and on a busy machine their synchronization is slow.
_MIN_PARALLEL_SIZE = 1_000_000
# Boosting sees every row whose true class has at least this much probability missing.
_ALWAYS_SAMPLED_ERROR = 0.2
# Of the other rows it sees at least this fraction, and this count.
_MIN_SAMPLED_FRACTION = 0.1
_MIN_SAMPLED_ROWS = 2000


class EstimatorWrapper(BaseEstimator):
    """An estimator that forwards unknown parameters to the library estimator that it wraps."""

    name: str
    params: dict[str, object] | None

    def get_params(self, deep: bool = True) -> dict[str, object]:
        wrapper_params = super().get_params(deep=False)
        if deep and isinstance(self.params, dict):
            return self.params | wrapper_params
        return wrapper_params

    def set_params(self, **params: object) -> Self:
        wrapper_names = self._get_param_names()
        super().set_params(**{key: value for key, value in params.items() if key in wrapper_names})
        if forwarded := {key: value for key, value in params.items() if key not in wrapper_names}:
            self.params = (self.params or {}) | forwarded
        return self

    def _apply_params(self, estimator: BaseEstimator) -> BaseEstimator:
        params = dict(self.params or {})
        if type(estimator).__name__ == "LogisticRegression" and "C" in params:
            # Recipes and parameter grids state `C`; scikit-learn takes its reciprocal, `alpha`.
            inverse_penalty = params.pop("C")
            if "alpha" in params or not isinstance(inverse_penalty, Real) or inverse_penalty <= 0:
                raise FeatboostError(
                    f"The head {self.name} takes `alpha`, or a positive `C` equal to 1 / alpha; "
                    f"got {self.params}. Set one of them."
                )
            params["alpha"] = 1 / inverse_penalty
        known_names = {*estimator.get_params(), *inspect.signature(type(estimator)).parameters}
        known_names.discard("kwargs")
        for key in params.keys() - known_names:
            raise FeatboostError(
                f"The head {self.name} has no parameter '{key}'. {suggest_name(key, known_names)}"
            )
        if params:
            estimator.set_params(**params)
        return estimator


class Head(ClassifierMixin, EstimatorWrapper):
    """A registered classifier that takes labels of any type and weights its classes equally.

    Parameters
    ----------
    name : str
        A head from `featboost list`.
    threads : int, optional
        An upper bound, capped by the usable cores.
    seed : int
    balanced : bool
        Give each class the same total weight, so that rare ones are not ignored.
    ridge : bool
        Whether `lightgbm` starts from a ridge classifier. If False, it is plain LightGBM.
    covariates : int
        The number of trailing columns that are covariates. They get more weight than a feature.
    params : dict, optional
        Hyperparameters of the library's estimator that override the built-in ones. `set_params`
        also takes them by name, so a grid may use `head__num_leaves`.

    Attributes
    ----------
    estimator_ : estimator
        The fitted library estimator.
    is_subsampled_ : bool
        Whether the trees were fitted on a weighted sample of the rows.
    """

    def __init__(
        self,
        name: str = HeadOptions().name,
        *,
        threads: int | None = None,
        seed: int = 0,
        balanced: bool = True,
        ridge: bool = True,
        covariates: int = 0,
        params: dict[str, object] | None = None,
    ) -> None:
        self.name = name
        self.threads = threads
        self.seed = seed
        self.balanced = balanced
        self.ridge = ridge
        self.covariates = covariates
        self.params = params

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the classifier. Choosing the ridge penalty holds out each of `groups` together."""
        check_head(self.name, "class")
        spec = heads[self.name]
        features, labels = validate_data(self, X, y, dtype=FLOAT_DTYPES)
        check_classification_targets(labels)
        spec.check_size(len(features))
        self.classes_, class_indices, class_counts = np.unique(
            labels, return_inverse=True, return_counts=True
        )
        class_count = len(self.classes_)
        if class_count < 2:
            raise FeatboostError(
                f"`y` has only one class, {labels[0]}. A classifier needs at least 2."
            )
        self.threads_ = choose_thread_count(features, self.threads) if spec.parallel else 1
        row_count, feature_count = features.shape
        has_ridge = spec.ridge and self.ridge
        context = HeadContext(
            row_count, feature_count, class_count, self.seed, self.threads_, has_ridge
        )
        self.estimator_ = self._apply_params(spec.build(context))
        if isinstance(self.estimator_, RegressorMixin):
            raise FeatboostError(
                f"The head {self.name} built a regressor, {type(self.estimator_).__name__}, for "
                "target 'class'. Register it with targets=('ordinal', 'number')."
            )
        self.scaler_ = fit_scaler(features, self.covariates) if spec.scaled else None

        class_weights = np.ones(class_count)
        if self.balanced:
            class_weights = class_counts.mean() / class_counts
        sample_weights = class_weights[class_indices]
        supports_weights = has_fit_parameter(self.estimator_, "sample_weight")
        self.class_weights_ = np.ones(class_count) if supports_weights else class_weights
        fit_params = {}
        if supports_weights and np.ptp(class_weights):
            fit_params["sample_weight"] = sample_weights

        self.ridge_: Ridge | None = None
        self.is_subsampled_ = False
        with use_fit_threads(self.threads_):
            if context.ridge:
                # Boosting from out-of-fold scores fits the errors that new samples will have.
                self.ridge_, init_scores = fit_ridge_classifier(
                    features,
                    class_indices,
                    sample_weights,
                    validate_groups(features, groups),
                    self.seed,
                    self.covariates,
                )
                rows, inclusion_probabilities = sample_boosting_rows(
                    init_scores, class_indices, sample_weights, self.seed
                )
                self.is_subsampled_ = len(rows) < len(features)
                if self.is_subsampled_:
                    features = features[rows]
                    class_indices = class_indices[rows]
                    init_scores = init_scores[rows]
                    fit_params["sample_weight"] = sample_weights[rows] / inclusion_probabilities
                fit_params["init_score"] = init_scores.ravel(order="F")
            self.estimator_.fit(self._scale(features), class_indices, **fit_params)
        return self

    def predict_proba(self, X: ArrayLike) -> Probabilities:
        """Return uncalibrated probabilities, one column for each of `classes_`."""
        check_is_fitted(self)
        features = self._scale(validate_data(self, X, dtype=FLOAT_DTYPES, reset=False))
        with limit_threads(self.threads_):
            return predict_probabilities(
                self.estimator_, features, self.class_weights_, heads[self.name].votes, self.ridge_
            )

    def predict(self, X: ArrayLike) -> NDArray[np.generic]:
        """Return the most probable class of each row."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _scale(self, features: FloatArray) -> FloatArray:
        return self.scaler_.transform(features) if self.scaler_ else features


def sample_boosting_rows(
    init_scores: FloatArray, class_indices: IndexArray, sample_weights: FloatArray, seed: int
) -> tuple[IndexArray, FloatArray]:
    """Return an importance sample of the rows, and their inclusion probabilities.

    Rows that the linear model classifies correctly with high confidence have almost no gradient.
    """
    row_count = len(class_indices)
    errors = 1 - softmax(init_scores)[np.arange(row_count), class_indices]
    min_probability = max(_MIN_SAMPLED_FRACTION, _MIN_SAMPLED_ROWS / row_count)
    importances = np.maximum(sample_weights, 1) * (errors / _ALWAYS_SAMPLED_ERROR + min_probability)
    probabilities = np.minimum(importances, 1)
    rows = np.flatnonzero(np.random.RandomState(seed).uniform(size=row_count) < probabilities)
    return rows, probabilities[rows]


def fit_scaler(features: FloatArray, covariate_count: int) -> StandardScaler:
    """Standardize so that the last `covariate_count` columns weigh as much in a distance as all others."""
    scaler = StandardScaler().fit(features)
    if covariate_count:
        scaler.scale_[-covariate_count:] /= np.sqrt(features.shape[1] / covariate_count)
    return scaler


def validate_groups(features: FloatArray, groups: ArrayLike | None) -> IndexArray:
    """Return `groups` as an array. If it is None, each row is its own group."""
    group_ids = np.arange(len(features)) if groups is None else np.asarray(groups)
    check_consistent_length(features, group_ids)
    return group_ids


def choose_thread_count(features: FloatArray, requested_count: int | None) -> int:
    return resolve_thread_count(requested_count) if features.size > _MIN_PARALLEL_SIZE else 1


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS and OpenMP to `thread_count` threads."""
    with _get_thread_pool_controller().limit(limits=thread_count), warnings.catch_warnings():
        # The heads' `max_iter` values are deliberate budgets.
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


@contextmanager
def use_fit_threads(thread_count: int) -> Iterator[None]:
    """Also enable joblib's threads. In `predict` they would sum a forest's votes in any order."""
    with limit_threads(thread_count), joblib.parallel_config("threading", n_jobs=thread_count):
        yield


@cache
def _get_thread_pool_controller() -> ThreadpoolController:
    """Cache the slow search for thread pools. Boosters that are imported later take `n_jobs`."""
    return ThreadpoolController()
