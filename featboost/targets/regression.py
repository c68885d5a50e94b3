"""Targets whose labels are measurements: a number, or a time with an event indicator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featboost.config import LabelOptions, TargetName
from featboost.errors import FeatboostError, Option
from featboost.heads.cox import RiskSets
from featboost.heads.ridge import FloatArray
from featboost.metrics.jackknife import build_c_index, build_mae, build_pearson, build_r2
from featboost.metrics.protocol import Metric, MetricCollection
from featboost.samples import Samples, make_string_array
from featboost.samples.folds import compute_quantile_strata
from featboost.samples.number_parsing import parse_numbers
from featboost.samples.survival import EVENT_COLUMN, read_survival
from featboost.samples.table import GroupIdArray, IndexArray, StringArray
from featboost.targets.protocol import Columns, LabelArray

_MIN_GROUPS = 10


class NumberTarget:
    """A continuous measurement."""

    name: TargetName = "number"
    estimator_kind: TargetName = "number"
    has_classes = False
    is_nominal = False
    is_scored_by_patient = False
    metric_names: tuple[str, ...] = ("mae", "r2", "pearson")
    greater_is_better = False
    statistic_names: tuple[str, ...] = ("agreement",)
    plot_names: tuple[str, ...] = ("agreement", "bland-altman")
    output_description = "a higher number"

    def _reject_class_options(self, options: LabelOptions) -> None:
        for name, value in (("classes", options.classes), ("positive", options.positive)):
            if value:
                raise FeatboostError(
                    f"{Option(name)} applies to classes, not to {Option('target', self.name)}."
                )

    def read_labels(self, samples: Samples, options: LabelOptions, source: str) -> Samples:
        self._reject_class_options(options)
        description = f"The column '{samples.schema.label_column or 'label'}' of {source}"
        numbers = parse_numbers(samples.labels, description)
        normalized = {cell: f"{number:.15g}" for cell, number in numbers.items()}
        labels = make_string_array(normalized.get(cell, "") for cell in samples.labels)
        return replace(samples, labels=labels)

    def encode_labels(self, samples: Samples) -> FloatArray:
        return samples.labels.astype(float)

    def compute_strata(self, samples: Samples) -> IndexArray:
        return compute_quantile_strata(self.encode_labels(samples))

    def compute_response(self, samples: Samples) -> FloatArray:
        return self.encode_labels(samples)[:, None]

    def resolve_positive_class(
        self, classes: Sequence[str], requested: str | None, source: str
    ) -> tuple[str | None, bool]:
        return None, False

    def compute_sample_loss(self, y_true: LabelArray, outputs: FloatArray) -> FloatArray:
        return np.abs(outputs[:, 0] - y_true)

    def build_metric(
        self,
        y_true: LabelArray,
        outputs: FloatArray,
        y_pred: IndexArray | None = None,
        positive_index: int | None = None,
    ) -> Metric:
        values = y_true.astype(float), outputs[:, 0].astype(float)
        return MetricCollection((build_mae(*values), build_r2(*values), build_pearson(*values)))

    def compute_null_score(self, y_true: LabelArray) -> float:
        return float(np.abs(y_true - np.median(y_true)).mean())

    def list_small_counts(
        self, y_true: LabelArray, groups: GroupIdArray, classes: Sequence[str]
    ) -> list[str]:
        count = len(np.unique(groups))
        return [str(count)] if count < _MIN_GROUPS else []

    def build_label_columns(self, samples: Samples) -> Columns:
        return {"label": samples.labels}

    def restore_labels(self, samples: Samples, columns: Mapping[str, StringArray]) -> Samples:
        return replace(samples, labels=columns["label"])

    def build_prediction_columns(
        self, classes: Sequence[str], outputs: FloatArray, y_pred: IndexArray
    ) -> Columns:
        return {"prediction": outputs[:, 0]}


class SurvivalTarget(NumberTarget):
    """A right-censored time. The output is a log hazard relative to the training median."""

    name = "survival"
    estimator_kind = "survival"
    is_scored_by_patient = True
    metric_names = ("c_index",)
    greater_is_better = True
    statistic_names = ("log_rank", "patients", "hazard_ratios", "time_dependent_auc")
    plot_names = ("kaplan-meier",)
    output_description = "a higher risk"

    def read_labels(self, samples: Samples, options: LabelOptions, source: str) -> Samples:
        self._reject_class_options(options)
        return read_survival(samples, source)

    def encode_labels(self, samples: Samples) -> FloatArray:
        return np.column_stack([samples.labels, samples.columns[EVENT_COLUMN]]).astype(float)

    def compute_strata(self, samples: Samples) -> IndexArray:
        times, events = self.encode_labels(samples).T
        strata = np.where(events > 0, compute_quantile_strata(times), -1)
        return np.unique(strata, return_inverse=True)[1]

    def compute_response(self, samples: Samples) -> FloatArray:
        """Return the null model's martingale residuals: the gradient of Cox's likelihood at 0."""
        times, events = self.encode_labels(samples).T
        return events[:, None] - _compute_expected_events(times, events, np.zeros((len(times), 1)))

    def compute_sample_loss(self, y_true: LabelArray, outputs: FloatArray) -> FloatArray:
        """Return half the deviance, which is large for an early event at low risk, and vice versa."""
        times, events = y_true.T.astype(float)
        expected = _compute_expected_events(times, events, outputs)[:, 0]
        return expected - events * (1 + np.log(expected + 1e-12))

    def build_metric(
        self,
        y_true: LabelArray,
        outputs: FloatArray,
        y_pred: IndexArray | None = None,
        positive_index: int | None = None,
    ) -> Metric:
        times, events = y_true.T.astype(float)
        return build_c_index(times, events, outputs[:, 0].astype(float))

    def compute_null_score(self, y_true: LabelArray) -> float:
        return 0.5

    def list_small_counts(
        self, y_true: LabelArray, groups: GroupIdArray, classes: Sequence[str]
    ) -> list[str]:
        counts = super().list_small_counts(y_true, groups[y_true[:, 1] > 0], classes)
        return [f"{count} with an event" for count in counts]

    def build_label_columns(self, samples: Samples) -> Columns:
        return {"label": samples.labels, "event": samples.columns[EVENT_COLUMN]}

    def restore_labels(self, samples: Samples, columns: Mapping[str, StringArray]) -> Samples:
        samples = super().restore_labels(samples, columns)
        return samples.assign_columns({EVENT_COLUMN: columns["event"]})

    def build_prediction_columns(
        self, classes: Sequence[str], outputs: FloatArray, y_pred: IndexArray
    ) -> Columns:
        risks = outputs[:, 0]
        return {"prediction": risks, "risk_group": np.where(risks > 0, "high", "low")}


def _compute_expected_events(
    times: FloatArray, events: FloatArray, risks: FloatArray
) -> FloatArray:
    return RiskSets.from_outcomes(times, events).compute_likelihood(risks)[1]
