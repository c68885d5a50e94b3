"""The estimators that wrap a registered head for numbers, grades and survival."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from featboost.config import HeadOptions
from featboost.errors import FeatboostError, format_list
from featboost.heads.concordance import count_concordant_pairs
from featboost.heads.cox import RiskSets, fit_cox
from featboost.heads.head import (
    FLOAT_DTYPES,
    EstimatorWrapper,
    choose_thread_count,
    fit_scaler,
    limit_threads,
    use_fit_threads,
    validate_groups,
)
from featboost.heads.ridge import (
    FloatArray,
    Ridge,
    StandardizedMatrix,
    assign_round_robin_folds,
    fit_ridge_regression,
    select_validation_folds,
)
from featboost.heads.scoring import (
    Probabilities,
    compute_grade_logits,
    fit_scale,
    predict_regressor_values,
    softmax,
)
from featboost.heads.spec import LINEAR_HEAD, HeadContext, check_head, heads
from featboost.samples.folds import compute_quantile_strata
from featboost.samples.table import IndexArray

# This many held-out rows estimate the trees' gain, or the cuts between grades, as well as all do.
_MAX_VALIDATION_ROWS = 1000
# If trees gain nothing from this many training rows, they are not fitted on more.
_MAX_TRIAL_ROWS = 16_000


class Regression(EstimatorWrapper):
    """The base of the estimators that compute one value per row.

    For `linear` and `lightgbm` the value is `ridge_(X) + gain_ * trees_.predict(X)`, where `trees_`
    may be None. For any other head it is `gain_ * estimator_.predict(scaler_(X)) + offset_`.

    Parameters
    ----------
    name : str
        A head from `featboost list` that supports the target.
    threads, seed, covariates, params
        As in `Head`.
    """

    target: ClassVar[str]
    estimator_: BaseEstimator | None = None

    def __init__(
        self,
        name: str = HeadOptions().name,
        *,
        threads: int | None = None,
        seed: int = 0,
        covariates: int = 0,
        params: dict[str, object] | None = None,
    ) -> None:
        self.name = name
        self.threads = threads
        self.seed = seed
        self.covariates = covariates
        self.params = params

    def predict_values(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return each row's number, latent grade or log relative hazard."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=FLOAT_DTYPES, reset=False)
        with limit_threads(self.threads_):
            if self.estimator_ is not None:
                return predict_regressor_values(
                    self.estimator_, self.scaler_, self.gain_, self.offset_, features
                )
            values = self.ridge_(features)[:, 0]
            if self.trees_ is None:
                return values
            return values + self.gain_ * self.trees_.predict(features, raw_score=True)

    @property
    def _has_linear_model(self) -> bool:
        return self.name == LINEAR_HEAD or heads[self.name].ridge

    def _prepare_fit(self, features: FloatArray) -> None:
        check_head(self.name, self.target)
        spec = heads[self.name]
        if len(features) < 2:
            raise FeatboostError("`X` has only 1 sample. A head needs at least 2.")
        if not self._has_linear_model:
            spec.check_size(len(features))
        self.threads_ = choose_thread_count(features, self.threads) if spec.parallel else 1
        self.estimator_ = None
        self.trees_: BaseEstimator | None = None
        self.gain_ = 1.0

    def _make_folds(
        self, features: FloatArray, strata: IndexArray, groups: ArrayLike | None
    ) -> list[IndexArray]:
        return assign_round_robin_folds(strata, validate_groups(features, groups), self.seed)

    def _standardize(self, features: FloatArray) -> StandardizedMatrix:
        return StandardizedMatrix.from_features(features, np.ones(len(features)), self.covariates)

    def _build_estimator(self, features: FloatArray, class_count: int = 0) -> BaseEstimator:
        spec = heads[self.name]
        row_count, feature_count = features.shape
        context = HeadContext(
            row_count, feature_count, class_count, self.seed, self.threads_, spec.ridge, self.target
        )
        return spec.build(context)

    def _fit_estimator(
        self, features: FloatArray, labels: NDArray[np.generic], class_count: int = 0
    ) -> None:
        """Fit the library's estimator, for a head without a linear model."""
        estimator = self._apply_params(self._build_estimator(features, class_count))
        self.gain_ = 1.0
        self.offset_ = 0.0
        if isinstance(estimator, ClassifierMixin):
            if self.target != "ordinal":
                raise FeatboostError(
                    f"The head {self.name} built a classifier, {type(estimator).__name__}, for "
                    f"target '{self.target}'. Its builder must return a regressor where "
                    f"`context.target` is '{self.target}'."
                )
        elif self.target != "survival":
            # Hyperparameters such as SVR's `epsilon` then do not depend on the label's unit.
            values = labels.astype(float)
            self.offset_ = float(values.mean())
            self.gain_ = float(values.std() or 1)
            labels = (values - self.offset_) / self.gain_
        self.scaler_ = fit_scaler(features, self.covariates) if heads[self.name].scaled else None
        with use_fit_threads(self.threads_):
            estimator.fit(self.scaler_.transform(features) if self.scaler_ else features, labels)
        self.estimator_ = estimator

    def _predict_estimator(self, features: FloatArray) -> FloatArray:
        with limit_threads(self.threads_):
            return predict_regressor_values(
                self.estimator_, self.scaler_, self.gain_, self.offset_, features
            )

    def _fit_least_squares(
        self, features: FloatArray, values: FloatArray, folds: list[IndexArray]
    ) -> FloatArray:
        """Fit the ridge regression and any trees. Return each row's out-of-fold prediction."""
        mean = float(values.mean())
        std = float(values.std()) or 1.0
        standardized = (values - mean) / std
        with limit_threads(self.threads_):
            self.ridge_, held_out = fit_ridge_regression(
                self._standardize(features), standardized[:, None], folds
            )
            held_out = held_out[:, 0]
            held_out = held_out + self._fit_trees(features, standardized, held_out, folds, "l2")
        self._rescale(std, mean)
        return held_out * std + mean

    def _fit_trees(
        self,
        features: FloatArray,
        labels: FloatArray,
        init_scores: FloatArray,
        folds: list[IndexArray],
        objective: str,
    ) -> FloatArray:
        """Boost from the out-of-fold `init_scores`. Return the trees' out-of-fold corrections."""
        row_count = len(features)
        corrections = np.zeros(row_count)
        if self.name == LINEAR_HEAD:
            for key in self.params or ():
                raise FeatboostError(
                    f"For target '{self.target}' the head {self.name} has no parameter '{key}': "
                    "its penalty is chosen by cross-validation."
                )
            return corrections

        def fit_rows(rows: IndexArray | slice) -> BaseEstimator:
            training_features = features[rows]
            trees = self._build_estimator(training_features).set_params(objective=objective)
            trees = self._apply_params(trees)
            return trees.fit(training_features, labels[rows], init_score=init_scores[rows])

        for test_rows in select_validation_folds(folds, _MAX_VALIDATION_ROWS):
            train_rows = np.delete(np.arange(row_count), test_rows)
            stride = max(-(-len(train_rows) // _MAX_TRIAL_ROWS), 1)
            train_rows = train_rows[::stride]
            if len(train_rows) > 1 and labels[train_rows].any():
                trees = fit_rows(train_rows)
                corrections[test_rows] = trees.predict(features[test_rows], raw_score=True)
        is_poisson = objective == "poisson"
        expected = np.exp(init_scores) if is_poisson else init_scores
        curvature = np.square(corrections) @ (expected if is_poisson else np.ones(row_count))
        slopes = corrections * (labels - expected)
        # Scale the trees by their held-out Newton step minus one standard error, so that
        # `gain_` is 0 unless the improvement exceeds noise.
        step = (slopes.sum() - np.linalg.norm(slopes)) / max(curvature, 1e-12)
        self.gain_ = float(np.clip(step, 0, 1.5))
        self.trees_ = fit_rows(slice(None)) if self.gain_ else None
        return self.gain_ * corrections

    def _rescale(self, factor: float, shift: float) -> None:
        """Change the fitted model to predict `factor * value + shift`."""
        if self.estimator_ is None:
            self.ridge_ = Ridge(self.ridge_.weights * factor, self.ridge_.bias * factor + shift)
        else:
            self.offset_ = self.offset_ * factor + shift
        self.gain_ *= factor


class NumberHead(RegressorMixin, Regression):
    """A regressor of one continuous label."""

    target = "number"

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the regressor. Choosing the ridge penalty holds out each of `groups` together."""
        features, labels = validate_data(self, X, y, dtype=FLOAT_DTYPES, y_numeric=True)
        self._prepare_fit(features)
        if self._has_linear_model:
            folds = self._make_folds(features, compute_quantile_strata(labels), groups)
            self._fit_least_squares(features, labels.astype(float), folds)
        else:
            self._fit_estimator(features, labels)
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        return self.predict_values(X)


class OrdinalHead(ClassifierMixin, Regression):
    """A classifier of ordered grades: a regression, cut so that each grade has its training frequency.

    Parameters
    ----------
    classes : sequence, optional
        The grades in ascending order. The default is their sort order.

    Attributes
    ----------
    classes_ : ndarray
        The grades in sort order, which scikit-learn's scorers assume for `predict_proba`'s columns.
    grade_ranks_ : ndarray
        The position of each of `classes_` in the ascending order of grades.
    """

    target = "ordinal"
    # An unpickled estimator without this attribute has `classes_` in grade order.
    grade_ranks_: IndexArray | slice = slice(None)

    def __init__(
        self,
        name: str = HeadOptions().name,
        *,
        classes: Sequence[object] | None = None,
        threads: int | None = None,
        seed: int = 0,
        covariates: int = 0,
        params: dict[str, object] | None = None,
    ) -> None:
        super().__init__(name, threads=threads, seed=seed, covariates=covariates, params=params)
        self.classes = classes

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the regression and its cuts. Inner validation holds out each of `groups` together."""
        features, labels = validate_data(self, X, y, dtype=FLOAT_DTYPES)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        positions = self._find_grade_positions()
        if len(positions) < 2:
            raise FeatboostError(f"`y` has only one class, {labels[0]}. Grades need at least 2.")
        self._prepare_fit(features)
        grade_ranks = positions.argsort().argsort()
        ranks = grade_ranks[class_indices]
        grades = positions[class_indices]
        folds = self._make_folds(features, ranks, groups)
        if self._has_linear_model:
            rows = np.arange(len(features))
            held_out = self._fit_least_squares(features, grades.astype(float), folds)
        else:
            folds = select_validation_folds(folds, _MAX_VALIDATION_ROWS)
            rows = np.concatenate(folds)
            held_out = np.concatenate(
                [self._predict_fold(features, grades, test_rows) for test_rows in folds]
            )
            self._fit_estimator(features, grades, len(positions))

        # Rounding would overpredict the middle grades, since a regression shrinks to the mean.
        cuts = np.quantile(held_out, np.bincount(ranks).cumsum()[:-1] / len(ranks))
        std = float(held_out.std()) or 1.0
        logits = compute_grade_logits(held_out / std, cuts / std)
        group_count = len(np.unique(validate_groups(features, groups)[rows]))
        slope = fit_scale(logits, ranks[rows], group_count) / std
        self._rescale(slope, 0)
        self.cuts_ = slope * cuts
        self.grade_ranks_ = grade_ranks
        return self

    def predict_proba(self, X: ArrayLike) -> Probabilities:
        """Return uncalibrated probabilities, one column for each of `classes_`."""
        logits = compute_grade_logits(self.predict_values(X), self.cuts_)
        return softmax(logits)[:, self.grade_ranks_]

    def predict(self, X: ArrayLike) -> NDArray[np.generic]:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _find_grade_positions(self) -> IndexArray:
        """Return the index in `classes` of each of `classes_`."""
        observed = self.classes_.tolist()
        order = observed if self.classes is None else list(self.classes)
        if unknown := [grade for grade in observed if grade not in order]:
            hint = "Name every grade, in ascending order."
            if set(observed) <= set(range(len(order))):
                # Encoded labels may follow the sort order or the grade order, so neither is assumed.
                encoded_order = np.unique(np.asarray(order), return_inverse=True)[1].tolist()
                hint += (
                    " If scikit-learn encoded `y`, as cross_val_predict does for predict_proba, "
                    f"pass classes={encoded_order}."
                )
            raise FeatboostError(f"`classes` lacks {format_list(unknown)}. {hint}")
        return np.array([order.index(grade) for grade in observed])

    def _predict_fold(
        self, features: FloatArray, grades: IndexArray, test_rows: IndexArray
    ) -> FloatArray:
        """Fit the library's estimator without `test_rows`, and predict them."""
        train_grades = np.delete(grades, test_rows)
        class_count = len(np.unique(train_grades))
        if class_count == 1:
            return np.full(len(test_rows), float(train_grades[0]))
        self._fit_estimator(np.delete(features, test_rows, axis=0), train_grades, class_count)
        return self._predict_estimator(features[test_rows])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # On classes that have no order.
        return tags


class SurvivalHead(Regression):
    """A model of the log hazard, relative to the median hazard in training.

    `y` has two columns, the time and the event indicator, or is a record array of the two.
    """

    target = "survival"

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the model. Choosing the ridge penalty holds out each of `groups` together."""
        features, labels = validate_data(
            self, X, validate_survival_labels(y), dtype=FLOAT_DTYPES, multi_output=True
        )
        times, events = labels.T
        if not events.any():
            raise FeatboostError("No event was observed in the training rows: all are censored.")
        self._prepare_fit(features)
        if self._has_linear_model:
            strata = 2 * compute_quantile_strata(times) + events.astype(int)
            folds = self._make_folds(features, strata, groups)
            risks = self._fit_cox(features, times, events, folds)
        else:
            records = np.empty(len(times), [("event", bool), ("time", float)])
            records["event"] = events
            records["time"] = times
            self._fit_estimator(features, records)
            risks = self._predict_estimator(features)
        self._rescale(1, -float(np.median(risks)))
        # Cox's model gets these from choosing its penalty. Another estimator's are in-sample.
        self.held_out_risks_ = risks - np.median(risks) if self._has_linear_model else None
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        return self.predict_values(X)

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return Harrell's C-index."""
        times, events = validate_survival_labels(y).T
        concordant_counts, pair_counts = count_concordant_pairs(times, events, self.predict(X))
        return float(concordant_counts.sum() / pair_counts.sum())

    def _fit_cox(
        self, features: FloatArray, times: FloatArray, events: FloatArray, folds: list[IndexArray]
    ) -> FloatArray:
        """Fit the Cox model and any trees. Return each row's out-of-fold log relative hazard."""
        with limit_threads(self.threads_):
            self.ridge_, risks = fit_cox(self._standardize(features), times, events, folds)
            # With the baseline hazard fixed, Cox's likelihood is a Poisson likelihood.
            _, expected_events = RiskSets.from_outcomes(times, events).compute_likelihood(risks)
            init_scores = np.log(expected_events[:, 0] + 1e-6)
            return risks[:, 0] + self._fit_trees(features, events, init_scores, folds, "poisson")


def validate_survival_labels(y: ArrayLike) -> FloatArray:
    """Return `y` as the two columns time and event."""
    labels = np.asarray(y)
    if labels.dtype.names:
        field_names = sorted(labels.dtype.names, key=lambda name: labels.dtype[name].kind == "b")
        labels = np.column_stack([labels[name] for name in field_names])
    if labels.ndim != 2 or labels.shape[1] != 2 or not np.isin(labels[:, 1], (0, 1)).all():
        raise FeatboostError(
            "`y` needs two columns: the time, then 1 for an event or 0 if censored; "
            f"got shape {labels.shape}."
        )
    return labels.astype(float)
