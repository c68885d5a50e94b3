"""Terminal output. Users' text is printed as it is, never as markup."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from featboost.flags import format_as_flags
from featboost.system import Progress

if TYPE_CHECKING:
    from featboost.samples.schema import StudySchema

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    # A log or a pipe has no width to fit.
    console.width = console.width if console.is_terminal else 1000
    return console


def _sanitize_text(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))


def print_message(text: object = "", style: str = "", stderr: bool = False) -> None:
    _make_console(stderr).print(format_as_flags(_sanitize_text(text)), style=style, soft_wrap=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_message(f"note: {note}", "yellow")


def print_schema(schema: StudySchema) -> None:
    """Print what was inferred about a study, so that the user can check it."""
    from featboost.samples.schema import describe_schema

    if rows := describe_schema(schema):
        print_table(None, rows, text_columns=2)


def print_table(
    header: Iterable[str] | None, rows: Iterable[Iterable[object]], text_columns: int = 1
) -> None:
    """The first `text_columns` are left-aligned, and the other columns right-aligned."""
    cells = [[Text(format_as_flags(_sanitize_text(cell))) for cell in row] for row in rows]
    grid = Table(
        box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False, pad_edge=False
    )
    grid.collapse_padding = True
    for index, name in enumerate(header or [""] * len(cells[0])):
        justify: Any = "left" if index < text_columns else "right"
        grid.add_column(Text(_sanitize_text(name)), justify=justify, overflow="fold")
    for row in cells:
        grid.add_row(*row)
    console = _make_console()
    with console.capture() as capture:
        console.print(grid)
    # Rich pads every line to the widest.
    print(*(line.rstrip() for line in capture.get().splitlines()), "", sep="\n")


@contextmanager
def open_progress_bar() -> Iterator[Progress]:
    """Yield a callback that draws a bar on a terminal, and elsewhere logs every ten seconds."""
    console = _make_console(stderr=True)
    if not console.is_terminal:
        yield _make_progress_logger()
        return
    from rich import progress as bars

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=5) as display:

        def show(stage: str, done: int, total: int) -> None:
            if not display.tasks or display.tasks[0].description != _sanitize_text(stage):
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(_sanitize_text(stage), total=total)
            display.update(display.task_ids[0], completed=done, total=total)

        yield show


def _make_progress_logger() -> Progress:
    last_print_time = time.monotonic()

    def show(stage: str, done: int, total: int) -> None:
        nonlocal last_print_time
        if time.monotonic() - last_print_time > 10 or (stage.startswith("Waiting") and not done):
            last_print_time = time.monotonic()
            print_message(f"{stage}: {done:,} of {total:,}", stderr=True)

    return show
