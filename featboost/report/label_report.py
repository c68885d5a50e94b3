"""The table and the report of a run with several labels."""

from pathlib import Path

from featboost.evaluation.results import Evaluation, Scores
from featboost.report.formatting import (
    format_interval,
    format_p_value,
    format_score,
    get_metric_format,
)
from featboost.report.methods.citations import find_references
from featboost.report.methods.features import describe_features
from featboost.report.templates import write_page
from featboost.report.text_tables import TextTable
from featboost.samples import write_csv
from featboost.targets import TARGETS

LABEL_TABLE_FILE = "label-scores.csv"
P_VALUE_NOTE = (
    "p tests each label's predictions against chance. Corrected p controls the false discovery "
    "rate over the labels (Benjamini-Hochberg)."
)


def build_label_table(metrics: Evaluation) -> TextTable:
    """Return a header, a row for each label, and rows of means."""
    keys = [metrics.headline, "auc" if TARGETS[metrics.target].has_classes else "pearson"]

    def format_scores(scores: Scores) -> list[str]:
        cells = [format_score(scores[key], key) for key in keys]
        for index, key in enumerate(keys):
            if scores[key] is not None and key in scores.intervals:
                cells[index] += f" ({format_interval(scores.intervals[key], key)})"
        return cells

    titles = [get_metric_format(key).title for key in keys]
    table = [["Label", "Tested", "Positive", *titles, "p", "Corrected p"]]
    for name, scores in metrics.labels.items():
        positive_count = _count_positives(scores)
        table.append(
            [
                name,
                f"{scores.n_test:,}",
                "" if positive_count is None else f"{positive_count:,}",
                *format_scores(scores),
                _format_p_cell(scores.p_value),
                _format_p_cell(scores.corrected_p_value),
            ]
        )
    means = {
        "Mean": metrics,
        **{f"Mean, site {name}": scores for name, scores in metrics.sites.items()},
        **{f"Mean, seed {scores.seed}": scores for scores in metrics.repeats},
        "Mean, the site alone": metrics.site_baseline,
        "Mean, the instance count alone": metrics.instance_count_baseline,
        "Mean, as published": metrics.as_published,
    }
    table += [[name, "", "", *format_scores(mean), "", ""] for name, mean in means.items() if mean]
    if not any(row[2] for row in table[1:]):
        return [[*row[:2], *row[3:]] for row in table]
    return table


def write_label_table(metrics: Evaluation, path: Path) -> None:
    """Write each label's scores, their 95% intervals and its p-values as numbers."""
    keys = TARGETS[metrics.target].metric_names
    score_headers = [f"{key}{suffix}" for key in keys for suffix in ("", "_low", "_high")]
    header = ["label", "n_test", "positive_class", "n_positive", *score_headers]
    rows = []
    for name, scores in metrics.labels.items():
        row = [name, scores.n_test, scores.positive_class, _count_positives(scores)]
        for key in keys:
            row += [scores[key], *scores.intervals.get(key, (None, None))]
        row += [scores.p_value, scores.corrected_p_value]
        rows.append(["" if cell is None else cell for cell in row])
    write_csv(path, [*header, "p_value", "corrected_p_value"], rows)


def write_label_report(metrics: Evaluation, title: str, is_joint_fit: bool, path: Path) -> None:
    paragraphs = {
        "Features": " ".join(describe_features(metrics)),
        "Model": _describe_model(metrics, is_joint_fit),
        "Statistics": _describe_statistics(metrics),
    }
    warning_texts = {warning.text for warning in metrics.warnings}
    write_page(
        path,
        "report/labels.html",
        title=title,
        metrics=metrics,
        table=build_label_table(metrics),
        p_value_note=P_VALUE_NOTE,
        notes=[note for note in metrics.notes if note not in warning_texts],
        paragraphs=paragraphs,
        references=find_references(" ".join(paragraphs.values())),
    )


def _format_p_cell(value: float | None) -> str:
    return format_p_value(value).removeprefix("p ").removeprefix("= ")


def _count_positives(scores: Evaluation) -> int | None:
    positive = scores.per_class.get(scores.positive_class or "")
    return positive.n if positive else None


def _describe_model(metrics: Evaluation, is_joint_fit: bool) -> str:
    label_count = len(metrics.labels)
    if metrics.split == "external":
        return f"A model of {label_count} labels was applied without refitting."
    text = (
        f"Each of {label_count} labels had its own {metrics.head} head, which was fitted and scored "
        "on the samples that had that label. All labels used the same split."
    )
    if is_joint_fit:
        text += (
            " The head was a ridge regression of class-weighted targets, with a penalty chosen by "
            "grouped cross-validation, and LightGBM trees (Ke et al. 2017) that were boosted from "
            "its out-of-fold scores."
        )
    return text


def _describe_statistics(metrics: Evaluation) -> str:
    doubling = ", and was doubled for the overlap of the folds' training sets" * (metrics.folds > 1)
    return (
        "95% confidence intervals resampled whole groups; that of a mean is the mean of the labels' "
        "bounds. Each label was tested against chance, one-sided, by the covariance of the label "
        "with the rank of the prediction. Its variance allowed for correlation within "
        f"groups{doubling}. P-values were corrected by the Benjamini-Hochberg procedure."
    )
