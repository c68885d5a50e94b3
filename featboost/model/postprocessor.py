"""The last step of a pipeline: temperature scaling, and the decision threshold."""

from dataclasses import dataclass

import numpy as np

from featboost.heads.scoring import Probabilities, fit_scale, softmax
from featboost.model.survival import BaselineHazard
from featboost.samples.table import IndexArray

_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Postprocessor:
    """Calibrates a predictor's probabilities, and turns them into classes.

    Parameters
    ----------
    temperature : float, optional
        Without it, outputs are unchanged, as numbers and risks must be.
    positive_index : int, optional
        The class that `threshold` applies to, of two.
    threshold : float, optional
        Without it, the most probable class is predicted.
    baseline_hazard : BaselineHazard, optional
        Converts a survival model's risks to survival probabilities.
    """

    temperature: float | None = None
    positive_index: int | None = None
    threshold: float | None = None
    baseline_hazard: BaselineHazard | None = None

    def transform(self, outputs: Probabilities) -> Probabilities:
        return outputs if self.temperature is None else apply_temperature(outputs, self.temperature)

    def predict_class_indices(self, probabilities: Probabilities) -> IndexArray:
        return predict_class_indices(probabilities, self.positive_index, self.threshold)


def apply_temperature(
    probabilities: Probabilities, temperature: float | Probabilities
) -> Probabilities:
    """Divide the logits by `temperature`, which keeps the order of each row's classes."""
    return softmax(np.log(probabilities + _MIN_PROBABILITY) / temperature)


def fit_temperature(
    probabilities: Probabilities, class_indices: IndexArray, group_count: int
) -> float:
    """Return the temperature that minimizes the log loss of held-out `probabilities`."""
    return 1 / fit_scale(np.log(probabilities + _MIN_PROBABILITY), class_indices, group_count)


def predict_class_indices(
    probabilities: Probabilities,
    positive_index: int | None,
    threshold: float | Probabilities | None,
) -> IndexArray:
    """Return the most probable class, or `positive_index` wherever it reaches `threshold`."""
    if positive_index is None or threshold is None:
        return probabilities.argmax(axis=1)
    is_positive = probabilities[:, positive_index] >= threshold
    return np.where(is_positive, positive_index, 1 - positive_index)
