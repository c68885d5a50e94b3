"""The interface that all metrics share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from featboost.samples.table import GroupIdArray

type Bounds = tuple[float, float]


class ScoreDifference(NamedTuple):
    """`score` minus `baseline_score`, with its 95% confidence interval and two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float
    score: float
    baseline_score: float


class Metric(Protocol):
    """Named scores of one set of predictions. An undefined score or bound is NaN.

    `groups` holds one id per row. Rows with equal ids are not treated as independent.
    """

    def compute_scores(self) -> dict[str, float]: ...

    def compute_intervals(self, groups: GroupIdArray, seed: int) -> dict[str, Bounds]:
        """Return the 95% confidence interval of each score."""
        ...

    def compute_differences(
        self, baseline: Self, groups: GroupIdArray
    ) -> dict[str, ScoreDifference]:
        """Test each score against `baseline`, which scores other predictions of the same rows."""
        ...


@dataclass(frozen=True, eq=False)
class MetricCollection:
    """Several metrics of the same predictions, as one `Metric`."""

    metrics: tuple[Metric, ...]

    def compute_scores(self) -> dict[str, float]:
        scores: dict[str, float] = {}
        for metric in self.metrics:
            scores |= metric.compute_scores()
        return scores

    def compute_intervals(self, groups: GroupIdArray, seed: int) -> dict[str, Bounds]:
        intervals: dict[str, Bounds] = {}
        for metric in self.metrics:
            intervals |= metric.compute_intervals(groups, seed)
        return intervals

    def compute_differences(
        self, baseline: Self, groups: GroupIdArray
    ) -> dict[str, ScoreDifference]:
        differences: dict[str, ScoreDifference] = {}
        for metric, baseline_metric in zip(self.metrics, baseline.metrics, strict=True):
            differences |= metric.compute_differences(baseline_metric, groups)
        return differences
