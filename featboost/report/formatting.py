"""Formats scores and predictions as text, for pages and for the terminal."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from featboost.errors import format_count, format_list
from featboost.evaluation.results import Evaluation, ExtractorMetadata, HazardRatio
from featboost.model import Model, Predictions
from featboost.report.legend import abbreviate_class_names
from featboost.samples import Samples
from featboost.samples.column_request import DEFAULT_LABEL_COLUMN


@dataclass(frozen=True)
class MetricFormat:
    """How a metric is shown. `has_unit` means that it is in the labels' unit."""

    title: str
    is_percentage: bool = False
    has_unit: bool = False
    is_higher_better: bool = True
    is_proper_noun: bool = False
    definition: str = ""


_METRIC_FORMATS = {
    "balanced_accuracy": MetricFormat(
        "Balanced accuracy",
        is_percentage=True,
        definition="Balanced accuracy is the mean of the classes' sensitivities.",
    ),
    "accuracy": MetricFormat("Accuracy", is_percentage=True),
    "sensitivity": MetricFormat("Sensitivity", is_percentage=True),
    "specificity": MetricFormat("Specificity", is_percentage=True),
    "precision": MetricFormat("Precision", is_percentage=True),
    "ppv": MetricFormat("PPV", is_percentage=True, is_proper_noun=True),
    "npv": MetricFormat("NPV", is_percentage=True, is_proper_noun=True),
    "f1": MetricFormat("F1", is_percentage=True, is_proper_noun=True),
    "macro_f1": MetricFormat("Macro F1", is_percentage=True, is_proper_noun=True),
    "auc": MetricFormat("AUC", is_proper_noun=True),
    "mcc": MetricFormat("MCC", is_proper_noun=True),
    "ece": MetricFormat("Expected calibration error", is_higher_better=False),
    "kappa": MetricFormat(
        "Quadratic kappa",
        definition="Quadratic kappa is agreement beyond chance, with each error weighted by the "
        "square of its distance in grades.",
    ),
    "mae": MetricFormat("Mean absolute error", has_unit=True, is_higher_better=False),
    "r2": MetricFormat(
        "R²",
        is_proper_noun=True,
        definition="R² is the fraction of the labels' variance that the predictions explain; "
        "predicting their mean scores 0.",
    ),
    "pearson": MetricFormat("Pearson’s r", is_proper_noun=True),
    "c_index": MetricFormat(
        "Harrell’s C",
        is_proper_noun=True,
        definition="Harrell’s C is the fraction of comparable pairs in which the earlier event has "
        "the higher predicted risk.",
    ),
}
METRIC_TITLES = {key: metric_format.title for key, metric_format in _METRIC_FORMATS.items()}


def get_metric_format(key: str) -> MetricFormat:
    return _METRIC_FORMATS.get(key) or MetricFormat(key, is_proper_noun=True)


def has_unclear_positive_class(metrics: Evaluation) -> bool:
    """Whether the scores that depend on the positive class are withheld, since it is a guess."""
    return metrics.is_positive_guessed and metrics.threshold is None


def get_metric_titles(metrics: Evaluation) -> dict[str, str]:
    """Return the titles of the scores to show, by key, with the primary metric first."""
    titles = {}
    for key in metrics.metric_names:
        metric_format = get_metric_format(key)
        unit = metrics.outcome_unit if metric_format.has_unit else ""
        titles[key] = append_unit(metric_format.title, unit)
    return titles


def get_summary_metrics(metrics: Evaluation) -> list[str]:
    """Return the keys of the few scores that a sentence or a narrow table gives."""
    return (
        [metrics.headline, "accuracy", "auc"] if metrics.classes else [*get_metric_titles(metrics)]
    )


def get_outcome_name(column_name: str | None) -> str:
    """Return the label column's name for display, or "" if it is the generic default."""
    if not column_name or column_name.lower() == DEFAULT_LABEL_COLUMN:
        return ""
    return column_name.replace("|", " or ")


def append_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def format_quantity(value: float, unit: str | None = "", sign: str = "") -> str:
    """Format a value in the labels' unit. With `sign="+"`, a positive value has a sign too."""
    text = f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}"
    return f"{text} {unit}" if unit else text


