"""The commands that make and move stores, and export models."""

from typing import Any

import click

import featboost
from featboost.cli import options
from featboost.cli.options import PATH


@click.command()
@click.argument("data", metavar="[DATA]", required=False)
@options.make_output_flag("STORE.h5", "[default: features/DATA-BACKBONE.h5]")
@options.EXTRACTOR
@options.COLUMNS
@options.THREADS
@click.option("--scheduler", metavar="ADDRESS", help="Spread the work over a Dask cluster.")
@click.option("--shard", metavar="I/N", default="1/1", help="Extract one part of N.")
def extract(**flags: Any) -> None:
    """Embed images into a feature store.

    DATA is a directory or a manifest; without it, a synthetic sample is used. A second run embeds
    only what changed, and a killed run resumes.
    """
    from featboost.cli.extraction_summary import show_extraction
    from featboost.cli.terminal import open_progress_bar, print_schema

    with open_progress_bar() as progress:
        store = featboost.extract(progress=progress, on_extracted=show_extraction, **flags)
    print_schema(store.samples.schema)


@click.command()
@click.argument("stores", metavar="SHARD.h5...", nargs=-1, required=True, type=PATH)
@options.make_output_flag("STORE.h5", "The merged store.", required=True)
@options.NO_GROUPING
@options.THREADS
def merge(**flags: Any) -> None:
    """Join the shards of `extract --shard` into one store."""
    from featboost.cli.terminal import open_progress_bar, print_message

    with open_progress_bar() as progress:
        store = featboost.merge(progress=progress, **flags)
    print_message(
        f"{store.path}: {len(store):,} images from {len(flags['stores']):,} stores", "bold"
    )


@click.command("import")
@click.argument("folder", type=PATH)
@options.make_output_flag("STORE.h5", "[default: features/FOLDER-imported.h5]")
@options.MANIFEST
@options.COLUMNS
@click.option("--skip-bad", is_flag=True, default=None, help="Continue without unreadable files.")
def import_features(**flags: Any) -> None:
    """Make a store from per-slide feature files: .h5, .pt, .npy or .npz."""
    from featboost.cli.terminal import print_message, print_notes, print_schema

    store = featboost.import_features(**flags)
    print_message(f"{store.path}: {len(store):,} tiles of {len(set(store.paths)):,} slides", "bold")
    print_schema(store.samples.schema)
    print_notes(store.samples.notes)


@click.command()
@click.argument("source", metavar="MODEL.featboost | STORE.h5", type=PATH)
@options.make_output_flag(
    "FILE.onnx|FILE.parquet|DIR", "For a store, a Parquet table or a directory.", required=True
)
@click.option(
    "--layout",
    type=options.make_choice("clam", "trident", "stamp"),
    default="clam",
    show_default=True,
)
@click.option(
    "--label-column", metavar="NAME", help="The label to export, of a model with several."
)
def export(**flags: Any) -> None:
    """Write a model as ONNX, or a store as Parquet or as per-slide feature files."""
    from featboost.cli.terminal import print_message

    print_message(f"Wrote {featboost.export(**flags)}", "bold")
