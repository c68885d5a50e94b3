"""Encoding the columns of a clinical table as inputs of a head, beside the image features."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from featboost.bags.batch import CovariateColumn, Covariates
from featboost.errors import FeatboostError, Option, format_list
from featboost.samples import Samples
from featboost.samples.labels import get_column
from featboost.samples.normalization import normalize_column, normalize_key
from featboost.samples.number_parsing import (
    parse_numbers,
    parse_numeric_column,
)
from featboost.samples.table import StringArray, make_string_array
from featboost.store import Features

MAX_LEVELS = 100
# A value this many training ranges from the middle of that range is probably in another unit.
_MAX_RANGES_FROM_CENTER = 1.5


class Covariate(Struct, frozen=True):
    """The encoding of one column: a number, or one indicator for each of its `levels`.

    A last indicator marks missing values, and a missing number is imputed with `median`. `span` is
    the range in training, and `was_missing` says whether training had missing values.
    """

    name: str
    median: float = 0
    levels: tuple[str, ...] | None = None
    span: tuple[float, float] = (0, 0)
    was_missing: bool = True

    @classmethod
    def fit(cls, name: str, column: CovariateColumn) -> Self:
        is_absent = _find_missing(column)
        values = column[~is_absent].tolist()
        was_missing = bool(is_absent.any())
        if column.dtype == object:
            return cls(name, levels=tuple(sorted(set(values))), was_missing=was_missing)
        values = values or [0]
        return cls(name, float(np.median(values)), None, (min(values), max(values)), was_missing)

    @property
    def width(self) -> int:
        return 2 if self.levels is None else len(self.levels) + 1

    @property
    def max_deviation(self) -> float:
        """The largest in-distribution distance of a number from the middle of `span`."""
        low, high = self.span
        return _MAX_RANGES_FROM_CENTER * (high - low) + 1e-6 * abs(high)

    def parse(self, cells: StringArray, source: str) -> CovariateColumn:
        """Parse `cells` as the column was parsed in training. `source` names them in errors."""
        if self.levels is None:
            return _parse_numbers(cells, self.name, source)
        return _parse_levels(cells, self.levels)

    def parse_value(self, value: object) -> CovariateColumn:
        """Return a column of one row, from a number, from text or from None."""
        if self.levels is None and isinstance(value, Real) and not np.isinf(float(value)):
            return np.array([value], float)
        return self.parse(make_string_array(["" if value is None else str(value)]), "`covariates`")

    def transform(self, column: CovariateColumn) -> Features:
        """Return `width` columns. A level that training did not have is encoded as missing."""
        if self.levels is None:
            is_absent = _find_missing(column)
            return np.column_stack([np.where(is_absent, self.median, column), is_absent])
        level_indices = {level: index for index, level in enumerate(self.levels)}
        indices = [level_indices.get(level, -1) for level in column.tolist()]
        return np.eye(self.width, dtype=np.float32)[indices]

    def is_out_of_distribution(self, column: CovariateColumn) -> NDArray[np.bool_]:
        """Mark new levels, numbers far outside `span`, and missing values if training had none."""
        if self.levels is None:
            is_new = np.abs(column.astype(float) - np.mean(self.span)) > self.max_deviation
        else:
            is_new = ~np.isin(column, [*self.levels, ""])
        return is_new | (_find_missing(column) & (not self.was_missing))

    def describe_issues(self, column: CovariateColumn, row_names: StringArray) -> list[str]:
        notes = []
        is_marked, is_absent = self.is_out_of_distribution(column), _find_missing(column)
        if is_marked.any():
            if self.levels is None:
                expected = "{:g} to {:g}".format(*self.span)
                values = make_string_array(f"{value:g}" for value in column[is_marked])
            else:
                expected = format_list(self.levels)
                values = column[is_marked].astype(object)
            values[is_absent[is_marked]] = "missing"
            cases = map("{} for {}".format, values, row_names[is_marked], strict=True)
            notes.append(
                f"Marked out-of-distribution: {self.name} was {expected} in training, "
                f"and is {format_list(cases, 3)}."
            )
        if len(imputed := row_names[is_absent & ~is_marked]):
            notes.append(f"Predicted with no {self.name}: {format_list(imputed, 3)}.")
        return notes


@dataclass(frozen=True)
class CovariateEncoder:
    """The encodings of a pipeline's covariates, of which there may be none."""

    covariates: tuple[Covariate, ...] = ()

    @classmethod
    def fit(cls, covariates: Covariates) -> Self:
        """`covariates` are those of the training rows only."""
        return cls(tuple(Covariate.fit(name, column) for name, column in covariates.items()))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(covariate.name for covariate in self.covariates)

    @property
    def width(self) -> int:
        return sum(covariate.width for covariate in self.covariates)

    def read(self, samples: Samples) -> Covariates:
        """Parse the columns of `samples` as they were parsed in training."""
        source = samples.source
        return {
            covariate.name: covariate.parse(get_column(samples, covariate.name, source), source)
            for covariate in self.covariates
        }

    def make_missing(self, row_count: int) -> Covariates:
        """Return `row_count` rows in which every covariate is missing."""
        return {
            covariate.name: covariate.parse_value(None)[np.zeros(row_count, np.intp)]
            for covariate in self.covariates
        }

    def append_to(self, features: Features, covariates: Covariates) -> Features:
        """Return the head's input: `features`, followed by the encoded `covariates`."""
        if not self.covariates:
            return features
        columns = [covariate.transform(covariates[covariate.name]) for covariate in self.covariates]
        return np.hstack([features, *columns], dtype=np.float32)

    def is_out_of_distribution(self, covariates: Covariates, row_count: int) -> NDArray[np.bool_]:
        is_marked = np.zeros(row_count, bool)
        for covariate in self.covariates:
            is_marked |= covariate.is_out_of_distribution(covariates[covariate.name])
        return is_marked

    def describe_issues(self, covariates: Covariates, row_names: StringArray) -> list[str]:
        """Return notes on the rows whose covariates are out-of-distribution or imputed."""
        return [
            note
            for covariate in self.covariates
            for note in covariate.describe_issues(covariates[covariate.name], row_names)
        ]


