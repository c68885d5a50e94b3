"""The timing chart, and the chart of score against time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from featboost.benchmarking.tables import Row, format_metric_title, format_row_backbone
from featboost.report.formatting import get_metric_format

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MARKERS = "osD^vP*Xhp<>"
_GROUP_WIDTH = 0.8


def write_charts(rows: Sequence[Row], metric_name: str, caption: str, directory: Path) -> None:
    """Write timing and accuracy-time as PNG and SVG, unless every row failed."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows if "fit_s" in row]
    if not rows:
        return
    if any(row["weights"] == "random" for row in rows):
        caption += "; * random weights"
    plots = {
        "timing": partial(_plot_timing, rows),
        "accuracy-time": partial(_plot_score_against_time, rows, metric_name),
    }
    with rc_context(
        {
            "text.parse_math": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "svg.fonttype": "none",
        }
    ):
        for name, plot in plots.items():
            figure = Figure((9, 4.8), layout="constrained")
            axes = figure.subplots()
            plot(axes)
            axes.set_title(caption, loc="left", fontsize=10)
            figure.legend(loc="outside right upper", frameon=False)
            for suffix in ("png", "svg"):
                figure.savefig(directory / f"{name}.{suffix}", dpi=300)


def _plot_timing(rows: Sequence[Row], axes: Axes) -> None:
    backbone_names = list(dict.fromkeys(map(format_row_backbone, rows)))
    series = {"extraction": {format_row_backbone(row): row["warm_s"] for row in rows}}
    for row in rows:
        seconds_by_backbone = series.setdefault(row["head"], {})
        seconds_by_backbone[format_row_backbone(row)] = row["fit_s"] + row["predict_s"]
    bar_width = _GROUP_WIDTH / len(series)
    for index, (label, seconds_by_backbone) in enumerate(series.items()):
        centres = np.array([backbone_names.index(name) for name in seconds_by_backbone])
        offset = (index + 0.5) * bar_width - _GROUP_WIDTH / 2
        axes.bar(centres + offset, list(seconds_by_backbone.values()), bar_width, label=label)
    axes.set_xticks(range(len(backbone_names)), backbone_names, rotation=25, ha="right")
    axes.set(yscale="log", ylabel="Seconds (for a head: to fit and predict)")
    _format_log_axis(axes.yaxis)


def _plot_score_against_time(rows: Sequence[Row], metric_name: str, axes: Axes) -> None:
    backbone_names = list(dict.fromkeys(map(format_row_backbone, rows)))
    head_names = list(dict.fromkeys(row["head"] for row in rows))
    markers = {name: _MARKERS[index % len(_MARKERS)] for index, name in enumerate(head_names)}
    scale = 100 if get_metric_format(metric_name).is_percentage else 1
    for row in rows:
        axes.scatter(
            row["warm_s"] + row["fit_s"] + row["predict_s"],
            np.nan if row[metric_name] is None else scale * row[metric_name],
            color=f"C{backbone_names.index(format_row_backbone(row))}",
            marker=markers[row["head"]],
        )
    # Empty artists, for the legend.
    for index, name in enumerate(backbone_names):
        axes.plot([], [], color=f"C{index}", linewidth=6, label=name)
    for name, marker in markers.items():
        axes.scatter([], [], color="0.4", marker=marker, label=name)
    axes.set(
        xscale="log",
        xlabel="Seconds to extract, fit and predict",
        ylabel=format_metric_title(metric_name),
    )
    _format_log_axis(axes.xaxis)


def _format_log_axis(axis: Axis) -> None:
    """Use plain tick labels: the default ones need mathtext, which is off so that names stay text."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
