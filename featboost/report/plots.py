"""The plots of class predictions, each on any axes. Importing this module loads matplotlib."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from featboost.evaluation.results import ClassScores, Evaluation
from featboost.metrics.classification import ClassificationMetrics, FloatArray
from featboost.model import Predictions
from featboost.report.formatting import format_score, has_unclear_positive_class
from featboost.report.legend import COLOURS, abbreviate_class_names, get_class_colour
from featboost.samples.table import IndexArray

type LegendEntries = list[tuple[Artist, str]]

MAX_CURVE_ROWS = 50_000
MAX_SCATTER_POINTS = 1500
MAX_CLASS_NAMES = 40
GREY = "#aab2bd"
_MAX_NAMED_CURVES = 6
_MAX_ANNOTATED_CLASSES = 10


@dataclass(frozen=True, eq=False)
class _Curve:
    """One class's cumulative counts as the threshold falls. `name` is empty for a grey curve."""

    name: str
    colour: str
    scores: ClassScores
    true_positives: FloatArray
    false_positives: FloatArray

    def draw(self, axes: Axes, x: FloatArray, y: FloatArray, drawstyle: str = "default") -> Line2D:
        width, zorder = (1.6, 2) if self.name else (0.6, 1)
        return axes.plot(x, y, color=self.colour, lw=width, zorder=zorder, drawstyle=drawstyle)[0]


def draw_on_axes(axes: Axes | None, draw: Callable[[Axes], LegendEntries]) -> Axes:
    """Call `draw` on `axes`, or on a new pyplot figure, and add the legend."""
    # Class names must not be parsed as formulas.
    with rc_context({"text.parse_math": False}):
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots(layout="constrained")[1]
        add_legend(axes.legend, draw(axes))
    return axes


