"""From a dataset and a recipe to test predictions, scores and the final model."""

from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import Recipe
from featboost.engines import Graph, find_graph
from featboost.errors import FeatboostError
from featboost.evaluation.baselines import (
    score_instance_count,
    score_published_split,
    score_random_split,
)
from featboost.evaluation.covariate_ablation import run_covariate_ablation
from featboost.evaluation.cross_validation import cross_validate_specs
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import (
    CrossValidationResult,
    FittedPipeline,
    fit_pipelines,
    open_worker_pool,
    prepare_aggregators,
)
from featboost.evaluation.pipeline_spec import (
    PipelineSpec,
    build_pipeline_spec,
    resolve_head_names,
)
from featboost.evaluation.repeats import add_repeats
from featboost.evaluation.results import RandomSplitScores
from featboost.evaluation.run_result import RunResult, build_run_result
from featboost.evaluation.sites import add_site_baseline
from featboost.execution import ExecutionContext
from featboost.model import Model, ModelCard
from featboost.model.out_of_distribution import TrainingDistribution
from featboost.model.pipeline import Pipeline
from featboost.model.provenance import Provenance
from featboost.samples.column_request import DEFAULT_LABEL_COLUMN
from featboost.samples.labels import is_synthetic
from featboost.samples.splits import Split
from featboost.samples.table import GroupIdSource
from featboost.store import ExtractorCard, Features
from featboost.store.card import IMPORTED
from featboost.system import Progress, get_library_versions


def run_experiment(dataset: Dataset, recipe: Recipe, context: ExecutionContext) -> RunResult:
    """Cross-validate the recipe's heads on the same folds, and fit the final model.

    The first head gives the primary score and the model, so test scores select nothing.

    Parameters
    ----------
    dataset : Dataset
    recipe : Recipe
    context : ExecutionContext

    Returns
    -------
    RunResult
    """
    split = dataset.make_split(recipe.split, recipe.seed)
    names, notes = resolve_head_names(recipe.head, len(split.train_indices), dataset.target.name)
    spec = build_pipeline_spec(dataset, recipe, names[0], recipe.head.params)
    # The final pipeline's aggregator shares the folds' passes over the bags.
    train_indices = [*(train for train, _ in split.folds), split.train_indices]
    prepare_aggregators(dataset, train_indices, spec, context)
    specs = [spec, *(build_pipeline_spec(dataset, recipe, name) for name in names[1:])]
    results = cross_validate_specs(dataset, split, specs, context)
    final, random_split = _fit_final_pipeline(dataset, split, spec, results[0], context)
    graphs = find_graphs(dataset.cards, notes, context.progress)
    model, is_out_of_distribution = build_model(
        dataset, split, final.pipeline, replace(spec, name=final.head_name), graphs, context
    )
    result = build_run_result(dataset, split, results, model, is_out_of_distribution, recipe)
    result = run_covariate_ablation(result, split, spec, context)
    result = result.update_metrics(
        notes=notes,
        random_split=random_split,
        as_published=score_published_split(dataset, split, spec, context),
        instance_count_baseline=score_instance_count(dataset, split, spec, context),
    )
    result = add_site_baseline(result, split, spec, context)
    return add_repeats(result, specs, recipe, context)


def build_model(
    dataset: Dataset,
    split: Split,
    pipeline: Pipeline,
    spec: PipelineSpec,
    graphs: tuple[Graph, ...],
    context: ExecutionContext,
    validation_features: Features | None = None,
) -> tuple[Model, NDArray[np.bool_]]:
    """Build the model of a pipeline that was fitted on `split.train_indices`.

    Parameters
    ----------
    validation_features : array, optional
        Features of further images that must count as in-distribution.

    Returns
    -------
    model : Model
    is_out_of_distribution : array of bool
        One value for each of `split.test_indices`.
    """
    from featboost.heads.head import limit_threads

    samples = dataset.samples
    train_indices = split.train_indices
    with limit_threads(context.thread_count):
        distribution, is_out_of_distribution = TrainingDistribution.fit(
            dataset.bag_statistics, train_indices, dataset.groups, spec.seed, validation_features
        )
    files = dataset.get_files(train_indices)
    schema = samples.schema.to_model_schema()
    if GroupIdSource.SLIDE in files.ids and dataset.cards[0].network.backbone != IMPORTED:
        # Stores of format version 2, and trainings, have no schema that says so.
        schema = structs.replace(schema, has_slide_scale=True)
    card = ModelCard(
        classes=dataset.classes,
        head=spec.name,
        extractors=dataset.cards,
        trained_on=dataset.unit,
        n_images=len(train_indices),
        synthetic=is_synthetic(samples),
        versions=get_library_versions(),
        positive=None if spec.positive_index is None else dataset.classes[spec.positive_index],
        threshold_rule=str(spec.threshold_rule) if spec.threshold_rule else None,
        target=dataset.target.name,
        label_column=samples.schema.label_column or DEFAULT_LABEL_COLUMN,
        event_column=samples.schema.event_column,
        schema=schema,
    )
    provenance = Provenance.from_samples(files)
    model = Model(card, graphs, pipeline, distribution, provenance, context.thread_count)
    return model, is_out_of_distribution[split.test_indices]


def _fit_final_pipeline(
    dataset: Dataset,
    split: Split,
    spec: PipelineSpec,
    primary: CrossValidationResult,
    context: ExecutionContext,
) -> tuple[FittedPipeline, RandomSplitScores | None]:
    """Return the final pipeline and the random-split scores, which two cores compute concurrently."""
    stage = "Fitting the final model"
    context.progress(stage, 0, 1)
    postprocessor = primary.postprocessor
    if len(split.folds) == 1:
        (final,) = primary.fitted_pipelines
        random_split = score_random_split(
            dataset,
            split,
            replace(spec, name=final.head_name),
            postprocessor,
            context.disable_progress(),
        )
    else:
        job_count = 2 if context.thread_count == 2 else 1
        with open_worker_pool(dataset, job_count, context) as (pool, worker_context):
            fit = pool.submit(fit_pipelines, dataset, [split.train_indices], spec, worker_context)
            random_split = pool.submit(
                score_random_split, dataset, split, spec, postprocessor, worker_context
            ).result()
            final = fit.result()[0].replace_postprocessor(postprocessor)
    context.progress(stage, 1, 1)
    return final, random_split


def find_graphs(
    cards: tuple[ExtractorCard, ...], notes: list[str], progress: Progress
) -> tuple[Graph, ...]:
    """Return the networks that computed the features, or none and a note if one is unavailable."""
    graphs = []
    for card in cards:
        try:
            if card.network.backbone == IMPORTED:
                raise FeatboostError("Its features came from another tool.")
            graph = find_graph(card.to_options(), progress, download=False)
            if differences := card.describe_differences(structs.replace(card, network=graph.card)):
                raise FeatboostError(f"The store was made with {'; '.join(differences)}.")
        except FeatboostError as error:
            notes.append(
                f"The model holds no network, and predicts from stores only. {error.cause}"
            )
            return ()
        graphs.append(graph)
    return tuple(graphs)
