"""Aggregating the rows of each patient into one label and one prediction."""

from dataclasses import dataclass

import numpy as np

from featboost.evaluation.scored_rows import ScoredRows
from featboost.metrics.classification import FloatArray
from featboost.model import Predictions
from featboost.model.postprocessor import predict_class_indices
from featboost.samples.class_severity import find_negative_class
from featboost.samples.leakage_groups import compute_patient_indices
from featboost.samples.table import GroupIdArray, IndexArray

_MEAN_RULE = "The mean of each patient's probabilities."
_MAJORITY_RULE = "Each patient's most frequent label, and the mean of the probabilities."
_MAX_RULE = (
    "Each patient's most frequent positive label, if any image has one, and the probabilities of "
    "the most suspicious image."
)


@dataclass(frozen=True, eq=False)
class PatientPredictions:
    """One row per patient. `rule` describes the aggregation."""

    y_true: IndexArray
    probabilities: FloatArray
    y_pred: IndexArray
    groups: GroupIdArray
    mixed_label_count: int
    rule: str


def aggregate_by_patient(rows: ScoredRows) -> PatientPredictions | None:
    """Aggregate class predictions, or return None if no patient has several rows.

    If patients have mixed labels, a positive label may apply to few images, which a mean would hide.
    """
    predictions = rows.predictions
    patient_ids = compute_patient_indices(predictions.samples)
    indices = np.flatnonzero(patient_ids >= 0)
    _, first_indices, patient_indices, sizes = np.unique(
        patient_ids[indices], return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) == len(indices):
        return None

    def average_rows(values: FloatArray) -> FloatArray:
        return np.bincount(patient_indices, values) / sizes

    probabilities = predictions.probabilities[indices]
    label_counts = np.zeros((len(sizes), len(predictions.classes)))
    np.add.at(label_counts, (patient_indices, predictions.y_true[indices]), 1)
    mixed_label_count = int(((label_counts > 0).sum(axis=1) > 1).sum())
    negative_index = _find_negative_index(rows)
    if mixed_label_count and negative_index is not None:
        # The negative class wins only where no other class occurs.
        label_counts[:, negative_index] = 0.5
        order = np.lexsort((probabilities[:, negative_index], patient_indices))
        aggregated = probabilities[order[np.cumsum(sizes) - sizes]]
        rule = _MAX_RULE
    else:
        aggregated = np.transpose([average_rows(column) for column in probabilities.T])
        rule = _MAJORITY_RULE if mixed_label_count else _MEAN_RULE
    thresholds = None if rows.thresholds is None else average_rows(rows.thresholds[indices])
    return PatientPredictions(
        label_counts.argmax(axis=1),
        aggregated,
        predict_class_indices(aggregated, rows.positive_index, thresholds),
        rows.groups[indices[first_indices]],
        mixed_label_count,
        rule,
    )


def average_by_patient(predictions: Predictions) -> tuple[IndexArray, FloatArray]:
    """Return the first row and the mean outputs of each patient.

    Rows without a patient id stay separate, as do a patient's rows with different labels.
    """
    patient_ids = compute_patient_indices(predictions.samples)
    patient_ids = np.where(patient_ids < 0, -1 - np.arange(len(patient_ids)), patient_ids)
    _, first_indices, patient_indices, sizes = np.unique(
        np.column_stack([patient_ids, predictions.y_true]),
        axis=0,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    sums = np.transpose([np.bincount(patient_indices, column) for column in predictions.outputs.T])
    return first_indices, sums / sizes[:, None]


def _find_negative_index(rows: ScoredRows) -> int | None:
    """Return the healthy class's index. The class that is not positive may be another diagnosis."""
    classes = rows.predictions.classes
    name = find_negative_class(classes)
    if name is None or classes.index(name) == rows.positive_index:
        return None
    return classes.index(name)
