"""Cross-validation, with calibration and thresholds that never use a test row's own label."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import CrossValidationResult, make_nested_folds, predict_folds
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.execution import ExecutionContext
from featboost.metrics.classification import FloatArray
from featboost.model.postprocessor import Postprocessor, fit_temperature
from featboost.model.survival import BaselineHazard
from featboost.samples.folds import assign_folds
from featboost.samples.splits import Split
from featboost.samples.table import IndexArray

_MAX_CALIBRATION_ROWS = 5000
# Heads fitted on much less than the fold would score lower, and set the threshold too low.
_THRESHOLD_FOLD_COUNT = 5


def cross_validate(
    dataset: Dataset, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> CrossValidationResult:
    """Fit a complete pipeline on each fold of `split`, and predict the fold's test rows.

    Parameters
    ----------
    dataset : Dataset
    split : Split
    spec : PipelineSpec
    context : ExecutionContext

    Returns
    -------
    CrossValidationResult
        With calibrated outputs, and the postprocessor for a final pipeline.
    """
    result = predict_folds(dataset, split.folds, spec, context)
    if dataset.target.estimator_kind == "survival":
        return _add_baseline_hazard(dataset, split, result, spec, context)
    if not dataset.target.has_classes:
        return result
    partitions = _partition_test_rows(dataset, split, spec.seed)
    temperatures, final_temperature = _fit_temperatures(
        dataset, split, partitions, result, spec, context
    )
    raw_thresholds, final_raw_threshold = _select_thresholds(dataset, split, result, spec, context)

    outputs = np.empty_like(result.outputs)
    thresholds = np.empty(len(outputs)) if spec.threshold_rule else None
    postprocessors = []
    for partition, temperature in temperatures.items():
        is_member = partitions == partition
        fold_index = split.test_fold_indices[is_member.argmax()]
        postprocessor = _build_postprocessor(temperature, raw_thresholds[fold_index], spec)
        outputs[is_member] = postprocessor.transform(result.outputs[is_member])
        if thresholds is not None:
            thresholds[is_member] = postprocessor.threshold
        postprocessors.append(postprocessor)
    final_postprocessor = _build_postprocessor(final_temperature, final_raw_threshold, spec)
    if len(split.folds) == 1:
        postprocessors = [final_postprocessor]
    fitted_pipelines = tuple(
        fitted.replace_postprocessor(postprocessor)
        for fitted, postprocessor in zip(result.fitted_pipelines, postprocessors, strict=True)
    )
    return replace(
        result,
        outputs=outputs,
        fitted_pipelines=fitted_pipelines,
        postprocessor=final_postprocessor,
        thresholds=thresholds,
    )


def cross_validate_specs(
    dataset: Dataset, split: Split, specs: Sequence[PipelineSpec], context: ExecutionContext
) -> list[CrossValidationResult]:
    """Cross-validate the first of `specs`, and the others for comparison without a postprocessor."""
    primary = cross_validate(dataset, split, specs[0], context)
    return [primary, *(predict_folds(dataset, split.folds, spec, context) for spec in specs[1:])]


def _partition_test_rows(dataset: Dataset, split: Split, seed: int) -> IndexArray:
    """Return, for each test row, the partition whose rows share one postprocessor."""
    if split.kind != "unseen":
        return split.test_fold_indices
    # The backbone was trained on all training rows, so each test half calibrates the other.
    indices = split.test_indices
    return assign_folds(dataset.strata[indices], dataset.groups[indices], [0.5, 0.5], seed)


def _fit_temperatures(
    dataset: Dataset,
    split: Split,
    partitions: IndexArray,
    result: CrossValidationResult,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> tuple[dict[int, float | None], float | None]:
    """Return each partition's temperature, fitted on other groups, and the final pipeline's."""

    def fit_on_rows(outputs: FloatArray, indices: IndexArray) -> float:
        group_count = len(np.unique(dataset.groups[indices]))
        return fit_temperature(outputs, dataset.samples.class_indices[indices], group_count)

    keys: list[int] = np.unique(partitions).tolist()
    test_indices = split.test_indices
    if len(keys) > 1:
        return {
            key: fit_on_rows(result.outputs[partitions != key], test_indices[partitions != key])
            for key in keys
        }, fit_on_rows(result.outputs, test_indices)
    temperature = None
    if nested := _predict_nested_folds(dataset, split, result, spec, context):
        temperature = fit_on_rows(*nested)
    return dict.fromkeys(keys, temperature), temperature


def _predict_nested_folds(
    dataset: Dataset,
    split: Split,
    result: CrossValidationResult,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> tuple[FloatArray, IndexArray] | None:
    """Return held-out outputs for a single fold's training rows, and those rows, if there are any."""
    folds = (
        [] if split.kind == "unseen" else make_nested_folds(dataset, split.train_indices, spec.seed)
    )
    if not folds:
        return None
    row_counts = np.cumsum([len(test) for _, test in folds])
    folds = folds[: np.searchsorted(row_counts, _MAX_CALIBRATION_ROWS) + 1]
    inner_spec = replace(spec, name=result.fitted_pipelines[0].head_name)
    outputs = predict_folds(dataset, folds, inner_spec, context.disable_progress()).outputs
    return outputs, np.concatenate([test for _, test in folds])


