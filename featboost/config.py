"""Recipes and their option classes. Every default is stated here, once."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

RECIPE_FORMAT = 3
RECIPE_HEADER = "# Written by featboost. `featboost run` on this file repeats the run."


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A section of a recipe."""


class DataOptions(Options, frozen=True):
    """Where the images are, and how to read their labels and groups."""

    path: str | None = None
    root: str | None = None
    path_column: str = "path"
    label_column: str | None = None
    group_column: str = "group"
    keep_columns: tuple[str, ...] = ()
    sheet: str | None = None
    group_pattern: str | None = None
    slide_mpp: Annotated[float, Meta(ge=0.05, lt=20)] | None = None
    roi_directory: str | None = None
    roi_labels: bool = False
    # Whether `pixels.mpp` was stated, and so is the scale of plain images too.
    has_scale: bool = False
    skip_bad: bool = False
    drop_missing: bool = False
    grouping: bool = True

    @property
    def source(self) -> str:
        """What errors call the images."""
        return self.path or "The synthetic sample"


Modality = Literal["ct", "other"]
BitDepth = Annotated[int, Meta(ge=8, le=16)]


class PixelOptions(Options, frozen=True):
    """How a file is converted to pixels. These are part of an extractor's fingerprint.

    `bit_depth` scales 16-bit and float images, and `modality` applies to volumes whose format states
    none. `ct_window`, `inferred_bit_depth` and `inferred_modality` are inferred once per study, for
    what the user left open. `decoder` is a version in `featboost.images.profiles`.
    """

    # Released joblib files hold these by position, so new fields go last.
    window: str | None = None
    stain: Literal["macenko", "reinhard"] | None = None
    mpp: Annotated[float, Meta(gt=0)] = 0.5
    tile_size: Annotated[int, Meta(ge=16, le=4096)] = 256
    ct_window: str | None = None
    decoder: Literal[1, 2, 3] = 3
    bit_depth: BitDepth | None = None
    modality: Modality | None = None
    inferred_bit_depth: BitDepth | None = None
    inferred_modality: Modality | None = None
    mask_column: str | None = None
    keep_artifacts: bool = False

    @property
    def effective_bit_depth(self) -> int | None:
        return self.bit_depth or self.inferred_bit_depth

    @property
    def effective_modality(self) -> Modality | None:
        return self.modality or self.inferred_modality


INFERRED_PIXEL_FIELDS = ("ct_window", "inferred_bit_depth", "inferred_modality")


Pooling = Literal["multiscale", "cut", "last"]
Precision = Literal["f32", "bf16", "f16", "int8"]
Preset = Literal["fast", "accurate"]
PRESET_BACKBONES: dict[str, str] = {
    "fast": "proposed",
    "accurate": "timm:resnet50.a1_in1k+hf:facebook/dinov2-small",
}


class ExtractorOptions(Options, frozen=True):
    """The network and how it runs. Weights and pooling default to the backbone's own."""

    backbone: str = "proposed"
    weights: str | None = None
    pooling: Pooling | None = None
    views: Literal[1, 2, 4, 8] = 1
    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Literal["auto", "f32", "bf16", "f16", "int8"] = "auto"


TargetName = Literal["class", "ordinal", "number", "survival"]
SlideMode = Literal["summary", "pooled", "tiles"]


