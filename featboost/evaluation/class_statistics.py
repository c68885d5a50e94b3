"""Per-class scores with their intervals, and the decision curve."""

import numpy as np
from msgspec import structs

from featboost.evaluation.results import ClassScores, Evaluation, NetBenefit, convert_nan_to_none
from featboost.evaluation.scored_rows import ScoredRows
from featboost.metrics.class_intervals import compute_class_intervals
from featboost.metrics.decision_curve import compute_net_benefit

_DECISION_THRESHOLDS = np.arange(1, 20) / 20
# For each class of a binary task, the overall score that equals each of its scores.
_POSITIVE_SCORES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "ppv",
    "f1": "f1",
    "auc": "auc",
}
_NEGATIVE_SCORES = {
    "sensitivity": "specificity",
    "specificity": "sensitivity",
    "precision": "npv",
    "auc": "auc",
}


def compute_class_scores(rows: ScoredRows) -> dict[str, ClassScores]:
    """Return each class's scores against the rest."""
    classification = rows.classification
    scores = classification.compute_class_scores()
    scores["precision"] = scores["ppv"]
    intervals = compute_class_intervals(classification, rows.groups)
    return {
        class_name: ClassScores(
            n=int(classification.total.actual[index]),
            **{name: convert_nan_to_none(scores[name][index]) for name in intervals},
            intervals={
                name: (convert_nan_to_none(bounds[index, 0]), convert_nan_to_none(bounds[index, 1]))
                for name, bounds in intervals.items()
                if not np.isnan(scores[name][index])
            },
        )
        for index, class_name in enumerate(rows.predictions.classes)
    }


def reuse_overall_intervals(metrics: Evaluation) -> dict[str, ClassScores]:
    """Return `per_class`, in which a score that is also an overall one has that score's interval."""
    if metrics.positive_class is None:
        return metrics.per_class
    per_class = {}
    for class_name, scores in metrics.per_class.items():
        names = _POSITIVE_SCORES if class_name == metrics.positive_class else _NEGATIVE_SCORES
        intervals = {
            name: metrics.intervals[overall_name]
            for name, overall_name in names.items()
            if metrics[overall_name] is not None
        }
        per_class[class_name] = structs.replace(scores, intervals=scores.intervals | intervals)
    return per_class


def compute_decision_curve(rows: ScoredRows) -> tuple[NetBenefit, ...]:
    """Return the net benefit of a binary task whose test set has both classes."""
    if rows.positive_index is None:
        return ()
    is_positive = rows.predictions.y_true == rows.positive_index
    if is_positive.all() or not is_positive.any():
        return ()
    probabilities = rows.predictions.probabilities[:, rows.positive_index]
    model = compute_net_benefit(is_positive, probabilities, _DECISION_THRESHOLDS)
    treat_all = compute_net_benefit(is_positive, np.ones(len(is_positive)), _DECISION_THRESHOLDS)
    points = np.column_stack([_DECISION_THRESHOLDS, model, treat_all]).tolist()
    return tuple(
        NetBenefit(threshold=threshold, net_benefit=net_benefit, treat_all=baseline)
        for threshold, net_benefit, baseline in points
    )
