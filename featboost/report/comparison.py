"""Writes a comparison of runs as tables, a plot and a page."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING

from featboost.evaluation.comparison import Difference
from featboost.evaluation.results import Evaluation
from featboost.report.formatting import (
    append_unit,
    format_difference,
    format_metric_name,
    format_p_value,
    format_score,
    get_metric_format,
    get_outcome_name,
)
from featboost.report.legend import abbreviate_class_names, get_class_colour
from featboost.report.templates import write_page
from featboost.report.text_tables import TextTable, write_text_tables
from featboost.samples import write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from featboost.report.plots import LegendEntries


COMPARISON_FILES = tuple(f"compare.{kind}" for kind in ("csv", "html", "md", "tex", "png", "svg"))
COMPARISON_METHOD = (
    "Differences are paired on the shared samples, with 95% confidence intervals over their "
    "groups. For each metric, p-values are corrected for the number of runs by Holm's method; the "
    "intervals are not."
)
_SIGNIFICANCE_LEVEL = 0.05


def build_comparison_table(differences: Sequence[Difference]) -> TextTable:
    """Return one row for each run and metric, after a header."""
    reference_name = differences[0].against
    score_headers = ["Score", f"Of {reference_name}", "Difference", "95% CI", "p"]
    table = [["Run", "Metric", *score_headers, "Better is", "Result"]]
    for difference in differences:
        metric = difference.metric
        table.append(
            [
                difference.run,
                get_metric_format(metric).title,
                format_score(difference.score, metric),
                format_score(difference.against_score, metric),
                format_difference(difference.difference, metric),
                _format_bounds(difference),
                f"{difference.p_value:.3f}" if difference.p_value >= 0.001 else "<0.001",
                _get_better_direction(metric),
                _classify_difference(difference),
            ]
        )
    return table


def describe_verdicts(differences: Sequence[Difference], outcome_unit: str = "") -> list[str]:
    """Return a sentence for each run, on its first metric, which is the primary one."""
    primary_differences: dict[str, Difference] = {}
    for difference in differences:
        primary_differences.setdefault(difference.run, difference)
    verdicts = []
    for run, difference in primary_differences.items():
        metric = difference.metric
        outcome = _classify_difference(difference)
        relation = (
            "does not differ significantly from" if outcome == "unclear" else f"is {outcome} than"
        )
        metric_format = get_metric_format(metric)
        unit = " points" if metric_format.is_percentage else ""
        if metric_format.has_unit and outcome_unit:
            unit = f" {outcome_unit}"
        verdicts.append(
            f"{run} {relation} {difference.against} in {format_metric_name(metric)}, where "
            f"{_get_better_direction(metric)} is better: {format_score(difference.score, metric)} "
            f"against {format_score(difference.against_score, metric)}, a difference of "
            f"{format_difference(difference.difference, metric)}{unit} "
            f"(95% CI {_format_bounds(difference)}, {format_p_value(difference.p_value)})."
        )
    return verdicts


def draw_differences(axes: Axes, differences: Sequence[Difference]) -> LegendEntries:
    """Draw one panel for each metric inside `axes`, in the unit of the metric's table row."""
    runs = list(dict.fromkeys(difference.run for difference in differences))
    metrics = list(dict.fromkeys(difference.metric for difference in differences))
    reference_name, *run_names = abbreviate_class_names([differences[0].against, *runs])
    axes.set_axis_off()
    lines = {}
    for metric_index, metric in enumerate(metrics):
        bottom = 1 - (metric_index + 0.55) / len(metrics)
        panel = axes.inset_axes((0, bottom, 1, 0.5 / len(metrics)))
        metric_format = get_metric_format(metric)
        scale = 100 if metric_format.is_percentage else 1
        panel.axvline(0, color="#5b6675", lw=0.8)
        for difference in differences:
            if difference.metric == metric:
                run_index = runs.index(difference.run)
                values = [difference.low, difference.difference, difference.high]
                (lines[run_index],) = panel.plot(
                    [scale * value for value in values],
                    [run_index] * 3,
                    "o-",
                    markevery=[1],
                    ms=5,
                    color=get_class_colour(run_index),
                )
        unit = ", in points" if metric_format.is_percentage else ""
        panel.set(
            ylim=(len(runs) - 0.3, -0.7),
            yticks=[],
            xlabel=f"{metric_format.title}{unit} ({_get_better_direction(metric)} is better)",
        )
        panel.spines[["left", "top", "right"]].set_visible(False)
    return [(line, f"{run_names[index]} − {reference_name}") for index, line in lines.items()]


def write_comparison(
    differences: Sequence[Difference],
    notes: list[str],
    reference: Evaluation,
    output_directory: Path,
) -> None:
    """Write `COMPARISON_FILES` into `output_directory`. `reference` is the first run's."""
    from matplotlib.figure import Figure

    from featboost.report.figures import save_figure, use_report_style
    from featboost.report.plots import add_legend

    stem = output_directory / "compare"
    header = [field.name for field in fields(Difference)]
    write_csv(stem.with_suffix(".csv"), header, map(astuple, differences))
    table = build_comparison_table(differences)
    verdicts = describe_verdicts(differences, reference.outcome_unit)
    write_text_tables({"Paired differences": table}, [*verdicts, COMPARISON_METHOD, *notes], stem)
    metric_count = len({difference.metric for difference in differences})
    with use_report_style():
        height = 0.3 + 0.2 * len(verdicts) + metric_count * (0.8 + 0.2 * len(verdicts))
        figure = Figure((4.8, height), layout="constrained")
        entries = draw_differences(figure.add_subplot(), differences)
        add_legend(figure.legend, entries, loc="outside upper center")
        saved_figure = save_figure(figure, stem)
    write_page(
        stem.with_suffix(".html"),
        "report/comparison.html",
        title=f"Against {differences[0].against}",
        outcome=append_unit(get_outcome_name(reference.outcome_name), reference.outcome_unit),
        verdicts=verdicts,
        rows=table[1:],
        figure=saved_figure,
        method=COMPARISON_METHOD,
        notes=notes,
    )


def _get_better_direction(metric: str) -> str:
    return "higher" if get_metric_format(metric).is_higher_better else "lower"


def _classify_difference(difference: Difference) -> str:
    if difference.p_value >= _SIGNIFICANCE_LEVEL:
        return "unclear"
    is_higher_better = get_metric_format(difference.metric).is_higher_better
    return "better" if (difference.difference > 0) == is_higher_better else "worse"


def _format_bounds(difference: Difference) -> str:
    bounds = difference.low, difference.high
    return " to ".join(format_difference(bound, difference.metric) for bound in bounds)