class LabelOptions(Options, frozen=True):
    """Which rows are classified, and under which names. `map` applies before `classes`.

    `manifest` is one table, or a table of files and one of patients. With no `target`, the labels
    are classes, unless they look like measurements; an `event_column` means survival.
    """

    manifest: str | tuple[str, ...] | None = None
    map: dict[str, str] = {}
    classes: tuple[str, ...] = ()
    positive: str | None = None
    target: TargetName | None = None
    event_column: str | None = None
    censor_column: str | None = None
    bags: Literal["slide", "group"] = "slide"
    slides: SlideMode = "summary"
    subgroups: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    unit: str | None = None
    site_column: str | None = None
    site_adjustment: bool = True
    fold_column: str | None = None

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.manifest,) if isinstance(self.manifest, str) else self.manifest or ()

    @property
    def target_name(self) -> TargetName:
        return self.target or ("survival" if self.event_column or self.censor_column else "class")

    @property
    def events(self) -> tuple[str, ...]:
        """The column of events, if the target has one."""
        return (self.event_column or self.censor_column or "event",) * (
            self.target_name == "survival"
        )

    @property
    def design_columns(self) -> tuple[str, ...]:
        """The site and fold columns, where they are named."""
        return tuple(filter(None, (self.site_column, self.fold_column)))

    @property
    def columns(self) -> tuple[str, ...]:
        """The other columns of a table that the run needs."""
        return (*self.subgroups, *self.covariates, *self.events, *self.design_columns)


class HeadOptions(Options, frozen=True):
    """One head, several with commas between them, "all" or "auto". `params` go to the first.

    `threshold` is "sensitivity=0.95", "specificity=0.95", "youden" or a probability.
    """

    name: str = "lightgbm"
    params: dict[str, Any] = {}
    threshold: str | float | None = None


class SplitOptions(Options, frozen=True):
    """How test images are chosen. "auto" is the publisher's split if there is one, else grouped."""

    kind: Literal["auto", "grouped", "random", "given", "unseen", "site"] = "auto"
    folds: Annotated[int, Meta(ge=2)] = 5
    test_size: Annotated[float, Meta(gt=0, lt=1)] | None = None
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 1
    allow_unchecked_overlap: bool = False


class ReportOptions(Options, frozen=True):
    """What the report may show."""

    pictures: bool = True


class ServeOptions(Options, frozen=True):
    """Where a model is served. It is no part of a recipe. `max_upload` is in MB."""

    host: str = "127.0.0.1"
    port: int = 8000
    allow_hosts: tuple[str, ...] = ()
    max_upload: float = 50


Fraction = Annotated[float, Meta(ge=0, lt=1)]
PositiveInt = Annotated[int, Meta(ge=1)]


class TrainOptions(Options, frozen=True):
    """How `extractor.backbone` is trained. Size, top and learning rate default to the network's own.

    `rotation` and `shear` are in degrees; `zoom`, `shift` and `brightness` are shares, either way.
    """

    epochs: PositiveInt = 25
    batch_size: PositiveInt = 32
    learning_rate: Annotated[float, Meta(gt=0)] | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    monitor: Literal["loss", "macro_f1"] = "loss"
    patience: PositiveInt | None = None
    class_weights: bool = True
    validation_size: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    fold: PositiveInt = 1
    size: Annotated[int, Meta(ge=16, le=2048)] | None = None
    dense: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] | None = None
    dropout: Fraction | None = None
    freeze: bool = False
    augment: bool = True
    flips: Literal["none", "horizontal", "both", "all"] = "horizontal"
    rotation: Annotated[float, Meta(ge=0, le=180)] = 10
    shear: Annotated[float, Meta(ge=0, le=45)] = 0
    zoom: Fraction = 0.1
    shift: Fraction = 0.1
    brightness: Fraction = 0
    fill: Literal["reflect", "nearest"] = "reflect"
    teacher: str | None = None
    teacher_weight: Annotated[float, Meta(gt=0)] = 5
    use_labels: bool = True


class Recipe(Options, frozen=True):
    """Everything that decides a run. With `stores`, it starts from features, not from images.

    With a `model`, it scores that model on the data, and fits nothing.
    """

    format_version: int = RECIPE_FORMAT
    title: str | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    threads: Annotated[int, Meta(ge=1)] | None = None
    stores: tuple[str, ...] = ()
    model: str | None = None
    data: DataOptions = DataOptions()
    pixels: PixelOptions = PixelOptions()
    extractor: ExtractorOptions = ExtractorOptions()
    labels: LabelOptions = field(default_factory=LabelOptions)
    head: HeadOptions = field(default_factory=HeadOptions)
    split: SplitOptions = SplitOptions()
    report: ReportOptions = ReportOptions()
    train: TrainOptions | None = None
