"""Fitting pipelines on subsets of a dataset. Every learned part sees only its training rows."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from featboost.bags.aggregator import FittedAggregator, IdentityAggregator, TrainingFold
from featboost.bags.batch import select_covariates
from featboost.bags.registry import fit_aggregators
from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.pipeline_spec import AUTO, PipelineSpec
from featboost.execution import ExecutionContext
from featboost.heads import heads, import_head_library, make_head
from featboost.metrics.classification import FloatArray
from featboost.model.covariates import CovariateEncoder
from featboost.model.pipeline import Pipeline
from featboost.model.postprocessor import Postprocessor
from featboost.model.predictors import make_predictor
from featboost.samples.folds import Fold, make_inner_folds, make_k_folds, sample_stratified
from featboost.samples.table import IndexArray
from featboost.store import Features
from featboost.system import open_thread_pool

if TYPE_CHECKING:
    from featboost.heads.head import Head
    from featboost.heads.regression import Regression

_AUTO_CANDIDATES = {"class": ("lightgbm", "linear", "svm", "mlp")}
_DEFAULT_AUTO_CANDIDATES = ("lightgbm", "linear")
_MAX_SELECTION_ROWS = 4000
_MAX_PARALLEL_BYTES = 1_000_000_000
_PREDICTOR_CHECK_ROWS = 64


@dataclass(frozen=True, eq=False)
class FittedPipeline:
    """A pipeline, with the by-products of its fit.

    Attributes
    ----------
    pipeline : Pipeline
        What is scored in a fold, and what a model file holds.
    head_name : str
        The spec's name, or the head that "auto" selected.
    estimator : estimator
        The head that `pipeline.predictor` was converted from. Reports list its parameters.
    aggregated_features : array
        The aggregator's output for every row of the dataset, out-of-fold for training rows.
    fit_seconds : float
    """

    pipeline: Pipeline
    head_name: str
    estimator: Head | Regression
    aggregated_features: Features
    fit_seconds: float

    def predict_rows(self, dataset: Dataset, indices: IndexArray) -> FloatArray:
        """Return `pipeline.predict` of held-out rows, without reading their instances again."""
        return self.pipeline.predict_aggregated(
            self.aggregated_features[indices], select_covariates(dataset.covariates, indices)
        )

    def replace_postprocessor(self, postprocessor: Postprocessor) -> FittedPipeline:
        return replace(self, pipeline=replace(self.pipeline, postprocessor=postprocessor))


@dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """One spec's outputs for the test rows of each fold in turn.

    Attributes
    ----------
    name : str
    outputs : array
    fit_seconds, predict_seconds : tuple of float
        One value per fold.
    thread_count : int
        The threads that each fit used.
    fitted_pipelines : tuple of FittedPipeline
        One per fold.
    postprocessor : Postprocessor
        For a final pipeline that is fitted on all training rows.
    thresholds : array, optional
        The decision threshold of each test row.
    """

    name: str
    outputs: FloatArray
    fit_seconds: tuple[float, ...]
    predict_seconds: tuple[float, ...]
    thread_count: int
    fitted_pipelines: tuple[FittedPipeline, ...] = ()
    postprocessor: Postprocessor = field(default_factory=Postprocessor)
    thresholds: FloatArray | None = None

    @property
    def selected_heads(self) -> tuple[str, ...]:
        """The head that "auto" selected in each fold."""
        return tuple(fitted.head_name for fitted in self.fitted_pipelines if self.name == AUTO)


def fit_pipelines(
    dataset: Dataset,
    train_indices: Sequence[IndexArray],
    spec: PipelineSpec,
    context: ExecutionContext,
    in_parallel: bool = True,
) -> list[FittedPipeline]:
    """Fit one pipeline on each set of training rows. Their postprocessors are the identity.

    Parameters
    ----------
    dataset : Dataset
    train_indices : sequence of arrays
    spec : PipelineSpec
    context : ExecutionContext
    in_parallel : bool
        Run fits concurrently on one thread each where memory allows, which is faster than giving
        all threads to one fit at a time.

    Returns
    -------
    list of FittedPipeline
    """
    aggregations = prepare_aggregators(dataset, train_indices, spec, context)
    if spec.head != AUTO:
        import_head_library(spec.head)  # Keeps the import out of the timings.
    stage = f"Fitting {spec.name}"
    context.progress(stage, 0, len(train_indices))
    fitted_pipelines = []
    job_count = len(train_indices) if in_parallel else 1
    with open_worker_pool(dataset, job_count, context) as (pool, worker_context):
        futures = [
            pool.submit(_fit_pipeline, dataset, indices, *aggregation, spec, worker_context)
            for indices, aggregation in zip(train_indices, aggregations, strict=True)
        ]
        for future in futures:
            fitted_pipelines.append(future.result())
            context.progress(stage, len(fitted_pipelines), len(futures))
    return fitted_pipelines


def predict_folds(
    dataset: Dataset,
    folds: Sequence[Fold],
    spec: PipelineSpec,
    context: ExecutionContext,
    in_parallel: bool = True,
) -> CrossValidationResult:
    """Fit a pipeline on each fold, and return its uncalibrated outputs for the fold's test rows."""
    fitted_pipelines = fit_pipelines(
        dataset, [train for train, _ in folds], spec, context, in_parallel
    )

    def predict_fold(fitted: FittedPipeline, fold: Fold) -> tuple[FloatArray, float]:
        start_time = time.perf_counter()
        return fitted.predict_rows(dataset, fold[1]), time.perf_counter() - start_time

    with open_worker_pool(dataset, len(folds) if in_parallel else 1, context) as (pool, _):
        outputs, predict_seconds = zip(
            *pool.map(predict_fold, fitted_pipelines, folds), strict=True
        )
    return CrossValidationResult(
        spec.name,
        np.concatenate(outputs),
        tuple(fitted.fit_seconds for fitted in fitted_pipelines),
        predict_seconds,
        fitted_pipelines[-1].estimator.threads_,
        tuple(fitted_pipelines),
    )


