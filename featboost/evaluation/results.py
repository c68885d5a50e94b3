"""Measurements as typed records. metrics.json is a serialized `Evaluation`."""

import math
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from featboost.config import TargetName
from featboost.samples.schema import StudySchema
from featboost.targets import TARGETS

type Unit = Literal["images", "slides", "patients", "tiles"]
type Interval = tuple[float | None, float | None]

# The scores of a binary task that do not change when its classes are swapped.
_SYMMETRIC_METRIC_NAMES = ("balanced_accuracy", "accuracy", "auc", "macro_f1", "mcc")


def convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


class Record(Struct, frozen=True, kw_only=True):
    """A struct whose fields can also be read by key, as in metrics.json."""

    def keys(self) -> tuple[str, ...]:
        return self.__struct_fields__

    def __contains__(self, name: str) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)


class WarningKind(StrEnum):
    """Conditions that make the primary score unreliable."""

    CHANCE = "chance"
    LEAK = "leak"
    SHORTCUT = "shortcut"
    CONFOUNDER = "confounder"
    SITE_INSEPARABLE = "site-inseparable"
    POSITIVE_GUESSED = "positive-guessed"
    FEW_GROUPS = "few-groups"
    TRAINED_ON = "trained-on"
    OVERLAP_UNCHECKED = "overlap-unchecked"
    UNFAMILIAR = "unfamiliar"
    NEW_CLASSES = "new-classes"
    MISSING_CLASSES = "missing-classes"


class EvaluationWarning(Record, frozen=True, kw_only=True):
    kind: WarningKind
    text: str


class Scores(Record, frozen=True, kw_only=True):
    """Scores and their 95% confidence intervals. An undefined score is None."""

    balanced_accuracy: float | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    mcc: float | None = None
    f1: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    ppv: float | None = None
    npv: float | None = None
    auc: float | None = None
    kappa: float | None = None
    mae: float | None = None
    r2: float | None = None
    pearson: float | None = None
    c_index: float | None = None
    intervals: dict[str, Interval] = {}
    n_test: int = 0


SCORE_NAMES = tuple(
    name for name in Scores.__struct_fields__ if name not in ("intervals", "n_test")
)


class RepeatScores(Scores, frozen=True, kw_only=True):
    seed: int


class ClassScores(Record, frozen=True, kw_only=True):
    n: int
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    f1: float | None
    auc: float | None
    intervals: dict[str, Interval] = {}


class HeadScores(Scores, frozen=True, kw_only=True):
    """Seconds are means over the folds. `chosen` is the head that "auto" selected in each."""

    name: str
    fit_seconds: float
    predict_seconds: float
    threads: int
    chosen: tuple[str, ...]


class RandomSplitScores(Scores, frozen=True, kw_only=True):
    head: str


class LeakageFreeScores(Scores, frozen=True, kw_only=True):
    """Scores of the test images whose group is not in the training set."""

    n_left_out: int
    classes_left_out: tuple[str, ...] = ()
    n_per_class: dict[str, int] = {}


class PublishedSplitScores(Scores, frozen=True, kw_only=True):
    """Scores on a predefined split as published. `n_overlapping` test rows have their group in training."""

    n_overlapping: int


class PatientScores(Scores, frozen=True, kw_only=True):
    n: int
    n_mixed: int
    n_per_class: dict[str, int] = {}
    rule: str = ""


class Exclusions(Record, frozen=True, kw_only=True):
    """What `evaluate` did not score. `with_them` are the scores with the training samples included."""

    n_trained_on: int
    n_trained_patients: int
    new_classes: dict[str, int]
    with_them: Scores | None
    is_overlap_checked: bool = True


class Agreement(Record, frozen=True, kw_only=True):
    """The Bland-Altman bias (prediction minus label), and the 95% limits of agreement."""

    bias: float
    low: float
    high: float


class LogRank(Record, frozen=True, kw_only=True):
    """The test between the high-risk and the low-risk group. Each patient counts once."""

    statistic: float | None
    p_value: float | None
    n_high: int
    n_low: int
    n_events: int


class HazardRatio(Record, frozen=True, kw_only=True):
    """One term of a Cox model, with Wald's interval and test. None means not estimable."""

    term: str
    ratio: float | None
    interval: Interval
    p_value: float | None


class TimeDependentAuc(Record, frozen=True, kw_only=True):
    """How well the risk separates the `n_events` events by `time` from the `n_at_risk` after it."""

    time: float
    auc: float
    interval: Interval
    n_events: int
    n_at_risk: int


class NetBenefit(Record, frozen=True, kw_only=True):
    """One point of a decision curve. Treating nobody has a net benefit of 0."""

    threshold: float
    net_benefit: float
    treat_all: float


class ChanceTest(Record, frozen=True, kw_only=True):
    """Whether the primary score differs from a constant prediction's `score`, at 95% confidence."""

    score: float
    is_better: bool
    is_worse: bool


class CovariateScores(Record, frozen=True, kw_only=True):
    """What the images add. `gain` is the primary score minus that of the covariates `alone`.

    An external cohort has no `images_alone`. `hazard_ratios` are of one Cox model of the images'
    risk score and the covariates.
    """

    names: tuple[str, ...]
    alone: Scores
    images_alone: Scores | None
    gain: float | None
    gain_interval: Interval
    p_value: float | None
    n_missing: dict[str, int]
    auc_gain: float | None = None
    auc_gain_interval: Interval = (None, None)
    auc_p_value: float | None = None
    hazard_ratios: tuple[HazardRatio, ...] = ()


