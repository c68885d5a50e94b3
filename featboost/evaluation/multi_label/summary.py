"""The scores and predictions of several labels, as one record and one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import structs

from featboost.errors import format_list
from featboost.evaluation.repeats import average_if_complete, compute_standard_deviations
from featboost.evaluation.results import SCORE_NAMES, Evaluation, EvaluationWarning, Scores
from featboost.evaluation.run_result import RunResult
from featboost.metrics.association import compute_association_p_value
from featboost.model import Model, Predictions
from featboost.model.multi_label import prefix_columns
from featboost.model.predictions import Column
from featboost.samples import Samples
from featboost.samples.label_columns import format_label_columns
from featboost.samples.table import GroupIdArray

# The fields of `Evaluation` that do not depend on the label.
_SHARED_FIELDS = (
    *("target", "unit", "split", "folds", "kept_apart", "duplicates_searched", "head", "bags"),
    *("extractors", "seed", "synthetic", "versions", "outcome_unit"),
)


@dataclass(frozen=True, eq=False)
class LabelResult:
    """What the summary needs of one label's `RunResult`, without its features.

    `samples` and `groups` are those of all rows that have the label.
    """

    metrics: Evaluation
    predictions: Predictions
    model: Model
    samples: Samples
    groups: GroupIdArray
    test_groups: GroupIdArray
    is_joint_fit: bool

    @classmethod
    def from_run_result(cls, result: RunResult) -> Self:
        dataset = result.dataset
        return cls(
            result.metrics,
            result.predictions,
            result.model,
            dataset.samples,
            dataset.groups,
            dataset.groups[result.test_indices],
            is_joint_fit=not result.fitted_pipelines,
        )


def summarize_labels(results: Mapping[str, LabelResult]) -> Evaluation:
    """Return the mean scores, with each label's own metrics and p-values in `labels`."""
    from scipy.stats import false_discovery_control

    p_values = [_compute_p_value(result) for result in results.values()]
    corrected_p_values = false_discovery_control(p_values).tolist()
    labels = {
        name: structs.replace(result.metrics, p_value=p_value, corrected_p_value=corrected)
        for (name, result), p_value, corrected in zip(
            results.items(), p_values, corrected_p_values, strict=True
        )
    }
    all_metrics = list(labels.values())
    test_rows: set[tuple[str, int, int]] = set()
    rows: set[tuple[str, int, int]] = set()
    test_groups: set[int] = set()
    groups: set[int] = set()
    for result in results.values():
        rows.update(result.samples.get_row_keys())
        groups.update(result.groups.tolist())
        test_rows.update(result.predictions.samples.get_row_keys())
        test_groups.update(result.test_groups.tolist())
    warnings = _merge_warnings(labels)
    label_notes = {
        name: [
            note for note in metrics.notes if note not in {item.text for item in metrics.warnings}
        ]
        for name, metrics in labels.items()
    }
    notes = [*(warning.text for warning in warnings), *_merge_texts(label_notes).values()]
    notes += _describe_undefined_mean(labels)
    schema = all_metrics[0].schema
    if schema:
        label_column = format_label_columns(labels)
        schema = structs.replace(schema, label_column=label_column, classes=())
    return structs.replace(
        Evaluation(labels=labels, schema=schema, warnings=warnings, notes=tuple(notes)),
        **{name: all_metrics[0][name] for name in _SHARED_FIELDS},
        **_average_scores(all_metrics),
        **_average_comparisons(all_metrics),
        n_images=len(rows),
        n_groups=len(groups),
        n_test=len(test_rows),
        n_test_groups=len(test_groups),
    )


def combine_predictions(predictions: Mapping[str, Predictions]) -> dict[str, Column]:
    """Return one row per prediction unit. A label's cells are empty where the unit lacks it."""
    keys_by_label = {name: part.samples.get_row_keys() for name, part in predictions.items()}
    all_keys = dict.fromkeys(key for keys in keys_by_label.values() for key in keys)
    row_of_key = {key: row for row, key in enumerate(all_keys)}
    row_columns: dict[str, Column] = {}
    label_columns: dict[str, Column] = {}
    for name, part in predictions.items():
        rows = [row_of_key[key] for key in keys_by_label[name]]
        columns = part.get_columns()
        columns = {"label": columns["label"]} | columns
        shared_headers = ["path", "unfamiliar", *part.extra_columns]
        shared_headers = [header for header in shared_headers if header not in ("label", "reason")]
        shared_columns = {header: columns[header] for header in shared_headers}
        prefixed_columns = prefix_columns(name, columns, shared_headers)
        for table, values in ((row_columns, shared_columns), (label_columns, prefixed_columns)):
            for header, column in values.items():
                table.setdefault(header, np.full(len(all_keys), "", object))[rows] = column.tolist()
    return {"path": row_columns.pop("path")} | label_columns | row_columns


