"""`featboost benchmark`."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
from msgspec import structs

from featboost.api.extract import apply_study_window, load_samples
from featboost.api.options import Data, build_recipe
from featboost.api.output_paths import RUN_DIRECTORY, compute_short_hash, get_data_name, make_slug
from featboost.backbones import find_backbone
from featboost.backbones.applications import APPLICATIONS
from featboost.benchmarking.charts import write_charts
from featboost.benchmarking.measurements import Measurement, time_backbone, time_head
from featboost.benchmarking.state import BenchmarkState
from featboost.benchmarking.tables import build_footnotes, write_tables
from featboost.config import HeadOptions, Recipe
from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import Dataset, load_dataset
from featboost.evaluation.pipeline_spec import check_recipe, resolve_head_names
from featboost.evaluation.selection import SampleSelection, select_samples
from featboost.execution import ExecutionContext
from featboost.extraction import update_store
from featboost.extraction.change_detection import assign_known_hashes
from featboost.flags import split_names
from featboost.heads import list_installed_heads
from featboost.keywords import BenchmarkKeywords
from featboost.recipes import update_recipe
from featboost.samples import Samples
from featboost.samples.folds import sample_stratified
from featboost.samples.labels import is_synthetic
from featboost.samples.splits import Split
from featboost.samples.table import ARRAY_FIELDS, GroupIdSource
from featboost.store import FeatureStore
from featboost.system import Progress, StrPath, discard_progress, get_library_versions
from featboost.targets import TARGETS

if TYPE_CHECKING:
    import pandas

PAPER_BACKBONES = (
    *("vgg19", "vgg16", "alexnet", "inception-resnet-v2", "resnet50", "inception-v3"),
    *("googlenet", "mobilenet", "proposed-paper", "proposed"),
)
PAPER_HEADS = "svm,rf,adaboost,xgboost,lightgbm"

_MIN_LIMIT = 4


@dataclass(frozen=True)
class Benchmark:
    """The times and scores of each backbone with each head.

    Attributes
    ----------
    rows : list of dict
        The rows of benchmark.csv. A row that failed has an `error`.
    table : pandas.DataFrame
        The same rows.
    metric_name : str
        The score that the tables and charts show.
    method : str
        A description of the data, the split and the timing.
    notes : list of str
    output_directory : Path

    Examples
    --------
    >>> result = featboost.benchmark("tiles", backbones=["proposed"], heads=["linear"], repeats=1)
    >>> result.metric_name, result.table["head"].tolist()
    ('accuracy', ['linear'])
    """

    rows: list[Measurement]
    metric_name: str
    method: str
    notes: list[str]
    output_directory: Path

    @property
    def table(self) -> pandas.DataFrame:
        import pandas

        return pandas.DataFrame(self.rows)


def benchmark(
    data: Data | None = None,
    *,
    backbones: str | Sequence[str] | None = None,
    heads: str | Sequence[str] | None = None,
    repeats: int = 3,
    limit: int | None = None,
    output: StrPath | None = None,
    progress: Progress = discard_progress,
    **options: Unpack[BenchmarkKeywords],
) -> Benchmark:
    """Time and score backbones against heads, on the same folds.

    The same call resumes an interrupted one, and retries what failed.

    Parameters
    ----------
    data : path or DataFrame, optional
        A directory or a manifest. Without it, a synthetic sample is used.
    backbones : list of str, optional
        The default is the paper's ten, with random weights unless `weights="imagenet"`.
    heads : list of str, optional
        The default is those of the paper's five that support the target.
    repeats : int
        The number of timed extractions with a warm cache.
    limit : int, optional
        Use a stratified sample of this many images, slides or patients.
    output : path, optional
        The directory for tables and charts. The default is in runs/, and depends on the arguments.
    progress : callable, optional
        Called with (stage, completed, total).
    **options
        The flags of `featboost benchmark`, such as `target`, `bags` and `folds`.

    Returns
    -------
    Benchmark

    Examples
    --------
    >>> result = featboost.benchmark("tiles", backbones=["proposed"], heads=["linear"], repeats=1)
    >>> result.rows[0]["features"]
    1216
    """
    _check_count("repeats", repeats, minimum=1)
    if limit is not None:
        _check_count("limit", limit, minimum=_MIN_LIMIT)
    recipe = build_recipe(options, BenchmarkKeywords, data)
    context = ExecutionContext.from_options(recipe.threads, progress, recipe.extractor.device)
    head_options = HeadOptions(
        name=",".join(_list_distinct_names(heads) or _list_paper_heads(recipe))
    )
    head_names, _ = resolve_head_names(head_options, target=recipe.labels.target_name)
    samples = assign_known_hashes(load_samples(recipe), [])
    selection = select_samples(samples, recipe, recipe.data.source)
    check_recipe(selection, structs.replace(recipe, head=head_options))
    samples = _sample_table(selection, limit, recipe.seed)

    settings_id = _hash_settings(samples, selection, recipe, repeats, context)
    directory = Path(output or RUN_DIRECTORY / f"benchmark-{get_data_name(recipe)}-{settings_id}")
    recipe = apply_study_window(recipe, samples)
    recipes = {
        name: _make_backbone_recipe(name, recipe, is_named=bool(backbones))
        for name in _list_distinct_names(backbones) or PAPER_BACKBONES
    }
    state = BenchmarkState.from_directory(directory, settings_id)
    state.save(directory)

    # The default backbone's store fixes the split, and exposes bad input before the slow backbones.
    reference_store = update_store(
        directory / "stores" / "groups.h5",
        samples,
        update_recipe(recipe, {"extractor": {}}),
        context,
    ).store
    dataset = load_dataset([reference_store], recipe, context)
    split = dataset.make_split(recipe.split, recipe.seed)
    state.method = _describe_method(dataset, split, recipe, repeats)
    # The papers report accuracy.
    metric_name = "accuracy" if dataset.target.is_nominal else dataset.target.metric_names[0]
    del dataset

    for index, (name, backbone_recipe) in enumerate(recipes.items()):
        progress("Benchmarking backbones", index, len(recipes))
        _measure_backbone(
            state, directory, name, head_names, samples, split, backbone_recipe, context, repeats
        )
    rows = state.build_rows(list(recipes), head_names)
    write_tables(rows, metric_name, state.method, directory)
    write_charts(rows, metric_name, state.method.partition(". ")[0], directory)
    return Benchmark(rows, metric_name, state.method, build_footnotes(rows), directory)


def _measure_backbone(
    state: BenchmarkState,
    directory: Path,
    name: str,
    head_names: Sequence[str],
    samples: Samples,
    split: Split,
    recipe: Recipe,
    context: ExecutionContext,
    repeat_count: int,
) -> None:
    """Add the cells that `state` lacks for the backbone `name` and its heads."""
    store_path = directory / "stores" / f"{make_slug(name)}-{compute_short_hash(name)}.h5"
    had_random_weights = state.cells.get(name, {}).get("weights") == "random"
    is_stale = had_random_weights != (recipe.extractor.weights == "random")
    if is_stale or not state.is_done(name) or not store_path.exists():
        state.discard_backbone(name)
        measure = partial(
            time_backbone, samples, recipe, context.thread_count, store_path, repeat_count
        )
        state.record(name, measure, directory)
    if not state.is_done(name):
        return

    @cache
    def load_backbone_dataset() -> Dataset:
        dataset = load_dataset([FeatureStore(store_path)], recipe, context.disable_progress())
        # Timed extractions skip the near-duplicate search, so the groups come from `split`.
        return replace(dataset, groups=split.groups)

    def measure_head(head_name: str) -> Measurement:
        return time_head(head_name, load_backbone_dataset(), split, recipe, context, repeat_count)

    for head_name in head_names:
        if not state.is_done(key := f"{name}|{head_name}"):
            state.record(key, partial(measure_head, head_name), directory)


def _check_count(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise FeatboostError(
            f"{Option(name)} must be an integer of at least {minimum}; got {value!r}."
        )


def _list_distinct_names(names: str | Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys(split_names(names or ())))


def _list_paper_heads(recipe: Recipe) -> list[str]:
    supported = list_installed_heads(TARGETS[recipe.labels.target_name].estimator_kind)
    return [name for name in PAPER_HEADS.split(",") if name in supported]


def _sample_table(selection: SampleSelection, limit: int | None, seed: int) -> Samples:
    """Return the images, tiles or slices of up to `limit` labelled prediction units."""
    strata = selection.target.compute_strata(selection.samples)
    indices = sample_stratified(strata, limit or len(strata), seed)
    files = selection.bags.get_files(indices) if selection.has_bags else selection.bags.files
    # These ids keep together the rows that only an excluded row links.
    link_ids = np.repeat(files.samples.ids[GroupIdSource.RECORDED_LINKS], files.sizes)
    positions = np.arange(len(link_ids)) if selection.has_bags else indices
    positions = positions[np.argsort(files.rows[positions])]
    samples = selection.table.subset(files.rows[positions])
    return samples.assign_ids(GroupIdSource.RECORDED_LINKS, link_ids[positions])


def _hash_settings(
    samples: Samples,
    selection: SampleSelection,
    recipe: Recipe,
    repeat_count: int,
    context: ExecutionContext,
) -> str:
    """Hash the inputs, options and machine, all of which a resumed benchmark must share."""
    units = selection.samples
    columns = [
        *(getattr(samples, name) for name in ARRAY_FIELDS),
        units.groups,
        units.splits,
        selection.target.encode_labels(units),
        *selection.covariates.values(),
    ]
    machine = platform.node(), context.thread_count, get_library_versions()
    return compute_short_hash(
        repr(([column.tolist() for column in columns], recipe, repeat_count, machine))
    )


def _describe_method(dataset: Dataset, split: Split, recipe: Recipe, repeat_count: int) -> str:
    unit = f"SYNTHETIC {dataset.unit}" if is_synthetic(dataset.samples) else dataset.unit
    label = f"{len(dataset.classes)} classes" if dataset.target.is_nominal else None
    scope = "one fold, including its bag aggregator" if dataset.has_bags else "one fold"
    return (
        f"{len(dataset):,} {unit} of {get_data_name(recipe)}, "
        f"{label or f'{dataset.target.name} target'}; {split.kind} split, "
        f"folds: {len(split.folds)}. {split.description} Extraction is timed from files to store: "
        f"cold includes converting the network; warm repeats: {repeat_count}. "
        f"Head times are for {scope}."
    )


def _make_backbone_recipe(name: str, recipe: Recipe, is_named: bool) -> Recipe:
    """Choose the weights of `name`. Nothing is downloaded unless the user named it or its weights."""
    weights = recipe.extractor.weights
    backbone = find_backbone(name)
    if weights in (None, "imagenet") and name in APPLICATIONS:
        has_imagenet = APPLICATIONS[name].timm_equivalent and (weights or is_named)
        weights = "imagenet" if has_imagenet else "random"
    elif weights == "imagenet" or (weights == "random" and name.startswith("proposed")):
        weights = None
    extractor = structs.replace(recipe.extractor, backbone=backbone.name, weights=weights)
    return structs.replace(recipe, extractor=extractor)
