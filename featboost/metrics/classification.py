"""Classification scores as functions of sums over rows, so that groups can be resampled cheaply."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from featboost.heads.scoring import Probabilities
from featboost.samples.table import IndexArray

type FloatArray = NDArray[np.float64]

CALIBRATION_BINS = 15


class ClassSums(NamedTuple):
    """Sufficient statistics, with classes along the last axis.

    A row's placement for a class is the fraction of the opposite rows that it is correctly ranked
    against. `positive_placements` sums those of the class's rows, `negative_placements` those of
    the other rows, and `ranked` counts the class's rows for that purpose.
    """

    correct: FloatArray
    actual: FloatArray
    predicted: FloatArray
    positive_placements: FloatArray
    negative_placements: FloatArray
    ranked: FloatArray


@dataclass(frozen=True, eq=False)
class ClassificationMetrics:
    """The scores of one set of class predictions.

    Parameters
    ----------
    y_true, y_pred : array of class indices
    probabilities : array of shape (row_count, class_count)
    positive_index : int, optional
        The class that F1, sensitivity, specificity, PPV, NPV and AUC refer to. Without it, they are
        macro averages.
    """

    y_true: IndexArray
    probabilities: Probabilities
    y_pred: IndexArray
    positive_index: int | None = None

    @classmethod
    def from_probabilities(
        cls, y_true: IndexArray, probabilities: Probabilities, positive_index: int | None = None
    ) -> Self:
        """Score the most probable class of each row."""
        return cls(y_true, probabilities, probabilities.argmax(axis=1), positive_index)

    @property
    def class_count(self) -> int:
        return self.probabilities.shape[1]

    @cached_property
    def total(self) -> ClassSums:
        return ClassSums(*(sums[0] for sums in self.sum_by_group(np.zeros_like(self.y_true))))

    @cached_property
    def placements(self) -> FloatArray:
        """Classes × rows. The mean over a class's rows is its AUC (DeLong et al. 1988)."""
        placements = np.zeros(self.probabilities.shape[::-1])
        for class_index, column in enumerate(self.probabilities.T):
            ranks = np.unique(column, return_inverse=True)[1]
            is_positive = self.y_true == class_index
            positives = np.bincount(ranks, is_positive)
            negatives = np.bincount(ranks, ~is_positive)
            if positives.any() and negatives.any():
                below = (negatives.cumsum() - negatives / 2) / negatives.sum()
                above = 1 - (positives.cumsum() - positives / 2) / positives.sum()
                placements[class_index] = np.where(is_positive, below[ranks], above[ranks])
        return placements

    def compute_confusion_matrix(self) -> NDArray[np.intp]:
        """Return counts with true classes as rows and predicted classes as columns."""
        size = self.class_count
        return np.bincount(self.y_true * size + self.y_pred, minlength=size**2).reshape(size, size)

    def compute_scores(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.score_sums(self.total).items()}

    def compute_class_scores(self) -> dict[str, FloatArray]:
        """Return the one-against-rest scores of each class."""
        return self._score_classes(self.total)

    def sum_by_group(self, groups: IndexArray) -> ClassSums:
        """Return groups × classes sums. `groups` are numbered from 0."""
        group_count = int(groups.max()) + 1

        def sum_by_class(classes: IndexArray, weights: FloatArray | None = None) -> FloatArray:
            cells = groups * self.class_count + classes
            sums = np.bincount(cells, weights, group_count * self.class_count)
            return sums.reshape(group_count, self.class_count).astype(float)

        actual = sum_by_class(self.y_true)
        correct = sum_by_class(self.y_true, (self.y_true == self.y_pred).astype(float))
        positive = sum_by_class(self.y_true, self.placements[self.y_true, np.arange(len(groups))])
        combined = np.transpose([np.bincount(groups, row, group_count) for row in self.placements])
        predicted = sum_by_class(self.y_pred)
        return ClassSums(correct, actual, predicted, positive, combined - positive, actual)

    def score_sums(self, sums: ClassSums) -> dict[str, FloatArray]:
        """Return the scores of `sums`, with NaN where one is undefined."""
        class_scores = self._score_classes(sums)
        total = sums.actual.sum(axis=-1)
        correct = sums.correct.sum(axis=-1)
        actual_variance = total**2 - np.square(sums.actual).sum(axis=-1)
        predicted_variance = total**2 - np.square(sums.predicted).sum(axis=-1)
        normalizer = np.sqrt(np.maximum(actual_variance * predicted_variance, 0))
        covariance = correct * total - (sums.actual * sums.predicted).sum(axis=-1)
        mcc = covariance / np.where(normalizer > 1e-6 * total**2, normalizer, np.inf)
        scores = {
            "balanced_accuracy": _average_classes(class_scores["sensitivity"]),
            "accuracy": correct / total,
            "macro_f1": _average_classes(class_scores["f1"]),
            "mcc": np.clip(mcc, -1, 1),
        }
        for name, values in class_scores.items():
            if self.positive_index is None:
                scores[name] = _average_classes(values)
            else:
                scores[name] = values[..., self.positive_index]
        if np.count_nonzero(self.total.actual) < 2:
            # With one true class, these depend only on its prevalence.
            for name in ("balanced_accuracy", "macro_f1", "mcc", "f1", "ppv", "npv"):
                scores[name] = scores[name] * np.nan
        return scores

    def compute_reliability(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the row count, mean confidence and accuracy of each non-empty confidence bin."""
        confidence = self.probabilities.max(axis=1)
        is_correct = self.probabilities.argmax(axis=1) == self.y_true
        bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        counts = np.bincount(bins).astype(float)
        is_used = counts > 0
        return (
            counts[is_used],
            np.bincount(bins, confidence)[is_used] / counts[is_used],
            np.bincount(bins, is_correct)[is_used] / counts[is_used],
        )

    def compute_calibration_error(self) -> float:
        counts, confidence, accuracy = self.compute_reliability()
        return float(np.average(np.abs(confidence - accuracy), weights=counts))

    def _score_classes(self, sums: ClassSums) -> dict[str, FloatArray]:
        correct, actual, predicted = sums[:3]
        actual_negatives, ranked_negatives, predicted_negatives = (
            counts.sum(axis=-1, keepdims=True) - counts
            for counts in (actual, sums.ranked, predicted)
        )
        true_negatives = actual_negatives - (predicted - correct)
        support = self.total.actual
        has_negatives = support < support.sum()
        with np.errstate(invalid="ignore", divide="ignore"):
            observed_auc = np.where(
                (support > 0) & has_negatives, self.total.positive_placements / support, np.nan
            )
            # A first-order approximation under resampling, and exact for the observed rows.
            auc = (
                sums.positive_placements / sums.ranked
                + sums.negative_placements / ranked_negatives
                - observed_auc
            )
            return {
                "f1": 2 * correct / (actual + predicted),
                "sensitivity": correct / actual,
                "specificity": np.where(has_negatives, true_negatives / actual_negatives, np.nan),
                "ppv": correct / predicted,
                # Both terms are differences, which rounding can make slightly nonzero.
                "npv": np.where(
                    predicted_negatives > 1e-9, true_negatives / predicted_negatives, np.nan
                ),
                "auc": np.clip(auc, 0, 1),
            }


def _average_classes(values: FloatArray) -> FloatArray:
    """Return the mean over the classes for which a score is defined."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1)
