"""Errors that users can fix. Each names the file or parameter, the cause and the fix."""

import difflib
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Option:
    """An option that a message names, with a value if the message suggests one.

    It formats as a keyword argument. `featboost.flags.format_as_flags` converts that to a flag.
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        return f"`{self.name}`" if self.value is None else f"`{self.name}={self.value!r}`"


class FeatboostError(ValueError):
    """Bad input or a bad setting. The command line prints it without a traceback.

    Examples
    --------
    >>> featboost.load_run("nowhere")
    Traceback (most recent call last):
    featboost.errors.FeatboostError: nowhere is not a run directory: it has no metrics.json...
    """

    @property
    def cause(self) -> str:
        """The first line of the message, without the fix that follows it."""
        return str(self).partition("\n")[0]


class FeatboostWarning(UserWarning):
    """A stated fallback that does not change the result. The command line prints its message."""


class MissingTensorFlowError(FeatboostError):
    """TensorFlow is not installed. The command exits with status 3, on which `make` installs it."""


class BadImageError(FeatboostError):
    """One file cannot be read as an image. The message is one sentence that starts with its name."""


def format_list(items: Iterable[object], max_count: int = 10) -> str:
    """Join items for a message, and count those that do not fit."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that names the closest of `known_names`, or lists all of them."""
    names_by_key = {name.casefold(): name for name in known_names}
    close_matches = difflib.get_close_matches(unknown_name.casefold(), names_by_key, n=1)
    if close_matches:
        return f"Did you mean '{names_by_key[close_matches[0]]}'?"
    return f"Choose from: {format_list(names_by_key.values(), max_count=30)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names its install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeatboostError(
            f"This needs the extra '{extra}': {error.name} is not installed.\n"
            f"In featboost's directory, run `make install EXTRAS={extra}`, or in its environment: "
            f"pip install '.[{extra}]'"
        ) from error


def import_with_openmp(module: str) -> ModuleType:
    """Import a library whose macOS wheel needs an OpenMP library that it does not bundle."""
    try:
        return importlib.import_module(module)
    except (OSError, ValueError) as error:  # Raised by LightGBM and XGBoost, respectively.
        # XGBoost's message names libomp for any failure, so the loader's message is matched.
        if not re.search(r"Library not loaded: \S*libomp", str(error)):
            raise
        raise FeatboostError(
            f"{module} needs the OpenMP library, which macOS lacks. Run: brew install libomp"
        ) from error
