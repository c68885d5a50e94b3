"""From test predictions to an `Evaluation`. Every command that scores uses this module."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import structs

from featboost.errors import format_list
from featboost.evaluation.chance import apply_chance_test
from featboost.evaluation.class_statistics import (
    compute_class_scores,
    compute_decision_curve,
    reuse_overall_intervals,
)
from featboost.evaluation.outcome_statistics import compute_agreement, compute_log_rank
from featboost.evaluation.patients import aggregate_by_patient, average_by_patient
from featboost.evaluation.results import (
    Evaluation,
    EvaluationWarning,
    ExtractorMetadata,
    PatientScores,
    Scores,
    WarningKind,
    convert_nan_to_none,
)
from featboost.evaluation.scored_rows import ScoredRows
from featboost.evaluation.subgroups import split_by_level
from featboost.evaluation.survival_statistics import (
    compute_hazard_ratios,
    compute_time_dependent_auc,
)
from featboost.metrics.classification import FloatArray
from featboost.metrics.protocol import Metric, ScoreDifference
from featboost.model import Predictions
from featboost.samples.design_columns import read_sites
from featboost.samples.labels import is_synthetic
from featboost.samples.table import GroupIdArray, IndexArray
from featboost.store import ExtractorCard
from featboost.system import get_library_versions
from featboost.targets import TARGETS


def build_evaluation(
    predictions: Predictions,
    groups: GroupIdArray,
    positive_class: str | None,
    seed: int,
    thresholds: FloatArray | None = None,
    subgroups: Sequence[str] = (),
) -> Evaluation:
    """Compute all scores and statistics of `predictions`.

    Parameters
    ----------
    predictions : Predictions
    groups : array of int
        Rows with equal values are not independent.
    positive_class : str, optional
    seed : int
    thresholds : array, optional
        The decision threshold of each row.
    subgroups : sequence of str
        Columns whose levels are also scored separately.
    """
    positive_index = None if positive_class is None else predictions.classes.index(positive_class)
    rows = ScoredRows(predictions, groups, positive_index, thresholds, seed)
    statistics: dict[str, object] = {}
    for name in TARGETS[predictions.target].statistic_names:
        statistics |= STATISTICS[name](rows)

    def score_rows(indices: IndexArray) -> Scores:
        return compute_scores(
            Scores, predictions.take(indices), positive_index, groups[indices], seed
        )

    subgroup_scores = {
        name: {
            level: score_rows(indices)
            for level, indices in split_by_level(predictions.samples, name).items()
        }
        for name in subgroups
    }
    site_scores = {}
    if sites := read_sites(predictions.samples):
        for index, name in enumerate(sites.names):
            site_scores[name] = score_rows(np.flatnonzero(sites.indices == index))
    metrics = compute_scores(
        Evaluation,
        predictions,
        positive_index,
        groups,
        seed,
        target=predictions.target,
        n_test_groups=len(np.unique(groups)),
        classes=predictions.classes,
        positive_class=positive_class,
        unfamiliar=float(predictions.unfamiliar.mean()),
        subgroups=subgroup_scores,
        sites=site_scores,
        synthetic=is_synthetic(predictions.samples),
        warnings=_check_group_counts(predictions, groups),
        versions=get_library_versions(),
        **statistics,
    )
    metrics = structs.replace(metrics, per_class=reuse_overall_intervals(metrics))
    return apply_chance_test(metrics, predictions, groups)


def compute_scores[ScoresType: Scores](
    scores_type: type[ScoresType],
    predictions: Predictions,
    positive_index: int | None,
    groups: GroupIdArray | None,
    seed: int = 0,
    **fields: object,
) -> ScoresType:
    """Build a `scores_type` with its other `fields`. It has intervals unless `groups` is None."""
    metric, indices = _build_metric(predictions, positive_index)
    groups = None if groups is None else groups[indices]
    return _build_scores(scores_type, metric, groups, seed, n_test=len(predictions), **fields)


def compute_differences(
    baseline: Predictions, candidate: Predictions, positive_index: int | None, groups: GroupIdArray
) -> dict[str, ScoreDifference]:
    """Test each score of `candidate` against that of `baseline`, on the same rows."""
    baseline_metric, indices = _build_metric(baseline, positive_index)
    candidate_metric, _ = _build_metric(candidate, positive_index)
    return candidate_metric.compute_differences(baseline_metric, groups[indices])


def build_extractor_metadata(card: ExtractorCard) -> ExtractorMetadata:
    network = structs.asdict(card.network)
    del network["probe"], network["named"]
    pixels = structs.asdict(card.pixels)
    del pixels["inferred_bit_depth"], pixels["inferred_modality"]
    pixels.update(
        bit_depth=card.pixels.effective_bit_depth, modality=card.pixels.effective_modality
    )
    return ExtractorMetadata(
        backbone=card.network.backbone,
        **network,
        **pixels,
        views=card.views,
        precision=card.precision,
        fingerprint=card.fingerprint,
    )


def _build_metric(
    predictions: Predictions, positive_index: int | None
) -> tuple[Metric, IndexArray]:
    """Return the target's metric, and for each unit that it scores the index of one of its rows."""
    target = TARGETS[predictions.target]
    if target.is_scored_by_patient:
        indices, outputs = average_by_patient(predictions)
        return target.build_metric(predictions.y_true[indices], outputs), indices
    metric = target.build_metric(
        predictions.y_true, predictions.outputs, predictions.called, positive_index
    )
    return metric, np.arange(len(predictions))


