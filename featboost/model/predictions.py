"""A model's predictions as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option
from featboost.heads.scoring import Probabilities
from featboost.lazy_types import DataFrame
from featboost.model.survival import BaselineHazard
from featboost.samples import Samples, format_csv, make_string_array, write_csv
from featboost.samples.table import IndexArray, StringArray
from featboost.system import StrPath
from featboost.targets import TARGETS

# A column of a table, whose dtype depends on the target.
type Column = NDArray[Any]
type Cell = str | float | bool

SURVIVAL_PREFIX = "survival_"


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row for each image, slide or patient. Iterating gives the rows of predictions.csv as dicts.

    Attributes
    ----------
    paths : ndarray of str
        Each row's file, or its patient id.
    classes : tuple of str
        Empty for a number or survival.
    prediction : ndarray
        The class, the number or the log relative hazard.
    called : ndarray of int
        The index of the predicted class: the most probable, unless the model has a threshold.
    probabilities, confidence : ndarray
        Of each class, and of the predicted class.
    unfamiliar : ndarray of bool
        Whether the row is out-of-distribution.
    tiles : Predictions or None
        The same for the bags' instances.
    bag_of_tile : ndarray of int
        Each instance's row.

    Examples
    --------
    >>> predictions = featboost.run("tiles").model.predict("tiles")
    >>> predictions.probabilities.shape, predictions.prediction[0]
    ((90, 3), 'synthetic_benign')
    """

    samples: Samples
    classes: tuple[str, ...]
    outputs: NDArray[np.float64]
    called: IndexArray
    unfamiliar: NDArray[np.bool_]
    extra_columns: dict[str, Column] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    tiles: Predictions | None = None
    bag_of_tile: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))
    target: str = "class"
    # True if `outputs` are an aggregator's evidence for instances, and not calibrated.
    is_evidence: bool = False

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        tiles = [part.tiles for part in parts if part.tiles is not None]
        offsets = np.cumsum([0, *map(len, parts[:-1])])
        bag_indices = [
            part.bag_of_tile + offset for part, offset in zip(parts, offsets, strict=True)
        ]
        return replace(
            parts[0],
            samples=Samples.concatenate([part.samples for part in parts]),
            outputs=np.concatenate([part.outputs for part in parts]),
            called=np.concatenate([part.called for part in parts]),
            unfamiliar=np.concatenate([part.unfamiliar for part in parts]),
            tiles=Predictions.concatenate(tiles) if tiles else None,
            bag_of_tile=np.concatenate(bag_indices),
        )

    @property
    def paths(self) -> StringArray:
        return self.samples.paths

    @property
    def probabilities(self) -> Probabilities:
        if not self.classes:
            raise FeatboostError(
                f"A model for {Option('target', self.target)} gives no probabilities. "
                "See `prediction`."
            )
        return self.outputs

    @property
    def prediction(self) -> Column:
        return make_string_array(self.classes)[self.called] if self.classes else self.outputs[:, 0]

    @property
    def confidence(self) -> NDArray[np.float64]:
        return self.probabilities[np.arange(len(self)), self.called]

    @property
    def y_pred(self) -> Column:
        """The predictions, encoded as `y_true` is."""
        return self.called if self.classes else self.prediction

    @cached_property
    def y_true(self) -> Column:
        """The index in `classes` of each row's label; or its number, or its time and event."""
        if not self.classes:
            return TARGETS[self.target].encode_labels(self.samples)
        class_indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([class_indices[label] for label in self.samples.labels], np.intp)

    def take(self, rows: IndexArray | NDArray[np.bool_]) -> Predictions:
        """Return the selected `rows`, without their instances."""
        return Predictions(
            self.samples.subset(rows),
            self.classes,
            self.outputs[rows],
            self.called[rows],
            self.unfamiliar[rows],
            {name: column[rows] for name, column in self.extra_columns.items()},
            target=self.target,
            is_evidence=self.is_evidence,
        )

    def add_survival(self, baseline_hazard: BaselineHazard | None, times: Sequence[float]) -> Self:
        """Return these predictions of risk with a column `survival_TIME` for each of `times`."""
        if baseline_hazard is None:
            return self
        probabilities = baseline_hazard.predict_survival(self.outputs[:, 0], times).round(8)
        names = (f"{SURVIVAL_PREFIX}{time:.12g}" for time in times)
        columns = dict(zip(names, probabilities.T, strict=True))
        return replace(self, extra_columns=columns | self.extra_columns)

    def get_survival(self, row: int) -> dict[str, float]:
        """Return the survival probabilities of `row`, by the text of their times."""
        return {
            name.removeprefix(SURVIVAL_PREFIX): float(column[row])
            for name, column in self.extra_columns.items()
            if name.startswith(SURVIVAL_PREFIX)
        }

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        header, rows = self._build_table()
        return (dict(zip(header, row, strict=True)) for row in rows)

    def get_columns(self) -> dict[str, Column]:
        """Return the columns of predictions.csv."""
        target = TARGETS[self.target]
        columns: dict[str, Column] = {"path": self.paths}
        columns |= target.build_prediction_columns(self.classes, self.outputs, self.called)
        columns["unfamiliar"] = self.unfamiliar
        for index, name in enumerate(self.classes):
            columns[f"p_{name}"] = self.outputs[:, index].round(8)
        return columns | self.extra_columns

    def to_csv(self, path: StrPath) -> None:
        write_csv(path, *self._build_table())

    def format_csv(self) -> str:
        return format_csv(*self._build_table())

    def to_dataframe(self) -> DataFrame:
        import pandas

        return pandas.DataFrame(self.get_columns())

    def _build_table(self) -> tuple[list[str], Iterator[tuple[Cell, ...]]]:
        columns = self.get_columns()
        return list(columns), zip(*(column.tolist() for column in columns.values()), strict=True)
