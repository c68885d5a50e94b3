"""The command that checks images before any model is fitted."""

from itertools import islice
from typing import Any

import click

import featboost
from featboost.cli import options
from featboost.flags import format_as_flags

_STYLES = {"problem": "red", "note": "yellow", "ok": "green", "skipped": "dim"}
_MAX_PRINTED_FILES = 5


@click.command()
@click.argument("data", metavar="DATA")
@options.make_output_flag("DIR", "The directory for the results.  [default: a new one in runs/]")
@options.NO_PICTURES
@options.COLUMNS
@options.PIXELS
@options.THREADS
def audit(**flags: Any) -> None:
    """Find near-duplicates, leaks, conflicts, shortcuts and bad files.

    DATA is a directory of images, or a manifest. No backbone is needed.
    """
    from featboost.cli.terminal import open_progress_bar, print_message, print_notes

    with open_progress_bar() as progress:
        result = featboost.audit(progress=progress, **flags)
    print_message(
        f"{flags['data']}: {result.n_images:,} images in {result.n_groups:,} groups", "bold"
    )
    for check in result.findings.values():
        summary = check.summary.replace("\n", "\n" + " " * 8)
        print_message(f"{check.status:8}{check.title}: {summary}", _STYLES[check.status])
        reasons = result.unreadable.values() if check.key == "unreadable" else ()
        for line in filter(
            None,
            [*islice(reasons, _MAX_PRINTED_FILES), format_as_flags(check.advice).replace("`", "")],
        ):
            print_message(f"{'':8}{line}")
    print_notes(result.notes)
    print_message(
        f"Page:   {result.folder / 'audit.html'}\nGroups: {result.folder / 'groups.csv'}", "bold"
    )
