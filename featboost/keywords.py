"""The keyword arguments of the public functions. Each is a flag's name, with underscores.

A function accepts exactly the keys of its class. None keeps the default, or the recipe's value.
"""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict

from featboost.config import Pooling, Precision, Preset, SlideMode, TargetName
from featboost.lazy_types import DataFrame

type Table = str | PathLike[str] | DataFrame
# A list, or one string with commas between the items.
type Names = str | Iterable[str | int]


class ThreadKeywords(TypedDict, total=False):
    threads: int | None


class DiscoveryKeywords(ThreadKeywords, total=False):
    root: str | PathLike[str] | None
    path_column: str | None
    label_column: str | Sequence[str] | None
    group_column: str | None
    keep_columns: Names | None
    sheet: str | None
    group_pattern: str | None
    slide_mpp: float | None
    roi_directory: str | PathLike[str] | None
    roi_labels: bool | None
    skip_bad: bool | None
    no_grouping: bool | None


class ScaleKeywords(TypedDict, total=False):
    mpp: float | None
    tile_size: int | None


class PixelKeywords(ScaleKeywords, total=False):
    window: str | None
    bit_depth: int | None
    modality: Literal["ct", "other"] | None
    stain: Literal["macenko", "reinhard"] | None
    mask_column: str | None
    keep_artifacts: bool | None


class EngineKeywords(DiscoveryKeywords, PixelKeywords, total=False):
    weights: str | PathLike[str] | None
    pooling: Pooling | None
    views: Literal[1, 2, 4, 8] | None
    device: Literal["auto", "cpu", "gpu"] | None
    precision: Literal["auto"] | Precision | None


class ExtractKeywords(EngineKeywords, total=False):
    drop_missing: bool | None
    preset: Preset | None
    backbone: str | None


class MergeKeywords(ThreadKeywords, total=False):
    no_grouping: bool | None


class ImportKeywords(DiscoveryKeywords, total=False):
    labels: Table | Sequence[Table] | None


class PredictKeywords(ImportKeywords, ScaleKeywords, total=False):
    device: Literal["auto", "cpu", "gpu"] | None


class AuditKeywords(DiscoveryKeywords, PixelKeywords, total=False):
    no_pictures: bool | None


class LabelKeywords(ImportKeywords, total=False):
    """The keywords of every function that reads labelled samples."""

    label_map: Mapping[str, str] | Mapping[int, str] | None
    classes: Names | None
    positive: str | int | None
    event_column: str | None
    censor_column: str | None
    site_column: str | None
    seed: int | None


class CohortKeywords(LabelKeywords, total=False):
    """The keywords of every function that writes a run directory."""

    subgroups: Names | None
    no_pictures: bool | None


class EvaluateKeywords(CohortKeywords, ScaleKeywords, total=False):
    device: Literal["auto", "cpu", "gpu"] | None
    allow_unchecked_overlap: bool | None


class DatasetKeywords(LabelKeywords, total=False):
    """The keywords of every function that builds a dataset and splits it."""

    target: TargetName | None
    unit: str | None
    covariates: Names | None
    bags: Literal["slide", "group"] | None
    slides: SlideMode | None
    split: Literal["auto", "grouped", "random", "given", "unseen", "site"] | None
    fold_column: str | None
    folds: int | None
    test_size: float | None


class BenchmarkKeywords(EngineKeywords, DatasetKeywords, total=False):
    pass


class FitKeywords(CohortKeywords, DatasetKeywords, total=False):
    threshold: str | float | None
    no_site_adjustment: bool | None


class ClassifyKeywords(FitKeywords, total=False):
    repeats: int | None
    head: str | None
    params: Mapping[str, object] | None


class RunKeywords(ExtractKeywords, ClassifyKeywords, total=False):
    pass


class TrainKeywords(ExtractKeywords, FitKeywords, total=False):
    teacher: str | PathLike[str] | None
    no_labels: bool | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    monitor: Literal["loss", "macro_f1"] | None
    patience: int | None
    freeze: bool | None
    augment: bool | None
    flips: Literal["none", "horizontal", "both", "all"] | None
    size: int | None
    dense: Names | None
    dropout: float | None
    validation_size: float | None
    fold: int | None