def _add_baseline_hazard(
    dataset: Dataset,
    split: Split,
    result: CrossValidationResult,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> CrossValidationResult:
    """Fit the final pipeline's baseline hazard to held-out risks. No score depends on it."""
    held_out = None
    risks = getattr(result.fitted_pipelines[0].estimator, "held_out_risks_", None)
    if len(split.folds) == 1 and risks is not None:
        held_out = risks[:, None], split.folds[0][0]
    elif len(split.folds) == 1:
        # With very few events, a nested fold can have none to train on.
        with suppress(FeatboostError):
            held_out = _predict_nested_folds(dataset, split, result, spec, context)
    outputs, indices = held_out or (result.outputs, split.test_indices)
    baseline_hazard = BaselineHazard.fit(outputs[:, 0], *dataset.labels[indices].astype(float).T)
    postprocessor = Postprocessor(baseline_hazard=baseline_hazard)
    pipelines = result.fitted_pipelines
    if len(pipelines) == 1:
        pipelines = (pipelines[0].replace_postprocessor(postprocessor),)
    return replace(result, fitted_pipelines=pipelines, postprocessor=postprocessor)


def _select_thresholds(
    dataset: Dataset,
    split: Split,
    result: CrossValidationResult,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> tuple[list[float | None], float | None]:
    """Return uncalibrated thresholds: each fold's, from its inner folds, and the final pipeline's."""
    rule = spec.threshold_rule
    if rule is None or rule.kind == "fixed":
        return [None] * len(split.folds), None
    if split.kind == "unseen":
        raise FeatboostError(
            f"With {Option('split', 'unseen')} the backbone was trained on every training image, "
            f"so no threshold can be selected on them.\nPass a number as {Option('threshold')}."
        )

    def select_on_rows(outputs: FloatArray, indices: IndexArray) -> float:
        is_positive = dataset.labels[indices] == spec.positive_index
        return rule.select_threshold(outputs[:, spec.positive_index], is_positive)

    thresholds: list[float | None] = []
    for (train, _), fitted in zip(split.folds, result.fitted_pipelines, strict=True):
        context.progress("Choosing the threshold", len(thresholds), len(split.folds))
        outputs = np.empty((0, 2))
        if folds := make_nested_folds(dataset, train, spec.seed, _THRESHOLD_FOLD_COUNT):
            inner_spec = replace(spec, name=fitted.head_name)
            outputs = predict_folds(dataset, folds, inner_spec, context.disable_progress()).outputs
        indices = np.concatenate([train[:0], *(test for _, test in folds)])
        thresholds.append(select_on_rows(outputs, indices))
    if len(split.folds) == 1:
        return thresholds, thresholds[0]
    return thresholds, select_on_rows(result.outputs, split.test_indices)


def _build_postprocessor(
    temperature: float | None, raw_threshold: float | None, spec: PipelineSpec
) -> Postprocessor:
    postprocessor = Postprocessor(temperature, spec.positive_index)
    if raw_threshold is not None:
        # Calibration preserves the order of two classes' scores, so it maps the threshold too.
        calibrated = postprocessor.transform(np.array([[1 - raw_threshold, raw_threshold]]))
        return replace(postprocessor, threshold=float(calibrated[0, 1]))
    if spec.threshold_rule:
        return replace(postprocessor, threshold=spec.threshold_rule.value)
    return postprocessor
