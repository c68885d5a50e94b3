"""What the images add to the covariates."""

from dataclasses import replace

import numpy as np

from featboost.bags.batch import select_covariates
from featboost.evaluation.cross_validation import cross_validate
from featboost.evaluation.fitting import CrossValidationResult, fit_pipelines
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.evaluation.results import CovariateScores, HazardRatio, Scores
from featboost.evaluation.run_result import RunResult
from featboost.evaluation.scoring import compute_differences, compute_scores
from featboost.evaluation.survival_statistics import compute_adjusted_hazard_ratios
from featboost.execution import ExecutionContext
from featboost.model import Predictions
from featboost.model.covariates import count_missing
from featboost.model.pipeline import CovariateBaseline
from featboost.samples.splits import Split


def run_covariate_ablation(
    result: RunResult, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> RunResult:
    """Score the same head on the same folds with only the covariates, and with only the images.

    The returned model also holds a final pipeline of the covariates alone, for `evaluate`.
    """
    dataset = result.dataset
    if not dataset.covariates:
        return result
    positive_index = spec.positive_index

    def build_predictions(validation: CrossValidationResult) -> Predictions:
        return dataset.build_predictions(
            split.test_indices, validation.outputs, positive_index, validation.thresholds
        )

    covariate_dataset = dataset.replace_features(dataset.features[:, :0], dataset.covariates)
    covariate_spec = replace(spec, name=spec.head, aggregator="identity", adjusts_sites=False)
    validation = cross_validate(covariate_dataset, split, covariate_spec, context)
    (final,) = fit_pipelines(covariate_dataset, [split.train_indices], covariate_spec, context)
    baseline = CovariateBaseline(
        final.head_name, final.replace_postprocessor(validation.postprocessor).pipeline
    )
    image_validation = cross_validate(replace(dataset, covariates={}), split, spec, context)
    scores = _compare_inputs(
        result, build_predictions(validation), build_predictions(image_validation), spec.seed
    )
    pipeline = replace(result.model.pipeline, covariate_baseline=baseline)
    result = replace(result, model=replace(result.model, pipeline=pipeline))
    return result.update_metrics(covariates=scores)


def score_covariate_baseline(result: RunResult, seed: int) -> RunResult:
    """Add the scores of the model's covariates-only pipeline on an external cohort."""
    dataset = result.dataset
    if not (dataset.covariates and len(result.test_indices)):
        return result
    baseline = result.model.pipeline.covariate_baseline
    if baseline is None:
        note = "For a comparison with the covariates alone, fit the model again with `classify`."
        return result.update_metrics(notes=[note])
    covariates = select_covariates(dataset.covariates, result.test_indices)
    no_features = np.empty((len(result.test_indices), 0), np.float32)
    outputs = baseline.pipeline.predict_aggregated(no_features, covariates)
    class_indices = baseline.pipeline.postprocessor.predict_class_indices(outputs)
    predictions = replace(result.predictions, outputs=outputs, called=class_indices)
    return result.update_metrics(covariates=_compare_inputs(result, predictions, None, seed))


def _compare_inputs(
    result: RunResult, covariates_only: Predictions, images_only: Predictions | None, seed: int
) -> CovariateScores:
    dataset = result.dataset
    metrics = result.metrics
    groups = dataset.groups[result.test_indices]
    positive_index = (
        metrics.classes.index(metrics.positive_class) if metrics.positive_class else None
    )
    differences = compute_differences(covariates_only, result.predictions, positive_index, groups)
    gain = differences.get(metrics.headline)
    auc_gain = differences.get("auc")
    image_scores = None
    hazard_ratios: tuple[HazardRatio, ...] = ()
    if images_only is not None:
        image_scores = compute_scores(Scores, images_only, positive_index, groups, seed)
    if images_only is not None and metrics.hazard_ratios:
        covariates = select_covariates(dataset.covariates, result.test_indices)
        hazard_ratios = compute_adjusted_hazard_ratios(images_only, covariates, groups)
    return CovariateScores(
        names=tuple(dataset.covariates),
        alone=compute_scores(Scores, covariates_only, positive_index, groups, seed),
        images_alone=image_scores,
        gain=gain.difference if gain else None,
        gain_interval=(gain.low, gain.high) if gain else (None, None),
        p_value=gain.p_value if gain else None,
        auc_gain=auc_gain.difference if auc_gain else None,
        auc_gain_interval=(auc_gain.low, auc_gain.high) if auc_gain else (None, None),
        auc_p_value=auc_gain.p_value if auc_gain else None,
        hazard_ratios=hazard_ratios,
        n_missing={name: count_missing(column) for name, column in dataset.covariates.items()},
    )
