"""Prints the results of runs."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from featboost.api.heatmap_writer import HEAT_MAP_DIRECTORY_NAME
from featboost.cli.extraction_summary import SYNTHETIC_NOTICE
from featboost.cli.scores import show_scores
from featboost.cli.terminal import (
    open_progress_bar,
    print_message,
    print_notes,
    print_schema,
    print_table,
)
from featboost.engines.archive import MODEL_FILE
from featboost.evaluation.results import Evaluation
from featboost.flags import format_as_flags
from featboost.report.advice import suggest_next_steps
from featboost.report.formatting import get_plain_notes
from featboost.report.label_report import LABEL_TABLE_FILE, P_VALUE_NOTE, build_label_table

if TYPE_CHECKING:
    from featboost.api.results import Run


def run_and_show(command: Callable[..., Run], output: Path | None, **arguments: object) -> None:
    # Printed at the start, while Ctrl-C still preserves the earlier run.
    if output and (output / MODEL_FILE).is_file():
        print_notes([f"{output} holds an earlier run, which this one replaces when it is done."])
    with open_progress_bar() as progress:
        run = command(output=output, progress=progress, **arguments)
    metrics, directory = run.metrics, run.folder
    if metrics.training:
        if metrics.training.resumed_after:
            print_message(f"Resumed after epoch {metrics.training.resumed_after}.")
        print_table(None, metrics.training.summary, text_columns=2)
    if metrics.training and not metrics.n_test:
        print_notes([*metrics.notes, "The images have no labels, so there is no classifier."])
        weights_path = directory.absolute() / "backbone.featboost"
        print_message(f"Use it with: featboost run DATA --weights {weights_path}", "bold")
        return
    _show_run(metrics)
    if (directory / HEAT_MAP_DIRECTORY_NAME).is_dir() and metrics.bags:
        print_message(f"Tiles:  {directory / HEAT_MAP_DIRECTORY_NAME}", "bold")
    print_message(f"Report: {directory / 'report.html'}\nModel:  {directory / MODEL_FILE}", "bold")


def show_epoch(epoch: int, scores: dict[str, float]) -> None:
    values = ", ".join(f"{key} {value:.4f}" for key, value in scores.items())
    print_message(f"Epoch {epoch}: {values}")


def _show_run(metrics: Evaluation) -> None:
    if metrics.synthetic:
        print_message(SYNTHETIC_NOTICE, "yellow")
    if metrics.schema:
        print_schema(metrics.schema)
    split_summary = f"{metrics.folds} folds" if metrics.folds > 1 else f"{metrics.n_test:,} to test"
    print_message(
        f"{metrics.head} on {metrics.n_images:,} {metrics.unit} in {metrics.n_groups:,} groups; "
        f"{metrics.split} split, {split_summary}",
        "bold",
    )
    print_message(metrics.kept_apart)
    for warning in metrics.warnings:
        print_message(f"warning: {warning.text}", "yellow")
    if metrics.labels:
        header, *rows = build_label_table(metrics)
        print_table(header, rows)
        print_message(f"{P_VALUE_NOTE} {LABEL_TABLE_FILE} has every score.")
        print_notes(get_plain_notes(metrics))
        return
    if metrics.n_test:
        show_scores(metrics)
    print_notes(get_plain_notes(metrics))
    for step in suggest_next_steps(metrics) if metrics.n_test else ():
        print_message(f"next: {format_as_flags(step).replace('`', '')}")