def prepare_aggregators(
    dataset: Dataset,
    train_indices: Sequence[IndexArray],
    spec: PipelineSpec,
    context: ExecutionContext,
) -> list[tuple[FittedAggregator, float]]:
    """Return an aggregator and its fit time for each set of training rows.

    Those that `dataset.aggregation_cache` lacks are fitted together, in shared passes over the bags.
    """
    if spec.aggregator == IdentityAggregator.kind:
        return [(FittedAggregator(IdentityAggregator(), dataset.features), 0.0)] * len(
            train_indices
        )
    cache = dataset.aggregation_cache
    settings = (spec.aggregator, spec.seed, spec.adjusts_sites)
    keys = [
        (*settings, xxhash.xxh3_128_digest(np.r_[indices, dataset.groups]))
        for indices in train_indices
    ]
    pending = {key: rows for key, rows in zip(keys, train_indices, strict=True) if key not in cache}
    if pending:
        start_time = time.perf_counter()
        folds = [_make_training_fold(dataset, indices, spec) for indices in pending.values()]
        fitted = fit_aggregators(spec.aggregator, dataset.bag_statistics, folds, spec.seed, context)
        seconds = (time.perf_counter() - start_time) / len(pending)
        cache.update((key, (result, seconds)) for key, result in zip(pending, fitted, strict=True))
    return [cache[key] for key in keys]


def make_nested_folds(
    dataset: Dataset, train_indices: IndexArray, seed: int, fold_count: int = 3
) -> list[Fold]:
    """Return up to `fold_count` grouped folds within `train_indices`."""
    make_folds = make_inner_folds if dataset.target.has_classes else make_k_folds
    folds = make_folds(
        dataset.strata[train_indices], dataset.groups[train_indices], fold_count, seed
    )
    return [(train_indices[train], train_indices[test]) for train, test in folds if len(train) > 1]


