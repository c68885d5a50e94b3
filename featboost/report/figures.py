"""Writes a run's figures. Their cost does not grow with the number of images."""

import io
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from threadpoolctl import threadpool_limits

from featboost.evaluation.run_result import RunResult
from featboost.model import Predictions
from featboost.report import outcome_plots, plots
from featboost.report.legend import COLOURS, abbreviate_class_names, get_class_colour, load_font
from featboost.report.plots import (
    MAX_CLASS_NAMES,
    MAX_SCATTER_POINTS,
    LegendEntries,
    add_legend,
    sample_per_class,
)
from featboost.report.thumbnails import encode_data_uri
from featboost.samples.table import IndexArray

PLOTS = {
    "confusion": plots.draw_confusion_matrix,
    "roc": plots.draw_roc_curves,
    "precision-recall": plots.draw_precision_recall_curves,
    "calibration": plots.draw_calibration,
    "decision-curve": plots.draw_decision_curve,
    "agreement": outcome_plots.draw_agreement,
    "bland-altman": outcome_plots.draw_bland_altman,
    "kaplan-meier": outcome_plots.draw_kaplan_meier,
}

_DPI = 300
# Run-length encoding suits flat colours: it is both faster and smaller than the default.
_PNG_OPTIONS = {"compress_level": 1, "compress_type": zlib.Z_RLE}
_MAX_TWO_COLUMN_LABEL_LENGTH = 26
_LEARNING_PANELS = {
    "Loss": {"loss": "Training", "val_loss": "Validation"},
    "Score": {
        "accuracy": "Training accuracy",
        "val_accuracy": "Validation accuracy",
        "val_macro_f1": "Validation macro F1",
    },
}
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica", "sans-serif"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#5b6675",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.2,
    # A fixed position spares the measurement of every tick label at each draw.
    "axes.titley": 1,
    "svg.hashsalt": "featboost",
    # Text stays text, which a vector editor can change.
    "svg.fonttype": "none",
}


@dataclass(frozen=True)
class SavedFigure:
    """A figure's file stem, and its two files as data URIs."""

    name: str
    svg_uri: str
    png_uri: str


@contextmanager
def use_report_style() -> Iterator[None]:
    # "default" overrides the user's matplotlibrc, which may require TeX.
    with style.context(["default", _STYLE]), threadpool_limits(1):
        yield


def save_figure(figure: Figure, stem: Path) -> SavedFigure:
    """Write STEM.svg and STEM.png."""
    svg, png = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", dpi=_DPI, metadata={"Date": None})
    # The layout is final now, and computing it again would be most of the cost.
    figure.set_layout_engine(None)
    figure.savefig(png, format="png", dpi=_DPI, pil_kwargs=_PNG_OPTIONS)
    stem.with_suffix(".svg").write_bytes(svg.getvalue())
    stem.with_suffix(".png").write_bytes(png.getvalue())
    svg_uri = encode_data_uri(svg.getvalue(), "svg+xml")
    return SavedFigure(stem.name, svg_uri, encode_data_uri(png.getvalue(), "png"))


