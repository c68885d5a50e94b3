"""Operating points: the minimum probability at which the positive class is predicted."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option
from featboost.metrics.classification import FloatArray

_TARGET_METRICS = ("sensitivity", "specificity")


@dataclass(frozen=True)
class ThresholdRule:
    """A rule that selects a decision threshold.

    Attributes
    ----------
    kind : {"sensitivity", "specificity", "youden", "fixed"}
    value : float
        The target sensitivity or specificity, or the fixed threshold.
    """

    kind: str
    value: float = 0

    @classmethod
    def from_text(cls, text: str | float) -> Self:
        """Parse the option `threshold`."""
        kind, _, number = "".join(str(text).lower().split()).rpartition("=")
        if (kind, number) == ("", "youden"):
            return cls(number)
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            value = 0
        if kind not in ("", *_TARGET_METRICS) or not 0 < value < 1:
            raise FeatboostError(
                f"{Option('threshold', text)} is not an operating point.\nUse sensitivity=0.95, "
                "specificity=0.95, youden or a probability such as 0.3, with numbers between 0 and 1."
            )
        return cls(kind or "fixed", value)

    def __str__(self) -> str:
        return f"{self.kind}={self.value:g}" if self.kind in _TARGET_METRICS else self.kind

    def select_threshold(self, scores: FloatArray, is_positive: NDArray[np.bool_]) -> float:
        """Return the threshold for `scores`, the held-out probabilities of the positive class."""
        if self.kind == "fixed":
            return self.value
        if is_positive.all() or not is_positive.any():
            raise FeatboostError(
                "There are too few groups to select a threshold: the held-out groups lack a class."
                f"\nSet {Option('threshold')} to a probability, or add images."
            )
        # Weibull's quantile: a new score is below the k-th of n with probability k / (n + 1).
        if self.kind == "sensitivity":
            return float(np.quantile(scores[is_positive], 1 - self.value, method="weibull"))
        if self.kind == "specificity":
            quantile = np.quantile(scores[~is_positive], self.value, method="weibull")
            return float(np.nextafter(quantile, 1))
        return _maximize_youden_index(scores, is_positive)

    def describe_shortfall(self, n_positive: int, n_negative: int) -> tuple[str, ...]:
        """Return a note if there are too few groups to reach the target in expectation."""
        count = n_positive if self.kind == "sensitivity" else n_negative
        if self.kind not in _TARGET_METRICS or count / (count + 1) >= self.value:
            return ()
        return (
            f"{count} groups are too few to reach a {self.kind} of {self.value:.0%}: expect about "
            f"{count / (count + 1):.0%} on new groups.",
        )


def parse_threshold_rule(text: str | float | None, n_classes: int = 2) -> ThresholdRule | None:
    """Parse the option `threshold` for a task with `n_classes` classes."""
    rule = None if text is None else ThresholdRule.from_text(text)
    if rule and n_classes != 2:
        raise FeatboostError(
            f"{Option('threshold')} needs two classes; got {n_classes}.\n"
            f"Select two with {Option('classes')}, or merge some with {Option('label_map')}."
        )
    return rule


def _maximize_youden_index(scores: FloatArray, is_positive: NDArray[np.bool_]) -> float:
    """Return the midpoint between adjacent scores that maximizes sensitivity + specificity."""
    distinct_scores, ranks = np.unique(scores, return_inverse=True)
    if len(distinct_scores) == 1:
        return float(distinct_scores[0])
    # The change in the index when the threshold rises above each sample.
    increments = np.where(is_positive, -1 / is_positive.sum(), 1 / (~is_positive).sum())
    best_rank = np.bincount(ranks, increments).cumsum()[:-1].argmax()
    return float(distinct_scores[best_rank : best_rank + 2].mean())