@contextmanager
def open_worker_pool(
    dataset: Dataset, job_count: int, context: ExecutionContext
) -> Iterator[tuple[ThreadPoolExecutor, ExecutionContext]]:
    """Yield a pool for `job_count` fits on `dataset`, and the context of each worker."""
    from featboost.heads.head import limit_threads

    max_workers = min(job_count, context.thread_count)
    worker_count = min(max_workers, _MAX_PARALLEL_BYTES // (dataset.features.nbytes + 1))
    if 2 * worker_count <= max_workers:
        worker_count = 1
    # LightGBM's thread count is process-wide, and it crashes if concurrent fits set different ones.
    # The BLAS limit is process-wide too, so it is set here, around all workers.
    thread_count = 1 if worker_count > 1 else context.thread_count
    with limit_threads(thread_count), open_thread_pool(worker_count) as pool:
        yield pool, replace(context.disable_progress(), thread_count=thread_count)


def _make_training_fold(dataset: Dataset, indices: IndexArray, spec: PipelineSpec) -> TrainingFold:
    return TrainingFold.from_labels(
        indices,
        dataset.target.compute_response(dataset.samples.subset(indices)),
        dataset.strata[indices],
        dataset.groups[indices],
        spec.seed,
        dataset.target.is_nominal,
        dataset.sites.indices[indices] if dataset.sites and spec.adjusts_sites else None,
        has_noisy_response=dataset.target.estimator_kind == "survival",
    )


def _fit_pipeline(
    dataset: Dataset,
    indices: IndexArray,
    aggregation: FittedAggregator,
    aggregation_seconds: float,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> FittedPipeline:
    start_time = time.perf_counter()
    if spec.head == AUTO:
        spec = replace(spec, name=_select_head(dataset, indices, spec, context))
    covariates = select_covariates(dataset.covariates, indices)
    encoder = CovariateEncoder.fit(covariates)
    # Indexing would copy a matrix that can take gigabytes.
    is_all_rows = np.array_equal(indices, np.arange(len(dataset)))
    features = aggregation.features if is_all_rows else aggregation.features[indices]
    site_adjuster = None
    if spec.adjusts_sites:
        fold = _make_training_fold(dataset, indices, spec)
        site_adjuster, features = fold.adjust_head_inputs(features, spec.seed) or (None, features)
    design_matrix = encoder.append_to(features, covariates)
    estimator = make_head(
        spec.head,
        target=dataset.target.estimator_kind,
        threads=context.thread_count,
        seed=spec.seed,
        covariates=encoder.width,
    ).set_params(**spec.params)
    try:
        estimator.fit(design_matrix, dataset.labels[indices], dataset.groups[indices])
    except FeatboostError:
        raise
    except Exception as error:  # Each library has its own exception types for a bad parameter.
        raise FeatboostError(
            f"The head {spec.name} could not be fitted: {error}\n"
            "Check its params, or try another head."
        ) from error
    predictor = make_predictor(estimator, design_matrix[:_PREDICTOR_CHECK_ROWS])
    return FittedPipeline(
        Pipeline(aggregation.aggregator, encoder, predictor, site_adjuster=site_adjuster),
        spec.name,
        estimator,
        aggregation.features,
        aggregation_seconds + time.perf_counter() - start_time,
    )


def _select_head(
    dataset: Dataset, train_indices: IndexArray, spec: PipelineSpec, context: ExecutionContext
) -> str:
    """Return the candidate with the best primary score on folds within `train_indices`."""
    target = dataset.target
    candidates = _AUTO_CANDIDATES.get(target.estimator_kind, _DEFAULT_AUTO_CANDIDATES)
    names = [name for name in candidates if heads[name].supports_size(len(train_indices))]
    subsample = sample_stratified(dataset.strata[train_indices], _MAX_SELECTION_ROWS, spec.seed)
    folds = make_nested_folds(dataset, train_indices[subsample], spec.seed)
    if not folds:
        raise FeatboostError(
            f"There are too few groups to select a head on. Name one with {Option('head')}."
        )
    y_true = dataset.labels[np.concatenate([test for _, test in folds])]

    def score_head(name: str) -> float:
        outputs = predict_folds(dataset, folds, replace(spec, name=name), context).outputs
        score = target.build_metric(y_true, outputs).compute_scores()[target.metric_names[0]]
        return score if target.greater_is_better else -score

    return max(names, key=score_head)
