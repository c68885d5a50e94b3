"""Argument parsing and terminal output. Commands import their work when they run."""

import atexit
import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from featboost import __version__
from featboost.cli import audit, benchmark, info, predict, runs, serve, stores, train
from featboost.errors import FeatboostError, FeatboostWarning, MissingTensorFlowError

# The Makefile installs TensorFlow on this status, and repeats the command.
_MISSING_TENSORFLOW_STATUS = 3
_HINTS_BY_ERRNO = {
    errno.ENOSPC: "Free some space, or write elsewhere with -o. Finished work is kept.",
    errno.EDQUOT: "Free some space, or write elsewhere with -o. Finished work is kept.",
    errno.EFBIG: "Write to a disk that takes larger files, with -o. Finished work is kept.",
}


@contextmanager
def _print_warnings() -> Iterator[None]:
    """Print each FeatboostWarning as a message, without its source location."""
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if isinstance(message, FeatboostWarning):
            from featboost.cli.terminal import print_message

            print_message(f"warning: {message}", "yellow", stderr=True)
        else:
            show_default(message, *args, **kwargs)

    warnings.showwarning = show_warning
    try:
        yield
    finally:
        warnings.showwarning = show_default


class CommandGroup(click.Group):
    """Lists commands in workflow order, and prints input errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Collecting every module's objects at exit takes a sixth of a one-image `predict`.
        atexit.register(gc.freeze)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                # The console's encoding may lack a character of a file name.
                stream.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        exit_status = 1
        try:
            with _print_warnings():
                return super().invoke(ctx)
        except FeatboostError as error:
            message = str(error)
            if isinstance(error, MissingTensorFlowError):
                exit_status = _MISSING_TENSORFLOW_STATUS
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            hint = _HINTS_BY_ERRNO.get(
                error.errno or 0, "Check the path and your permission to use it."
            )
            message = f"{prefix}{error.strerror or error}.\n{hint}"
        except MemoryError:
            message = "Memory ran out. Close other programs, or use fewer images or --threads."
        from featboost.cli.terminal import print_message

        print_message(f"error: {message}", "red", stderr=True)
        sys.exit(exit_status)


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="featboost")
def main() -> None:
    """Fast, honest classifiers for medical images. For research, not diagnosis."""


for _command in (
    runs.run,
    stores.extract,
    runs.classify,
    predict.predict,
    runs.evaluate,
    runs.compare,
    audit.audit,
    serve.serve,
    train.train,
    benchmark.benchmark,
    stores.merge,
    stores.import_features,
    stores.export,
    info.list_choices,
    info.info,
):
    main.add_command(_command)
