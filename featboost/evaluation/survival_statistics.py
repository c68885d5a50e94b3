"""Hazard ratios and time-dependent AUC of held-out risks. Each patient counts once."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from featboost.bags.batch import CovariateColumn, Covariates
from featboost.evaluation.outcome_statistics import compute_risk_groups
from featboost.evaluation.patients import average_by_patient
from featboost.evaluation.results import HazardRatio, TimeDependentAuc, convert_nan_to_none
from featboost.metrics.classification import FloatArray
from featboost.metrics.survival import build_time_dependent_auc, fit_hazard_ratios
from featboost.model import Predictions
from featboost.samples.table import GroupIdArray

type _Term = NDArray[np.generic]

_NORMAL_QUANTILE = 1.959963984540054
_MAX_LOG_RATIO = 700


def compute_hazard_ratios(
    predictions: Predictions, groups: GroupIdArray
) -> tuple[HazardRatio, ...]:
    """Return the univariable hazard ratios of the risk group and of the risk score."""
    # The risk groups are those of the Kaplan-Meier curves, in which related rows are merged.
    times, events, is_high_risk = compute_risk_groups(predictions, groups)
    by_group = _fit_terms(
        {"High against low risk": is_high_risk}, np.c_[times, events], np.arange(len(times))
    )
    indices, outputs = average_by_patient(predictions)
    by_score = _fit_terms(
        {"Risk score, per SD": _standardize(outputs[:, 0])},
        predictions.y_true[indices].astype(float),
        groups[indices],
    )
    return by_group + by_score


def compute_adjusted_hazard_ratios(
    image_predictions: Predictions, covariates: Covariates, groups: GroupIdArray
) -> tuple[HazardRatio, ...]:
    """Return the hazard ratios of one Cox model of the images' risk score and the `covariates`."""
    indices, outputs = average_by_patient(image_predictions)
    terms: dict[str, _Term] = {"Image risk score, per SD": _standardize(outputs[:, 0])}
    for name, column in covariates.items():
        terms.update(_iter_covariate_terms(name, column[indices]))
    return _fit_terms(terms, image_predictions.y_true[indices].astype(float), groups[indices])


def compute_time_dependent_auc(
    predictions: Predictions, groups: GroupIdArray
) -> tuple[TimeDependentAuc, ...]:
    """Return the AUC at the quartiles of the event times, rounded to two significant digits."""
    indices, outputs = average_by_patient(predictions)
    times, events = predictions.y_true[indices].T.astype(float)
    event_times = times[events > 0]
    if not len(event_times):
        return ()
    quartiles = np.quantile(event_times, [0.25, 0.5, 0.75])
    results = []
    for horizon in sorted({float(f"{quartile:.2g}") for quartile in quartiles}):
        event_count = int((event_times <= horizon).sum())
        at_risk_count = int((times > horizon).sum())
        if not (event_count and at_risk_count):
            continue
        metric = build_time_dependent_auc(times, events, outputs[:, 0], horizon)
        low, high = metric.compute_intervals(groups[indices])["auc"]
        results.append(
            TimeDependentAuc(
                time=horizon,
                auc=metric.value,
                interval=(convert_nan_to_none(low), convert_nan_to_none(high)),
                n_events=event_count,
                n_at_risk=at_risk_count,
            )
        )
    return tuple(results)


def _standardize(values: FloatArray) -> FloatArray:
    return values / values.std(ddof=1) if np.ptp(values) > 0 else values


def _iter_covariate_terms(name: str, column: CovariateColumn) -> Iterator[tuple[str, _Term]]:
    """Encode a number per unit, or a category against its most common level."""
    is_missing = np.equal(column, "") if column.dtype == object else np.isnan(column)
    if is_missing.all():
        return
    if column.dtype == object:
        reference, *levels = (level for level, _ in Counter(column[~is_missing]).most_common())
        for level in sorted(levels):
            yield f"{name}: {level} against {reference}", np.equal(column, level)
    else:
        yield f"{name}, per unit", np.where(is_missing, np.median(column[~is_missing]), column)
    if is_missing.any():
        yield f"{name}: missing", is_missing


def _fit_terms(
    terms: Mapping[str, _Term], outcomes: FloatArray, groups: GroupIdArray
) -> tuple[HazardRatio, ...]:
    from scipy.special import ndtr

    matrix = np.column_stack(list(terms.values())).astype(float)
    estimates = fit_hazard_ratios(matrix, outcomes[:, 0], outcomes[:, 1], groups)
    ratios = []
    for name, coefficient, error in zip(terms, *estimates, strict=True):
        log_ratios = coefficient + _NORMAL_QUANTILE * error * np.array([0, -1, 1])
        ratio, low, high = map(convert_nan_to_none, np.exp(np.minimum(log_ratios, _MAX_LOG_RATIO)))
        p_value = convert_nan_to_none(2 * ndtr(-abs(coefficient) / max(error, 1e-300)))
        ratios.append(HazardRatio(term=name, ratio=ratio, interval=(low, high), p_value=p_value))
    return tuple(ratios)
