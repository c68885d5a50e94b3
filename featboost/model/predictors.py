"""Fitted heads in the forms that a model file stores. None is a pickle.

LightGBM's trees and linear heads are plain arrays: importing LightGBM or scikit-learn takes longer
than all of a one-image `predict`, and arrays do not depend on a library's version.
"""

import io
import re
import warnings
from dataclasses import asdict, astuple, dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError, format_list
from featboost.heads import heads, import_head_library
from featboost.heads.ridge import Ridge
from featboost.heads.scoring import (
    Probabilities,
    compute_grade_logits,
    predict_probabilities,
    predict_regressor_values,
    softmax,
)
from featboost.store import Features

if TYPE_CHECKING:
    from lightgbm import Booster
    from sklearn.base import BaseEstimator
    from sklearn.preprocessing import StandardScaler

    from featboost.heads.head import Head
    from featboost.heads.regression import Regression

# The traversal's temporary arrays stay in the CPU's cache at this many (row, tree) pairs.
_TRAVERSAL_BLOCK_SIZE = 16_384


class Predictor(Protocol):
    """A fitted head. `kind` names its class in a model file."""

    kind: ClassVar[str]

    def predict(self, features: Features) -> NDArray[np.float64]:
        """Return one column of probabilities per class, or one column of numbers or risks."""

    def to_bytes(self) -> bytes: ...

    @classmethod
    def from_bytes(cls, data: bytes, head_name: str) -> Self: ...


@dataclass(frozen=True, eq=False)
class ArrayPredictor:
    """A predictor whose fields are all arrays."""

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, **asdict(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, head_name: str) -> Self:
        return cls(**np.load(io.BytesIO(data), allow_pickle=False))


@dataclass(frozen=True, eq=False)
class LinearPredictor(ArrayPredictor):
    """softmax(features @ weights + bias)."""

    kind: ClassVar[str] = "linear"
    weights: NDArray[np.floating]
    bias: NDArray[np.floating]

    @classmethod
    def from_head(cls, head: Head) -> Self:
        assert head.scaler_ is not None
        weights = head.estimator_.coef_.astype(float) / head.scaler_.scale_
        return cls(weights.T, head.estimator_.intercept_ - weights @ head.scaler_.mean_)

    def predict(self, features: Features) -> Probabilities:
        return softmax(Ridge(self.weights.astype(float), self.bias.astype(float))(features))


@dataclass(frozen=True, eq=False)
class TreePredictor(ArrayPredictor):
    """Boosted trees as one table of nodes. A negative child or root `c` is the leaf `~c`.

    `roots` has one row per boosting round, and one column per score.
    """

    kind: ClassVar[str] = "trees"
    roots: NDArray[np.int64]
    features: NDArray[np.int64]
    thresholds: NDArray[np.float64]
    children: NDArray[np.int64]
    leaves: NDArray[np.float64]

    def __post_init__(self) -> None:
        # Children precede their parent, so every traversal terminates.
        if (self.children >= np.arange(len(self.children))[:, None]).any():
            raise ValueError("a tree has a cycle")

    def predict(self, features: Features) -> Probabilities:
        return softmax(self.compute_scores(features))

    def compute_scores(self, features: Features) -> NDArray[np.float64]:
        block_count = len(features) * self.roots.size // _TRAVERSAL_BLOCK_SIZE + 1
        blocks = np.array_split(features, max(min(block_count, len(features)), 1))
        return np.concatenate([self._traverse(block) for block in blocks])

    def _traverse(self, block: Features) -> NDArray[np.float64]:
        final_nodes = np.tile(self.roots.ravel(), len(block))
        active = np.flatnonzero(final_nodes >= 0)
        nodes = final_nodes[active]
        row_offsets = active // self.roots.size * block.shape[1]
        values, children = block.ravel(), self.children.ravel()
        while len(active):
            goes_right = values[row_offsets + self.features[nodes]] > self.thresholds[nodes]
            final_nodes[active] = nodes = children[2 * nodes + goes_right]
            internal = np.flatnonzero(nodes >= 0)
            active, nodes, row_offsets = active[internal], nodes[internal], row_offsets[internal]
        return self.leaves[~final_nodes].reshape(len(block), *self.roots.shape).sum(axis=1)


