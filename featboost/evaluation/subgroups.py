"""Partition samples by the levels of a column, such as site or sex."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from featboost.errors import FeatboostError, Option
from featboost.samples import Samples
from featboost.samples.labels import get_column
from featboost.samples.normalization import normalize_column, normalize_key
from featboost.samples.number_parsing import MAX_NUMERIC_LEVELS, parse_numeric_column
from featboost.samples.table import IndexArray

MISSING = "(missing)"
MAX_LEVELS = 100


def split_by_level(samples: Samples, name: str) -> dict[str, IndexArray]:
    """Return the row indices of each level of the column `name`.

    Values that differ only in case or whitespace are one level. A column of measurements, such as
    age, is binned at its quartiles. Missing values form the last level, `MISSING`.
    """
    column = get_column(samples, name, samples.source)
    normalized_cells = normalize_column(column)
    values = [normalized_cells[cell] for cell in column]
    numbers = parse_numeric_column(values, f"The column '{name}' of {samples.source}")
    if numbers is not None:
        values = [value if value in numbers else "" for value in values]
    present_values = [value for value in values if value]
    max_categorical_count = min(MAX_NUMERIC_LEVELS, max(len(column) / 3, 4))
    if numbers and len(numbers) > max_categorical_count:
        level_by_value = _bin_by_quartile(present_values, numbers)
    else:
        level_by_value = _merge_spellings(present_values)
    levels = list(dict.fromkeys(level_by_value.values()))
    if len(levels) > MAX_LEVELS:
        raise FeatboostError(
            f"The column '{name}' in {Option('subgroups')} has {len(levels):,} levels; the limit "
            f"is {MAX_LEVELS}.\nName a column such as site or sex, or merge some of its levels."
        )
    rows = defaultdict(list)
    for row, value in enumerate(values):
        rows[level_by_value.get(value, MISSING)].append(row)
    return {level: np.array(rows[level]) for level in (*levels, MISSING) if level in rows}


def _bin_by_quartile(values: Sequence[str], numbers: Mapping[str, float]) -> dict[str, str]:
    """Map each value to the range of its bin, in ascending order."""
    observations = [numbers[value] for value in values]
    upper_bounds = np.unique(np.quantile(observations, [0.25, 0.5, 0.75, 1], method="lower"))
    level_by_bin: dict[int, str] = {}
    level_by_value = {}
    for value, number in sorted(numbers.items(), key=lambda item: item[1]):
        bin_index = int(np.searchsorted(upper_bounds, number))
        level_by_bin.setdefault(bin_index, f"{number:g} to {upper_bounds[bin_index]:g}")
        level_by_value[value] = level_by_bin[bin_index]
    return level_by_value


def _merge_spellings(values: Sequence[str]) -> dict[str, str]:
    """Map each value to its most common spelling, in alphabetical order."""
    spelling_by_key: dict[str, str] = {}
    level_by_value = {}
    for value, _ in Counter(values).most_common():
        level_by_value[value] = spelling_by_key.setdefault(normalize_key(value), value)
    return dict(sorted(level_by_value.items(), key=lambda item: item[1]))
