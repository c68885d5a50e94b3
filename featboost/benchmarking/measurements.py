"""Measurement of one backbone, or of one head on its features."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from featboost.backbones import Backbone, backbones
from featboost.config import Recipe
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import predict_folds
from featboost.evaluation.pipeline_spec import build_pipeline_spec
from featboost.evaluation.results import Scores
from featboost.evaluation.scoring import compute_scores
from featboost.execution import ExecutionContext
from featboost.extraction import update_store
from featboost.samples import Samples
from featboost.samples.splits import Split, check_no_backbone_overlap

# Values by column of benchmark.csv. An undefined score is None.
type Measurement = dict[str, str | int | float | None]


def summarize_seconds(name: str, seconds: Sequence[float]) -> Measurement:
    return {
        name: statistics.median(seconds),
        f"{name}_min": min(seconds),
        f"{name}_max": max(seconds),
    }


def time_backbone(
    samples: Samples, recipe: Recipe, thread_count: int, store_path: Path, repeat_count: int
) -> Measurement:
    """Time extraction in a new process: once with an empty graph cache, then `repeat_count` times."""
    from joblib.externals.loky import ProcessPoolExecutor

    backbone = backbones.get(recipe.extractor.backbone)
    with tempfile.TemporaryDirectory() as cache_directory, ProcessPoolExecutor(1) as executor:
        future = executor.submit(
            _time_extraction,
            samples,
            recipe,
            thread_count,
            store_path,
            repeat_count,
            backbone,
            cache_directory,
        )
        measurement: Measurement = future.result()
    return measurement


def _time_extraction(
    samples: Samples,
    recipe: Recipe,
    thread_count: int,
    store_path: Path,
    repeat_count: int,
    backbone: Backbone | None,
    cache_directory: str,
) -> Measurement:
    os.environ["FEATBOOST_CACHE"] = cache_directory
    if backbone:
        # A backbone that the user registered is unknown to a new process.
        backbones.setdefault(backbone.name, backbone)
    recipe = structs.replace(recipe, data=structs.replace(recipe.data, grouping=False))
    seconds = []
    for _ in range(1 + repeat_count):
        store_path.unlink(missing_ok=True)
        start_time = time.perf_counter()
        result = update_store(store_path, samples, recipe, ExecutionContext(thread_count))
        seconds.append(time.perf_counter() - start_time)
    network = result.store.card.network
    return {
        "weights": network.weights,
        "parameters": network.parameters,
        "input_size": network.size,
        "features": network.n_features,
        "device": result.device,
        "precision": result.store.card.precision,
        "extract_threads": result.threads,
        "cold_s": seconds[0],
        **summarize_seconds("warm_s", seconds[1:]),
    }


def time_head(
    name: str,
    dataset: Dataset,
    split: Split,
    recipe: Recipe,
    context: ExecutionContext,
    repeat_count: int,
) -> Measurement:
    """Time one fit per fold, or `repeat_count` fits of a single fold, each with all threads."""
    check_no_backbone_overlap(dataset.samples, split)
    spec = build_pipeline_spec(dataset, recipe, name)
    folds = split.folds if len(split.folds) > 1 else split.folds * repeat_count
    result = predict_folds(dataset, folds, spec, context.disable_progress(), in_parallel=False)
    rows = split.test_indices
    predictions = dataset.build_predictions(
        rows, result.outputs[: len(rows)], spec.positive_index, thresholds=None
    )
    scores = compute_scores(Scores, predictions, spec.positive_index, groups=None)
    return {
        **{key: getattr(scores, key) for key in dataset.target.metric_names},
        "head_threads": result.thread_count,
        **summarize_seconds("fit_s", result.fit_seconds),
        **summarize_seconds("predict_s", result.predict_seconds),
    }