@dataclass(frozen=True, eq=False)
class BoostedRidgePredictor(TreePredictor):
    """Trees whose scores are added to a ridge classifier's."""

    kind: ClassVar[str] = "ridge-trees"
    weights: NDArray[np.float64]
    bias: NDArray[np.float64]

    @classmethod
    def from_booster(cls, booster: Booster, ridge: Ridge) -> Self:
        return cls(**_extract_trees(booster), **asdict(ridge))

    def compute_scores(self, features: Features) -> NDArray[np.float64]:
        return Ridge(self.weights, self.bias)(features) + super().compute_scores(features)


@dataclass(frozen=True, eq=False)
class ValuePredictor(BoostedRidgePredictor):
    """Its one score is a number or a risk. With `cuts`, it is the latent value of a grade."""

    kind: ClassVar[str] = "values"
    cuts: NDArray[np.float64]

    def predict(self, features: Features) -> NDArray[np.float64]:
        return _convert_values(self.compute_scores(features), self.cuts)


@dataclass(frozen=True, eq=False)
class SkopsPredictor:
    """A library's own estimator, saved by skops. Only the types that its head trusts are loaded."""

    head_name: str

    def to_bytes(self) -> bytes:
        import skops.io

        data: bytes = skops.io.dumps(list(vars(self).values())[1:])
        _check_trusted(data, self.head_name)
        return data

    @classmethod
    def from_bytes(cls, data: bytes, head_name: str) -> Self:
        import skops.io

        import_head_library(head_name)
        _check_trusted(data, head_name)
        with warnings.catch_warnings():
            # Libraries warn about any other version; `load_model` compares the outputs instead.
            warnings.simplefilter("ignore")
            return cls(head_name, *skops.io.loads(data, trusted=list(heads[head_name].trusted)))


@dataclass(frozen=True, eq=False)
class ClassifierPredictor(SkopsPredictor):
    """Any classifier that has no array form."""

    kind: ClassVar[str] = "skops"
    estimator: BaseEstimator
    scaler: StandardScaler | None
    class_weights: NDArray[np.float64]
    votes: bool
    ridge: tuple[NDArray[np.float64], ...] = ()

    def predict(self, features: Features) -> Probabilities:
        scaled = self.scaler.transform(features) if self.scaler else features
        ridge = Ridge(*self.ridge) if self.ridge else None
        return predict_probabilities(self.estimator, scaled, self.class_weights, self.votes, ridge)


@dataclass(frozen=True, eq=False)
class RegressorPredictor(SkopsPredictor):
    """Any regressor that has no array form. With `cuts`, it predicts grades."""

    kind: ClassVar[str] = "skops-values"
    estimator: BaseEstimator
    scaler: StandardScaler | None
    gain: float
    offset: float
    cuts: NDArray[np.float64]

    def predict(self, features: Features) -> NDArray[np.float64]:
        values = predict_regressor_values(
            self.estimator, self.scaler, self.gain, self.offset, features
        )
        return _convert_values(values, self.cuts)


PREDICTOR_TYPES: dict[str, type[Predictor]] = {
    predictor_type.kind: predictor_type
    for predictor_type in (
        LinearPredictor,
        TreePredictor,
        BoostedRidgePredictor,
        ValuePredictor,
        ClassifierPredictor,
        RegressorPredictor,
    )
}


