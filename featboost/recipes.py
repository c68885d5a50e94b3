"""Reading, changing and writing recipes."""

import os
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec

from featboost.config import RECIPE_FORMAT, RECIPE_HEADER, Options, Recipe
from featboost.errors import FeatboostError, suggest_name
from featboost.system import StrPath, write_atomically

_NAMED_WEIGHTS = ("imagenet", "random")
_TYPE_DESCRIPTIONS = {
    "float": "a number",
    "int": "a whole number",
    "str": "text",
    "bool": "true or false",
}


def read_recipe(path: StrPath) -> Recipe:
    """Read a TOML recipe. Paths in it are relative to its directory."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise FeatboostError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise FeatboostError(
            f"{path} is not valid TOML: {error}.\n"
            "Text needs quotes, and a Windows path single ones, as in path = 'C:\\scans'."
        ) from None
    version = table.get("format_version")
    if isinstance(version, int) and version > RECIPE_FORMAT:
        raise FeatboostError(f"{path} was written by a newer featboost. Upgrade to read it.")
    recipe = _validate_recipe(table, f"{path}: ")
    if version == 1:
        recipe = _migrate_version_1(recipe, table)
    if version in (1, 2):
        recipe = _migrate_version_2(recipe, table)
    return resolve_recipe_paths(recipe, Path(path).parent)


def write_recipe(recipe: Recipe, path: StrPath) -> None:
    """Write a recipe with absolute paths, so that it repeats the run from any directory.

    Its model, if it has one, is in the same directory.
    """
    import tomli_w

    with write_atomically(path) as partial_path:
        table = msgspec.to_builtins(resolve_recipe_paths(recipe, Path.cwd()))
        table = _drop_none_values(table | {"model": recipe.model})
        partial_path.write_text(f"{RECIPE_HEADER}\n{tomli_w.dumps(table)}", encoding="utf-8")


def update_recipe(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `changes` such as {"split.folds": 3}, validated like a recipe file."""
    table = msgspec.to_builtins(recipe)
    if "pixels.mpp" in changes:
        # A stated scale can equal the default, which says nothing about the images.
        table["data"]["has_scale"] = True
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = table
        for part in sections:
            section[part] = section.get(part) or {}
            section = section[part]
        section[name] = value
    return _validate_recipe(table, "")


def resolve_recipe_paths(recipe: Recipe, directory: Path) -> Recipe:
    """Return `recipe` with its relative paths resolved against `directory`."""

    def resolve_path(path: str | None) -> str | None:
        return path and os.path.abspath(directory / os.path.expanduser(path))

    def resolve_network(name: str) -> str | None:
        if name.startswith("onnx:"):
            return f"onnx:{resolve_path(name.removeprefix('onnx:'))}"
        return resolve_path(name) if name.lower().endswith((".h5", ".featboost")) else name

    if recipe.train and recipe.train.teacher:
        recipe = update_recipe(recipe, {"train.teacher": resolve_network(recipe.train.teacher)})
    weights, tables = recipe.extractor.weights, list(map(resolve_path, recipe.labels.tables))
    return update_recipe(
        recipe,
        {
            "stores": [resolve_path(store) for store in recipe.stores],
            "model": resolve_path(recipe.model),
            "data.path": resolve_path(recipe.data.path),
            "data.root": resolve_path(recipe.data.root),
            "data.roi_directory": resolve_path(recipe.data.roi_directory),
            "labels.manifest": tables[0] if len(tables) == 1 else tables or None,
            "extractor.backbone": resolve_network(recipe.extractor.backbone),
            "extractor.weights": weights if weights in _NAMED_WEIGHTS else resolve_path(weights),
        },
    )


def _migrate_version_1(recipe: Recipe, table: dict[str, Any]) -> Recipe:
    """Pin the network, the head and the aggregation to those that version 1 ran with."""
    changes: dict[str, Any] = {"labels.target": "class"}
    changes["labels.slides"] = table.get("labels", {}).get("slides", "pooled")
    if table.get("extractor", {}).get("backbone") == "proposed":
        changes["extractor.backbone"] = "proposed-untrained"
    if recipe.train and recipe.train.teacher == "proposed":
        changes["train.teacher"] = "proposed-untrained"
    if table.get("head", {}).get("name", "").split(",")[0].strip().lower() == "lightgbm":
        changes["head.params.ridge"] = False
    return update_recipe(recipe, changes)


def _migrate_version_2(recipe: Recipe, table: dict[str, Any]) -> Recipe:
    """Pin the decoder to the one that versions 1 and 2 ran with, unless the recipe states it."""
    decoder = table.get("pixels", {}).get("decoder", 2)
    return update_recipe(recipe, {"format_version": RECIPE_FORMAT, "pixels.decoder": decoder})


def _validate_recipe(table: dict[str, Any], message_prefix: str) -> Recipe:
    try:
        return msgspec.convert(table, Recipe, strict=False)
    except msgspec.ValidationError as error:
        cause = _find_invalid_key(table, _list_key_types(Recipe)) or error
        raise FeatboostError(f"{message_prefix}{cause}") from None


def _list_key_types(section: type, prefix: str = "") -> dict[str, Any]:
    """Return the type of every dotted key of `section`."""
    key_types: dict[str, Any] = {}
    for name, value_type in get_type_hints(section, include_extras=True).items():
        key_types[prefix + name] = value_type
        for member in (value_type, *get_args(value_type)):
            if isinstance(member, type) and issubclass(member, Options):
                key_types |= _list_key_types(member, f"{prefix}{name}.")
    return key_types


def _find_invalid_key(
    table: dict[str, Any], key_types: dict[str, Any], prefix: str = ""
) -> str | None:
    """Return a message about the first unknown key or invalid value of `table`, if it has one."""
    for name, value in table.items():
        key = prefix + name
        if key not in key_types:
            return f"unknown key '{key}'. {_suggest_key(key, key_types)}"
        if isinstance(value, dict) and any(other.startswith(f"{key}.") for other in key_types):
            message = _find_invalid_key(value, key_types, f"{key}.")
        else:
            message = _describe_invalid_value(key, value, key_types[key])
        if message:
            return message
    return None


def _suggest_key(key: str, known_keys: Collection[str]) -> str:
    section, _, name = key.rpartition(".")
    siblings = [other for other in known_keys if other.rpartition(".")[0] == section]
    namesakes = [other for other in known_keys if other.endswith(f".{name}")]
    if namesakes and not get_close_matches(key, siblings, cutoff=0.9):
        return suggest_name(namesakes[0], namesakes)
    return suggest_name(key, siblings)


def _describe_invalid_value(key: str, value: object, value_type: Any) -> str | None:
    try:
        msgspec.convert(value, value_type, strict=False)
    except msgspec.ValidationError as error:
        if choices := _list_choices(value_type):
            return f"{key}: '{value}' is not a choice. {suggest_name(str(value), choices)}"
        cause = str(error)
        for type_name, description in _TYPE_DESCRIPTIONS.items():
            cause = cause.replace(f"`{type_name}`", description)
        return f"{key}: {cause}. The value is {value!r}."
    return None


def _list_choices(kind: Any) -> list[str]:
    if isinstance(kind, str | int):
        return [str(kind)]
    return [choice for member in get_args(kind) for choice in _list_choices(member)]


def _drop_none_values(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _drop_none_values(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }
