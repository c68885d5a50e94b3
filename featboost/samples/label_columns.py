"""The option `label_column` with several columns, as in "a,b,c"."""

import csv
import os
from collections.abc import Collection, Iterable, Sequence
from io import StringIO

from msgspec import structs

from featboost.config import Recipe
from featboost.errors import FeatboostError, Option
from featboost.samples.column_names import match_headers, normalize_header
from featboost.samples.stored_columns import reload_columns
from featboost.samples.table import Samples
from featboost.samples.table_reader import open_table


def parse_label_columns(label_column: str | None, headers: Collection[str] = ()) -> list[str]:
    """Return the names in `label_column`, unless one of `headers` has that whole name.

    As in CSV, a name that contains a comma is written in double quotes.
    """
    if label_column is None:
        return []
    if "," not in label_column or match_headers(label_column, headers):
        return [label_column]
    cells = next(csv.reader([label_column.replace("\n", " ")], skipinitialspace=True))
    names = [cell.strip() for cell in cells if cell.strip()]
    keys = list(map(normalize_header, names))
    for index, name in enumerate(names):
        if keys[index] in keys[:index]:
            raise FeatboostError(f"{Option('label_column')} names '{name}' twice. Remove one.")
    return names


def format_label_columns(names: Iterable[str]) -> str:
    """Invert `parse_label_columns`."""
    buffer = StringIO()
    csv.writer(buffer, lineterminator="").writerow(names)
    return buffer.getvalue()


def resolve_label_columns(recipe: Recipe, samples: Samples | None = None) -> list[str]:
    """Return the recipe's label columns. A header of its tables, or of `samples`, may contain commas."""
    label_column = recipe.data.label_column
    if label_column is None or "," not in label_column:
        return parse_label_columns(label_column)
    headers = []
    if samples is not None:
        headers += [*reload_columns(samples, [label_column]).columns]
        headers.append(samples.schema.label_column or "")
    for path in filter(None, (recipe.data.path, *recipe.labels.tables)):
        if os.path.isfile(path := os.path.expanduser(path)):
            headers += open_table(path, [label_column], recipe.data.sheet, False).headers
    return parse_label_columns(label_column, headers)


def defer_label_columns(recipe: Recipe, names: Sequence[str]) -> Recipe:
    """Return `recipe` with the label columns `names` stored as ordinary ones, if there are several."""
    if len(names) < 2:
        return recipe
    keep_columns = tuple(dict.fromkeys((*recipe.data.keep_columns, *names)))
    data = structs.replace(recipe.data, label_column=None, keep_columns=keep_columns)
    return structs.replace(recipe, data=data)
