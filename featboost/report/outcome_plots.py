"""The plots of numeric and survival predictions."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from featboost.evaluation.outcome_statistics import compute_risk_groups
from featboost.evaluation.results import Evaluation
from featboost.metrics.classification import FloatArray
from featboost.metrics.survival import estimate_kaplan_meier
from featboost.model import Predictions
from featboost.report.formatting import (
    append_unit,
    format_hazard_ratio,
    format_p_value,
    format_quantity,
    format_score,
    get_outcome_name,
)
from featboost.report.legend import abbreviate_name, get_class_colour
from featboost.report.plots import GREY, MAX_SCATTER_POINTS, LegendEntries

_BLUE = get_class_colour(0)
_RED = get_class_colour(5)


def draw_agreement(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    label = _format_axis_label(metrics, "value")
    axes.set(xlabel=f"True {label}", ylabel=f"Predicted {label}")
    points = _draw_points(axes, predictions.y_true, predictions.y_pred)
    median = float(np.median(predictions.y_true))
    diagonal = axes.axline((median, median), slope=1, ls=":", color=GREY)
    return [(points, f"R² {format_score(metrics.r2, 'r2')}"), (diagonal, "Perfect agreement")]


def draw_bland_altman(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    agreement = metrics.agreement
    assert agreement
    y_true, y_pred = predictions.y_true, predictions.y_pred
    label = _format_axis_label(metrics, "value")
    axes.set(xlabel=f"Mean of true and predicted {label}", ylabel=f"Predicted − true {label}")
    _draw_points(axes, (y_true + y_pred) / 2, y_pred - y_true)
    bias_line = axes.axhline(agreement.bias, color=_RED, lw=1.2)
    axes.axhline(agreement.low, color=_RED, lw=1, ls="--")
    limit_line = axes.axhline(agreement.high, color=_RED, lw=1, ls="--")
    limits = f"{format_quantity(agreement.low)} to {format_quantity(agreement.high)}"
    return [
        (bias_line, f"Bias {format_quantity(agreement.bias)}"),
        (limit_line, f"95% limits {limits}"),
    ]


def draw_kaplan_meier(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    assert metrics.log_rank
    groups = predictions.extra_columns["leakage_group"]
    times, events, is_high_risk = compute_risk_groups(predictions, groups)
    ticks = np.asarray(MaxNLocator(5).tick_values(0, times.max()))
    ticks = ticks[(ticks >= 0) & (ticks <= times.max())]
    entries: LegendEntries = []
    for name, mask, colour in (
        ("Low risk", ~is_high_risk, _BLUE),
        ("High risk", is_high_risk, _RED),
    ):
        if mask.any():
            line = _draw_survival_curve(axes, times[mask], events[mask], colour)
            at_risk_counts = (times[mask, None] >= ticks).sum(axis=0)
            counts_text = ", ".join(f"{count:,}" for count in at_risk_counts)
            entries.append((line, f"{name}; at risk at each tick: {counts_text}"))
    axes.set_xticks(ticks, [f"{tick:.6g}" for tick in ticks])
    axes.set(xlabel=_format_axis_label(metrics, "Time"), ylabel="Survival probability")
    axes.set_ylim(-0.02, 1.02)
    text = f"Log-rank {format_p_value(metrics.log_rank.p_value)}"
    if metrics.hazard_ratios and metrics.hazard_ratios[0].ratio:
        text += f"\nHR {format_hazard_ratio(metrics.hazard_ratios[0])}"
    axes.text(0.98, 0.97, text, ha="right", va="top", transform=axes.transAxes)
    return entries


def _draw_survival_curve(axes: Axes, times: FloatArray, events: FloatArray, colour: str) -> Artist:
    curve = estimate_kaplan_meier(times, events)
    step_count = len(curve.times)
    steps = np.r_[0 : step_count : step_count // MAX_SCATTER_POINTS + 1, -1]
    (line,) = axes.step(curve.times[steps], curve.survival[steps], where="post", color=colour)
    band = curve.times[steps], curve.low[steps], curve.high[steps]
    axes.fill_between(*band, step="post", color=colour, alpha=0.15, lw=0)
    censored_times = times[events == 0][:MAX_SCATTER_POINTS]
    survival = curve.survival[np.searchsorted(curve.times, censored_times, "right") - 1]
    axes.plot(censored_times, survival, "|", color=colour, ms=5, mew=0.7)
    return line


def _format_axis_label(metrics: Evaluation, default_name: str) -> str:
    name = abbreviate_name(get_outcome_name(metrics.outcome_name)) or default_name
    return append_unit(name, abbreviate_name(metrics.outcome_unit))


def _draw_points(axes: Axes, x: FloatArray, y: FloatArray) -> Artist:
    rows = np.random.RandomState(0).permutation(len(x))[:MAX_SCATTER_POINTS]
    return axes.plot(x[rows], y[rows], "o", color=_BLUE, ms=3.5, mew=0, alpha=0.6)[0]
