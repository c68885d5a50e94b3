"""`featboost classify` and `featboost run`."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from featboost.api.evaluate import evaluate_model
from featboost.api.extract import extract_features, find_current_store_path, load_samples
from featboost.api.multi_label import classify_labels
from featboost.api.options import (
    Data,
    Stores,
    attach_stores,
    build_recipe,
    resolve_recipe,
)
from featboost.api.output_directory import OutputDirectory
from featboost.api.output_paths import build_store_name
from featboost.api.results import Run
from featboost.api.run_writer import (
    apply_extractor_card,
    index_training_images,
    prepare_run_directory,
    save_run,
)
from featboost.api.train import train_network
from featboost.auditing.likely_sites import check_likely_sites
from featboost.config import Recipe
from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import load_dataset
from featboost.evaluation.experiment import run_experiment
from featboost.evaluation.multi_label.selection import select_labels
from featboost.evaluation.pipeline_spec import check_recipe, resolve_head_names
from featboost.evaluation.selection import select_samples
from featboost.execution import ExecutionContext
from featboost.extraction.update import ExtractionCallback
from featboost.keywords import ClassifyKeywords, RunKeywords
from featboost.recipes import update_recipe
from featboost.samples.label_columns import defer_label_columns, resolve_label_columns
from featboost.store import FeatureStore
from featboost.system import OnEpoch, Progress, StrPath, discard_progress


def run(
    source: Data | FeatureStore | None = None,
    *,
    output: StrPath | None = None,
    data: Data | None = None,
    store: StrPath | None = None,
    progress: Progress = discard_progress,
    on_extracted: ExtractionCallback | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[RunKeywords],
) -> Run:
    """From images to scores, a model and a report.

    Parameters
    ----------
    source : path, DataFrame or FeatureStore, optional
        A directory of class directories, a manifest or a recipe. The default is a synthetic sample.
    output : path, optional
        The run directory. The default is a new one in runs/.
    data : path or DataFrame, optional
        The images for a recipe.
    store : path, optional
        The feature store to create or update.
    progress, on_extracted, on_epoch : callable, optional
        Called with each stage's (name, done, total), with the extraction's result, and after each
        training epoch.
    **options
        The flags of `featboost run`, such as `head`, `classes` and `threshold`; and `params`, a dict
        of parameters for the head.

    Returns
    -------
    Run

    Examples
    --------
    >>> classes = ["synthetic_benign", "synthetic_solid"]
    >>> run = featboost.run("tiles", output="study", classes=classes, threshold="sensitivity=0.9")
    >>> run.metrics.positive_class, run.metrics.threshold == run.model.card.threshold
    ('synthetic_solid', True)
    """
    recipe = resolve_recipe(source, data, options, RunKeywords)
    output_path = None if output is None else Path(output)
    if recipe.model:
        return evaluate_model(recipe.model, recipe, output_path, progress)
    if recipe.train:
        if store or options.get("head"):
            raise FeatboostError(
                f"{source} trains a network, so it takes no {Option('store')} or {Option('head')}."
            )
        return train_network(recipe, output_path, progress, on_epoch)
    if recipe.stores:
        return _classify_store_paths(recipe, output_path, progress)
    # Invalid options are rejected before the extraction, which can take hours.
    resolve_head_names(recipe.head, target=recipe.labels.target_name)
    name = f"{build_store_name(recipe)}-{recipe.head.name}"
    output_directory = prepare_run_directory(output_path, name, recipe)
    label_names = resolve_label_columns(recipe)
    extraction_recipe = defer_label_columns(recipe, label_names)
    samples = load_samples(extraction_recipe)
    if len(label_names) > 1:
        select_labels(samples, recipe, label_names, recipe.data.source)
    else:
        check_recipe(select_samples(samples, recipe, recipe.data.source), recipe)
    store_path = Path(store or find_current_store_path(recipe, samples))
    extraction = extract_features(store_path, samples, extraction_recipe, progress)
    if on_extracted:
        # The run reports the samples' own notes.
        notes = [note for note in extraction.notes if note not in samples.notes]
        on_extracted(replace(extraction, notes=notes))
    if recipe.data.path is None:
        recipe = update_recipe(recipe, {"data.path": samples.root})
    return _classify_stores(
        [extraction.store], recipe, output_directory, extraction.seconds, progress
    )


def classify(
    stores: Stores,
    *,
    output: StrPath | None = None,
    progress: Progress = discard_progress,
    **options: Unpack[ClassifyKeywords],
) -> Run:
    """Train and score heads on a store; write a model and a report.

    Parameters
    ----------
    stores : path or FeatureStore, or a list of them
        The features of several stores of the same images are concatenated.
    output : path, optional
        The run directory. The default is a new one in runs/.
    **options
        The flags of `featboost classify`, and `params` for the head. `labels` may be a DataFrame,
        or a list of two tables.

    Returns
    -------
    Run

    Examples
    --------
    >>> run = featboost.classify(featboost.extract("tiles"), head="linear", folds=3)
    >>> run.metrics.head, run.metrics.folds
    ('linear', 3)
    """
    recipe = attach_stores(build_recipe(options, ClassifyKeywords), stores)
    return _classify_store_paths(recipe, None if output is None else Path(output), progress)


def _classify_store_paths(recipe: Recipe, output: Path | None, progress: Progress) -> Run:
    stores = [FeatureStore(path) for path in recipe.stores]
    name = f"{stores[0].path.stem}-{recipe.head.name}"
    output_directory = prepare_run_directory(output, name, recipe)
    return _classify_stores(stores, recipe, output_directory, {}, progress)


def _classify_stores(
    stores: list[FeatureStore],
    recipe: Recipe,
    output_directory: OutputDirectory,
    seconds: dict[str, float],
    progress: Progress,
) -> Run:
    start_time = time.perf_counter()
    context = ExecutionContext.from_options(recipe.threads, progress, recipe.extractor.device)
    if len(label_names := resolve_label_columns(recipe, stores[0].samples)) > 1:
        return classify_labels(stores, label_names, recipe, output_directory, seconds, context)
    dataset = load_dataset(stores, recipe, context, partial(check_recipe, recipe=recipe))
    result = check_likely_sites(run_experiment(dataset, recipe, context))
    result = result.update_metrics(
        seconds=seconds | {"evaluation": time.perf_counter() - start_time}
    )
    index_training_images(result.model, dataset)
    return save_run(
        result, apply_extractor_card(recipe, stores[0].card), output_directory, progress
    )