class BagMetadata(Record, frozen=True, kw_only=True):
    """How bags were aggregated.

    `pooling` is the aggregator's name, "pooled" for the mean, or "predictions" for the mean of the
    instances' predictions. `folds_of_means` counts the folds whose aggregator fell back to the mean.
    """

    pooling: str
    parts: Literal["tiles", "slices", "images"]
    n_parts: int
    folds_of_means: int = 0


class ExtractorMetadata(Record, frozen=True, kw_only=True):
    backbone: str
    revision: int
    weights: str
    weights_id: str
    pooling: str
    size: int
    n_features: int
    parameters: int
    window: str | None
    stain: str | None
    mpp: float
    tile_size: int
    views: int
    precision: str
    fingerprint: str
    ct_window: str | None = None
    decoder: int = 1
    bit_depth: int | None = None
    modality: str | None = None
    mask_column: str | None = None
    keep_artifacts: bool = False


class TrainingRecord(Record, frozen=True, kw_only=True):
    """How a network was trained. training.json is a serialized one."""

    history: dict[str, list[float]]
    best_epoch: int
    summary: list[tuple[str, str]]
    methods: str
    network: str
    parameters: int
    n_train: int
    n_unlabelled: int
    n_valid: int
    seconds: float
    device: str
    backend: str
    seed: int
    options: dict[str, object]
    resumed_after: int = 0
    notes: tuple[str, ...] = ()


class Evaluation(Scores, frozen=True, kw_only=True):
    """The scores of a run, with what they were measured on. docs/formats.md lists the fields.

    Attributes
    ----------
    headline : str
        The name of the primary score.
    intervals : dict
        The 95% confidence interval of each score.
    labels : dict of Evaluation
        With several label columns, each one's metrics, `p_value` and `corrected_p_value`. The
        top-level scores are then their means.

    Examples
    --------
    >>> metrics = featboost.run("tiles").metrics
    >>> metrics.n_groups, metrics["balanced_accuracy"] == metrics.balanced_accuracy
    (30, True)
    """

    target: TargetName = "class"
    schema: StudySchema | None = None
    outcome_name: str = ""
    outcome_unit: str = ""
    ece: float | None = None
    agreement: Agreement | None = None
    log_rank: LogRank | None = None
    hazard_ratios: tuple[HazardRatio, ...] = ()
    time_dependent_auc: tuple[TimeDependentAuc, ...] = ()
    decision_curve: tuple[NetBenefit, ...] = ()
    chance: ChanceTest | None = None
    labels: dict[str, Evaluation] = {}
    p_value: float | None = None
    corrected_p_value: float | None = None
    covariates: CovariateScores | None = None
    bags: BagMetadata | None = None
    threshold: float | None = None
    threshold_rule: str | None = None
    n_images: int = 0
    n_groups: int = 0
    n_test_groups: int = 0
    unit: Unit | Literal["volumes", "slices"] = "images"
    split: str = ""
    folds: int = 1
    kept_apart: str = ""
    duplicates_searched: bool = False
    classes: tuple[str, ...] = ()
    positive_class: str | None = None
    per_class: dict[str, ClassScores] = {}
    confusion_matrix: list[list[int]] = []
    unfamiliar: float | None = None
    random_split: RandomSplitScores | None = None
    without_relatives: LeakageFreeScores | None = None
    as_published: PublishedSplitScores | None = None
    instance_count_baseline: Scores | None = None
    patients: PatientScores | None = None
    subgroups: dict[str, dict[str, Scores]] = {}
    sites: dict[str, Scores] = {}
    site_baseline: Scores | None = None
    is_site_adjusted: bool = False
    repeats: tuple[RepeatScores, ...] = ()
    repeat_std: dict[str, float] = {}
    left_out: Exclusions | None = None
    head: str = ""
    temperature: float | None = None
    heads: tuple[HeadScores, ...] = ()
    extractors: tuple[ExtractorMetadata, ...] = ()
    training: TrainingRecord | None = None
    seed: int = 0
    synthetic: bool = False
    warnings: tuple[EvaluationWarning, ...] = ()
    notes: tuple[str, ...] = ()
    seconds: dict[str, float] = {}
    versions: dict[str, str] = {}

    @property
    def headline(self) -> str:
        """The name of the primary score."""
        return TARGETS[self.target].metric_names[0]

    @property
    def is_positive_guessed(self) -> bool:
        return any(warning.kind is WarningKind.POSITIVE_GUESSED for warning in self.warnings)

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The scores to display. They depend on a guessed positive class only under a threshold."""
        if self.is_positive_guessed and self.threshold is None:
            return _SYMMETRIC_METRIC_NAMES
        return TARGETS[self.target].metric_names

    def get_repeat_range(self, name: str) -> Interval:
        """Return the lowest and highest value of the score `name` among the repeats."""
        values = [scores[name] for scores in self.repeats if scores[name] is not None]
        return min(values, default=None), max(values, default=None)

    @property
    def plot_names(self) -> tuple[str, ...]:
        """The plots of the test predictions. A decision curve needs a known positive class."""
        names = TARGETS[self.target].plot_names
        has_decision_curve = self.decision_curve and "sensitivity" in self.metric_names
        return (*names, "decision-curve") if has_decision_curve else names

    def __repr__(self) -> str:
        value = self[self.headline] and round(self[self.headline], 4)
        return f"Evaluation({self.headline}={value}, n_test={self.n_test}, ...)"
