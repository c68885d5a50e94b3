"""The pipelines that a recipe asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from featboost.bags.registry import aggregators
from featboost.config import HeadOptions, Recipe
from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.selection import SampleSelection
from featboost.evaluation.subgroups import split_by_level
from featboost.evaluation.thresholds import ThresholdRule, parse_threshold_rule
from featboost.heads import heads, list_installed_heads
from featboost.heads.spec import check_head
from featboost.samples import Samples
from featboost.samples.design_columns import has_separable_sites
from featboost.samples.splits import check_class_names, check_split_options
from featboost.targets import TARGETS

AUTO = "auto"
# The head that follows an aggregator named as `head`: it scales the scores and adds covariates.
_AGGREGATOR_HEAD = "linear"


@dataclass(frozen=True)
class PipelineSpec:
    """How to fit a pipeline.

    Attributes
    ----------
    name : str
        What the user passed as `head`: a head, "auto", or an aggregator such as "attention".
    aggregator : str
        A key of `bags.registry.aggregators`.
    params : mapping
        Parameters of the head.
    seed : int
    positive_index : int, optional
        The positive class of a binary task.
    threshold_rule : ThresholdRule, optional
    adjusts_sites : bool
        Whether the effect of `Dataset.sites` is removed in training.
    """

    name: str
    aggregator: str = "identity"
    params: Mapping[str, object] = field(default_factory=dict)
    seed: int = 0
    positive_index: int | None = None
    threshold_rule: ThresholdRule | None = None
    adjusts_sites: bool = False

    @property
    def head(self) -> str:
        """A key of `heads`, or "auto"."""
        return _AGGREGATOR_HEAD if is_aggregator_name(self.name) else self.name


def is_aggregator_name(name: str) -> bool:
    """Return whether `name`, as the option `head`, selects an aggregator."""
    return name not in heads and name in aggregators and name != "identity"


def build_pipeline_spec(
    dataset: Dataset, recipe: Recipe, name: str, params: Mapping[str, object] | None = None
) -> PipelineSpec:
    """Build the spec of the head or aggregator `name` under the recipe's other options."""
    _check_has_bags([name], dataset.has_bags, dataset.unit)
    if is_aggregator_name(name):
        aggregator = name
    elif not dataset.has_bags:
        aggregator = "identity"
    elif recipe.labels.slides == "summary" and dataset.bag_statistics.sizes.max() > 1:
        aggregator = "summary"
    else:
        aggregator = "mean"
    return PipelineSpec(
        name,
        aggregator,
        params or {},
        recipe.seed,
        resolve_positive_index(dataset.samples, recipe),
        parse_threshold_rule(recipe.head.threshold, len(dataset.classes)),
        recipe.labels.site_adjustment and has_separable_sites(dataset.samples),
    )


def resolve_head_names(
    options: HeadOptions, train_count: int = 0, target: str = "class"
) -> tuple[list[str], list[str]]:
    """Return the heads that `options` name, and notes on those that "all" skips."""
    kind = TARGETS[target].estimator_kind
    names = list(dict.fromkeys(name.strip().lower() for name in options.name.split(",")))
    if names == ["all"]:
        installed = list_installed_heads(kind)
        usable = [name for name in installed if heads[name].supports_size(train_count)]
        skipped = [name for name in installed if name not in usable]
        return usable, [
            f"Too many images for these heads: {', '.join(skipped)}."
        ] if skipped else []
    for name in names:
        if name != AUTO and not is_aggregator_name(name):
            heads[name].check_size(train_count)
            check_head(name, kind)
    if options.params and names[0] not in heads:
        raise FeatboostError(f"head.params apply to one head. Name it instead of {names[0]}.")
    return names, []


def resolve_positive_index(samples: Samples, recipe: Recipe) -> int | None:
    """Return the index of the positive class, after validating the options that depend on labels."""
    target = TARGETS[recipe.labels.target_name]
    for name in recipe.labels.subgroups:
        split_by_level(samples, name)
    if recipe.head.threshold is not None and not target.has_classes:
        raise FeatboostError(
            f"{Option('threshold')} applies to two classes, not to {Option('target', target.name)}."
        )
    parse_threshold_rule(recipe.head.threshold, len(samples.classes))
    positive_class, _ = target.resolve_positive_class(
        samples.classes, recipe.labels.positive, samples.source
    )
    return None if positive_class is None else samples.classes.index(positive_class)


def check_recipe(selection: SampleSelection, recipe: Recipe) -> None:
    """Reject options that cannot work on `selection`, before features are computed or read."""
    samples = selection.samples
    if selection.target.has_classes:
        check_class_names(samples, strict=False)
    resolve_positive_index(samples, recipe)
    check_split_options(samples, recipe.split)
    train_count = (samples.splits != "test").sum() * (1 - (recipe.split.test_size or 0))
    names, _ = resolve_head_names(recipe.head, int(train_count), selection.target.name)
    _check_has_bags(names, selection.has_bags, selection.unit)


def _check_has_bags(names: list[str], has_bags: bool, unit: str) -> None:
    for name in names:
        if is_aggregator_name(name) and not has_bags:
            raise FeatboostError(
                f"The head {name} takes bags, and these are single {unit}.\n"
                f"Pass slides or volumes without {Option('slides', 'tiles')}, or patients with "
                f"{Option('bags', 'group')}."
            )
