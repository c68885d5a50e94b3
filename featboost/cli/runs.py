"""The commands that write a run directory, and the one that compares runs."""

from pathlib import Path
from typing import Any

import click

import featboost
from featboost.cli import options
from featboost.cli.options import PATH, LabelMapCommand


@click.command(cls=LabelMapCommand)
@click.argument("source", metavar="[DATA | RECIPE.toml]", required=False)
@options.RUN_OUTPUT
@options.RECIPE_DATA
@click.option("--store", type=PATH, metavar="STORE.h5", help="Where the features are kept.")
@options.EXTRACTOR
@options.EVALUATION
@options.COLUMNS
@options.THREADS
def run(**flags: Any) -> None:
    """From images to scores, a model and a report.

    DATA is a directory of class directories, or a manifest; without it, a synthetic sample is used.
    Flags override a recipe.
    """
    from featboost.cli.extraction_summary import show_extraction
    from featboost.cli.results import run_and_show, show_epoch

    run_and_show(featboost.run, on_extracted=show_extraction, on_epoch=show_epoch, **flags)


@click.command(cls=LabelMapCommand)
@click.argument("stores", metavar="STORE.h5...", nargs=-1, required=True)
@options.RUN_OUTPUT
@options.EVALUATION
@options.COLUMNS
@options.THREADS
def classify(**flags: Any) -> None:
    """Train and score heads on a store; write a model and a report.

    Several stores of the same images are concatenated.
    """
    from featboost.cli.results import run_and_show

    run_and_show(featboost.classify, **flags)


@click.command(cls=LabelMapCommand)
@click.argument("model", metavar="MODEL.featboost", type=PATH)
@click.argument("data", metavar="DATA", nargs=-1, required=True)
@options.RUN_OUTPUT
@options.LABELS
@options.EVENT
@options.SUBGROUPS
@options.SITE
@options.NO_PICTURES
@options.NO_GROUPING
@options.SKIP_BAD
@options.SEED
@options.COLUMNS
@options.IMAGE_SCALE
@options.make_flag(
    "--allow-unchecked-overlap",
    "Score the cohort even if its patients cannot be compared with the model's. The report says so.",
    flag_value=True,
)
@options.DEVICE
@options.THREADS
def evaluate(data: tuple[str, ...], **flags: Any) -> None:
    """Score a finished model on another cohort, with nothing refitted.

    DATA is a directory, a manifest, or a store for each of the model's extractors. Images that the
    model was trained on, with their near-duplicates and patients, are counted and excluded.
    """
    from featboost.cli.results import run_and_show

    run_and_show(featboost.evaluate, data=data[0] if len(data) == 1 else data, **flags)


@click.command()
@click.argument("runs", metavar="RUN RUN...", nargs=-1, required=True, type=PATH)
@options.make_output_flag(
    "DIR", "The directory for the tables and the plot.  [default: a new one in runs/]"
)
def compare(runs: tuple[Path, ...], output: Path | None) -> None:
    """Test each run against the first, in pairs, on the samples that they share."""
    from featboost.cli.terminal import print_message, print_notes, print_table
    from featboost.report.comparison import (
        COMPARISON_METHOD,
        build_comparison_table,
        describe_verdicts,
    )

    comparison = featboost.compare(*runs, output=output)
    header, *rows = build_comparison_table(comparison.differences)
    print_table(header, rows, text_columns=2)
    for verdict in describe_verdicts(comparison.differences):
        print_message(verdict, "bold")
    print_message(COMPARISON_METHOD)
    print_notes(comparison.notes)
    print_message(f"Page, tables and plot: {comparison.folder}", "bold")
