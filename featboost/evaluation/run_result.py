"""A run's test predictions, with everything that was measured on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import Recipe
from featboost.errors import Option
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import CrossValidationResult, FittedPipeline
from featboost.evaluation.results import (
    BagMetadata,
    Evaluation,
    EvaluationWarning,
    HeadScores,
    LeakageFreeScores,
    WarningKind,
)
from featboost.evaluation.scoring import build_evaluation, build_extractor_metadata, compute_scores
from featboost.evaluation.thresholds import parse_threshold_rule
from featboost.model import Model, Predictions
from featboost.samples import make_string_array
from featboost.samples.folds import count_groups_per_class
from featboost.samples.labels import get_column
from featboost.samples.normalization import format_duplicate_group
from featboost.samples.splits import Split
from featboost.samples.table import GroupIdSource, IndexArray
from featboost.targets.protocol import Columns

_PREDICTION_COLUMNS = ("path", "prediction", "confidence", "risk_group", "unfamiliar")


@dataclass(frozen=True, eq=False)
class RunResult:
    """A finished run.

    Attributes
    ----------
    dataset : Dataset
    test_indices : array
        The dataset's rows that `predictions` are of. No pipeline predicted a row that it trained on.
    predictions : Predictions
    metrics : Evaluation
    model : Model
    fitted_pipelines : tuple of FittedPipeline
        One per fold.
    train_indices : array
        The rows that `model` was fitted on.
    excluded_row_counts : mapping of str to int
        The dataset's rows that are in neither set, by reason.
    fold_numbers : tuple of int
        The value in the column "fold" for each of `fitted_pipelines`.
    """

    dataset: Dataset
    test_indices: IndexArray
    predictions: Predictions
    metrics: Evaluation
    model: Model
    fitted_pipelines: tuple[FittedPipeline, ...] = ()
    train_indices: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))
    excluded_row_counts: Mapping[str, int] = field(default_factory=dict)
    fold_numbers: tuple[int, ...] = (0,)

    def get_fold_index(self, prediction_index: int) -> int:
        """Return the index in `fitted_pipelines` of the fold that tested a prediction."""
        return self.fold_numbers.index(self.predictions.extra_columns["fold"][prediction_index])

    def get_fold_model(self, prediction_index: int) -> Model:
        """Return the model with the pipeline that made the prediction at `prediction_index`."""
        if len(self.fitted_pipelines) < 2:
            return self.model
        fold_index = self.get_fold_index(prediction_index)
        return replace(self.model, pipeline=self.fitted_pipelines[fold_index].pipeline)

    def update_metrics(
        self,
        warnings: Sequence[EvaluationWarning] = (),
        notes: Sequence[str] = (),
        **fields: object,
    ) -> Self:
        """Return a copy with `warnings` and `notes` appended, and other `fields` replaced."""
        metrics = structs.replace(
            self.metrics,
            warnings=(*self.metrics.warnings, *warnings),
            notes=(*self.metrics.notes, *notes),
            **fields,
        )
        return replace(self, metrics=metrics)


def build_run_result(
    dataset: Dataset,
    split: Split,
    results: Sequence[CrossValidationResult],
    model: Model,
    is_out_of_distribution: NDArray[np.bool_],
    recipe: Recipe,
) -> RunResult:
    """Score the test predictions of each of `results`. The first gives the primary scores."""
    primary = results[0]
    test_indices = split.test_indices
    groups = dataset.groups[test_indices]
    positive_class = model.card.positive
    positive_index = None if positive_class is None else dataset.classes.index(positive_class)
    fold_numbers = split.fold_numbers or tuple(range(len(split.folds)))
    columns = build_result_columns(dataset, recipe.labels.subgroups)
    columns = {name: values[test_indices] for name, values in columns.items()}
    predictions = replace(
        dataset.build_predictions(
            test_indices, primary.outputs, positive_index, primary.thresholds
        ),
        unfamiliar=is_out_of_distribution,
        extra_columns=columns | {"fold": np.array(fold_numbers)[split.test_fold_indices]},
    )
    metrics = build_evaluation(
        predictions,
        groups,
        positive_class,
        recipe.seed,
        primary.thresholds,
        recipe.labels.subgroups,
    )
    leakage_free = _score_without_leaks(predictions, split, positive_index, recipe.seed)
    _, is_positive_guessed = dataset.target.resolve_positive_class(
        dataset.classes, recipe.labels.positive, dataset.samples.source
    )
    card = structs.replace(model.card, is_positive_guessed=is_positive_guessed)
    model = replace(model, card=card)
    run_result = RunResult(
        dataset,
        test_indices,
        predictions,
        metrics,
        model,
        primary.fitted_pipelines,
        split.train_indices,
        split.excluded_counts,
        fold_numbers,
    )
    return run_result.update_metrics(
        _build_warnings(model, leakage_free, len(test_indices)),
        _build_notes(dataset, split, primary, positive_index, recipe),
        **describe_model(model, dataset, recipe.seed, primary.fitted_pipelines),
        split=split.kind,
        folds=len(split.folds),
        kept_apart=split.description,
        without_relatives=leakage_free,
        head=primary.name,
        temperature=primary.postprocessor.temperature,
        heads=build_head_scores(dataset, split, results, positive_index),
    )


def build_head_scores(
    dataset: Dataset,
    split: Split,
    results: Sequence[CrossValidationResult],
    positive_index: int | None,
) -> tuple[HeadScores, ...]:
    """Return the scores and timings of each of `results`, without intervals."""
    return tuple(
        compute_scores(
            HeadScores,
            dataset.build_predictions(
                split.test_indices, result.outputs, positive_index, result.thresholds
            ),
            positive_index,
            None,
            name=result.name,
            fit_seconds=fmean(result.fit_seconds),
            predict_seconds=fmean(result.predict_seconds),
            threads=result.thread_count,
            chosen=result.selected_heads,
        )
        for result in results
    )


def describe_model(
    model: Model, dataset: Dataset, seed: int, fitted_pipelines: Sequence[FittedPipeline] = ()
) -> dict[str, object]:
    """Return the fields of `Evaluation` that describe the model and the dataset."""
    ids = dataset.samples.ids
    has_slides = GroupIdSource.SLIDE in ids
    has_volumes = GroupIdSource.VOLUME in ids and not has_slides
    unit: str = dataset.unit
    if has_volumes:
        unit = {"slides": "volumes", "tiles": "slices"}.get(unit, unit)
    return {
        "schema": dataset.samples.schema.to_model_schema(),
        "outcome_name": dataset.samples.schema.label_column or "",
        "n_images": len(dataset),
        "n_groups": len(np.unique(dataset.groups)),
        "bags": _describe_bags(model, dataset, has_volumes, fitted_pipelines),
        "threshold": model.card.threshold,
        "threshold_rule": model.card.threshold_rule,
        "unit": unit,
        "duplicates_searched": dataset.samples.is_searched and not has_slides,
        "extractors": tuple(map(build_extractor_metadata, dataset.cards)),
        "seed": seed,
    }


def build_result_columns(dataset: Dataset, subgroups: Sequence[str]) -> Columns:
    """Return the columns that a run's predictions.csv adds to that of `predict`, for every row."""
    samples = dataset.samples
    columns = dataset.target.build_label_columns(samples)
    columns["group"] = make_string_array(
        group_id or format_duplicate_group(index + 1)
        for group_id, index in zip(samples.groups, dataset.groups.tolist(), strict=True)
    )
    columns["fold"] = np.zeros(len(dataset), np.intp)
    if samples.is_tile.any():
        columns["x"], columns["y"] = samples.coords.T
    columns["hash"] = samples.hashes
    columns["leakage_group"] = dataset.groups
    reserved_names = {*columns, *_PREDICTION_COLUMNS}
    for name in filter(None, (*subgroups, samples.schema.site_column)):
        is_reserved = name in reserved_names or name.startswith("p_")
        header = f"subgroup_{name}" if is_reserved else name
        columns[header] = get_column(samples, name, samples.source)
    return columns