def format_score(value: float | None, key: str = "accuracy") -> str:
    if value is None:
        return "–"
    metric_format = get_metric_format(key)
    if metric_format.has_unit:
        return format_quantity(value)
    text = f"{value:.1%}" if metric_format.is_percentage else f"{value:.3f}"
    # Rounding must not make an imperfect score read as perfect.
    return {"100.0%": ">99.9%", "1.000": ">0.999"}.get(text, text) if value < 1 - 1e-9 else text


def format_interval(bounds: Sequence[float | None], key: str = "accuracy") -> str:
    return "–" if None in bounds else " to ".join(format_score(bound, key) for bound in bounds)


def format_difference(value: float | None, key: str) -> str:
    """Format a signed difference of scores. Percentages differ in points."""
    if value is None:
        return "–"
    metric_format = get_metric_format(key)
    if metric_format.has_unit:
        return format_quantity(value, sign="+")
    return f"{100 * value:+.1f}" if metric_format.is_percentage else f"{value:+.3f}"


def format_metric_name(key: str) -> str:
    """Return a metric's title as it is written within a sentence."""
    metric_format = get_metric_format(key)
    return metric_format.title if metric_format.is_proper_noun else metric_format.title.lower()


def format_p_value(value: float | None) -> str:
    if value is None:
        return "p undefined"
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def format_hazard_ratio(ratio: HazardRatio) -> str:
    low, high = ratio.interval
    if ratio.ratio is None or low is None or high is None:
        return "not estimable"
    # A ratio per unit of a covariate in days can differ from 1 only in its fourth decimal.
    digits = 3 if high > 1.1 * low else min(3 - math.floor(math.log10(high / low - 1 + 1e-12)), 8)
    return f"{ratio.ratio:#.{digits}g} ({low:#.{digits}g} to {high:#.{digits}g})"


def list_survival_tables(metrics: Evaluation) -> list[tuple[list[str], list[list[str]]]]:
    """Return the header and rows of each table of hazard ratios or time-dependent AUC."""
    models = {"Univariable Cox models": metrics.hazard_ratios}
    if metrics.covariates:
        models["Multivariable Cox model"] = metrics.covariates.hazard_ratios
    tables = [
        (
            [title, "Hazard ratio (95% CI)", "Wald test"],
            [
                [ratio.term, format_hazard_ratio(ratio), format_p_value(ratio.p_value)]
                for ratio in ratios
            ],
        )
        for title, ratios in models.items()
        if ratios
    ]
    auc_rows = [
        [
            format_quantity(point.time, metrics.outcome_unit),
            f"{format_score(point.auc, 'auc')} ({format_interval(point.interval, 'auc')})",
            f"{point.n_events:,}",
            f"{point.n_at_risk:,}",
        ]
        for point in metrics.time_dependent_auc
    ]
    if auc_rows:
        tables.append(
            (["Time", "Time-dependent AUC (95% CI)", "Events by then", "At risk"], auc_rows)
        )
    return tables


def format_class_counts(counts: Mapping[str, int]) -> str:
    return format_list(f"{name} {count:,}" for name, count in counts.items())


def format_instance_names(samples: Samples) -> list[str]:
    """Return each row's path, with a tile's coordinates or a slice's number."""
    names = []
    for path, x, y in samples.get_row_keys():
        if y >= 0:
            names.append(f"{path} at {x}, {y}")
        else:
            names.append(f"{path}, slice {x}" if x >= 0 else path)
    return names


def format_backbone_name(extractor: ExtractorMetadata) -> str:
    """Return the backbone's name without a local file's directories, which are private."""
    return re.sub(r"(?<=:)(/|[A-Za-z]:\\)(.*[/\\])?", "", extractor.backbone, count=1)


def is_untrained(extractor: ExtractorMetadata) -> bool:
    has_fixed_filters = extractor.backbone in ("proposed-untrained", "proposed-paper")
    return extractor.weights == "random" or (has_fixed_filters and extractor.weights == "built-in")


