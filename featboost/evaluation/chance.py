"""Whether a primary score is better than that of uninformative predictions."""

import numpy as np
from msgspec import structs

from featboost.evaluation.results import (
    ChanceTest,
    Evaluation,
    EvaluationWarning,
    Scores,
    WarningKind,
)
from featboost.model import Predictions
from featboost.samples.table import GroupIdArray
from featboost.targets import TARGETS


def apply_chance_test(
    metrics: Evaluation, predictions: Predictions, groups: GroupIdArray
) -> Evaluation:
    """Return `metrics` with `chance` and, unless the result is better than that, a first warning."""
    test = _compare_with_chance(metrics, predictions, groups)
    warnings = [warning for warning in metrics.warnings if warning.kind is not WarningKind.CHANCE]
    if test and not test.is_better:
        verdict = "is worse than chance" if test.is_worse else "does not differ from chance"
        text = (
            f"The result {verdict}. At 95% confidence, the primary score is no better than that "
            "of a constant prediction."
        )
        warnings.insert(0, EvaluationWarning(kind=WarningKind.CHANCE, text=text))
    return structs.replace(metrics, chance=test, warnings=tuple(warnings))


def _compare_with_chance(
    scores: Scores, predictions: Predictions, groups: GroupIdArray
) -> ChanceTest | None:
    """Compare the primary score's 95% confidence interval with chance, if it has one."""
    target = TARGETS[predictions.target]
    name = target.metric_names[0]
    low, high = scores.intervals.get(name, (None, None))
    if scores[name] is None or low is None or high is None:
        return None
    null_score = target.compute_null_score(predictions.y_true)
    if target.greater_is_better:
        return ChanceTest(score=null_score, is_better=low > null_score, is_worse=high < null_score)
    # The error of a constant varies with the sample as the model's does, so the test is paired.
    y_true = predictions.y_true
    baseline = target.build_metric(y_true, np.full_like(predictions.outputs, np.median(y_true)))
    metric = target.build_metric(y_true, predictions.outputs)
    difference = metric.compute_differences(baseline, groups).get(name)
    if difference is None:
        return None
    return ChanceTest(score=null_score, is_better=difference.high < 0, is_worse=difference.low > 0)
