"""The columns that describe a study's design: each sample's site, and its fold."""

from typing import NamedTuple

import numpy as np

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.samples.leakage_groups import find_connected_components
from featboost.samples.normalization import normalize_column, normalize_key
from featboost.samples.number_parsing import find_numbers
from featboost.samples.stored_columns import get_column
from featboost.samples.table import IndexArray, Samples

_MAX_SITES = 200


class Levels(NamedTuple):
    """A categorical column: its distinct `names` in order, and each row's index among them."""

    names: tuple[str, ...]
    indices: IndexArray


def read_levels(samples: Samples, column_name: str, option: str) -> Levels:
    """Read a column that every row must have. Case and whitespace are ignored."""
    column = get_column(samples, column_name, samples.source, option)
    values = normalize_column(column)
    if len(paths := samples.paths[[not values[cell] for cell in column]]):
        raise FeatboostError(
            f"{Option(option)}: the column '{column_name}' is empty for "
            f"{format_count(len(paths), 'labelled sample')}: {format_list(paths, 3)}.\n"
            "Fill in those cells, or remove the rows."
        )
    names_by_key = {normalize_key(value): value for value in sorted(values.values(), reverse=True)}
    numbers = find_numbers(names_by_key.values())
    names = sorted(names_by_key.values(), key=lambda name: (numbers.get(name, np.inf), name))
    indices_by_key = {normalize_key(name): index for index, name in enumerate(names)}
    indices = {cell: indices_by_key[normalize_key(value)] for cell, value in values.items()}
    return Levels(tuple(names), np.array([indices[cell] for cell in column], np.intp))


def read_sites(samples: Samples) -> Levels | None:
    """Return each row's site, or None if the schema has no site column."""
    name = samples.schema.site_column
    if name is None:
        return None
    sites = read_levels(samples, name, "site_column")
    if len(sites.names) > _MAX_SITES:
        raise FeatboostError(
            f"{Option('site_column')}: the column '{name}' has {len(sites.names):,} distinct values; "
            f"the limit is {_MAX_SITES}.\nName the column of hospitals or scanners."
        )
    return sites


def has_separable_sites(samples: Samples) -> bool:
    """Return whether sites are known, and the label varies within at least one of them."""
    sites = read_sites(samples)
    if sites is None:
        return False
    return len(set(zip(sites.indices.tolist(), samples.labels, strict=True))) > len(sites.names)


def group_classes_by_site(samples: Samples, sites: Levels) -> list[list[str]]:
    """Partition the classes into sets that share no site. Their differences are confounded with it."""
    class_count = len(samples.classes)
    components = find_connected_components(
        class_count + len(sites.names), samples.class_indices, class_count + sites.indices
    )[:class_count]
    return [
        [samples.classes[index] for index in np.flatnonzero(components == component)]
        for component in np.unique(components)
    ]
