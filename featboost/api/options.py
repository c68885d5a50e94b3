"""Conversion of a public function's arguments to a recipe."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from featboost.api.output_paths import STORE_DIRECTORY, compute_short_hash
from featboost.config import INFERRED_PIXEL_FIELDS, PRESET_BACKBONES, Recipe
from featboost.errors import FeatboostError, Option, suggest_name
from featboost.flags import RECIPE_KEYS, split_names
from featboost.keywords import ClassifyKeywords
from featboost.lazy_types import DataFrame
from featboost.recipes import read_recipe, update_recipe
from featboost.samples.csv_files import format_dataframe
from featboost.samples.label_columns import format_label_columns
from featboost.store import FeatureStore
from featboost.store.hdf5 import is_store_path
from featboost.system import StrPath, write_atomically

type Data = StrPath | DataFrame
type Stores = StrPath | FeatureStore | Iterable[StrPath | FeatureStore]

_LIST_OPTIONS = ("classes", "subgroups", "covariates", "keep_columns", "dense")


def build_recipe(
    options: Mapping[str, object],
    allowed: type,
    data: Data | None = None,
    base: Recipe | None = None,
) -> Recipe:
    """Return `base`, or the default recipe, updated with `data` and the options that are not None.

    `allowed` is the caller's class in `featboost.keywords`.
    """
    known = list(allowed.__annotations__)
    for name in options.keys() - known:
        raise FeatboostError(f"There is no option '{name}' here. {suggest_name(name, known)}")
    given = {name: value for name, value in options.items() if value is not None}
    if "preset" in given:
        given["backbone"] = _resolve_preset(given.pop("preset"), given.get("backbone"))
    if "folds" in given and "test_size" in given:
        raise FeatboostError(f"Give {Option('folds')} or {Option('test_size')}, not both.")
    base = base or Recipe()
    changes: dict[str, object] = {"split.test_size": None} if "folds" in given else {}
    if given.get("backbone", base.extractor.backbone) != base.extractor.backbone:
        # These are specific to the recipe's backbone: int8 is exact for one and lossy for another.
        changes |= {
            f"extractor.{key}": getattr(Recipe().extractor, key)
            for key in ("weights", "pooling", "precision")
        }
    if str(given.get("head", base.head.name)).split(",")[0] != base.head.name.split(",")[0]:
        changes["head.params"] = {}
    if data is not None:
        changes |= {"stores": (), "data.path": _convert_to_path(data)}
        changes |= {f"pixels.{name}": None for name in INFERRED_PIXEL_FIELDS}
    if _is_frame(data) or (_is_frame(given.get("labels")) and data is None):
        changes["data.root"] = os.getcwd()
    return update_recipe(
        base,
        changes
        | {RECIPE_KEYS[name]: _convert_option(name, value) for name, value in given.items()},
    )


def resolve_recipe(
    source: Data | FeatureStore | None,
    data: Data | None,
    options: Mapping[str, object],
    allowed: type,
) -> Recipe:
    """Return the recipe of a command whose `source` is data or a recipe file."""
    if isinstance(source, FeatureStore):
        return attach_stores(build_recipe(options, ClassifyKeywords), source)
    if source is None or _is_frame(source) or not os.fspath(source).lower().endswith(".toml"):
        if source is not None and data is not None:
            raise FeatboostError(
                f"The data is given twice. {Option('data')} is for use with a recipe."
            )
        return build_recipe(options, allowed, data if source is None else source)
    recipe = build_recipe(options, allowed, data, read_recipe(source))
    if not (recipe.stores or recipe.data.path):
        raise FeatboostError(f"{source} names no images. Name them with {Option('data')}.")
    extractor_options = (
        name for name in options if RECIPE_KEYS[name].startswith(("extractor.", "pixels."))
    )
    if recipe.stores and any(options[name] is not None for name in extractor_options):
        raise FeatboostError(
            f"{source} starts from stores, whose extractor is fixed. "
            f"To change it, name the images with {Option('data')}."
        )
    return recipe


def attach_stores(recipe: Recipe, stores: Stores) -> Recipe:
    is_several = (
        isinstance(stores, Iterable) and not isinstance(stores, str) and not _is_frame(stores)
    )
    store_list: list[Any] = list(stores) if is_several else [stores]  # type: ignore[arg-type]
    for candidate in store_list:
        check_argument_type(
            candidate, "a store (featboost.run takes images)", FeatureStore, name="stores"
        )
    if not store_list:
        raise FeatboostError("No store is named. Give one that `featboost extract` made.")
    paths = [
        os.fspath(store.path if isinstance(store, FeatureStore) else store) for store in store_list
    ]
    return update_recipe(recipe, {"stores": paths})


def check_argument_type(value: object, expected: str, *kinds: type, name: str = "model") -> None:
    """Raise unless the argument `name` is a path or an instance of `kinds`."""
    if not isinstance(value, (str, os.PathLike, *kinds)):
        raise FeatboostError(
            f"Argument '{name}' must be {expected}; got {type(value).__name__}. "
            "Check the order of the arguments."
        )


def is_stores(data: object) -> bool:
    if isinstance(data, str | os.PathLike):
        return is_store_path(data)
    return isinstance(data, FeatureStore | list | tuple)


def _resolve_preset(preset: object, backbone: object) -> str:
    """Return the backbone of `preset`."""
    if backbone is not None:
        raise FeatboostError(
            f"{Option('preset', preset)} selects a backbone. "
            f"Give {Option('preset')} or {Option('backbone')}, not both."
        )
    if str(preset) not in PRESET_BACKBONES:
        raise FeatboostError(
            f"There is no preset '{preset}'. {suggest_name(str(preset), PRESET_BACKBONES)}"
        )
    return PRESET_BACKBONES[str(preset)]


def _convert_option(name: str, value: object) -> object:
    if name.startswith("no_"):
        return not value
    if name in _LIST_OPTIONS and isinstance(value, Iterable):
        return split_names(value)
    if name == "label_map" and isinstance(value, Mapping):
        return {str(old): str(new) for old, new in value.items()}
    if name == "label_column" and isinstance(value, list | tuple):
        return format_label_columns(value) if len(value) > 1 else "".join(value)
    if name == "positive":
        return str(value)
    if name == "labels" and isinstance(value, list | tuple):
        return [_convert_to_path(item, name) for item in value]
    if isinstance(value, os.PathLike) or name == "labels":
        return _convert_to_path(value, name)
    # A NumPy number, as from a grid of settings.
    return value.tolist() if hasattr(value, "tolist") else value


def _is_frame(value: object) -> bool:
    return hasattr(value, "to_csv") and hasattr(value, "columns")


def _convert_to_path(data: Data, name: str = "data") -> str:
    """Return the path of `data`. A DataFrame is saved as a manifest, so that a recipe can name it."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not _is_frame(data):
        check_argument_type(
            data, "a directory, a manifest or a DataFrame with a column of paths", name=name
        )
    text = format_dataframe(data).encode()
    # Tables of the same files share a name, and so a store, whatever their labels.
    first_column = data.index if any(data.index.names) else data.iloc[:, :1].to_numpy().ravel()
    digest = compute_short_hash(repr(sorted(map(str, first_column))))
    path = STORE_DIRECTORY / "tables" / xxhash.xxh3_64_hexdigest(text) / f"table-{digest}.csv"
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(text)
    return os.fspath(path)
