"""A model of several labels: one network, and a pipeline for each label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from featboost.bags.batch import Batch
from featboost.engines import Pixels
from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.model.model import CovariateValues, Model
from featboost.model.predictions import Column, Predictions
from featboost.samples import Samples
from featboost.samples.column_names import match_headers
from featboost.samples.label_columns import parse_label_columns
from featboost.samples.table import IndexArray
from featboost.store import Features

# The columns that describe a row, and are the same for every label.
_ROW_COLUMNS = ("path", "unfamiliar")


@dataclass(frozen=True, eq=False)
class MultiLabelPredictions(Predictions):
    """Each label's `Predictions` in `labels`. In the table, its columns are prefixed with its name."""

    labels: Mapping[str, Predictions] = field(default_factory=dict)

    @classmethod
    def from_labels(cls, labels: Mapping[str, Predictions]) -> Self:
        first = next(iter(labels.values()))
        return cls(
            first.samples,
            classes=(),
            outputs=np.empty((len(first), 0)),
            called=first.called,
            unfamiliar=np.any([part.unfamiliar for part in labels.values()], axis=0),
            target=first.target,
            labels=labels,
        )

    @property
    def prediction(self) -> Column:
        """One column per label."""
        return np.column_stack([part.prediction for part in self.labels.values()])

    @property
    def probabilities(self) -> NDArray[np.float64]:
        raise FeatboostError(
            f"These predictions are of several labels. Use `labels[NAME]`, with one of: "
            f"{format_list(self.labels)}."
        )

    def take(self, rows: IndexArray | NDArray[np.bool_]) -> Self:
        taken = self.from_labels({name: part.take(rows) for name, part in self.labels.items()})
        extra_columns = {name: column[rows] for name, column in self.extra_columns.items()}
        return replace(taken, extra_columns=extra_columns)

    def get_columns(self) -> dict[str, Column]:
        columns = {"path": self.paths}
        for name, part in self.labels.items():
            columns |= prefix_columns(name, part.get_columns(), _ROW_COLUMNS)
        return columns | {"unfamiliar": self.unfamiliar} | self.extra_columns

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls.from_labels(
            {
                name: Predictions.concatenate([part.labels[name] for part in parts])
                for name in parts[0].labels
            }
        )


@dataclass(frozen=True, eq=False)
class MultiLabelModel(Model):
    """A model whose `predict` embeds each image once, and applies every label's pipeline.

    Attributes
    ----------
    labels : mapping of str to Model
        A complete model for each label, as `explain`, `probabilities` and `export` need.
    """

    labels: Mapping[str, Model] = field(default_factory=dict, repr=False)

    @classmethod
    def from_labels(cls, labels: Mapping[str, Model]) -> Self:
        """Join models that have the same networks, prediction unit and covariates."""
        first = next(iter(labels.values()))
        values = {item.name: getattr(first, item.name) for item in fields(Model)}
        return cls(**values, labels=labels)

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty: each of `labels` has its own."""
        return ()

    def with_slide_scale(self, mpp: float | None, tile_size: int | None = None) -> Self:
        model = super().with_slide_scale(mpp, tile_size)
        if model is self:
            return self
        labels = {name: part.with_slide_scale(mpp, tile_size) for name, part in self.labels.items()}
        return replace(model, labels=labels)

    def probabilities(self, features: Features) -> NoReturn:
        raise self.make_ambiguity_error("`probabilities`")

    def explain_pixels(
        self,
        images: Sequence[Pixels],
        target: str | None = None,
        covariates: CovariateValues | None = None,
    ) -> NoReturn:
        raise self.make_ambiguity_error("An explanation")

    def make_ambiguity_error(self, action: str) -> FeatboostError:
        return FeatboostError(
            f"{action} needs one label, and the model has {format_list(self.labels)}.\n"
            f"Choose one with {Option('label_column')}, or in Python with model.labels[NAME]."
        )

    def predict_batch(self, bags: Samples, batch: Batch) -> MultiLabelPredictions:
        # The labels share their training distribution, so it is applied once.
        first_model, *other_models = self.labels.values()
        first = first_model.predict_batch(bags, batch)
        others = [
            model._build_predictions(bags, model.pipeline.predict(batch), first.unfamiliar)
            for model in other_models
        ]
        return MultiLabelPredictions.from_labels(
            dict(zip(self.labels, [first, *others], strict=True))
        )

    def _predict_with_instances(
        self, bags: Samples, instances: Samples, batch: Batch
    ) -> MultiLabelPredictions:
        return self.predict_batch(bags, batch)


def select_labels(model: Model, label_column: str | None) -> Model:
    """Return the part of `model` for the labels in `label_column`. Other models are returned as is."""
    if not isinstance(model, MultiLabelModel) or label_column is None:
        return model
    selected = {}
    for name in parse_label_columns(label_column, model.labels):
        matches = match_headers(name, model.labels)
        if not matches:
            raise FeatboostError(
                f"{Option('label_column')}: the model has no label '{name}'. "
                f"{suggest_name(name, model.labels)}"
            )
        label_model = model.labels[matches[0]]
        selected[matches[0]] = replace(label_model, threads=model.threads, device=model.device)
    if not selected:
        raise FeatboostError(f"{Option('label_column', label_column)} names no label.")
    if len(selected) > 1:
        return MultiLabelModel.from_labels(selected)
    return next(iter(selected.values()))


def prefix_columns(
    label_name: str, columns: Mapping[str, Column], excluded_headers: Sequence[str]
) -> dict[str, Column]:
    """Return one label's `columns` under their headers in a table of several labels."""
    return {
        f"{label_name}_{header}": column
        for header, column in columns.items()
        if header not in excluded_headers
    }