def write_figures(result: RunResult, output_directory: Path) -> dict[str, SavedFigure]:
    """Save each figure as PNG and SVG, and return them by name."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with use_report_style():
        return {
            name: save_figure(figure, output_directory / name)
            for name, figure in _iter_figures(result)
        }


def _iter_figures(result: RunResult) -> Iterator[tuple[str, Figure]]:
    metrics = result.metrics
    for name in metrics.plot_names:
        draw = partial(PLOTS[name], metrics=metrics, predictions=result.predictions)
        if name == "confusion":
            yield name, _build_matrix_figure(draw, abbreviate_class_names(metrics.classes))
        else:
            yield name, _build_figure_with_legend(draw)
    yield "feature-map", _build_figure_with_legend(partial(_draw_feature_map, result=result))
    if (training := metrics.training) and any(training.history.values()):
        yield "learning", _build_learning_curves(training.history, training.best_epoch)


def _build_matrix_figure(draw: Callable[[Axes], LegendEntries], names: list[str]) -> Figure:
    height = min(2.6 + 0.2 * len(names), 8) + 0.06 * max(map(len, names))
    width = height + 0.8
    name_width = (
        max(map(load_font(90).getlength, names)) / 720 if len(names) <= MAX_CLASS_NAMES else 0.3
    )
    figure = Figure((width, height))
    # The predicted classes' names are rotated by 40 degrees.
    bottom_margin = 0.55 + math.sin(math.radians(40)) * name_width
    figure.subplots_adjust(
        (0.5 + name_width) / width, bottom_margin / height, 0.97, 1 - 0.1 / height
    )
    draw(figure.add_subplot())
    return figure


def _build_figure_with_legend(draw: Callable[[Axes], LegendEntries]) -> Figure:
    """Return a plot above its legend. Margins are fixed: fitting them costs as much as drawing."""
    figure = Figure()
    axes = figure.add_subplot()
    entries = draw(axes)
    axes.xaxis.set_label_coords(0.5, -0.1)
    axes.yaxis.set_label_coords(-0.14, 0.5)
    max_label_length = max((len(label) for _, label in entries), default=0)
    column_count = 2 if max_label_length <= _MAX_TWO_COLUMN_LABEL_LENGTH else 1
    bottom_margin = 0.62 + 0.175 * math.ceil(len(entries) / column_count)
    height = 3 + bottom_margin
    figure.set_size_inches(4.4, height)
    figure.subplots_adjust(0.16, bottom_margin / height, 0.975, 1 - 0.06 / height)
    add_legend(figure.legend, entries, loc="lower center", ncols=column_count)
    return figure


def _categorize_labels(predictions: Predictions) -> tuple[IndexArray, list[str]]:
    """Return each row's category, and the categories' names."""
    y_true = predictions.y_true
    if predictions.classes:
        return y_true, abbreviate_class_names(predictions.classes)
    if y_true.ndim == 2:
        return y_true[:, 1].astype(np.intp), ["Censored", "Event"]
    return (y_true > np.median(y_true)).astype(np.intp), ["Up to the median", "Above the median"]


def _draw_feature_map(axes: Axes, result: RunResult) -> LegendEntries:
    """Principal components use no labels, so they cannot exaggerate the classes' separation."""
    from sklearn.utils.extmath import randomized_svd

    predictions = result.predictions
    categories, names = _categorize_labels(predictions)
    rows = sample_per_class(categories, MAX_SCATTER_POINTS)
    categories = categories[rows]
    features = result.dataset.features[result.test_indices[rows]]
    std = features.std(axis=0)
    standardized = (features - features.mean(axis=0)) / np.maximum(std, 0.1 * std.mean() + 1e-12)
    left_vectors, singular_values, _ = randomized_svd(standardized, 2, random_state=0)
    points = np.pad(left_vectors * singular_values, [(0, 0), (0, 2 - len(singular_values))])
    axes.set(xlabel="First principal component", ylabel="Second principal component")
    axes.set(xticks=[], yticks=[])
    marker_size = 4.5 if len(rows) < 400 else 3.5
    entries: LegendEntries = []
    for category in np.unique(categories):
        (line,) = axes.plot(
            *points[categories == category].T,
            "os^D"[category // len(COLOURS) % 4],
            color=get_class_colour(category),
            ms=marker_size,
            mew=0,
            alpha=0.75,
        )
        entries.append((line, names[category]))
    entries = entries[:MAX_CLASS_NAMES]
    if predictions.classes:
        errors = points[predictions.y_pred[rows] != categories]
        (line,) = axes.plot(
            *errors.T, "o", ms=marker_size + 1.5, mfc="none", mec="#1b2430", mew=0.5
        )
        entries.append((line, "Misclassified"))
    return entries


def _build_learning_curves(history: dict[str, list[float]], best_epoch: int) -> Figure:
    panels = {
        title: labels for title, labels in _LEARNING_PANELS.items() if any(map(history.get, labels))
    }
    figure = Figure((4.4 * max(len(panels), 1), 3.2), layout="constrained")
    for panel_number, (title, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), panel_number, xlabel="Epoch", ylabel=title)
        for index, (key, label) in enumerate(labels.items()):
            if values := history.get(key):
                epochs = range(1, len(values) + 1)
                axes.plot(epochs, values, ".-", color=get_class_colour(index), label=label)
        axes.axvline(best_epoch, ls=":", color="#5b6675", label=f"Epoch {best_epoch}, selected")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    return figure
