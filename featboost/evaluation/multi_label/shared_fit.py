"""Cross-validation of the default head for all labels at once."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from featboost.bags.aggregator import IdentityAggregator
from featboost.bags.batch import select_covariates
from featboost.config import HeadOptions
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import CrossValidationResult, open_worker_pool
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.execution import ExecutionContext
from featboost.heads.multi_label import MISSING_CLASS, fit_shared_classifiers
from featboost.heads.scoring import Probabilities
from featboost.model.covariates import CovariateEncoder
from featboost.model.pipeline import Pipeline
from featboost.model.postprocessor import Postprocessor, fit_temperature
from featboost.model.predictors import BoostedRidgePredictor
from featboost.samples.folds import Fold, make_k_folds
from featboost.samples.splits import Split
from featboost.samples.table import IndexArray
from featboost.targets import Target

_CALIBRATION_FOLD_COUNT = 3


@dataclass(frozen=True, eq=False)
class _FoldFit:
    """Each label's pipeline and its outputs for `test_indices`; None if training lacked a class."""

    test_indices: IndexArray
    pipelines: list[Pipeline | None]
    outputs: list[Probabilities | None]
    fit_seconds: float
    predict_seconds: float


def can_share_fits(target: Target, split: Split, specs: Sequence[PipelineSpec]) -> bool:
    """Return whether `cross_validate_jointly` implements all of `specs`."""
    return (
        target.is_nominal
        and split.kind != "unseen"
        and all(
            spec.name == HeadOptions().name
            and spec.aggregator == IdentityAggregator.kind
            and not (spec.params or spec.threshold_rule or spec.adjusts_sites)
            for spec in specs
        )
    )


def cross_validate_jointly(
    dataset: Dataset,
    labels: Sequence[IndexArray],
    strata: IndexArray,
    split: Split,
    specs: Sequence[PipelineSpec],
    context: ExecutionContext,
) -> list[tuple[CrossValidationResult, Pipeline]]:
    """Return each label's calibrated outputs for its own test rows, and its final pipeline.

    `labels` hold class indices for all rows of `dataset`, with `MISSING_CLASS` where there is none.
    """
    seed = specs[0].seed
    train_indices = split.train_indices
    is_single_fold = len(split.folds) == 1
    if is_single_fold:
        inner_folds = make_k_folds(
            strata[train_indices], dataset.groups[train_indices], _CALIBRATION_FOLD_COUNT, seed
        )
        extra_folds = [(train_indices[train], train_indices[test]) for train, test in inner_folds]
    else:
        extra_folds = [(train_indices, train_indices[:0])]
    folds = [*split.folds, *extra_folds]
    stage = f"Fitting {len(labels)} labels"
    context.progress(stage, 0, len(folds))
    fits: list[_FoldFit] = []
    with open_worker_pool(dataset, len(folds), context) as (pool, worker_context):
        fit_fold = partial(_fit_fold, dataset, labels, strata, seed, worker_context)
        for fit in pool.map(fit_fold, folds):
            fits.append(fit)
            context.progress(stage, len(fits), len(folds))
    test_fits = fits[: len(split.folds)]
    calibration_fits = fits[1:] if is_single_fold else test_fits
    final_fit = fits[0] if is_single_fold else fits[-1]

    results = []
    for index, (label, spec) in enumerate(zip(labels, specs, strict=True)):
        calibrate = partial(_fit_postprocessor, dataset, label, index, spec)
        outputs = []
        for fit in test_fits:
            fold_outputs = fit.outputs[index]
            assert fold_outputs is not None
            postprocessor = calibrate([other for other in calibration_fits if other is not fit])
            is_labelled = label[fit.test_indices] != MISSING_CLASS
            outputs.append(postprocessor.transform(fold_outputs)[is_labelled])
        pipeline = final_fit.pipelines[index]
        assert pipeline is not None
        pipeline = replace(pipeline, postprocessor=calibrate(calibration_fits))
        result = CrossValidationResult(
            spec.name,
            np.concatenate(outputs),
            tuple(fit.fit_seconds / len(labels) for fit in test_fits),
            tuple(fit.predict_seconds / len(labels) for fit in test_fits),
            worker_context.thread_count,
            postprocessor=pipeline.postprocessor,
        )
        results.append((result, pipeline))
    return results


def _fit_fold(
    dataset: Dataset,
    labels: Sequence[IndexArray],
    strata: IndexArray,
    seed: int,
    context: ExecutionContext,
    fold: Fold,
) -> _FoldFit:
    start_time = time.perf_counter()
    train, test = fold
    covariates = select_covariates(dataset.covariates, train)
    encoder = CovariateEncoder.fit(covariates)
    # Only a calibration fold can lack a class.
    usable = [
        index
        for index, label in enumerate(labels)
        if np.isin(np.arange(label.max() + 1), label[train]).all()
    ]
    classifiers = fit_shared_classifiers(
        encoder.append_to(dataset.features[train], covariates),
        [labels[index][train] for index in usable],
        strata[train],
        dataset.groups[train],
        seed,
        context.thread_count,
        encoder.width,
    )
    pipelines: list[Pipeline | None] = [None] * len(labels)
    for index, (ridge, booster) in zip(usable, classifiers, strict=True):
        predictor = BoostedRidgePredictor.from_booster(booster, ridge)
        pipelines[index] = Pipeline(IdentityAggregator(), encoder, predictor)
    fit_seconds = time.perf_counter() - start_time
    batch = dataset.read_batch(test) if len(test) else None
    outputs = [
        None if pipeline is None or batch is None else pipeline.predict(batch)
        for pipeline in pipelines
    ]
    predict_seconds = time.perf_counter() - start_time - fit_seconds
    return _FoldFit(test, pipelines, outputs, fit_seconds, predict_seconds)


def _fit_postprocessor(
    dataset: Dataset,
    label: IndexArray,
    label_index: int,
    spec: PipelineSpec,
    fits: Sequence[_FoldFit],
) -> Postprocessor:
    """Fit the temperature of one label on the labelled test rows of `fits`."""
    indices, outputs = [], []
    for fit in fits:
        is_labelled = label[fit.test_indices] != MISSING_CLASS
        if (fold_outputs := fit.outputs[label_index]) is not None and is_labelled.any():
            indices.append(fit.test_indices[is_labelled])
            outputs.append(fold_outputs[is_labelled])
    if not indices:
        return Postprocessor(None, spec.positive_index)
    rows = np.concatenate(indices)
    group_count = len(np.unique(dataset.groups[rows]))
    temperature = fit_temperature(np.concatenate(outputs), label[rows], group_count)
    return Postprocessor(temperature, spec.positive_index)