def _describe_bags(
    model: Model, dataset: Dataset, has_volumes: bool, fitted_pipelines: Sequence[FittedPipeline]
) -> BagMetadata | None:
    reader = dataset.bag_statistics.reader
    if reader is None:
        return None
    files = reader.bags.files
    instance_unit: Literal["tiles", "slices", "images"] = "images"
    if has_volumes:
        instance_unit = "slices"
    elif files.samples.is_tile.any():
        instance_unit = "tiles"
    kind = model.pipeline.aggregator.kind
    aggregators = [fitted.pipeline.aggregator for fitted in fitted_pipelines]
    return BagMetadata(
        pooling={"identity": "predictions", "mean": "pooled"}.get(kind, kind),
        parts=instance_unit,
        n_parts=int(files.sizes.sum()),
        folds_of_means=sum(
            aggregator.is_mean and aggregator.kind != "mean" for aggregator in aggregators
        ),
    )


def _build_notes(
    dataset: Dataset,
    split: Split,
    primary: CrossValidationResult,
    positive_index: int | None,
    recipe: Recipe,
) -> list[str]:
    notes = [*dataset.samples.notes, *split.notes]
    if dataset.classes and primary.postprocessor.temperature is None:
        notes.append("There are too few groups to calibrate on, so probabilities are uncalibrated.")
    if any(card.network.has_random_weights for card in dataset.cards):
        notes.append("The backbone has random weights: the scores do not apply to pretrained ones.")
    rule = parse_threshold_rule(recipe.head.threshold)
    if rule and positive_index is not None:
        train_indices = split.train_indices
        counts = count_groups_per_class(
            dataset.strata[train_indices], dataset.groups[train_indices]
        )
        notes += rule.describe_shortfall(counts[positive_index], counts[1 - positive_index])
    return notes


