"""`featboost evaluate`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from msgspec import structs

from featboost.api.extract import load_samples
from featboost.api.multi_label import write_label_predictions, write_label_run
from featboost.api.options import (
    Data,
    Stores,
    attach_stores,
    build_recipe,
    check_argument_type,
    is_stores,
)
from featboost.api.output_directory import OutputDirectory
from featboost.api.output_paths import get_data_name
from featboost.api.predict import resolve_model
from featboost.api.results import Run
from featboost.api.run_writer import complete_metrics, prepare_run_directory, stage_run, write_run
from featboost.config import Recipe
from featboost.duplicates.thumbnail_cache import ThumbnailCache
from featboost.engines.archive import MODEL_FILE
from featboost.errors import FeatboostError
from featboost.evaluation.cohort_overlap import (
    check_overlap_is_detectable,
    mark_known_samples,
    mark_near_duplicates,
)
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.external import (
    apply_model_options,
    match_model_classes,
    score_external_cohort,
)
from featboost.evaluation.multi_label.selection import attribute_errors, join_label_tables
from featboost.evaluation.multi_label.summary import LabelResult
from featboost.evaluation.selection import (
    SampleSelection,
    describe_skipped_files,
    read_sample_table,
    select_samples,
)
from featboost.evaluation.subgroups import split_by_level
from featboost.execution import ExecutionContext
from featboost.extraction.change_detection import assign_known_hashes
from featboost.extraction.cohort_scale import adapt_extractors
from featboost.extraction.concatenation import FeatureReader, make_concatenated_reader
from featboost.extraction.extractor import build_bad_files_error
from featboost.keywords import EvaluateKeywords
from featboost.model import Model
from featboost.model.embedding import embed_samples
from featboost.model.inputs import open_matching_stores
from featboost.model.multi_label import MultiLabelModel, select_labels
from featboost.model.slide_scale import check_has_slide_scale
from featboost.recipes import update_recipe
from featboost.samples import Samples, make_string_array
from featboost.samples.design_columns import read_sites
from featboost.samples.label_columns import defer_label_columns
from featboost.samples.labels import apply_training_schema
from featboost.samples.normalization import normalize_key
from featboost.samples.table import GroupIdSource
from featboost.system import Progress, StrPath, discard_progress


class _Cohort(NamedTuple):
    table: Samples
    read_features: FeatureReader
    unreadable_count: int


def evaluate(
    model: StrPath | Model | Run,
    data: Data | Stores,
    *,
    output: StrPath | None = None,
    progress: Progress = discard_progress,
    **options: Unpack[EvaluateKeywords],
) -> Run:
    """Score a fitted model on an external cohort.

    Training images, their near-duplicates and their patients are counted and excluded.
    If patient overlap cannot be checked, that is an error unless `allow_unchecked_overlap` is true.

    Parameters
    ----------
    model : path, Model or Run
    data : path, DataFrame or FeatureStore
        A directory of class directories, a manifest, or a store of the model's extractor.
    output : path, optional
        The run directory. The default is a new one in runs/.
    **options
        The flags of `featboost evaluate`, such as `label_map` and `subgroups`.

    Returns
    -------
    Run

    Examples
    --------
    >>> model = featboost.run("tiles").model
    >>> featboost.evaluate(model, "other-tiles").metrics.n_test
    45
    >>> featboost.evaluate(model, "tiles").metrics.left_out.n_trained_on
    90
    """
    check_argument_type(model, "a model or a run", Model)
    if is_stores(data):
        recipe = attach_stores(build_recipe(options, EvaluateKeywords), data)
    else:
        recipe = build_recipe(options, EvaluateKeywords, data)
    model = model.model if isinstance(model, Run) else model
    if not isinstance(model, Model):
        recipe = structs.replace(recipe, model=os.fspath(model))
    if options.get("mpp") or options.get("tile_size"):
        model = resolve_model(model, recipe.threads, recipe.extractor.device)
        model = model.with_slide_scale(options.get("mpp"), options.get("tile_size"))
    return evaluate_model(model, recipe, None if output is None else Path(output), progress)


def evaluate_model(
    model: StrPath | Model, recipe: Recipe, output: Path | None, progress: Progress
) -> Run:
    """Run `evaluate` with the options of `recipe`."""
    context = ExecutionContext.from_options(recipe.threads, progress)
    model = resolve_model(model, context.thread_count, recipe.extractor.device)
    model = select_labels(model, recipe.data.label_column)
    name = Path(recipe.stores[0]).stem if recipe.stores else get_data_name(recipe)
    output_directory = prepare_run_directory(output, f"{name}-evaluation", recipe)
    recipe = apply_model_options(recipe, model)
    if isinstance(model, MultiLabelModel):
        return _evaluate_labels(model, recipe, output_directory, context)
    cohort = _load_cohort(model, recipe, context)
    dataset, overlap_obstacle = _build_dataset(model, cohort, recipe, context)
    result, excluded = score_external_cohort(model, dataset, recipe, context, overlap_obstacle)
    # The recipe names the run's own copy of the model, so it works if the original is moved.
    with stage_run(output_directory, structs.replace(recipe, model=MODEL_FILE)) as directory:
        result = write_run(result, recipe, directory, progress)
        if len(excluded):
            excluded.to_csv(directory / "left-out.csv")
    return Run(output_directory.path, result.metrics, model)


def _evaluate_labels(
    model: MultiLabelModel,
    recipe: Recipe,
    output_directory: OutputDirectory,
    context: ExecutionContext,
) -> Run:
    """Embed the cohort and find its overlap with training once, and then score each label."""
    names = list(model.labels)
    cohort_recipe = update_recipe(
        defer_label_columns(recipe, names), {"data.label_column": names[0]}
    )
    first_model = replace(model.labels[names[0]], threads=model.threads, device=model.device)
    cohort = _load_cohort(first_model, cohort_recipe, context)
    table, recipes = join_label_tables(cohort.table, recipe, names, _get_source_name(recipe))
    results, exclusions = {}, {}
    group_indices: dict[str, int] = {}
    for name, label_model in model.labels.items():
        label_table = replace(table, training_schema=label_model.card.training_schema)
        with attribute_errors(name):
            dataset, overlap_obstacle = _build_dataset(
                label_model, cohort._replace(table=label_table), recipes[name], context
            )
            # The labels share one table of predictions, so they must number the groups alike.
            link_ids = dataset.samples.ids[GroupIdSource.RECORDED_LINKS]
            groups = [group_indices.setdefault(link, len(group_indices)) for link in link_ids]
            dataset = replace(dataset, groups=np.array(groups))
            result, exclusions[name] = score_external_cohort(
                label_model, dataset, recipes[name], context, overlap_obstacle
            )
        results[name] = LabelResult.from_run_result(complete_metrics(result, recipe))
    with stage_run(output_directory, structs.replace(recipe, model=MODEL_FILE)) as directory:
        metrics = write_label_run(results, model, recipe, directory, {})
        if any(map(len, exclusions.values())):
            write_label_predictions(exclusions, directory / "left-out.csv")
    return Run(output_directory.path, metrics, model)


def _load_cohort(model: Model, recipe: Recipe, context: ExecutionContext) -> _Cohort:
    """Open or embed the cohort, and mark the samples that overlap the model's training set."""
    with ThumbnailCache() as thumbnails:
        if recipe.stores:
            cohort = _open_stores(model, recipe)
        else:
            cohort = _embed_images(model, recipe, thumbnails, context.progress)
        table = mark_known_samples(model, cohort.table, recipe, _get_source_name(recipe))
        return cohort._replace(
            table=mark_near_duplicates(model, table, recipe, context, thumbnails)
        )


