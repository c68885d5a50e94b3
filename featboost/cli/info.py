"""The commands that describe choices and files."""

from pathlib import Path

import click

from featboost.cli.options import PATH


@click.command("list")
def list_choices() -> None:
    """List the backbones and heads."""
    from featboost.backbones import FAMILIES, backbones
    from featboost.cli.terminal import print_table
    from featboost.heads import heads

    named = {name: spec.summary for name, spec in backbones.items()}
    print_table(["Backbone", ""], (named | FAMILIES).items(), text_columns=2)
    rows = []
    for name, spec in heads.items():
        extra = f" (extra: {spec.extra})" if spec.extra else ""
        rows.append([name, spec.summary.rstrip(".") + extra, ", ".join(spec.targets)])
    rows.append(["attention", "Gated attention over a bag's tiles (extra: attention)", "any"])
    rows.append(["all", "Compare every installed head on the same folds", "any"])
    rows.append(["auto", "Pick a head inside each training fold", "any"])
    print_table(["Head", "", "Targets"], rows, text_columns=3)


@click.command()
@click.argument("file", type=PATH)
def info(file: Path) -> None:
    """Describe a store, a model or a recipe."""
    from featboost.api.info import info as describe_file
    from featboost.cli.terminal import print_table

    print_table(None, describe_file(file).items(), text_columns=2)
