"""The recipe key that each flag sets. A function's keyword is its flag's name, with underscores."""

import ast
import re
import shlex
from collections.abc import Iterable

RECIPE_KEYS = {
    "threads": "threads",
    "seed": "seed",
    **{name: f"data.{name}" for name in ("path_column", "label_column", "group_column", "root")},
    **{name: f"data.{name}" for name in ("keep_columns", "sheet")},
    **{name: f"data.{name}" for name in ("group_pattern", "slide_mpp", "skip_bad", "drop_missing")},
    "no_grouping": "data.grouping",
    **{name: f"pixels.{name}" for name in ("window", "stain", "mpp", "tile_size")},
    **{
        name: f"pixels.{name}"
        for name in ("bit_depth", "modality", "mask_column", "keep_artifacts")
    },
    **{name: f"data.{name}" for name in ("roi_directory", "roi_labels")},
    **{name: f"extractor.{name}" for name in ("backbone", "weights", "pooling", "views")},
    **{name: f"extractor.{name}" for name in ("device", "precision")},
    "preset": "extractor.backbone",
    **{name: f"labels.{name}" for name in ("classes", "positive", "slides", "subgroups")},
    **{name: f"labels.{name}" for name in ("target", "event_column", "bags", "covariates")},
    "censor_column": "labels.censor_column",
    **{name: f"labels.{name}" for name in ("site_column", "fold_column", "unit")},
    "no_site_adjustment": "labels.site_adjustment",
    "labels": "labels.manifest",
    "label_map": "labels.map",
    "head": "head.name",
    "params": "head.params",
    "threshold": "head.threshold",
    "split": "split.kind",
    "folds": "split.folds",
    "repeats": "split.repeats",
    "test_size": "split.test_size",
    "allow_unchecked_overlap": "split.allow_unchecked_overlap",
    "no_pictures": "report.pictures",
    **{name: f"train.{name}" for name in ("teacher", "epochs", "batch_size", "learning_rate")},
    **{name: f"train.{name}" for name in ("monitor", "patience", "freeze", "augment", "flips")},
    **{name: f"train.{name}" for name in ("size", "dense", "dropout", "validation_size", "fold")},
    "no_labels": "train.use_labels",
}

# Flags that are arguments of one command, and no part of a recipe.
_COMMAND_FLAGS = (
    *("output", "data", "store", "scheduler", "shard", "layout", "explain", "backbones", "heads"),
    *("limit", "host", "port", "allow_host", "max_upload", "times"),
)
FLAG_NAMES = frozenset({*RECIPE_KEYS, *_COMMAND_FLAGS} - {"params"})
_OPTION_PATTERN = re.compile(r"`(\w+)(?:=([^`\n]+))?`")


def split_names(value: str | Iterable[object]) -> list[str]:
    """Return the non-empty names of a list option, which is "a,b" or an iterable."""
    names = value.split(",") if isinstance(value, str) else map(str, value)
    return [name.strip() for name in names if name.strip()]


def format_as_flags(text: str) -> str:
    """Return `text` with each formatted `Option` replaced by its command-line flag."""
    return _OPTION_PATTERN.sub(_format_flag, text)


def _format_flag(match: re.Match[str]) -> str:
    name, literal = match.groups()
    if name not in FLAG_NAMES:
        return match[0]
    flag = "-o" if name == "output" else f"--{name.replace('_', '-')}"
    try:
        value = True if literal is None else ast.literal_eval(literal)
    except ValueError, SyntaxError:  # A user's text that only resembles an option.
        return match[0]
    match value:
        case True:
            return flag
        case dict():
            return shlex.join([flag, *(f"{old}={new}" for old, new in value.items())])
        case list() | tuple():
            return shlex.join([flag, ",".join(map(str, value))])
    return shlex.join([flag, str(value)])
