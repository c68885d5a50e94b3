"""Detecting inputs that are unlike the training data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featboost.bags.batch import Batch
from featboost.bags.reader import BagStatistics
from featboost.bags.segments import Segments
from featboost.errors import format_list
from featboost.samples.table import GroupIdArray, IndexArray, StringArray
from featboost.store import Features

_MAX_REFERENCES = 2048
_MAX_SCALING_ROWS = 8192
_BLOCK_ROWS = 2048
# The nearest-neighbor search may stop after this many references.
_SEARCH_STAGES = (64, 256, 768)
# The documented false-positive rate is 2%; the margin is for the threshold's sampling error.
_QUANTILE = 0.995
# Blur attenuates the few features that respond to fine detail, which barely changes a distance.
_ATTENUATED_FEATURE_COUNT = 16
_MIN_ATTENUATION_THRESHOLD = float(np.log(2))
# The instance detector is fitted on about this many instances.
_MAX_FITTING_INSTANCES = 8192
# This many of a bag's instances estimate whether half of them are out-of-distribution.
_MAX_TESTED_INSTANCES = 64
# A bag is out-of-distribution below this fraction of the smallest training bag's size.
_MIN_SIZE_RATIO = 0.5

type BoolArray = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class OutOfDistributionDetector:
    """Marks rows that are far from every reference, or whose features are attenuated.

    Parameters
    ----------
    mean, scale : ndarray
        Standardize the features.
    references : ndarray
        Standardized training rows.
    threshold : float
        The largest in-distribution distance to the nearest reference.
    floors : ndarray
        A low quantile of each feature that is active in every training row, and 0 for the others.
    max_attenuation : float
        The largest in-distribution mean log ratio of `floors` to the most attenuated features.
    """

    mean: Features
    scale: Features
    references: NDArray[np.float16]
    threshold: float
    floors: Features = field(default_factory=lambda: np.zeros(0, np.float32))
    max_attenuation: float = np.inf

    @classmethod
    def fit(cls, features: Features, groups: GroupIdArray, seed: int) -> tuple[Self, BoolArray]:
        """Set the thresholds from each row's distance to the references of other groups.

        Also returns which rows are out-of-distribution with their own group held out.
        """
        order = np.random.RandomState(seed).permutation(len(features))
        # One row of each group comes first, since near-duplicates add no coverage.
        is_first = np.zeros(len(order), bool)
        is_first[np.unique(groups[order], return_index=True)[1]] = True
        reference_rows = np.concatenate([order[is_first], order[~is_first]])[:_MAX_REFERENCES]
        selected = features[reference_rows]
        sample = features[order[:_MAX_SCALING_ROWS]]
        mean, std = sample.mean(axis=0), sample.std(axis=0)
        # Without the floor, a nearly constant feature would dominate every distance.
        scale = np.maximum(std, max(0.1 * float(np.median(std)), 1e-12))
        references = np.clip((selected - mean) / scale, -6e4, 6e4).astype(np.float16)
        low, median = np.sort(selected, axis=0)[[len(selected) // 50, len(selected) // 2]]
        floors = np.where((low > 0.2 * median) & (selected.min(axis=0) >= 0), low, 0)
        detector = cls(mean, scale, references, 0, floors, _MIN_ATTENUATION_THRESHOLD)
        scores = detector._compute_scores(features, (groups, groups[reference_rows]))
        detector = detector._raise_thresholds(*scores)
        return detector, detector._exceeds_thresholds(*scores)

    def widen_thresholds(self, features: Features) -> Self:
        """Raise the thresholds until `features` are marked as rarely as training rows are."""
        return self._raise_thresholds(*self._compute_scores(features))

    def is_out_of_distribution(self, features: Features) -> BoolArray:
        scores = self._compute_scores(features, stop_distance=self.threshold)
        return self._exceeds_thresholds(*scores)

    def _exceeds_thresholds(self, distances: Features, attenuations: Features) -> BoolArray:
        return (distances > self.threshold) | (attenuations > self.max_attenuation)

    def _raise_thresholds(self, distances: Features, attenuations: Features) -> Self:
        quantiles = np.quantile([distances, attenuations], _QUANTILE, axis=1, method="higher")
        distance, attenuation = quantiles.tolist()
        return replace(
            self,
            threshold=max(self.threshold, distance),
            max_attenuation=max(self.max_attenuation, attenuation),
        )

    def _compute_scores(
        self,
        features: Features,
        groups: tuple[GroupIdArray, GroupIdArray] | None = None,
        stop_distance: float = 0,
    ) -> tuple[Features, Features]:
        """Return each row's distance to its nearest reference, and its attenuation.

        With `groups`, of the rows and of the references, a row's own group is excluded. A row's
        search stops once a reference is within `stop_distance`, which for most rows is early.
        """
        weights, reference_norms = self._search_index
        stops = [stop for stop in _SEARCH_STAGES if stop_distance and stop < len(weights)]
        stops.append(len(weights))
        squared_distances = np.full(len(features), np.inf, np.float32)
        attenuations = np.empty(len(features), np.float32)
        for start in range(0, len(features), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = (features[rows] - self.mean) / self.scale
            norms = np.einsum("ij,ij->i", block, block)
            nearest = squared_distances[rows]
            active = np.arange(len(block))
            for stage in map(slice, (0, *stops[:-1]), stops, strict=True):
                squares = (block if len(active) == len(block) else block[active]) @ weights[stage].T
                squares += reference_norms[stage]
                if groups:
                    squares[groups[0][rows][active, None] == groups[1][stage]] = np.inf
                nearest[active] = np.minimum(nearest[active], squares.min(axis=1) + norms[active])
                if stop_distance:
                    active = active[nearest[active] > stop_distance**2]
            attenuations[rows] = self._compute_attenuations(features[rows])
        return np.sqrt(np.maximum(squared_distances, 0)), attenuations

    def _compute_attenuations(self, features: Features) -> Features:
        columns = np.flatnonzero(self.floors)
        if len(columns) < _ATTENUATED_FEATURE_COUNT:
            return np.zeros(len(features), np.float32)
        ratios = np.sort(features.take(columns, axis=1) / self.floors[columns], axis=1)
        log_ratios = np.log(ratios[:, :_ATTENUATED_FEATURE_COUNT].clip(1e-3, 1))
        return -log_ratios.mean(axis=1).astype(np.float32)

    @cached_property
    def _search_index(self) -> tuple[Features, Features]:
        references = self.references.astype(np.float32)
        return -2 * references, np.einsum("ij,ij->i", references, references)


@dataclass(frozen=True, eq=False)
class TrainingDistribution:
    """What a model's training rows were like.

    Parameters
    ----------
    detector : OutOfDistributionDetector
        Of the rows: images or tiles, or the means of bags.
    instance_detector : OutOfDistributionDetector, optional
        Of the instances, if the rows were bags.
    min_bag_size : int
        The instance count of the smallest row.
    """

    detector: OutOfDistributionDetector
    instance_detector: OutOfDistributionDetector | None = None
    min_bag_size: int = 1

    @classmethod
    def fit(
        cls,
        statistics: BagStatistics,
        training_indices: IndexArray,
        groups: GroupIdArray,
        seed: int,
        validation_features: Features | None = None,
    ) -> tuple[Self, BoolArray]:
        """Fit on the rows `training_indices` of a dataset, whose rows have these `groups`.

        Also returns which of the dataset's rows are out-of-distribution, with a training row's own
        group held out. `validation_features` are further rows that must be in-distribution.
        """
        is_training = np.zeros(len(groups), bool)
        is_training[training_indices] = True
        detector, is_marked = _fit_detector(
            statistics.means, is_training, groups, seed, validation_features
        )
        if not statistics.has_bags:
            return cls(detector), is_marked
        retained = statistics.retained
        max_count = max(_MAX_FITTING_INSTANCES // len(groups), 4)
        sample = retained.sample_instances(np.minimum(retained.sizes, max_count))
        segments = sample.segments
        instance_detector, is_instance_marked = _fit_detector(
            sample.features, segments.repeat_rows(is_training), segments.repeat_rows(groups), seed
        )
        is_marked |= _has_majority(segments, is_instance_marked)
        sizes = statistics.sizes
        smallest = training_indices[sizes[training_indices].argmin()]
        is_same_group = groups == groups[smallest]
        other_sizes = sizes[is_training & ~is_same_group]
        min_sizes = np.full(len(sizes), sizes[smallest])
        min_sizes[is_training & is_same_group] = other_sizes.min() if len(other_sizes) else 1
        is_marked |= sizes < _MIN_SIZE_RATIO * min_sizes
        return cls(detector, instance_detector, int(sizes[smallest])), is_marked

    def is_too_small(self, sizes: IndexArray) -> BoolArray:
        return sizes < _MIN_SIZE_RATIO * self.min_bag_size

    def describe_small_bags(self, sizes: IndexArray, bag_names: StringArray) -> list[str]:
        names = bag_names[self.is_too_small(sizes)]
        if not len(names):
            return []
        min_size = np.ceil(_MIN_SIZE_RATIO * self.min_bag_size)
        return [
            f"Marked out-of-distribution, with fewer than {min_size:,.0f} instances where the smallest "
            f"training bag had {self.min_bag_size:,}: {format_list(names, 3)}."
        ]

    def detect_in_instances(self, batch: Batch) -> BoolArray:
        """For a model of single instances: whether half of a bag's are out-of-distribution."""
        return _detect_majority(self.detector, batch)

    def detect_in_bags(self, batch: Batch, is_mean: bool) -> BoolArray:
        """For a model of bags. `is_mean` says that its head receives their means."""
        means = batch.segments.compute_means(batch.features, float)
        is_marked = self.detector.is_out_of_distribution(means)
        if self.instance_detector:
            # Nearly every single instance is far from the bags' means, so that says nothing.
            is_marked &= (batch.sizes > 1) | (not is_mean)
            is_marked |= _detect_majority(self.instance_detector, batch)
        return is_marked | self.is_too_small(batch.sizes)


def _fit_detector(
    features: Features,
    is_training: BoolArray,
    groups: GroupIdArray,
    seed: int,
    validation_features: Features | None = None,
) -> tuple[OutOfDistributionDetector, BoolArray]:
    is_marked = np.empty(len(features), bool)
    training_features = features if is_training.all() else features[is_training]
    detector, is_marked[is_training] = OutOfDistributionDetector.fit(
        training_features, groups[is_training], seed
    )
    if validation_features is not None:
        detector = detector.widen_thresholds(validation_features)
    is_marked[~is_training] = detector.is_out_of_distribution(features[~is_training])
    return detector, is_marked


def _detect_majority(detector: OutOfDistributionDetector, batch: Batch) -> BoolArray:
    sample = batch.sample_instances(np.minimum(batch.sizes, _MAX_TESTED_INSTANCES))
    return _has_majority(sample.segments, detector.is_out_of_distribution(sample.features))


def _has_majority(segments: Segments, is_marked: BoolArray) -> BoolArray:
    return 2 * segments.reduce(np.add, is_marked.astype(np.intp)) >= segments.sizes
