"""From a trained network's features to the scores and the model that `classify` would give."""

import time
from dataclasses import replace

import numpy as np

from featboost.config import Recipe
from featboost.engines import Graph
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.experiment import build_model
from featboost.evaluation.fitting import CrossValidationResult, fit_pipelines
from featboost.evaluation.pipeline_spec import PipelineSpec, build_pipeline_spec
from featboost.evaluation.run_result import RunResult, build_run_result
from featboost.evaluation.sites import add_site_baseline
from featboost.execution import ExecutionContext
from featboost.heads.spec import LINEAR_HEAD
from featboost.model.pipeline import Pipeline
from featboost.model.postprocessor import Postprocessor, fit_temperature
from featboost.model.predictors import LinearPredictor
from featboost.model.provenance import Provenance
from featboost.model.survival import BaselineHazard
from featboost.samples.table import IndexArray
from featboost.store import ExtractorCard, Features
from featboost.training.data_split import TrainingSplit


def evaluate_network(
    data_split: TrainingSplit,
    features: Features,
    predictor: LinearPredictor | None,
    graph: Graph,
    card: ExtractorCard,
    recipe: Recipe,
    context: ExecutionContext,
    training_seconds: float,
) -> RunResult:
    """Build the pipeline on a trained network, and score it on the test rows.

    `features` are those of `data_split.labelled_rows`. If `predictor`, the network's own last layer,
    is None, the linear head is fitted on the training rows.
    """
    split, rows = data_split.split, data_split.labelled_rows
    assert split
    dataset = Dataset.from_features(
        data_split.samples.subset(rows), features, (card,), data_split.target
    )
    spec = build_pipeline_spec(dataset, recipe, LINEAR_HEAD)
    train = np.flatnonzero(np.isin(rows, data_split.train_rows))
    validation = np.flatnonzero(np.isin(rows, data_split.validation_rows))
    if predictor is None:
        pipeline = fit_pipelines(dataset, [train], spec, context.disable_progress())[0].pipeline
    else:
        pipeline = Pipeline.from_predictor(predictor, Postprocessor())
    if dataset.target.has_classes:
        postprocessor = _fit_postprocessor(pipeline, dataset, validation, spec)
        pipeline = replace(pipeline, postprocessor=postprocessor)
    elif recipe.labels.events:
        # The network has memorized its training rows, so only the others calibrate its risks.
        held_out = np.concatenate([validation, split.test_indices])
        risks = pipeline.predict(dataset.read_batch(held_out))[:, 0]
        baseline_hazard = BaselineHazard.fit(risks, *dataset.labels[held_out].astype(float).T)
        pipeline = replace(pipeline, postprocessor=Postprocessor(baseline_hazard=baseline_hazard))

    start_time = time.perf_counter()
    outputs = pipeline.predict(dataset.read_batch(split.test_indices))
    threshold = pipeline.postprocessor.threshold
    result = CrossValidationResult(
        spec.name,
        outputs,
        fit_seconds=(training_seconds,),
        predict_seconds=(time.perf_counter() - start_time,),
        thread_count=context.thread_count,
        postprocessor=pipeline.postprocessor,
        thresholds=None if threshold is None else np.full(len(outputs), threshold),
    )
    # A network embeds its training images closer together than new ones, so the
    # out-of-distribution threshold must also admit the validation images.
    fitted_split = replace(split, folds=[(train, split.test_indices)])
    model, is_out_of_distribution = build_model(
        dataset, fitted_split, pipeline, spec, (graph,), context, features[validation]
    )
    provenance = Provenance.from_samples(data_split.samples.subset(data_split.development_rows))
    model = replace(model, provenance=provenance)
    run_result = build_run_result(dataset, split, [result], model, is_out_of_distribution, recipe)
    return add_site_baseline(run_result, split, spec, context)


def _fit_postprocessor(
    pipeline: Pipeline, dataset: Dataset, validation: IndexArray, spec: PipelineSpec
) -> Postprocessor:
    """Fit the temperature and any threshold on the `validation` rows."""
    probabilities = pipeline.predict(dataset.read_batch(validation))
    y_true = dataset.samples.class_indices[validation]
    group_count = len(np.unique(dataset.groups[validation]))
    temperature = fit_temperature(probabilities, y_true, group_count)
    postprocessor = Postprocessor(temperature, spec.positive_index)
    if spec.threshold_rule is None:
        return postprocessor
    scores = postprocessor.transform(probabilities)[:, spec.positive_index]
    threshold = spec.threshold_rule.select_threshold(scores, y_true == spec.positive_index)
    return replace(postprocessor, threshold=threshold)
