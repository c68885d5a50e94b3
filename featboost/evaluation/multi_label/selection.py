"""Selecting the rows of each label, and the rows that have any label."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from featboost.config import Recipe
from featboost.errors import FeatboostError, Option, format_list
from featboost.evaluation.pipeline_spec import check_recipe, resolve_head_names
from featboost.evaluation.selection import SampleSelection, select_samples
from featboost.model.covariates import read_covariates
from featboost.samples import Samples, make_string_array
from featboost.samples.bags import FileIndex
from featboost.samples.label_columns import defer_label_columns
from featboost.samples.labels import apply_label_options
from featboost.samples.normalization import normalize_label
from featboost.samples.stored_columns import find_column, reload_columns
from featboost.samples.table import IndexArray
from featboost.targets import TARGETS, Target

# The reserved column that is non-empty in every row that has any label.
_ANY_LABEL_COLUMN = "featboost any label"


@dataclass(frozen=True, eq=False)
class LabelRows:
    """One label's recipe and labelled `samples`, which are the dataset's rows at `indices`."""

    recipe: Recipe
    samples: Samples
    indices: IndexArray

    @property
    def target(self) -> Target:
        return TARGETS[self.recipe.labels.target_name]


@dataclass(frozen=True, eq=False)
class MultiLabelSelection:
    """`union` selects the prediction units that have any of the `labels`."""

    union: SampleSelection
    labels: Mapping[str, LabelRows]


@contextmanager
def attribute_errors(label_name: str) -> Iterator[None]:
    """Prefix an input error with the label that it concerns."""
    try:
        yield
    except FeatboostError as error:
        raise FeatboostError(f"Label '{label_name}': {error}") from error


def join_label_tables(
    table: Samples, recipe: Recipe, names: Sequence[str], source: str
) -> tuple[Samples, dict[str, Recipe]]:
    """Join the recipe's tables once. Return `table` with their columns, and a recipe per label."""
    files = FileIndex.from_samples(table)
    deferred = defer_label_columns(recipe, names)
    options = structs.replace(recipe.labels, map={})
    joined = files.samples
    if schema := joined.training_schema:
        schema = structs.replace(schema, label_column=None, label_map={}, classes=())
        joined = replace(joined, training_schema=schema)
    joined = reload_columns(apply_label_options(joined, options, deferred.data, source), names)
    recipes = {}
    for name in names:
        column = find_column(joined, name)
        values = set(map(normalize_label, set(joined.labels if column is None else column)))
        # A value such as "uncertain" need not occur in every label.
        label_map = {
            old: new for old, new in recipe.labels.map.items() if normalize_label(old) in values
        }
        recipes[name] = structs.replace(
            recipe,
            data=structs.replace(recipe.data, label_column=name),
            labels=structs.replace(recipe.labels, manifest=None, map=label_map),
        )
    mapped = {old for label_recipe in recipes.values() for old in label_recipe.labels.map}
    if unused := [old for old in recipe.labels.map if old not in mapped]:
        raise FeatboostError(
            f"{Option('label_map')}: no label has the class {format_list(unused)}."
        )
    return replace(files, samples=joined).expand(table), recipes


def select_labels(
    table: Samples, recipe: Recipe, names: Sequence[str], source: str, unreadable_count: int = 0
) -> MultiLabelSelection:
    """Select the rows of each label column in `names`, with the checks of a run of that label."""
    _check_options(recipe)
    table, recipes = join_label_tables(table, recipe, names, source)
    source = " with ".join(recipe.labels.tables) or source
    selections = {}
    has_label = np.zeros(len(table), bool)
    for name, label_recipe in recipes.items():
        with attribute_errors(name):
            selection = select_samples(table, label_recipe, source)
            check_recipe(selection, label_recipe)
        has_label[selection.bags.files.rows] = True
        selections[name] = selection.samples, _find_first_rows(selection)

    union_recipe = structs.replace(
        recipe,
        data=structs.replace(recipe.data, label_column=_ANY_LABEL_COLUMN),
        labels=structs.replace(
            recipe.labels, manifest=None, map={}, classes=(), positive=None, target="class"
        ),
    )
    markers = make_string_array(["", "labelled"])[has_label.astype(np.intp)]
    union_table = table.assign_columns({_ANY_LABEL_COLUMN: markers})
    union = select_samples(union_table, union_recipe, source, False, unreadable_count)
    union = replace(union, covariates=read_covariates(union.samples, recipe.labels.covariates))
    unit_sizes = union.bags.sizes if union.has_bags else 1
    unit_of_row = np.empty(len(table), np.intp)
    unit_of_row[union.bags.files.rows] = np.repeat(np.arange(len(union.samples)), unit_sizes)
    labels = {
        name: LabelRows(recipes[name], samples, unit_of_row[first_rows])
        for name, (samples, first_rows) in selections.items()
    }
    return MultiLabelSelection(union, labels)


def _find_first_rows(selection: SampleSelection) -> IndexArray:
    """Return one row of `selection.table` for each prediction unit."""
    files = selection.bags.files
    return files.starts[selection.bags.start_indices] if selection.has_bags else files.rows


def _check_options(recipe: Recipe) -> None:
    if recipe.labels.events:
        raise FeatboostError(
            f"Survival takes one {Option('label_column')}. To read the time from either of two "
            "columns, separate them with '|'."
        )
    head_names, _ = resolve_head_names(recipe.head, target=recipe.labels.target_name)
    if len(head_names) > 1:
        raise FeatboostError(f"Several labels take one {Option('head')}; got {recipe.head.name}.")
