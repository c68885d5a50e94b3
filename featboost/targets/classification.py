"""Targets whose labels are classes, with or without an order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featboost.config import LabelOptions, TargetName
from featboost.errors import FeatboostError, Option, format_list
from featboost.heads.ridge import FloatArray
from featboost.metrics.bootstrap import BootstrapMetric
from featboost.metrics.classification import ClassificationMetrics
from featboost.metrics.jackknife import build_quadratic_kappa
from featboost.metrics.protocol import Metric, MetricCollection
from featboost.samples import Samples, make_string_array
from featboost.samples.folds import count_groups_per_class
from featboost.samples.labels import resolve_positive_class
from featboost.samples.normalization import normalize_label
from featboost.samples.number_parsing import find_numbers, find_stray_cells
from featboost.samples.numeric_labels import find_numeric_labels
from featboost.samples.table import GroupIdArray, IndexArray, StringArray
from featboost.targets.protocol import Columns, LabelArray

_MIN_GROUPS_PER_CLASS = 5


class ClassTarget:
    """Unordered classes."""

    name: TargetName = "class"
    estimator_kind: TargetName = "class"
    has_classes = True
    is_nominal = True
    is_scored_by_patient = False
    metric_names: tuple[str, ...] = (
        "balanced_accuracy",
        "accuracy",
        "sensitivity",
        "specificity",
        "f1",
        "auc",
        "mcc",
    )
    greater_is_better = True
    statistic_names: tuple[str, ...] = ("classes", "patient_classes")
    plot_names: tuple[str, ...] = ("confusion", "roc", "precision-recall", "calibration")
    output_description = ""

    def read_labels(self, samples: Samples, options: LabelOptions, source: str) -> Samples:
        if options.target or options.classes:
            return samples
        if values := find_numeric_labels(samples).values():
            raise FeatboostError(
                f"The labels of {source} are {len(values):,} distinct numbers, from "
                f"{min(values):g} to {max(values):g}, so they are not treated as classes.\n"
                f"Pass {Option('target', 'number')}, {Option('target', 'survival')} with "
                f"{Option('event_column')}, or {Option('target', 'ordinal')}. "
                f"If they are class names, pass {Option('target', 'class')}."
            )
        if samples.schema.label_column and (stray_cells := find_stray_cells(samples.classes)):
            raise FeatboostError(
                f"The column '{samples.schema.label_column}' of {source} holds numbers, but also "
                f"{format_list(map(repr, stray_cells), 5)}.\nCorrect those cells. If they are class "
                f"names, pass {Option('target', 'class')}."
            )
        return samples

    def encode_labels(self, samples: Samples) -> IndexArray:
        return samples.class_indices

    def compute_strata(self, samples: Samples) -> IndexArray:
        return samples.class_indices

    def compute_response(self, samples: Samples) -> FloatArray:
        one_hot = np.eye(len(samples.classes))[samples.class_indices]
        return one_hot[:, 1:] if len(samples.classes) == 2 else one_hot

    def resolve_positive_class(
        self, classes: Sequence[str], requested: str | None, source: str
    ) -> tuple[str | None, bool]:
        return resolve_positive_class(classes, requested, source)

    def compute_sample_loss(self, y_true: LabelArray, outputs: FloatArray) -> FloatArray:
        return -outputs[np.arange(len(y_true)), y_true.astype(np.intp)]

    def build_metric(
        self,
        y_true: LabelArray,
        outputs: FloatArray,
        y_pred: IndexArray | None = None,
        positive_index: int | None = None,
    ) -> Metric:
        y_pred = outputs.argmax(axis=1) if y_pred is None else y_pred
        return self._wrap_metric(
            ClassificationMetrics(
                y_true.astype(np.intp), np.asarray(outputs, float), y_pred, positive_index
            )
        )

    def _wrap_metric(self, classification: ClassificationMetrics) -> Metric:
        return BootstrapMetric(classification)

    def compute_null_score(self, y_true: LabelArray) -> float:
        return 1 / len(np.unique(y_true))

    def list_small_counts(
        self, y_true: LabelArray, groups: GroupIdArray, classes: Sequence[str]
    ) -> list[str]:
        counts = count_groups_per_class(y_true.astype(np.intp), groups)
        return [
            f"{count} of class '{classes[index]}'"
            for index, count in enumerate(counts)
            if 0 < count < _MIN_GROUPS_PER_CLASS
        ]

    def build_label_columns(self, samples: Samples) -> Columns:
        return {"label": samples.labels}

    def restore_labels(self, samples: Samples, columns: Mapping[str, StringArray]) -> Samples:
        return replace(samples, labels=columns["label"])

    def build_prediction_columns(
        self, classes: Sequence[str], outputs: FloatArray, y_pred: IndexArray
    ) -> Columns:
        return {
            "prediction": make_string_array(classes)[y_pred],
            "confidence": outputs[np.arange(len(outputs)), y_pred].round(8),
        }


class OrdinalTarget(ClassTarget):
    """Ordered classes, such as grades."""

    name = "ordinal"
    estimator_kind = "ordinal"
    is_nominal = False
    metric_names = ("kappa", "balanced_accuracy", "accuracy", "sensitivity", "specificity", "auc")

    def read_labels(self, samples: Samples, options: LabelOptions, source: str) -> Samples:
        if samples.grades:
            return samples
        if options.classes:
            grades = tuple(dict.fromkeys(map(normalize_label, options.classes)))
            return replace(samples, grades=grades)
        numbers = find_numbers(samples.classes)
        if len(numbers) < len(samples.classes):
            raise FeatboostError(
                f"The labels of {source} have no numeric order: {format_list(samples.classes)}.\n"
                f"With {Option('target', 'ordinal')}, list them from lowest to highest in "
                f"{Option('classes')}."
            )
        return replace(samples, grades=tuple(sorted(numbers, key=numbers.__getitem__)))

    def compute_response(self, samples: Samples) -> FloatArray:
        return samples.class_indices[:, None].astype(float)

    def resolve_positive_class(
        self, classes: Sequence[str], requested: str | None, source: str
    ) -> tuple[str | None, bool]:
        if requested is None and len(classes) == 2:
            requested = classes[-1]
        return super().resolve_positive_class(classes, requested, source)

    def _wrap_metric(self, classification: ClassificationMetrics) -> Metric:
        kappa = build_quadratic_kappa(
            classification.y_true.astype(float), classification.y_pred.astype(float)
        )
        return MetricCollection((kappa, BootstrapMetric(classification)))

    def compute_null_score(self, y_true: LabelArray) -> float:
        return 0