def _build_warnings(
    model: Model, leakage_free: LeakageFreeScores | None, test_count: int
) -> list[EvaluationWarning]:
    warnings = []
    if leakage_free:
        text = (
            f"LEAK: {leakage_free.n_left_out:,} of the {test_count:,} test images have a "
            "near-duplicate or a sample of their group in the training set. "
            f"{Option('split', 'grouped')} prevents that."
        )
        warnings.append(EvaluationWarning(kind=WarningKind.LEAK, text=text))
    if model.card.is_positive_guessed:
        warnings.append(build_positive_class_warning(model.card.positive))
    return warnings


def build_positive_class_warning(positive_class: str | None) -> EvaluationWarning:
    text = (
        f"The class names do not say which is the disease, so '{positive_class}' is only a guess at "
        "the positive class. Sensitivity and specificity swap with it: choose it with "
        f"{Option('positive')}."
    )
    return EvaluationWarning(kind=WarningKind.POSITIVE_GUESSED, text=text)


def _score_without_leaks(
    predictions: Predictions, split: Split, positive_index: int | None, seed: int
) -> LeakageFreeScores | None:
    """Score the test rows whose group is not in training, or return None if that is all of them."""
    is_leaked = split.has_group_in_training()
    if not is_leaked.any():
        return None
    if is_leaked.all():
        return LeakageFreeScores(n_left_out=len(is_leaked))
    retained = predictions.take(~is_leaked)
    counts = {name: int((retained.samples.labels == name).sum()) for name in retained.classes}
    tested_classes = predictions.samples.classes
    return compute_scores(
        LeakageFreeScores,
        retained,
        positive_index,
        split.groups[split.test_indices[~is_leaked]],
        seed,
        n_left_out=int(is_leaked.sum()),
        classes_left_out=tuple(
            name for name, count in counts.items() if not count and name in tested_classes
        ),
        n_per_class=counts,
    )
