"""Statistics of number and survival predictions, beyond their scores."""

import numpy as np
from numpy.typing import NDArray

from featboost.evaluation.results import Agreement, LogRank, convert_nan_to_none
from featboost.metrics.classification import FloatArray
from featboost.model import Predictions
from featboost.samples.table import GroupIdArray


def compute_agreement(predictions: Predictions) -> Agreement:
    """Return the Bland-Altman bias and 95% limits of agreement."""
    errors = predictions.y_pred - predictions.y_true
    bias = float(errors.mean())
    half_width = 1.96 * float(errors.std(ddof=1 if len(errors) > 1 else 0))
    return Agreement(bias=bias, low=bias - half_width, high=bias + half_width)


def compute_risk_groups(
    predictions: Predictions, groups: GroupIdArray
) -> tuple[FloatArray, FloatArray, NDArray[np.bool_]]:
    """Return each patient's time, event, and whether the risk is above the training median.

    A group's rows with equal outcomes count as one patient, at their mean risk. Counted separately,
    they would make any difference significant.
    """
    patients, patient_indices = np.unique(
        np.column_stack([groups, predictions.y_true]), axis=0, return_inverse=True
    )
    return patients[:, 1], patients[:, 2], np.bincount(patient_indices, predictions.y_pred) > 0


def compute_log_rank(predictions: Predictions, groups: GroupIdArray) -> LogRank:
    """Test the high-risk group against the low-risk group."""
    from scipy.stats import CensoredData, logrank

    times, events, is_high_risk = compute_risk_groups(predictions, groups)
    statistic = p_value = np.nan
    if is_high_risk.any() and not is_high_risk.all() and events.any():
        high_risk, low_risk = (
            CensoredData.right_censored(times[mask], events[mask] == 0)
            for mask in (is_high_risk, ~is_high_risk)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            test = logrank(high_risk, low_risk)
        statistic = test.statistic**2
        p_value = test.pvalue
    return LogRank(
        statistic=convert_nan_to_none(statistic),
        p_value=convert_nan_to_none(p_value),
        n_high=int(is_high_risk.sum()),
        n_low=int((~is_high_risk).sum()),
        n_events=int(events.sum()),
    )