def _compute_p_value(result: LabelResult) -> float:
    """Test one label's predictions against chance."""
    predictions = result.predictions
    if len(predictions) < 2:
        return 1.0
    scores = predictions.outputs
    response = predictions.y_true.reshape(-1, 1).astype(float)
    if predictions.target == "class":
        response = np.eye(len(predictions.classes))[predictions.y_true]
    elif predictions.classes:
        scores = scores @ np.arange(len(predictions.classes), dtype=float)[:, None]
    return compute_association_p_value(
        response,
        scores,
        result.test_groups,
        predictions.extra_columns["fold"],
        is_cross_validated=result.metrics.folds > 1,
    )


def _average_scores(all_scores: Sequence[Scores]) -> dict[str, object]:
    """Return the mean of each score over the labels, and their `intervals`.

    A mean is None if any label lacks the score, so that all means cover the same labels.
    """
    means = {
        name: average_if_complete([scores[name] for scores in all_scores]) for name in SCORE_NAMES
    }
    # The labels' errors are at most perfectly correlated, so the mean of their bounds is conservative.
    intervals = {
        name: tuple(
            average_if_complete(
                [scores.intervals.get(name, (None, None))[end] for scores in all_scores]
            )
            for end in (0, 1)
        )
        for name, mean in means.items()
        if mean is not None
    }
    return {**means, "intervals": intervals}


def _average_comparisons(all_metrics: Sequence[Evaluation]) -> dict[str, object]:
    """Return the labels' mean scores for each site, each repeat and each baseline."""

    def average[ScoresType: Scores](all_scores: Sequence[ScoresType | None]) -> ScoresType | None:
        present = [scores for scores in all_scores if scores is not None]
        if not present:
            return None
        # The counts are those of the label with the most test rows.
        largest = max(present, key=lambda scores: scores.n_test)
        if len(present) < len(all_scores):
            return structs.replace(largest, **dict.fromkeys(SCORE_NAMES), intervals={})
        return structs.replace(largest, **_average_scores(present))

    site_names = dict.fromkeys(name for metrics in all_metrics for name in metrics.sites)
    repeats_by_seed = zip(*(metrics.repeats for metrics in all_metrics), strict=True)
    repeats = tuple(filter(None, map(average, repeats_by_seed)))
    return {
        "sites": {
            name: average([metrics.sites.get(name) for metrics in all_metrics])
            for name in site_names
        },
        "is_site_adjusted": any(metrics.is_site_adjusted for metrics in all_metrics),
        "repeats": repeats,
        "repeat_std": compute_standard_deviations(repeats) if repeats else {},
        **{
            name: average([metrics[name] for metrics in all_metrics])
            for name in ("site_baseline", "instance_count_baseline", "as_published")
        },
    }


def _describe_undefined_mean(labels: Mapping[str, Evaluation]) -> list[str]:
    names = [name for name, metrics in labels.items() if metrics[metrics.headline] is None]
    if not 0 < len(names) < len(labels):
        return []
    return [f"The primary score has no mean, since it is undefined for {format_list(names)}."]


def _merge_texts(texts_by_label: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map each distinct text to itself, prefixed with its labels unless every label has it."""
    labels_by_text: dict[str, list[str]] = {}
    for name, texts in texts_by_label.items():
        for text in dict.fromkeys(texts):
            labels_by_text.setdefault(text, []).append(name)
    return {
        text: text if len(names) == len(texts_by_label) else f"{', '.join(names)}: {text}"
        for text, names in labels_by_text.items()
    }


def _merge_warnings(labels: Mapping[str, Evaluation]) -> tuple[EvaluationWarning, ...]:
    kinds = {item.text: item.kind for metrics in labels.values() for item in metrics.warnings}
    texts = {name: [item.text for item in metrics.warnings] for name, metrics in labels.items()}
    return tuple(
        EvaluationWarning(kind=kinds[text], text=merged)
        for text, merged in _merge_texts(texts).items()
    )