def add_legend(
    create_legend: Callable[..., Legend], entries: LegendEntries, **options: object
) -> None:
    if not entries:
        return
    handles, labels = zip(*entries, strict=True)
    # matplotlib omits a label that starts with an underscore, unless it is set afterwards.
    legend = create_legend(handles, ["x"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def sample_per_class(class_indices: IndexArray, max_count: int) -> IndexArray:
    """Return about `max_count` row indices at most, with an equal quota for each class."""
    order = np.random.RandomState(0).permutation(len(class_indices))
    if len(order) <= max_count:
        return order
    shuffled_classes = class_indices[order]
    present_classes = np.flatnonzero(np.bincount(class_indices))
    quota = max_count // len(present_classes) + 1
    return np.concatenate([order[shuffled_classes == index][:quota] for index in present_classes])


def draw_confusion_matrix(
    axes: Axes, metrics: Evaluation, predictions: Predictions
) -> LegendEntries:
    counts = np.array(metrics.confusion_matrix)
    names = abbreviate_class_names(metrics.classes)
    axes.set(xlabel="Predicted class", ylabel="True class")
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    edges = np.arange(len(names) + 1) + 0.5
    mesh = axes.pcolormesh(
        edges, edges, fractions, cmap="Blues", vmin=0, vmax=1, rasterized=len(names) > 12
    )
    axes.invert_yaxis()
    if len(names) <= MAX_CLASS_NAMES:
        axes.set_xticks(edges[1:] - 0.5, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(edges[1:] - 0.5, names)
    if len(names) > _MAX_ANNOTATED_CLASSES:
        label = "Fraction of the true class"
        axes.figure.colorbar(mesh, ax=axes, label=label, format=PercentFormatter(1))
        return []
    font_size = 9 if len(names) <= 5 else 6
    for (y, x), count in np.ndenumerate(counts):
        colour = "white" if fractions[y, x] > 0.55 else "black"
        axes.text(
            x + 1, y + 1, f"{count:,}", ha="center", va="center", color=colour, size=font_size
        )
    return []


def draw_roc_curves(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    _set_unit_axes(axes, "1 − specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    entries: LegendEntries = []
    for curve in _iter_curves(metrics, predictions):
        false_positive_rate = np.r_[0, curve.false_positives / curve.false_positives[-1]]
        true_positive_rate = np.r_[0, curve.true_positives / curve.true_positives[-1]]
        line = curve.draw(axes, false_positive_rate, true_positive_rate)
        if curve.name:
            scores = curve.scores
            entries.append((line, f"{curve.name} (AUC {format_score(scores.auc, 'auc')})"))
            _draw_point(axes, 1 - (scores.specificity or 0), scores.sensitivity, curve.colour)
    return [*entries, _make_operating_point_entry(metrics)]


def draw_precision_recall_curves(
    axes: Axes, metrics: Evaluation, predictions: Predictions
) -> LegendEntries:
    _set_unit_axes(axes, "Sensitivity (recall)", "Precision")
    entries: LegendEntries = []
    for curve in _iter_curves(metrics, predictions):
        recall = np.r_[0, curve.true_positives / curve.true_positives[-1]]
        precision = curve.true_positives / (curve.true_positives + curve.false_positives)
        line = curve.draw(axes, recall, np.r_[precision[0], precision], "steps-pre")
        if curve.name:
            average_precision = format_score(np.diff(recall) @ precision, "auc")
            entries.append((line, f"{curve.name} (average precision {average_precision})"))
            _draw_point(axes, curve.scores.sensitivity, curve.scores.precision, curve.colour)
    return [*entries, _make_operating_point_entry(metrics)]


def draw_calibration(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    counts, confidence, accuracy = ClassificationMetrics.from_probabilities(
        predictions.y_true, predictions.probabilities
    ).compute_reliability()
    _set_unit_axes(axes, "Probability of the most probable class", "Fraction correct")
    (diagonal,) = axes.plot([0, 1], [0, 1], ":", color=GREY)
    sizes = 8 + 160 * counts / counts.max()
    points = axes.scatter(
        confidence, accuracy, sizes, get_class_colour(0), alpha=0.8, lw=0, clip_on=False
    )
    return [(points, "Observed"), (diagonal, "Perfect calibration")]


def draw_decision_curve(axes: Axes, metrics: Evaluation, predictions: Predictions) -> LegendEntries:
    thresholds, net_benefit, treat_all = np.transpose(
        [(point.threshold, point.net_benefit, point.treat_all) for point in metrics.decision_curve]
    )
    prevalence = metrics.per_class[str(metrics.positive_class)].n / metrics.n_test
    axes.set(xlabel="Threshold probability", ylabel="Net benefit")
    axes.set(xlim=(0, 1), ylim=(-0.2 * prevalence, 1.05 * prevalence))
    (model_line,) = axes.plot(thresholds, net_benefit, color=get_class_colour(0), lw=1.6)
    (all_line,) = axes.plot(thresholds, treat_all, "--", color=GREY)
    none_line = axes.axhline(0, ls=":", color=GREY)
    return [(model_line, "Model"), (all_line, "Treat all"), (none_line, "Treat none")]


def _set_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x_label, ylabel=y_label)


def _make_marker(x: list[float], y: list[float], colour: str) -> Line2D:
    return Line2D(
        x, y, marker="o", ls="", ms=6.5, mec="#1b2430", mfc=colour, zorder=3, clip_on=False
    )


def _draw_point(axes: Axes, x: float | None, y: float | None, colour: str) -> None:
    if x is not None and y is not None:
        axes.add_line(_make_marker([x], [y], colour))


def _make_operating_point_entry(metrics: Evaluation) -> tuple[Artist, str]:
    rule = "most probable class" if metrics.threshold is None else "threshold"
    return _make_marker([], [], "none"), f"Operating point ({rule})"


def _iter_curves(metrics: Evaluation, predictions: Predictions) -> Iterator[_Curve]:
    """Yield the positive class's curve or, if there is none, each class's.

    Of many classes, only those with the lowest AUC are coloured and named.
    """
    names = abbreviate_class_names(metrics.classes)
    class_scores = list(metrics.per_class.values())
    positive_class = None if has_unclear_positive_class(metrics) else metrics.positive_class
    aucs = {
        index: scores.auc
        for index, scores in enumerate(class_scores)
        if scores.auc is not None and positive_class in (None, metrics.classes[index])
    }
    drawn_indices = sorted(aucs, key=aucs.__getitem__)[:MAX_CLASS_NAMES]
    if len(names) <= len(COLOURS):
        colours = {index: get_class_colour(index) for index in drawn_indices}
    else:
        colours = dict(zip(sorted(drawn_indices[:_MAX_NAMED_CURVES]), COLOURS, strict=False))
    rows = sample_per_class(predictions.y_true, MAX_CURVE_ROWS)
    y_true = predictions.y_true[rows]
    # Precision depends on prevalence, so each sampled row is weighted by its inverse sampling rate.
    weights = np.array([scores.n for scores in class_scores])[y_true] / np.bincount(y_true)[y_true]
    for index in sorted(drawn_indices):
        ranks = np.unique(-predictions.probabilities[rows, index], return_inverse=True)[1]
        yield _Curve(
            name=names[index] if index in colours else "",
            colour=colours.get(index, GREY),
            scores=class_scores[index],
            true_positives=np.bincount(ranks, weights * (y_true == index)).cumsum(),
            false_positives=np.bincount(ranks, weights * (y_true != index)).cumsum(),
        )
