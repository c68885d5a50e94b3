"""The registry of heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict, Unpack

from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.registry import Registry

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# A type alias is evaluated lazily, so annotations that use it do not import scikit-learn.
type Estimator = BaseEstimator
type HeadBuilder = Callable[[HeadContext], Estimator]

HEAD_TARGETS = ("class", "ordinal", "number", "survival")
LINEAR_HEAD = "linear"


@dataclass(frozen=True)
class HeadContext:
    """The properties of one fit, to which a head's builder may adapt its hyperparameters.

    Attributes
    ----------
    n_images, n_features : int
        The shape of the training matrix.
    n_classes : int
        The number of classes or grades; 0 for a number or survival.
    seed, threads : int
    ridge : bool
        Whether the estimator boosts from a linear model's held-out scores.
    target : {"class", "ordinal", "number", "survival"}
    """

    n_images: int
    n_features: int
    n_classes: int
    seed: int
    threads: int
    ridge: bool = False
    target: str = "class"


@dataclass(frozen=True)
class HeadSpec:
    """A registry entry. `register_head` documents its fields."""

    name: str
    summary: str
    build: HeadBuilder
    scaled: bool = False
    votes: bool = False
    ridge: bool = False
    parallel: bool = True
    most_images: int | None = None
    extra: str | None = None
    trusted: tuple[str, ...] = ()
    targets: Sequence[str] = ("class",)

    def __post_init__(self) -> None:
        if isinstance(self.targets, str) or not self.targets:
            raise FeatboostError(
                f"`targets` of the head {self.name} must be a tuple of target names, such as "
                f"('class', 'number'); got {self.targets!r}."
            )
        for target in self.targets:
            if target not in HEAD_TARGETS:
                raise FeatboostError(
                    f"`targets` of the head {self.name} has the unknown target '{target}'. "
                    f"{suggest_name(target, HEAD_TARGETS)}"
                )

    def supports_size(self, sample_count: int) -> bool:
        return self.most_images is None or sample_count <= self.most_images

    def check_size(self, sample_count: int) -> None:
        if not self.supports_size(sample_count):
            raise FeatboostError(
                f"The head {self.name} takes at most {self.most_images:,} training samples; "
                f"got {sample_count:,}. Use {Option('head', 'lightgbm')}."
            )


class HeadDetails(TypedDict, total=False):
    """The optional fields of `HeadSpec`."""

    targets: Sequence[str]
    summary: str
    scaled: bool
    votes: bool
    ridge: bool
    parallel: bool
    most_images: int | None
    extra: str | None
    trusted: tuple[str, ...]


heads: Registry[HeadSpec] = Registry("head")


def check_head(name: str, target: str) -> None:
    """Raise FeatboostError unless the head `name` is registered for `target`."""
    if target not in heads[name].targets:
        alternatives = [spec.name for spec in heads.values() if target in spec.targets]
        raise FeatboostError(
            f"The head {name} does not support {Option('target', target)}: it is registered with "
            f"targets {format_list(heads[name].targets)}.\n"
            f"Set {Option('head')} to one of: {format_list(alternatives, 20)}."
        )


def register_head[Builder: HeadBuilder](
    name: str, **details: Unpack[HeadDetails]
) -> Callable[[Builder], Builder]:
    """Register `build(context)`, which returns an unfitted scikit-learn estimator, under `name`.

    `context` has `target`, `n_images`, `n_features`, `n_classes`, `seed` and `threads`. For "class"
    the estimator is a classifier of labels 0 to K − 1, and for "number" a regressor. For "ordinal"
    it is either. For "survival" it is fitted to a record array of `event` and `time`, as in
    scikit-survival, and predicts a log relative hazard.

    Parameters
    ----------
    name : str
    targets : tuple of str
        The supported targets. The default is ("class",).
    scaled : bool
        Standardize the features first.
    trusted : tuple of str
        The import paths of types that a model file may hold, besides those that skops trusts.
    votes : bool
        The probabilities are vote fractions, which can be exactly 0.
    parallel : bool
        The estimator can use several threads. The default is True.
    most_images : int, optional
        The maximum number of training samples.
    ridge : bool
        The estimator is LightGBM's, and boosts from a linear model's held-out scores.
    extra, summary : str, optional
        An optional module that the head needs; and its line in `featboost list`.

    Returns
    -------
    decorator
        It returns the builder unchanged.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> build = featboost.register_head("bayes", scaled=True)(lambda context: GaussianNB())
    >>> featboost.run("tiles", head="bayes").metrics.head
    'bayes'
    """
    return heads.make_decorator(HeadSpec, name, dict(details))