def describe_outcome(metrics: Evaluation) -> str:
    """Describe the agreement of numbers or the risk groups of survival, if the run has either."""
    if agreement := metrics.agreement:
        bias, low, high = (
            format_quantity(value, metrics.outcome_unit, "+")
            for value in (agreement.bias, agreement.low, agreement.high)
        )
        return f"The bias (prediction − label) was {bias}, with limits of agreement of {low} and {high}."
    if test := metrics.log_rank:
        return (
            f"Split at the median risk in training, {test.n_high:,} were at high and "
            f"{test.n_low:,} at low risk, with {format_count(test.n_events, 'event')} "
            f"(log-rank test, {format_p_value(test.p_value)})."
        )
    return ""


def describe_covariate_ablation(metrics: Evaluation) -> str:
    ablation = metrics.covariates
    assert ablation
    key = metrics.headline
    low, high = (format_difference(bound, key) for bound in ablation.gain_interval)
    gain = format_difference(ablation.gain, key)
    if get_metric_format(key).is_percentage:
        gain += " points"
    text = (
        f"With the covariates alone ({format_list(ablation.names)}), {format_metric_name(key)} was "
        f"{format_score(ablation.alone[key], key)}. Adding the images changed it by {gain} "
        f"(95% CI {low} to {high}, {format_p_value(ablation.p_value)})."
    )
    if ablation.auc_gain is not None:
        low, high = (format_difference(bound, "auc") for bound in ablation.auc_gain_interval)
        text += (
            f" They changed AUC from {format_score(ablation.alone.auc, 'auc')} by "
            f"{format_difference(ablation.auc_gain, 'auc')} (95% CI {low} to {high}, "
            f"{format_p_value(ablation.auc_p_value)})."
        )
    return text


def describe_operating_point(metrics: Evaluation) -> str:
    """Describe the threshold, how it was chosen, and the scores at it."""
    if metrics.threshold_rule == "fixed":
        origin = "fixed in advance"
    else:
        origin = f"chosen on training data for {metrics.threshold_rule}"
        if metrics.folds > 1:
            origin += "; each test fold had its own, from its training folds"
    scores = ", ".join(
        f"{format_metric_name(key)} {format_score(metrics[key], key)} "
        f"({format_interval(metrics.intervals[key], key)})"
        for key in ("sensitivity", "specificity", "ppv", "npv")
    )
    return (
        f"The threshold for {metrics.positive_class} was a probability of {metrics.threshold:.3g} "
        f"({origin}): {scores}."
    )


def describe_probability(
    predictions: Predictions, row: int, positive_name: str | None, threshold: float | None
) -> str:
    """Return the probability behind a predicted class; under a threshold, the one that it cuts."""
    if threshold is None or positive_name is None:
        return f"probability {format_score(predictions.outputs[row, predictions.y_pred[row]])}"
    probability = predictions.outputs[row, predictions.classes.index(positive_name)]
    return (
        f"probability of {positive_name} {format_score(probability)}, "
        f"threshold {format_score(threshold)}"
    )


def describe_value(model: Model, value: float) -> str:
    """Describe the output of a model without classes."""
    if model.card.target == "survival":
        return f"log relative hazard {value:+.2f}"
    return format_quantity(value, model.card.training_schema.unit)


def describe_prediction(model: Model, predictions: Predictions, row: int) -> list[str]:
    """Return the caption lines of a heat map."""
    card = model.card
    if model.classes:
        names = abbreviate_class_names(model.classes)
        probability = describe_probability(predictions, row, card.positive, card.threshold)
        if card.positive:
            probability = probability.replace(
                f"of {card.positive} ", f"of {names[model.classes.index(card.positive)]} "
            )
        lines = [f"Prediction: {names[predictions.y_pred[row]]} ({probability})"]
    else:
        lines = [f"Prediction: {describe_value(model, predictions.prediction[row])}"]
    if predictions.unfamiliar[row]:
        lines.append("OUT-OF-DISTRIBUTION: unlike the training data, so this is not reliable.")
    if card.synthetic:
        lines.append("The model was fitted on SYNTHETIC images.")
    return lines


def get_plain_notes(metrics: Evaluation) -> list[str]:
    """Return the notes that are not also warnings."""
    warning_texts = {warning.text for warning in metrics.warnings}
    return [note for note in metrics.notes if note not in warning_texts]
