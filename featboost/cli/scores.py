"""Prints a run's scores."""

from collections.abc import Mapping

from featboost.cli.terminal import print_message, print_table
from featboost.evaluation.results import Evaluation, Scores
from featboost.report.formatting import (
    METRIC_TITLES,
    describe_covariate_ablation,
    describe_operating_point,
    describe_outcome,
    format_class_counts,
    format_interval,
    format_metric_name,
    format_score,
    get_metric_titles,
    has_unclear_positive_class,
    list_survival_tables,
)

_SHORT_TITLES = {
    "balanced_accuracy": "Bal. acc.",
    "accuracy": "Acc.",
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "kappa": "Kappa",
}
_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc")


def show_scores(metrics: Evaluation) -> None:
    _show_primary_scores(metrics)
    if metrics.threshold is not None:
        print_message(f"{describe_operating_point(metrics)}\n")
    if metrics.classes:
        _show_classes(metrics)
    if outcome := describe_outcome(metrics):
        print_message(f"{outcome}\n")
    for header, rows in list_survival_tables(metrics):
        print_table(header, rows)
    for column, levels in metrics.subgroups.items():
        _show_score_table(metrics, column, levels)
    if metrics.sites:
        _show_score_table(metrics, "Site", metrics.sites)
    if ablation := metrics.covariates:
        inputs = {"Covariates alone": ablation.alone}
        if ablation.images_alone:
            inputs["Images alone"] = ablation.images_alone
        _show_score_table(metrics, "Inputs", inputs | {"Both": metrics})
        print_message(f"{describe_covariate_ablation(metrics)}\n")
    if metrics.heads and not metrics.training:
        _show_heads(metrics)
    if metrics.ece is not None:
        print_message(f"Calibration error: {metrics.ece:.3f}.")
    _show_comparisons(metrics)


def _show_primary_scores(metrics: Evaluation) -> None:
    if has_unclear_positive_class(metrics):
        print_message("These scores do not depend on the positive class.")
    elif metrics.positive_class:
        print_message(f"Positive class: {metrics.positive_class}")
    elif metrics.classes:
        print_message("Sensitivity, specificity, F1 and AUC are means over the classes.")
    print_message("")
    rows = [
        [title, format_score(metrics[key], key), format_interval(metrics.intervals[key], key)]
        for key, title in get_metric_titles(metrics).items()
    ]
    header = ["", "Score", "95% CI"]
    if metrics.repeats:
        header = ["", f"Mean of {len(metrics.repeats)}", "95% CI", "SD", "Range"]
        for row, key in zip(rows, get_metric_titles(metrics), strict=True):
            row += (
                format_score(metrics.repeat_std.get(key), key),
                format_interval(metrics.get_repeat_range(key), key),
            )
    print_table(header, rows)


def _show_classes(metrics: Evaluation) -> None:
    score_rows = []
    for name, scores in metrics.per_class.items():
        cells = (format_score(scores[key], key) for key in _CLASS_METRICS)
        score_rows.append([name, f"{scores.n:,}", *cells])
        intervals = (scores.intervals.get(key, (None, None)) for key in _CLASS_METRICS)
        bounds = map(format_interval, intervals, _CLASS_METRICS, strict=True)
        score_rows.append(
            ["  95% CI", "", *(cell.replace("% to ", "–").replace(" to ", "–") for cell in bounds)]
        )
    print_table(["Class", "Tested", *(METRIC_TITLES[key] for key in _CLASS_METRICS)], score_rows)
    matrix_rows = [
        [name, *(f"{count:,}" for count in counts)]
        for name, counts in zip(metrics.classes, metrics.confusion_matrix, strict=True)
    ]
    print_table(["True \\ predicted", *metrics.classes], matrix_rows)


def _show_score_table(metrics: Evaluation, heading: str, levels: Mapping[str, Scores]) -> None:
    titles = get_metric_titles(metrics)
    keys = [metrics.headline, "auc"] if metrics.classes else list(titles)
    rows = [
        [level, f"{scores.n_test:,}", *(_format_with_interval(scores, key) for key in keys)]
        for level, scores in levels.items()
    ]
    print_table([heading, "Tested", *(titles[key] for key in keys)], rows)


def _show_heads(metrics: Evaluation) -> None:
    if len(metrics.heads) > 1:
        titles = get_metric_titles(metrics)
        short_titles = (_SHORT_TITLES.get(key, title) for key, title in titles.items())
        rows = [
            [
                head.name,
                *(format_score(head[key], key).rstrip("%") for key in titles),
                f"{head.fit_seconds:.2f}",
                f"{head.predict_seconds:.3f}",
            ]
            for head in metrics.heads
        ]
        print_table(["Head", *short_titles, "Fit s", "Pred. s"], rows)
        print_message("The model uses the first head. To select one without bias, use --head auto.")
    head = metrics.heads[0]
    print_message(
        f"The head took {head.fit_seconds:.2f} s to fit and {head.predict_seconds:.3f} s to "
        f"predict (threads: {head.threads})."
    )
    if head.chosen:
        print_message(f"Selected within each training fold: {', '.join(head.chosen)}.")


def _show_comparisons(metrics: Evaluation) -> None:
    keys = [metrics.headline, "accuracy"] if metrics.classes else metrics.metric_names

    def show_comparison(subject: str, scores: Scores) -> None:
        parts = (f"{format_metric_name(key)} {_format_with_interval(scores, key)}" for key in keys)
        print_message(
            f"{subject}: {', '.join(parts) if scores.n_test else 'none is left to score'}."
        )

    if metrics.left_out:
        print_message(f"Out-of-distribution: {format_score(metrics.unfamiliar)}.")
        if metrics.left_out.with_them:
            show_comparison("With those in the training set, it scores", metrics.left_out.with_them)
    if patients := metrics.patients:
        mixed = f", {patients.n_mixed:,} with mixed labels" if patients.n_mixed else ""
        show_comparison(f"By patient or other group ({patients.n:,}{mixed})", patients)
        counts = format_class_counts(patients.n_per_class)
        print_message(f"  {patients.rule} That gives {counts}." if counts else f"  {patients.rule}")
    if published := metrics.as_published:
        show_comparison(
            f"As published, where {published.n_overlapping:,} of {published.n_test:,} test samples "
            "overlap the training set, the predefined split scores",
            published,
        )
    if metrics.site_baseline:
        show_comparison("The site alone scores", metrics.site_baseline)
    if metrics.instance_count_baseline:
        show_comparison("The instance count alone scores", metrics.instance_count_baseline)
    if leakage_free := metrics.without_relatives:
        show_comparison(
            f"Without the {leakage_free.n_left_out:,} test images that have a near-duplicate or "
            "their group in the training set",
            leakage_free,
        )
        if leakage_free.n_test:
            remaining = format_class_counts(leakage_free.n_per_class) or leakage_free.n_test
            print_message(f"  That leaves {remaining}.")
    if metrics.random_split:
        show_comparison("A random split, which ignores groups, scores", metrics.random_split)


def _format_with_interval(scores: Scores, key: str) -> str:
    text = format_score(scores[key], key)
    if scores.intervals and scores[key] is not None:
        text += f" ({format_interval(scores.intervals[key], key)})"
    return text