def make_predictor(head: Head | Regression, check_features: Features) -> Predictor:
    """Convert a fitted head, to arrays if those reproduce its outputs on `check_features`."""
    from featboost.heads.regression import Regression

    if isinstance(head, Regression):
        cuts = getattr(head, "cuts_", np.empty(0))
        if head.estimator_ is not None:
            return RegressorPredictor(
                head.name, head.estimator_, head.scaler_, head.gain_, head.offset_, cuts
            )
        trees = _extract_trees(head.trees_ and head.trees_.booster_, head.gain_)
        return ValuePredictor(**trees, **asdict(head.ridge_), cuts=cuts)
    predictor = _convert_classifier(head)
    # A user's parameters, such as another objective, can mean more than the arrays represent.
    if predictor and np.allclose(
        predictor.predict(check_features), head.predict_proba(check_features), atol=1e-4
    ):
        return predictor
    ridge = astuple(head.ridge_) if head.ridge_ else ()
    return ClassifierPredictor(
        head.name, head.estimator_, head.scaler_, head.class_weights_, heads[head.name].votes, ridge
    )


def _convert_classifier(head: Head) -> Predictor | None:
    # Compared by name, since `isinstance` would import LightGBM for every head.
    match type(head.estimator_).__name__:
        case "LGBMClassifier" if head.ridge_:
            return BoostedRidgePredictor.from_booster(head.estimator_.booster_, head.ridge_)
        case "LGBMClassifier":
            return TreePredictor(**_extract_trees(head.estimator_.booster_))
        case "LogisticRegression" if head.scaler_:
            return LinearPredictor.from_head(head)
    return None


def _convert_values(values: NDArray[np.float64], cuts: NDArray[np.float64]) -> NDArray[np.float64]:
    return softmax(compute_grade_logits(values, cuts)) if len(cuts) else values.reshape(-1, 1)


class _TreeArrays(TypedDict):
    roots: NDArray[np.int64]
    features: NDArray[np.int64]
    thresholds: NDArray[np.float64]
    children: NDArray[np.int64]
    leaves: NDArray[np.float64]


def _extract_trees(booster: Booster | None, gain: float = 1) -> _TreeArrays:
    """Return the fields of a `TreePredictor`, with leaves times `gain`. None is one leaf of 0.

    LightGBM's text format already holds arrays, and is much faster to read than its JSON.
    """
    text = "\nleaf_value=0" if booster is None else booster.model_to_string()

    def read_field[T: np.generic](name: str, dtype: type[T]) -> NDArray[T]:
        return np.array(" ".join(re.findall(rf"\n{name}=(.*)", text)).split(), dtype)

    leaf_counts = np.array([1]) if booster is None else read_field("num_leaves", np.int64)
    split_counts = leaf_counts - 1
    leaf_offsets = leaf_counts.cumsum() - leaf_counts
    # LightGBM numbers parents before their children, so the whole table is reversed.
    root_nodes = split_counts.sum() - 1 - (split_counts.cumsum() - split_counts)
    children = np.c_[read_field("left_child", np.int64), read_field("right_child", np.int64)]
    children = np.where(
        children < 0,
        children - np.repeat(leaf_offsets, split_counts)[:, None],
        np.repeat(root_nodes, split_counts)[:, None] - children,
    )
    score_count = 1 if booster is None else booster.num_model_per_iteration()
    return {
        "roots": np.where(split_counts > 0, root_nodes, ~leaf_offsets).reshape(-1, score_count),
        "features": read_field("split_feature", np.int64)[::-1].copy(),
        "thresholds": read_field("threshold", np.float64)[::-1].copy(),
        "children": children[::-1].copy(),
        "leaves": gain * read_field("leaf_value", np.float64),
    }


def _check_trusted(data: bytes, head_name: str) -> None:
    import skops.io

    untrusted_types = set(skops.io.get_untrusted_types(data=data)) - set(heads[head_name].trusted)
    if untrusted_types:
        raise FeatboostError(
            f"A model with the head {head_name} may not hold these types: "
            f"{format_list(sorted(untrusted_types))}.\n"
            "If the head is your own, name them in register_head(..., trusted=(...))."
        )
