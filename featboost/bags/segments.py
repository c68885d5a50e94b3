"""Segmented reductions over rows that are sorted by bag."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from featboost.samples.table import IndexArray

# Below this many values per bag, `reduceat` beats a Python loop over NumPy's faster `reduce`.
_MIN_VALUES_FOR_LOOP = 512
# At this inverse temperature, a score of three standard deviations outweighs 400 scores of zero.
SHARPNESS = 2


@dataclass(frozen=True, eq=False)
class Segments:
    """Consecutive row ranges: bag `i` has `sizes[i]` rows, and no bag is empty."""

    sizes: IndexArray

    @cached_property
    def starts(self) -> IndexArray:
        return self.sizes.cumsum() - self.sizes

    def reduce[T: np.generic](
        self, ufunc: np.ufunc, values: NDArray[T], dtype: type | None = None
    ) -> NDArray[T]:
        """Reduce each bag's rows with `ufunc`, accumulating in `dtype`."""
        if len(values) == len(self.sizes):
            return values
        if values.size < _MIN_VALUES_FOR_LOOP * len(self.sizes):
            return ufunc.reduceat(values, self.starts, dtype=dtype)
        bounds = zip(self.starts.tolist(), self.sizes.cumsum().tolist(), strict=True)
        return np.array([ufunc.reduce(values[start:stop], dtype=dtype) for start, stop in bounds])

    def compute_means[T: np.floating](
        self, values: NDArray[T], dtype: type | None = None
    ) -> NDArray[T]:
        """Return each bag's mean, accumulated in `dtype` and cast to the dtype of `values`."""
        return (self.reduce(np.add, values, dtype) / self.sizes[:, None]).astype(values.dtype)

    def repeat_rows[T: np.generic](self, bag_values: NDArray[T]) -> NDArray[T]:
        """Repeat each bag's row of `bag_values` once per instance."""
        return np.repeat(bag_values, self.sizes, axis=0)

    def subtract_means[T: np.floating](self, values: NDArray[T]) -> NDArray[T]:
        """Subtract each bag's mean, which stain and scanner shift.

        The mean is shrunk towards zero in small bags, where it mostly reflects the instances.
        """
        shrinkage = (1 - self.sizes[:, None] ** -0.5).astype(values.dtype)
        means = self.repeat_rows(shrinkage * self.compute_means(values))
        return np.subtract(values, means, out=means)

    def compute_soft_maxima[T: np.floating](
        self, scores: NDArray[T]
    ) -> tuple[NDArray[T], NDArray[T]]:
        """Return each bag's log-mean-exp of `scores`, and each instance's softmax weight."""
        maxima = self.reduce(np.maximum, scores)
        weights = np.exp(np.maximum(SHARPNESS * (scores - self.repeat_rows(maxima)), -30))
        sums = self.reduce(np.add, weights)
        soft_maxima = maxima + np.log(sums / self.sizes[:, None].astype(sums.dtype)) / SHARPNESS
        return soft_maxima, weights / self.repeat_rows(sums)
