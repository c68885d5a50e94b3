"""Output paths, chosen so that no file of the user's is overwritten."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import msgspec
import xxhash

from featboost.config import (
    INFERRED_PIXEL_FIELDS,
    RECIPE_HEADER,
    ExtractorOptions,
    PixelOptions,
    Recipe,
)
from featboost.errors import FeatboostError, Option
from featboost.samples.workbooks import WORKBOOK_SUFFIXES
from featboost.system import has_prefix

STORE_DIRECTORY, RUN_DIRECTORY = Path("features"), Path("runs")
_SUFFIXES = (".csv", ".toml", ".json", ".html", ".png", ".svg", ".md", ".tex", ".npz", ".featboost")
_NOT_CSV = (*WORKBOOK_SUFFIXES, ".tsv", ".json", ".parquet", ".html", ".h5")
_UNNAMED_OPTIONS = ("device", "decoder", *INFERRED_PIXEL_FIELDS)


def get_data_name(recipe: Recipe) -> str:
    path = Path(recipe.data.path or "synthetic").absolute()
    return make_slug(path.resolve().name if path.is_dir() else path.stem)


def build_store_name(recipe: Recipe) -> str:
    """Return a name that includes each option that changes the features, so stores do not collide."""
    words = [get_data_name(recipe)]
    for options, default in (
        (recipe.extractor, ExtractorOptions()),
        (recipe.pixels, PixelOptions()),
    ):
        for key, value in msgspec.structs.asdict(options).items():
            if key == "backbone":
                words.append(Path(value).stem if value.startswith("onnx:") else value)
            elif key == "weights" and value and Path(value).suffix:
                words.append(
                    f"{Path(value).stem}-{compute_short_hash(str(Path(value).absolute()))}"
                )
            elif key not in _UNNAMED_OPTIONS and value != getattr(default, key):
                words.append(value if isinstance(value, str) else f"{key}{value}")
    return make_slug("-".join(words))


def make_slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-") or "images"


def compute_short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())[:6]


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then path-2, path-3 and so on."""
    suffix = path.suffix if path.suffix in _SUFFIXES else ""
    names = (f"{path.name.removesuffix(suffix)}-{n}{suffix}" for n in count(2))
    return chain([path], map(path.with_name, names))


def find_unused_path(path: Path) -> Path:
    return next(
        candidate for candidate in iter_numbered_paths(path) if not os.path.lexists(candidate)
    )


def reserve_path(path: Path) -> Path:
    """Create the first unused name as an empty file or directory, so that no other run takes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = iter_numbered_paths(path)
    while True:
        with suppress(FileExistsError):
            path = next(candidates)
            path.touch(exist_ok=False) if path.suffix in _SUFFIXES else path.mkdir()
            return path


def resolve_predictions_path(output: Path | None) -> Path | None:
    """Return `output` if it is a file that is safe to write, or None if it is a directory or None."""
    if output is None or output.is_dir() or not (output.suffix or output.exists()):
        return None
    is_run = has_prefix(output.with_name("recipe.toml"), RECIPE_HEADER)
    if output.suffix.lower() in _NOT_CSV:
        cause = "would not hold what its name says: predictions are written as CSV"
    elif output.name == "predictions.csv" and output.exists() and is_run:
        cause = "holds that run's test predictions, and would be overwritten"
    elif output.exists() and output.stat().st_size and not has_prefix(output, "path,prediction,"):
        cause = "is not a table of predictions, and would be overwritten"
    else:
        return output
    raise FeatboostError(f"{output} {cause}.\nChoose another .csv name with {Option('output')}.")
