"""The targets and loss of each network output. Importing this imports Keras."""

from collections.abc import Mapping
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from featboost.config import TrainOptions
from featboost.samples.table import IndexArray
from featboost.store import Features
from featboost.training.data_split import TrainingSplit

LABEL_OUTPUT = "labels"
TEACHER_OUTPUT = "teacher"

type Objectives = Mapping[str, Objective]
type NamedArrays = Mapping[str, NDArray[np.number]]


@dataclass(frozen=True, eq=False)
class Objective:
    """One output of `width` units. `targets` and `sample_weights` have one row per image."""

    targets: NDArray[np.number]
    sample_weights: NDArray[np.float32]
    width: int
    loss: keras.losses.Loss
    description: str

    @property
    def is_classification(self) -> bool:
        return isinstance(self.loss, keras.losses.SparseCategoricalCrossentropy)


class CoxLoss(keras.losses.Loss):
    """Breslow's negative log partial likelihood, with risk sets drawn from the batch.

    `y_true` has the columns time and event; `y_pred` is the log relative hazard.
    """

    def call(self, y_true: keras.KerasTensor, y_pred: keras.KerasTensor) -> keras.KerasTensor:
        sort_keys = -y_true[:, 0]
        order = ops.argsort(sort_keys)
        log_hazards = y_pred[:, 0] - ops.stop_gradient(ops.max(y_pred))
        cumulative_hazards = ops.cumsum(ops.take(ops.exp(log_hazards), order))
        tie_ends = ops.searchsorted(ops.take(sort_keys, order), sort_keys, side="right") - 1
        risk_set_sums = ops.maximum(ops.take(cumulative_hazards, tie_ends), 1e-30)
        return y_true[:, 1] * (ops.log(risk_set_sums) - log_hazards)


def build_objectives(
    data_split: TrainingSplit, teacher_targets: Features | None, options: TrainOptions
) -> Objectives:
    """Return the objective of each output, by the output's name."""
    objectives = {}
    if data_split.split and options.use_labels:
        objectives[LABEL_OUTPUT] = _build_label_objective(data_split, options)
    if teacher_targets is not None:
        objectives[TEACHER_OUTPUT] = Objective(
            teacher_targets,
            np.full(len(teacher_targets), options.teacher_weight, np.float32),
            teacher_targets.shape[1],
            keras.losses.MeanSquaredError(),
            "the squared error in predicting principal components of a teacher's features",
        )
    return objectives


def select_targets(objectives: Objectives, rows: IndexArray) -> tuple[NamedArrays, NamedArrays]:
    """Return the targets and the sample weights of `rows`, by output name."""
    targets = {name: objective.targets[rows] for name, objective in objectives.items()}
    weights = {name: objective.sample_weights[rows] for name, objective in objectives.items()}
    return targets, weights


def _build_label_objective(data_split: TrainingSplit, options: TrainOptions) -> Objective:
    """Unlabelled rows get a target and a weight of 0."""
    target = data_split.target
    labels = data_split.labels
    is_training = np.isin(data_split.labelled_rows, data_split.train_rows)
    weights = np.ones(len(labels), np.float32)
    prefix = ""
    if target.has_classes and options.class_weights:
        class_indices = labels.astype(np.intp)
        class_counts = np.bincount(class_indices[is_training])
        weights = (class_counts.mean() / class_counts)[class_indices].astype(np.float32)
        prefix = "class-weighted "

    if target.is_nominal:
        targets = labels.astype(np.int32)
        width = int(labels.max()) + 1
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        description = "cross-entropy"
    elif target.estimator_kind == "survival":
        # Ranks start at 1, so that unlabelled rows, at time 0, are in no event's risk set.
        time_ranks = np.unique(labels[:, 0], return_inverse=True)[1] + 1
        targets = np.column_stack([time_ranks, labels[:, 1]]).astype(np.float32)
        width = 1
        loss = CoxLoss()
        description = "Cox's negative log partial likelihood within each batch"
    else:
        values = labels.astype(float).reshape(len(labels), -1)
        std = values[is_training].std() or 1
        targets = ((values - values[is_training].mean()) / std).astype(np.float32)
        width = targets.shape[1]
        loss = keras.losses.MeanSquaredError()
        description = "squared error of the standardized label"

    def expand_rows[T: np.generic](array: NDArray[T]) -> NDArray[T]:
        expanded = np.zeros((len(data_split.samples), *array.shape[1:]), array.dtype)
        expanded[data_split.labelled_rows] = array
        return expanded

    return Objective(expand_rows(targets), expand_rows(weights), width, loss, prefix + description)
