"""Estimators with tuned hyperparameters. scikit-learn is imported when the first one is built."""

from importlib import import_module
from importlib.util import find_spec

from featboost.config import HeadOptions
from featboost.errors import FeatboostError, suggest_name
from featboost.heads import builtin
from featboost.heads.spec import (
    Estimator,
    HeadContext,
    HeadSpec,
    check_head,
    heads,
    register_head,
)

__all__ = [
    "Estimator",
    "HeadContext",
    "HeadSpec",
    "builtin",
    "check_head",
    "heads",
    "import_head_library",
    "list_installed_heads",
    "make_head",
    "register_head",
]

# For each target, the module of this package and the class that wraps a registered head.
ESTIMATOR_CLASS_NAMES = {
    "class": ("head", "Head"),
    "ordinal": ("regression", "OrdinalHead"),
    "number": ("regression", "NumberHead"),
    "survival": ("regression", "SurvivalHead"),
}


def make_head(
    name: str = HeadOptions().name, *, target: str = "class", **params: object
) -> Estimator:
    """Build a registered head as a scikit-learn estimator.

    Parameters
    ----------
    name : str
        A head from `featboost list`, which also shows the targets that each supports.
    target : {"class", "ordinal", "number", "survival"}
        For survival, `y` has two columns: the time, and whether the event was observed.
    **params
        `threads`, `seed`, and any hyperparameter of the library's estimator. For classes also
        `balanced` and `ridge`; for grades `classes`, in ascending order.

    Returns
    -------
    estimator
        Unfitted. Its `fit` also takes `groups`, which its inner validation holds out together.

    Examples
    --------
    >>> head = featboost.make_head("linear", alpha=1.0)
    >>> head.fit([[0.0], [0.1], [1.0], [1.1]], list("aabb")).predict([[0.9]])
    array(['b'], dtype='<U1')
    >>> head = featboost.make_head("linear", target="number")
    >>> head.fit([[n] for n in range(20)], range(0, 40, 2)).predict([[5]]).round()
    array([10.])
    """
    if target not in ESTIMATOR_CLASS_NAMES:
        hint = suggest_name(target, ESTIMATOR_CLASS_NAMES)
        raise FeatboostError(f"There is no target '{target}'. {hint}")
    check_head(name, target)
    module_name, class_name = ESTIMATOR_CLASS_NAMES[target]
    estimator_class = getattr(import_module(f"{__name__}.{module_name}"), class_name)
    return estimator_class(name).set_params(**params)


def list_installed_heads(target: str = "class") -> list[str]:
    """Return the names of the heads that support `target` and whose extra is installed."""
    return [
        name
        for name, spec in heads.items()
        if target in spec.targets and (not spec.extra or find_spec(spec.extra))
    ]


def import_head_library(name: str) -> None:
    """Import the library of the head `name`, so that a timed fit excludes the import."""
    spec = heads[name]
    target = spec.targets[0]
    class_count = 2 if target in ("class", "ordinal") else 0
    spec.build(HeadContext(100, 1, class_count, seed=0, threads=1, target=target))
