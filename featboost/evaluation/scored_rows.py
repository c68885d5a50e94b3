"""The input of a target's statistics."""

from dataclasses import dataclass
from functools import cached_property

from featboost.metrics.classification import ClassificationMetrics, FloatArray
from featboost.model import Predictions
from featboost.samples.table import GroupIdArray


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Test predictions, with each row's group and, if there is one, its decision threshold."""

    predictions: Predictions
    groups: GroupIdArray
    positive_index: int | None
    thresholds: FloatArray | None
    seed: int

    @cached_property
    def classification(self) -> ClassificationMetrics:
        predictions = self.predictions
        return ClassificationMetrics(
            predictions.y_true, predictions.probabilities, predictions.called, self.positive_index
        )
