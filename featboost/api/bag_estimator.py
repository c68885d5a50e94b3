"""Bags in scikit-learn: an estimator that takes them, and a function that loads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted

from featboost.api.options import Stores, attach_stores, build_recipe
from featboost.bags.aggregator import IdentityAggregator
from featboost.bags.batch import Batch
from featboost.bags.reader import BagStatistics
from featboost.config import HeadOptions, TargetName
from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.evaluation.dataset import Dataset, load_dataset
from featboost.evaluation.fitting import fit_pipelines
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.execution import ExecutionContext
from featboost.heads.head import EstimatorWrapper
from featboost.heads.regression import validate_survival_labels
from featboost.keywords import DatasetKeywords
from featboost.samples import Samples, make_string_array
from featboost.samples.folds import Fold
from featboost.samples.table import GroupIdArray, StringArray
from featboost.store import Features, FeatureStore
from featboost.targets import TARGETS
from featboost.targets.protocol import LabelArray


class BagEstimator(EstimatorWrapper):
    """A scikit-learn estimator whose samples are bags. It fits the pipeline that `classify` fits.

    `X` is a sequence with one array of shape (instance_count, feature_count) per bag.

    Parameters
    ----------
    name : str
        A head from `featboost list`.
    target : {"class", "ordinal", "number", "survival"}
        For survival, `y` has two columns: the time, and whether the event was observed.
    aggregator : {"summary", "mean", "attention"}
    classes : sequence, optional
        The order of ordinal classes, from the lowest. By default they are sorted.
    threads : int, optional
    seed : int
    params : dict, optional
        Parameters of the head. `set_params`, and so a parameter grid, takes them by name too.

    Attributes
    ----------
    classes_ : ndarray
        Sorted, as the columns of `predict_proba` are. The probabilities are not calibrated.
    pipeline_ : Pipeline

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> bags = featboost.load_bags(featboost.extract("tiles"), bags="group", group_pattern="(.*)-")
    >>> grid = {"aggregator": ["mean", "summary"], "alpha": [0.1, 10]}
    >>> search = GridSearchCV(featboost.BagEstimator("linear"), grid, cv=bags.folds)
    >>> search.fit(bags.X, bags.y).predict(bags.X[:1]).tolist()
    ['synthetic_benign']
    """

    def __init__(
        self,
        name: str = HeadOptions().name,
        *,
        target: TargetName = "class",
        aggregator: str = "summary",
        classes: Sequence[object] | None = None,
        threads: int | None = None,
        seed: int = 0,
        params: dict[str, object] | None = None,
    ) -> None:
        self.name = name
        self.target = target
        self.aggregator = aggregator
        self.classes = classes
        self.threads = threads
        self.seed = seed
        self.params = params

    def fit(self, X: Sequence[ArrayLike], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the aggregator and the head.

        Parameters
        ----------
        X : sequence of 2-D arrays
        y : array
        groups : array, optional
            Such as patients. The inner folds that choose penalties keep each group whole.

        Returns
        -------
        self

        Examples
        --------
        >>> X = [[[0.0], [0.2]], [[0.1]], [[1.0], [1.2], [0.9]], [[1.1]]]
        >>> featboost.BagEstimator("linear").fit(X, list("aabb")).predict([[[1.0]]]).tolist()
        ['b']
        """
        if self.target not in TARGETS:
            raise FeatboostError(
                f"There is no target '{self.target}'. {suggest_name(self.target, TARGETS)}"
            )
        if self.aggregator == IdentityAggregator.kind:
            raise FeatboostError("aggregator='identity' does not reduce a bag. Use `make_head`.")
        batch = _build_batch(X)
        check_consistent_length(batch.sizes, y, groups)
        self.n_features_in_ = batch.features.shape[1]
        rows = np.arange(len(batch))
        group_ids = rows if groups is None else np.unique(groups, return_inverse=True)[1]
        statistics = BagStatistics.from_batch(batch)
        samples = self._encode_labels(y)
        dataset = Dataset(samples, statistics, group_ids, (), "slides", TARGETS[self.target])
        spec = PipelineSpec(self.name, self.aggregator, self.params or {}, self.seed)
        (fitted,) = fit_pipelines(
            dataset, [rows], spec, ExecutionContext.from_options(self.threads)
        )
        self.pipeline_ = fitted.pipeline
        return self

    def predict(self, X: Sequence[ArrayLike]) -> NDArray[np.generic]:
        """Return each bag's class, number or log relative hazard.

        Examples
        --------
        >>> X = [[[n], [n + 1]] for n in range(20)]
        >>> estimator = featboost.BagEstimator("linear", target="number", aggregator="mean")
        >>> estimator.fit(X, range(20)).predict(X[5:6]).round().tolist()
        [5.0]
        """
        if not self._has_classes():
            return self._predict_outputs(X)[:, 0]
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _has_classes(self) -> bool:
        return self.target in TARGETS and TARGETS[self.target].has_classes

    @available_if(_has_classes)
    def predict_proba(self, X: Sequence[ArrayLike]) -> NDArray[np.float64]:
        return self._predict_outputs(X)[:, self._class_ranks]

    def score(self, X: Sequence[ArrayLike], y: ArrayLike) -> float:
        """Return the accuracy of classes, R² of numbers, or Harrell's C of survival.

        Examples
        --------
        >>> X = [[[0.0], [0.2]], [[0.1]], [[1.0], [1.2], [0.9]], [[1.1]]]
        >>> featboost.BagEstimator("linear").fit(X, list("aabb")).score(X, list("aabb"))
        1.0
        """
        if self._has_classes():
            return float(np.mean(self.predict(X) == np.asarray(y)))
        metric = TARGETS[self.target].build_metric(
            self._validate_values(y), self._predict_outputs(X)
        )
        return metric.compute_scores()["c_index" if self.target == "survival" else "r2"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array = False
        if self._has_classes():
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags()
        elif self.target == "number":
            tags.estimator_type = "regressor"
            tags.regressor_tags = RegressorTags()
        return tags

    def _predict_outputs(self, X: Sequence[ArrayLike]) -> NDArray[np.float64]:
        check_is_fitted(self)
        batch = _build_batch(X)
        if (feature_count := batch.features.shape[1]) != self.n_features_in_:
            raise FeatboostError(
                f"X has {feature_count} features, and `fit` was given {self.n_features_in_}."
            )
        return self.pipeline_.predict(batch)

    def _validate_values(self, y: ArrayLike) -> LabelArray:
        if self.target == "survival":
            return validate_survival_labels(y)
        values: LabelArray = check_array(y, ensure_2d=False, dtype=float, input_name="y").ravel()
        return values

    def _encode_labels(self, y: ArrayLike) -> Samples:
        """Return samples with the labels `y`, in the form that a `Target` reads."""
        if self._has_classes():
            check_classification_targets(y)
            self.classes_, class_indices = np.unique(y, return_inverse=True)
            names = self.classes_.tolist()
            order = (
                names if self.classes is None else [name for name in self.classes if name in names]
            )
            if unknown := [name for name in names if name not in order]:
                raise FeatboostError(f"`classes` lacks {format_list(unknown)}. List every class.")
            self._class_ranks = np.array([order.index(name) for name in names])
            columns = {"label": self._class_ranks[class_indices]}
            grades = tuple(map(str, range(len(names))))
        else:
            values = self._validate_values(y)
            columns = {"label": values}
            if self.target == "survival":
                columns = {"label": values[:, 0], "event": values[:, 1].astype(int)}
            grades = ()
        cells = {
            name: make_string_array(map(str, column.tolist())) for name, column in columns.items()
        }
        samples = Samples.from_paths("", map(str, range(len(cells["label"]))))
        return TARGETS[self.target].restore_labels(replace(samples, grades=grades), cells)


@dataclass(frozen=True, eq=False)
class Bags:
    """A store's labelled bags in memory, as `BagEstimator` and scikit-learn's searches take them."""

    X: list[Features]
    y: StringArray | LabelArray
    names: StringArray
    groups: GroupIdArray
    folds: list[Fold]


def load_bags(stores: Stores, **options: Unpack[DatasetKeywords]) -> Bags:
    """Read the labelled slides, volumes or patients of a store into memory.

    Parameters
    ----------
    stores : path or FeatureStore, or a list of them
    **options
        The options of `classify` that choose labels, bags and folds, such as `labels`, `bags`,
        `target`, `folds` and `seed`.

    Returns
    -------
    Bags
        With `X`, one array per bag; `y`; `names`; `groups`, which join a patient's bags and
        near-duplicates; and `folds`, those of `classify`, for scikit-learn's `cv=`.

    Examples
    --------
    >>> bags = featboost.load_bags(featboost.extract("tiles"), bags="group", group_pattern="(.*)-")
    >>> len(bags.X), bags.X[0].shape, len(bags.folds)
    (30, (3, 1216), 5)
    """
    recipe = build_recipe(options, DatasetKeywords)
    if recipe.labels.covariates:
        raise FeatboostError(f"A BagEstimator takes no {Option('covariates')}. Use `classify`.")
    recipe = attach_stores(recipe, stores)
    dataset = load_dataset([FeatureStore(path) for path in recipe.stores], recipe)
    batch = dataset.read_batch(np.arange(len(dataset)))
    return Bags(
        np.split(batch.features, batch.offsets[1:-1]),
        dataset.samples.labels if dataset.classes else dataset.labels,
        dataset.samples.paths,
        dataset.groups,
        dataset.make_split(recipe.split, recipe.seed).folds,
    )


def _build_batch(X: Sequence[ArrayLike]) -> Batch:
    bags = [np.asarray(bag, np.float32) for bag in X]
    if not bags:
        raise FeatboostError("X has no bags.")
    for index, bag in enumerate(bags):
        if bag.ndim != 2 or not bag.size or bag.shape[1:] != bags[0].shape[1:]:
            raise FeatboostError(
                f"X[{index}] has shape {bag.shape}. Each bag must be a 2-D array with at least one "
                "row, and with the same columns as the others."
            )
    features = check_array(np.concatenate(bags), input_name="X")
    return Batch.from_sizes(features, np.array([len(bag) for bag in bags]))
