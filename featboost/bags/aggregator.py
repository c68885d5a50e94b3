"""The interface of aggregators, and the two that are simplest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from featboost.bags.batch import Batch
from featboost.bags.reader import BagStatistics
from featboost.bags.site_adjustment import (
    SiteAdjuster,
    SiteAdjustment,
    fit_site_adjustment,
    is_site_informative,
    reduce_to_scores,
    subtract_site_means,
)
from featboost.errors import FeatboostError, Option
from featboost.execution import ExecutionContext
from featboost.heads.ridge import FloatArray, assign_round_robin_folds
from featboost.samples.table import GroupIdArray, IndexArray
from featboost.store import Features


@dataclass(frozen=True, eq=False)
class TrainingFold:
    """The bags that one aggregator is fitted on.

    Parameters
    ----------
    bag_indices : ndarray
        The training bags, as indices into the dataset.
    response : ndarray of shape (bag_count, response_count)
        Their labels, as standardized columns.
    inner_folds : list of ndarray
        A grouped partition of them, as indices into `bag_indices`.
    is_classification : bool
        Whether the columns of `response` indicate unordered classes.
    strata, groups : ndarray
    sites : ndarray, optional
        Given if the aggregator must not learn from the site.
    has_noisy_response : bool
        Whether the label is mostly noise even given the true state, as a survival time is.
    """

    bag_indices: IndexArray
    response: FloatArray
    inner_folds: list[IndexArray]
    is_classification: bool
    strata: IndexArray
    groups: GroupIdArray
    sites: IndexArray | None = None
    has_noisy_response: bool = False

    @classmethod
    def from_labels(
        cls,
        bag_indices: IndexArray,
        response: FloatArray,
        strata: IndexArray,
        groups: GroupIdArray,
        seed: int,
        is_classification: bool = False,
        sites: IndexArray | None = None,
        has_noisy_response: bool = False,
    ) -> Self:
        """`response`, `strata`, `groups` and `sites` have one row for each of `bag_indices`."""
        if len(bag_indices) < 2:
            raise FeatboostError(
                f"A fold has {len(bag_indices)} training bag, and at least 2 are required.\n"
                f"Add bags, or lower {Option('test_size')}."
            )
        standardized = (response - response.mean(axis=0)) / np.maximum(response.std(axis=0), 1e-12)
        inner_folds = assign_round_robin_folds(strata, groups, seed)
        return cls(
            bag_indices,
            standardized,
            inner_folds,
            is_classification,
            strata,
            groups,
            sites,
            has_noisy_response,
        )

    def remove_site_means(self, values: FloatArray) -> FloatArray:
        """Return `values`, which have one row per bag, as deviations from the mean of their site."""
        return values if self.sites is None else subtract_site_means(values, self.sites)

    def compute_site_weights(self) -> FloatArray:
        """Return weights for the bags, under which their strata are independent of their sites."""
        if self.sites is None:
            return np.ones(len(self.strata))
        cells = self.sites * (self.strata.max() + 1) + self.strata
        site_counts, stratum_counts, cell_counts = (
            np.bincount(values)[values] for values in (self.sites, self.strata, cells)
        )
        return site_counts * stratum_counts / cell_counts / len(cells)

    def fit_site_adjuster(self, statistics: BagStatistics, seed: int) -> SiteAdjuster | None:
        """Fit to the means of the training bags, for `SiteAdjuster.shift_bags`."""
        adjustment = self.adjust_for_sites(statistics.means[self.bag_indices], seed)
        return adjustment.adjuster if adjustment else None

    def adjust_head_inputs(self, features: Features, seed: int) -> SiteAdjustment | None:
        """As `adjust_for_sites`, but reduced to linear scores where the site predicts the label."""
        adjustment = self.adjust_for_sites(features, seed)
        if adjustment is None or self.sites is None or features.shape[1] <= self.response.shape[1]:
            return adjustment
        if not is_site_informative(self.response, self.sites):
            return adjustment
        return reduce_to_scores(adjustment, self.response, self.inner_folds)

    def adjust_for_sites(self, features: Features, seed: int) -> SiteAdjustment | None:
        """Fit a site adjustment to `features`, which have one row per bag, if they need one."""
        if self.sites is None:
            return None
        return fit_site_adjustment(
            features, self.response, self.sites, self.groups, seed, self.has_noisy_response
        )


class FittedAggregator(NamedTuple):
    """An aggregator, and its `features` of every bag. Training bags may have out-of-fold values."""

    aggregator: Aggregator
    features: Features


class Aggregator:
    """Reduces each bag to the feature vector that a head receives.

    A subclass is a dataclass whose fields are arrays or numbers, which is what a model file
    stores. It sets `kind` and implements `transform`.
    """

    kind: ClassVar[str]

    @property
    def is_mean(self) -> bool:
        """Whether the head receives the mean of the instances."""
        return False

    def transform(self, batch: Batch) -> Features:
        """Return one row for each bag of `batch`."""
        raise NotImplementedError

    def score_instances(self, batch: Batch) -> Features | None:
        """Return each instance's evidence, in standard deviations of the training instances.

        None means that the pipeline scores an instance by predicting it as a bag of its own.
        """
        return None


@dataclass(frozen=True)
class IdentityAggregator(Aggregator):
    """For a head that was fitted on single instances. Alone, it returns one row per instance."""

    kind: ClassVar[str] = "identity"

    def transform(self, batch: Batch) -> Features:
        return batch.features


@dataclass(frozen=True)
class MeanAggregator(Aggregator):
    """The mean of a bag's instances."""

    kind: ClassVar[str] = "mean"

    @property
    def is_mean(self) -> bool:
        return True

    def transform(self, batch: Batch) -> Features:
        return batch.segments.compute_means(batch.features, float)


@dataclass(frozen=True, eq=False)
class AggregatorWrapper(Aggregator):
    """Adds a step before or after `aggregator`."""

    aggregator: Aggregator

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.aggregator.kind

    @property
    def is_mean(self) -> bool:
        return self.aggregator.is_mean

    def score_instances(self, batch: Batch) -> Features | None:
        return self.aggregator.score_instances(batch)


@dataclass(frozen=True, eq=False)
class SiteShiftedAggregator(AggregatorWrapper):
    """Another aggregator, of bags that are first moved by their estimated site offsets."""

    adjuster: SiteAdjuster

    def transform(self, batch: Batch) -> Features:
        return self.aggregator.transform(self.adjuster.shift_bags(batch))

    def score_instances(self, batch: Batch) -> Features | None:
        return self.aggregator.score_instances(self.adjuster.shift_bags(batch))


def prepend_site_shift(aggregator: Aggregator, adjuster: SiteAdjuster | None) -> Aggregator:
    return SiteShiftedAggregator(aggregator, adjuster) if adjuster else aggregator


def shift_bags(batch: Batch, adjuster: SiteAdjuster | None) -> Batch:
    return adjuster.shift_bags(batch) if adjuster else batch


def fit_identities(
    statistics: BagStatistics, folds: Sequence[TrainingFold], seed: int, context: ExecutionContext
) -> list[FittedAggregator]:
    return [FittedAggregator(IdentityAggregator(), statistics.means)] * len(folds)


def fit_means(
    statistics: BagStatistics, folds: Sequence[TrainingFold], seed: int, context: ExecutionContext
) -> list[FittedAggregator]:
    return [FittedAggregator(MeanAggregator(), statistics.means)] * len(folds)