def read_covariates(samples: Samples, names: Sequence[str]) -> Covariates:
    """Parse the columns `names` for training. All rows decide whether a column is numeric."""
    return {name: _infer_column(samples, name) for name in names}


def count_missing(column: CovariateColumn) -> int:
    return int(_find_missing(column).sum())


def _infer_column(samples: Samples, name: str) -> CovariateColumn:
    cells = get_column(samples, name, samples.source)
    if parse_numeric_column(cells.tolist(), f"The column '{name}' of {samples.source}") is not None:
        return _parse_numbers(cells, name, samples.source)
    levels = _parse_levels(cells)
    if (level_count := len(set(levels) - {""})) > MAX_LEVELS:
        raise FeatboostError(
            f"{Option('covariates')}: the column '{name}' has {level_count:,} levels, and the "
            f"limit is {MAX_LEVELS}.\nName a column such as age or sex, or merge some levels."
        )
    return levels


def _parse_numbers(cells: StringArray, name: str, source: str) -> NDArray[np.float64]:
    numbers = parse_numbers(cells, f"The column '{name}' of {source}")
    return np.array([numbers.get(cell, np.nan) for cell in cells], float)


def _parse_levels(cells: StringArray, training_levels: Sequence[str] = ()) -> StringArray:
    """A level of training stays one, though the cohort's column alone would make it missing."""
    levels = {
        cell: normalize_key(cell if normalize_key(cell) in training_levels else value)
        for cell, value in normalize_column(cells).items()
    }
    return make_string_array(levels[cell] for cell in cells)


def _find_missing(column: CovariateColumn) -> NDArray[np.bool_]:
    return np.equal(column, "") if column.dtype == object else np.isnan(column)
