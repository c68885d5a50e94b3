"""The default aggregator, as the arrays that a model file stores.

A maximum grows with a bag's size, so it would reveal that size. Here each statistic of a bag is a
mean over its instances, whose expectation does not depend on their number; convex functions keep
those means sensitive to a few instances. The one exception, a soft maximum of instance scores, is
taken relative to what a bag of that size scores without any key instance.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from featboost.bags.aggregator import Aggregator
from featboost.bags.batch import Batch
from featboost.samples.table import IndexArray
from featboost.store import Features

# This many rows stay in the CPU's cache between operations.
_TAIL_CHUNK_ROWS = 128


def _make_empty() -> Features:
    return np.empty((0, 0), np.float32)


@dataclass(frozen=True, eq=False)
class SummaryAggregator(Aggregator):
    """Scores that are linear in the mean of a bag's instances and in `pool_instances`.

    Parameters
    ----------
    mean, projection : ndarray
        `(features - mean) @ projection` gives an instance's coordinates among the `codewords`,
        followed by its instance scores.
    codewords : ndarray
    tail_bounds : ndarray of shape (2, feature_count)
        Where each feature's upper and lower tails begin. Models of format version 2 have none, and
        pool by extrema.
    null_soft_maxima : ndarray
        Row `i` is the expected soft maximum of each instance score in a negative bag of size 2**i.
    weights, bias : ndarray
        If the scores did not beat the mean of the instances, `weights` is empty and the head
        receives that mean.
    tile_weights, tile_bias : ndarray
        An instance's evidence is linear in its features and in `encode_instances`.
    """

    kind: ClassVar[str] = "summary"
    mean: Features
    projection: Features
    codewords: Features
    tail_bounds: Features = field(default_factory=_make_empty)
    null_soft_maxima: Features = field(default_factory=_make_empty)
    weights: Features = field(default_factory=_make_empty)
    bias: Features = field(default_factory=_make_empty)
    tile_weights: Features = field(default_factory=_make_empty)
    tile_bias: Features = field(default_factory=_make_empty)

    @property
    def is_mean(self) -> bool:
        return not self.weights.size

    @property
    def pools_extrema(self) -> bool:
        return not self.tail_bounds.size

    def transform(self, batch: Batch) -> Features:
        means = batch.segments.compute_means(batch.features, float)
        return means if self.is_mean else self.compute_scores(means, self.pool_instances(batch))

    def compute_scores(self, means: Features, pooled: Features) -> Features:
        return (np.hstack([means, pooled]) @ self.weights + self.bias).astype(np.float32)

    def score_instances(self, batch: Batch) -> Features:
        feature_weights, encoding_weights = np.split(self.tile_weights, [len(self.mean)])
        encodings = np.hstack(self.encode_instances(batch))
        return batch.features @ feature_weights + encodings @ encoding_weights + self.tile_bias

    def encode_instances(self, batch: Batch) -> tuple[Features, Features]:
        """Return each instance's RBF similarities, and its scores relative to its bag's mean."""
        projected = batch.features @ self.projection - self.mean @ self.projection
        coordinates, scores = np.split(projected, [self.codewords.shape[1]], axis=1)
        similarities = coordinates @ (2 * self.codewords.T)
        similarities -= np.einsum("ij,ij->i", coordinates, coordinates)[:, None]
        similarities -= np.einsum("ij,ij->i", self.codewords, self.codewords)
        # Far below -40 the exponential is subnormal, which is slow.
        np.exp(similarities.clip(-40, 0, out=similarities), out=similarities)
        return similarities, batch.segments.subtract_means(scores)

    def pool_instances(self, batch: Batch) -> Features:
        """Return each bag's tails, its similarities under two bandwidths, and its soft maxima."""
        segments = batch.segments
        similarities, scores = self.encode_instances(batch)
        soft_maxima, _ = segments.compute_soft_maxima(scores)
        wide = segments.compute_means(similarities)
        if self.pools_extrema:
            tails = [segments.reduce(ufunc, batch.features) for ufunc in (np.maximum, np.minimum)]
            return np.hstack([*tails, wide, segments.reduce(np.maximum, similarities), soft_maxima])
        narrow = segments.compute_means(np.square(np.square(similarities.clip(1e-9))))
        null = _interpolate_rows(self.null_soft_maxima, batch.sizes)
        return np.hstack(
            [_compute_tails(batch, self.tail_bounds), wide, narrow, soft_maxima - null]
        )


def _compute_tails(batch: Batch, bounds: Features) -> Features:
    """Return the mean excess of each feature over its upper bound, and under its lower one."""
    features = batch.features
    bag_indices = batch.segments.repeat_rows(np.arange(len(batch)))
    sums = np.zeros((len(batch), 2, features.shape[1]), np.float32)
    for start in range(0, len(features), _TAIL_CHUNK_ROWS):
        rows = slice(start, start + _TAIL_CHUNK_ROWS)
        first, last = bag_indices[rows][[0, -1]]
        is_member = (np.arange(first, last + 1)[:, None] == bag_indices[rows]).astype(np.float32)
        for side, ufunc in enumerate((np.maximum, np.minimum)):
            excess = ufunc(features[rows], bounds[side])
            # Subtracted before summing, since the rounding error of a sum of bounds depends on size.
            excess -= bounds[side]
            sums[first : last + 1, side] += is_member @ excess
    sums /= batch.sizes[:, None, None]
    return sums.reshape(len(batch), -1)


def _interpolate_rows(table: Features, sizes: IndexArray) -> Features:
    """Interpolate `table`, whose row `i` is for a size of 2**i, at each of `sizes`."""
    levels = np.minimum(np.log2(sizes), len(table) - 1)
    weights = np.maximum(1 - np.abs(levels[:, None] - np.arange(len(table))), 0)
    return weights.astype(np.float32) @ table
