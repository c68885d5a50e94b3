"""The registry of aggregators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from featboost.bags.aggregator import (
    Aggregator,
    FittedAggregator,
    IdentityAggregator,
    MeanAggregator,
    TrainingFold,
    fit_identities,
    fit_means,
)
from featboost.bags.attention import AttentionAggregator, fit_attention_networks
from featboost.bags.reader import BagStatistics
from featboost.bags.size_normalization import normalize_by_size
from featboost.bags.summary import SummaryAggregator
from featboost.bags.summary_fitting import fit_summaries
from featboost.execution import ExecutionContext
from featboost.registry import Registry

type FitFunction = Callable[
    [BagStatistics, Sequence[TrainingFold], int, ExecutionContext], list[FittedAggregator]
]


@dataclass(frozen=True)
class AggregatorSpec:
    """An aggregator's class, and the function that fits it. Without one, it has no parameters."""

    aggregator_type: type[Aggregator]
    fit: FitFunction | None = None


aggregators: Registry[AggregatorSpec] = Registry("aggregator")


def register_aggregator[T: Aggregator](
    aggregator_type: type[T], fit: FitFunction | None = None
) -> type[T]:
    """Register an aggregator under its `kind`. Without `fit`, this is a class decorator.

    Parameters
    ----------
    aggregator_type : type
        A dataclass that derives from `Aggregator`.
    fit : callable, optional
        `fit(statistics, folds, seed, context)` returns one `FittedAggregator` per fold.

    Returns
    -------
    type
        `aggregator_type`.
    """
    aggregators[aggregator_type.kind] = AggregatorSpec(aggregator_type, fit)
    return aggregator_type


def fit_aggregators(
    name: str,
    statistics: BagStatistics,
    folds: Sequence[TrainingFold],
    seed: int,
    context: ExecutionContext,
) -> list[FittedAggregator]:
    """Fit the aggregator `name` on each of `folds`. All folds share each pass over the store."""
    spec = aggregators[name]
    if spec.fit:
        results = spec.fit(statistics, folds, seed, context)
    else:
        aggregator = spec.aggregator_type()
        (features,) = statistics.apply_transforms([aggregator.transform], context)
        results = [FittedAggregator(aggregator, features)] * len(folds)
    if not statistics.has_bags:
        return results
    return [
        normalize_by_size(fitted, statistics.sizes, fold, seed)
        for fitted, fold in zip(results, folds, strict=True)
    ]


register_aggregator(IdentityAggregator, fit_identities)
register_aggregator(MeanAggregator, fit_means)
register_aggregator(SummaryAggregator, fit_summaries)
register_aggregator(AttentionAggregator, fit_attention_networks)