def _build_scores[ScoresType: Scores](
    scores_type: type[ScoresType],
    metric: Metric,
    groups: GroupIdArray | None,
    seed: int,
    **fields: object,
) -> ScoresType:
    scores = {name: convert_nan_to_none(value) for name, value in metric.compute_scores().items()}
    bounds = {} if groups is None else metric.compute_intervals(groups, seed)
    intervals = {
        name: (convert_nan_to_none(low), convert_nan_to_none(high))
        for name, (low, high) in bounds.items()
    }
    return scores_type(intervals=intervals, **scores, **fields)  # type: ignore[arg-type]


def _compute_class_statistics(rows: ScoredRows) -> dict[str, object]:
    classification = rows.classification
    return {
        "ece": classification.compute_calibration_error(),
        "per_class": compute_class_scores(rows),
        "confusion_matrix": classification.compute_confusion_matrix().tolist(),
        "decision_curve": compute_decision_curve(rows),
    }


def _compute_patient_class_statistics(rows: ScoredRows) -> dict[str, object]:
    patients = aggregate_by_patient(rows)
    if patients is None:
        return {}
    classes = rows.predictions.classes
    metric = TARGETS[rows.predictions.target].build_metric(
        patients.y_true, patients.probabilities, patients.y_pred, rows.positive_index
    )
    counts = np.bincount(patients.y_true, minlength=len(classes)).tolist()
    scores = _build_scores(
        PatientScores,
        metric,
        patients.groups,
        rows.seed,
        n=sum(counts),
        n_test=sum(counts),
        n_mixed=patients.mixed_label_count,
        rule=patients.rule,
        n_per_class=dict(zip(classes, counts, strict=True)),
    )
    return {"patients": scores}


def _compute_patient_statistics(rows: ScoredRows) -> dict[str, object]:
    metric, indices = _build_metric(rows.predictions, rows.positive_index)
    if len(indices) == len(rows.predictions):
        return {}
    scores = _build_scores(
        PatientScores,
        metric,
        rows.groups[indices],
        rows.seed,
        n=len(indices),
        n_test=len(indices),
        n_mixed=0,
        rule="The mean of each patient's predictions. This is the primary score.",
    )
    return {"patients": scores}


def _check_group_counts(
    predictions: Predictions, groups: GroupIdArray
) -> tuple[EvaluationWarning, ...]:
    target = TARGETS[predictions.target]
    counts = target.list_small_counts(predictions.y_true, groups, predictions.classes)
    if not counts:
        return ()
    text = (
        f"Very few independent groups were tested: {format_list(counts)}. The score is unreliable."
    )
    return (EvaluationWarning(kind=WarningKind.FEW_GROUPS, text=text),)


# Each returns fields of `Evaluation`. A target lists those that apply in its `statistic_names`.
STATISTICS: dict[str, Callable[[ScoredRows], dict[str, object]]] = {
    "classes": _compute_class_statistics,
    "patient_classes": _compute_patient_class_statistics,
    "patients": _compute_patient_statistics,
    "agreement": lambda rows: {"agreement": compute_agreement(rows.predictions)},
    "hazard_ratios": lambda rows: {
        "hazard_ratios": compute_hazard_ratios(rows.predictions, rows.groups)
    },
    "time_dependent_auc": lambda rows: {
        "time_dependent_auc": compute_time_dependent_auc(rows.predictions, rows.groups)
    },
    "log_rank": lambda rows: {"log_rank": compute_log_rank(rows.predictions, rows.groups)},
}
