"""The input of a pipeline: the features of some bags, and their covariates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featboost.bags.segments import Segments
from featboost.samples.bags import concatenate_ranges
from featboost.samples.table import IndexArray, StringArray
from featboost.store import Features

# Numbers, with NaN where missing; or the levels of a category, with "" where missing.
type CovariateColumn = NDArray[np.float64] | StringArray
type Covariates = Mapping[str, CovariateColumn]


def select_covariates(covariates: Covariates, indices: IndexArray) -> Covariates:
    """Return the rows `indices` of every column of `covariates`."""
    return {name: column[indices] for name, column in covariates.items()}


@dataclass(frozen=True, eq=False)
class Batch:
    """Whole bags in memory. An image is a bag of one instance.

    Parameters
    ----------
    features : ndarray of shape (instance_count, feature_count)
    offsets : ndarray of shape (bag_count + 1,)
        Bag `i` is `features[offsets[i]:offsets[i + 1]]`.
    covariates : mapping of str to ndarray of shape (bag_count,)
    """

    features: Features
    offsets: IndexArray
    covariates: Covariates = field(default_factory=dict)

    @classmethod
    def from_instances(cls, features: Features, covariates: Covariates | None = None) -> Self:
        """Make each row of `features` a bag of its own."""
        return cls(features, np.arange(len(features) + 1), covariates or {})

    @classmethod
    def from_sizes(
        cls, features: Features, sizes: IndexArray, covariates: Covariates | None = None
    ) -> Self:
        """Make bag `i` from the next `sizes[i]` rows of `features`."""
        return cls(features, np.r_[0, np.cumsum(sizes)], covariates or {})

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def segments(self) -> Segments:
        return Segments(np.diff(self.offsets))

    @property
    def sizes(self) -> IndexArray:
        return self.segments.sizes

    @property
    def has_single_instances(self) -> bool:
        return len(self.features) == len(self)

    def subset(self, bag_indices: IndexArray) -> Self:
        """Return a copy of the bags `bag_indices`, in that order."""
        sizes = self.sizes[bag_indices]
        features = self.features[concatenate_ranges(self.offsets[bag_indices], sizes)]
        return self.from_sizes(features, sizes, select_covariates(self.covariates, bag_indices))

    def with_covariates(self, covariates: Covariates) -> Self:
        return replace(self, covariates=covariates)

    def split_instances(self) -> Self:
        """Make each instance a bag of its own, with the covariates of its bag."""
        bag_indices = self.segments.repeat_rows(np.arange(len(self)))
        return self.from_instances(self.features, select_covariates(self.covariates, bag_indices))

    def sample_instances(self, sample_counts: IndexArray) -> Self:
        """Keep `sample_counts[i]` evenly spaced instances of each bag `i`."""
        if np.array_equal(sample_counts, self.sizes):
            return self
        features = self.features[sample_evenly(self.segments, sample_counts)]
        return self.from_sizes(features, sample_counts, self.covariates)


def sample_evenly(segments: Segments, sample_counts: IndexArray) -> IndexArray:
    """Return the indices of `sample_counts[i]` evenly spaced rows from each bag `i`."""
    samples = Segments(sample_counts)
    ranks = concatenate_ranges(np.zeros_like(sample_counts), sample_counts)
    steps = ranks * samples.repeat_rows(segments.sizes) // samples.repeat_rows(sample_counts)
    return samples.repeat_rows(segments.starts) + steps