def _build_dataset(
    model: Model, cohort: _Cohort, recipe: Recipe, context: ExecutionContext
) -> tuple[Dataset, str | None]:
    """Return the cohort's labelled rows, and what prevents the check for patient overlap."""
    selection = _select_cohort(model, cohort.table, recipe, cohort.unreadable_count)
    overlap_obstacle = check_overlap_is_detectable(
        model, selection.bags.files.samples, recipe, _get_source_name(recipe)
    )
    dataset = Dataset.from_selection(
        selection, cohort.read_features, model.card.extractors, context
    )
    return dataset, overlap_obstacle


def _get_source_name(recipe: Recipe) -> str:
    return recipe.stores[0] if recipe.stores else recipe.data.source


def _select_cohort(
    model: Model, table: Samples, recipe: Recipe, unreadable_count: int = 0
) -> SampleSelection:
    """Select the cohort's rows, with labels and covariates parsed as in training."""
    check_has_slide_scale(model.card, table)
    source = _get_source_name(recipe)
    selection = select_samples(
        table,
        recipe,
        source,
        is_training=False,
        unreadable_count=unreadable_count,
        has_ordered_classes=model.card.target == "ordinal",
    )
    samples = match_model_classes(selection.samples, model, source)
    for name in recipe.labels.subgroups:
        split_by_level(samples, name)
    read_sites(samples)
    covariates = model.pipeline.covariate_encoder.read(samples)
    return replace(selection, samples=samples, covariates=covariates)


def _open_stores(model: Model, recipe: Recipe) -> _Cohort:
    stores, *other_cohorts = open_matching_stores(recipe.stores, model.card.extractors)
    if other_cohorts:
        raise FeatboostError("Name one cohort's stores. `featboost merge` joins several into one.")
    table = apply_training_schema(read_sample_table(stores), model.card.training_schema)
    return _Cohort(table, make_concatenated_reader(stores), len(stores[0].skipped))


def _embed_images(
    model: Model, recipe: Recipe, thumbnails: ThumbnailCache, progress: Progress
) -> _Cohort:
    samples = assign_known_hashes(load_samples(recipe, model.card.training_schema), [])
    samples = _infer_class_from_directory(samples, model)
    # Invalid input is rejected before the embedding, which is slow.
    source = _get_source_name(recipe)
    selection = _select_cohort(model, mark_known_samples(model, samples, recipe, source), recipe)
    check_overlap_is_detectable(model, selection.bags.files.samples, recipe, source)
    extractors = list(adapt_extractors(model.extractors, samples))
    if recipe.data.grouping:
        extractors[0] = extractors[0].attach_thumbnail_cache(thumbnails, recipe.pixels)
    parts = list(embed_samples(samples, extractors, progress))
    failures = [reason for part in parts for reason in part.failures]
    if failures and not (recipe.data.skip_bad and len(failures) < len(samples)):
        raise build_bad_files_error(failures)
    table = Samples.concatenate([part.samples for part in parts])
    skipped = sorted(set(samples.paths) - set(table.paths))
    table = replace(table, notes=(*table.notes, *describe_skipped_files(skipped)))
    features = np.concatenate([part.features for part in parts])
    return _Cohort(table, features.__getitem__, len(skipped))


def _infer_class_from_directory(samples: Samples, model: Model) -> Samples:
    """Label unlabelled samples by a common parent directory that is named as a model's class."""
    if samples.classes or samples.source != samples.root:
        return samples
    names = [Path(samples.root).name, *Path(os.path.commonpath(list(samples.paths))).parts]
    class_keys = set(map(normalize_key, model.classes))
    matches = [name for name in names if normalize_key(name) in class_keys]
    if not matches:
        return samples
    return replace(samples, labels=make_string_array([matches[-1]] * len(samples)))
