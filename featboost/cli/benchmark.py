"""The command that times backbones against heads."""

from typing import Any

import click

import featboost
from featboost.cli import options
from featboost.cli.options import LabelMapCommand


@click.command(cls=LabelMapCommand)
@click.argument("data", metavar="[DATA]", required=False)
@options.make_output_flag("DIR", "[default: a directory in runs/, the same for the same command]")
@click.option(
    "--backbones", metavar="A,B", callback=options.parse_names, help="[default: the paper's]"
)
@click.option("--heads", metavar="A,B", help="[default: the paper's]")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Warm runs.")
@click.option(
    "--limit",
    type=click.IntRange(4),
    metavar="N",
    help="Sample N images, slides or patients.",
)
@options.WEIGHTS
@options.ENGINE
@options.PIXELS
@options.NO_GROUPING
@options.SKIP_BAD
@options.SPLIT
@options.LABELS
@options.TARGET
@options.SLIDES
@options.COLUMNS
@options.THREADS
def benchmark(**flags: Any) -> None:
    """Time and score backbones against heads.

    Without --backbones or --weights imagenet, the large networks get random weights and nothing
    is downloaded. The same command again resumes, and retries what failed.
    """
    from featboost.benchmarking.tables import build_tables
    from featboost.cli.terminal import open_progress_bar, print_message, print_notes, print_table
    from featboost.errors import FeatboostError

    with open_progress_bar() as progress:
        result = featboost.benchmark(progress=progress, **flags)
    for title, (header, *rows) in build_tables(result.rows, result.metric_name).items():
        print_message(title, "bold")
        print_table(header, rows)
    print_message(result.method)
    print_notes(result.notes)
    if all("error" in row for row in result.rows):
        raise FeatboostError("Every measurement failed. The notes above give the causes.")
    print_message(f"Tables and charts: {result.output_directory}", "bold")
