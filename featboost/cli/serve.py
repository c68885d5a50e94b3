"""The command that serves a model."""

import os
from pathlib import Path
from typing import Any

import click

from featboost.cli import options
from featboost.cli.options import PATH
from featboost.config import ServeOptions

_DEFAULTS = ServeOptions()


@click.command(context_settings={"show_default": True})
@click.argument("model", metavar="MODEL.featboost", type=PATH)
@click.option(
    "--host",
    default=_DEFAULTS.host,
    metavar="ADDRESS",
    help="Any address but loopback needs a token.",
)
@click.option(
    "--port",
    default=_DEFAULTS.port,
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="0 takes any free port.",
)
@click.option(
    "--allow-host",
    "allow_hosts",
    multiple=True,
    metavar="NAME",
    help="Also answer to this name, as behind a proxy.",
)
@click.option(
    "--max-upload",
    default=_DEFAULTS.max_upload,
    type=click.FloatRange(0.01, 1000),
    metavar="MB",
    help="The maximum request size.",
)
@click.option("--label-column", metavar="A,B", help="Serve only these of a model's several labels.")
@options.THREADS
def serve(model: Path, label_column: str | None, threads: int | None, **flags: Any) -> None:
    """Serve a model as an upload page and a JSON API.

    The token, where one is needed, is generated, or taken from FEATBOOST_TOKEN.
    """
    from featboost import serve as server
    from featboost.cli.terminal import print_message, print_notes
    from featboost.model import load_model
    from featboost.model.multi_label import select_labels

    def print_address(link: str) -> None:
        print_message(f"Serving {model} at {link}", "bold")
        if "#token=" in link:
            print_notes(
                ["The link holds the token. Traffic is not encrypted: use a proxy for HTTPS."]
            )
        print_message("For research use only. Press Ctrl-C to stop.")

    token = os.environ.get("FEATBOOST_TOKEN") or None
    selected_model = select_labels(load_model(model, threads), label_column)
    server.serve(selected_model, ServeOptions(**flags), token, print_address)
