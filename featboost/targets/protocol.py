"""The interface of a kind of label."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from featboost.config import LabelOptions, TargetName
from featboost.heads.ridge import FloatArray
from featboost.metrics.protocol import Metric
from featboost.samples import Samples
from featboost.samples.table import GroupIdArray, IndexArray, StringArray

# Class indices, numbers, or rows of time and event.
type LabelArray = FloatArray | IndexArray
type Columns = dict[str, NDArray[np.generic]]


class Target(Protocol):
    """Everything that depends on the kind of label.

    `outputs` are a pipeline's: one probability per class, or one column of values.

    Attributes
    ----------
    name : str
    estimator_kind : str
        The `target` argument of `make_head`.
    has_classes : bool
        Whether outputs are probabilities, which are calibrated and can be thresholded.
    is_nominal : bool
        Whether labels are unordered classes.
    is_scored_by_patient : bool
        Whether a patient's rows with equal labels are scored as one, at their mean output.
    metric_names : tuple of str
        The scores to display, with the primary one first.
    greater_is_better : bool
        The direction of the primary score.
    statistic_names, plot_names : tuple of str
        Keys of `evaluation.scoring.STATISTICS` and of `report.figures.PLOTS`.
    output_description : str
        What a larger output means, for a target without classes.
    """

    name: TargetName
    estimator_kind: TargetName
    has_classes: bool
    is_nominal: bool
    is_scored_by_patient: bool
    metric_names: tuple[str, ...]
    greater_is_better: bool
    statistic_names: tuple[str, ...]
    plot_names: tuple[str, ...]
    output_description: str

    def read_labels(self, samples: Samples, options: LabelOptions, source: str) -> Samples:
        """Validate and normalize the labels. A missing label becomes an empty string."""
        ...

    def encode_labels(self, samples: Samples) -> LabelArray:
        """Return the `y` of an estimator, for samples from `read_labels`."""
        ...

    def compute_strata(self, samples: Samples) -> IndexArray:
        """Return the strata that folds are balanced over."""
        ...

    def compute_response(self, samples: Samples) -> FloatArray:
        """Return the labels as numeric columns, for aggregators that fit by least squares."""
        ...

    def resolve_positive_class(
        self, classes: Sequence[str], requested: str | None, source: str
    ) -> tuple[str | None, bool]:
        """Return the positive class of a binary task, and whether it is only a guess."""
        ...

    def compute_sample_loss(self, y_true: LabelArray, outputs: FloatArray) -> FloatArray:
        """Return a value per row that grows as `outputs` make its label less likely."""
        ...

    def build_metric(
        self,
        y_true: LabelArray,
        outputs: FloatArray,
        y_pred: IndexArray | None = None,
        positive_index: int | None = None,
    ) -> Metric:
        """Build the metric of `outputs`. `y_pred` defaults to the most probable class."""
        ...

    def compute_null_score(self, y_true: LabelArray) -> float:
        """Return the primary score of the best constant prediction."""
        ...

    def list_small_counts(
        self, y_true: LabelArray, groups: GroupIdArray, classes: Sequence[str]
    ) -> list[str]:
        """Describe the group counts that are too small for a reliable score."""
        ...

    def build_label_columns(self, samples: Samples) -> Columns:
        """Return the columns of predictions.csv that hold the labels."""
        ...

    def restore_labels(self, samples: Samples, columns: Mapping[str, StringArray]) -> Samples:
        """Invert `build_label_columns`."""
        ...

    def build_prediction_columns(
        self, classes: Sequence[str], outputs: FloatArray, y_pred: IndexArray
    ) -> Columns:
        """Return the columns of predictions.csv that summarize `outputs`."""
        ...
