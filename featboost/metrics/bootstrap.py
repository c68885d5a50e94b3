"""95% confidence intervals of classification scores that hold with few groups and few positives.

They come from a Bayesian bootstrap over groups with one pseudo-observation added: misclassified for
the lower bound, correct for the upper, and of the class that moves the bound most. For a proportion
of independent images, this is the exact Clopper-Pearson interval.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from featboost.metrics.classification import ClassificationMetrics, ClassSums, FloatArray
from featboost.metrics.paired_test import run_paired_test
from featboost.metrics.protocol import Bounds, ScoreDifference
from featboost.samples.table import GroupIdArray

# More groups than this are merged into random blocks, which are independent too.
_MAX_BLOCKS = 1000
_MIN_DRAWS = 2000
_MAX_DRAWS = 20_000
_WEIGHT_BUDGET = 400_000
_CANDIDATE_CLASS_COUNT = 3
# At or below this effective group count, the design effect cannot be estimated.
_MIN_EFFECTIVE_GROUPS = 1.5
# Exact intervals are conservative. With `_LARGE_GROUP_COUNT` groups, this fraction of the
# pseudo-observation takes the opposite outcome, which moves them towards the Jeffreys interval.
_JEFFREYS_FRACTION = 0.3
_LARGE_GROUP_COUNT = 200


@dataclass(frozen=True, eq=False)
class BootstrapMetric:
    """Classification scores as a `Metric`, with bootstrap intervals and DeLong-type tests."""

    classification: ClassificationMetrics

    def compute_scores(self) -> dict[str, float]:
        return self.classification.compute_scores()

    def compute_intervals(self, groups: GroupIdArray, seed: int) -> dict[str, Bounds]:
        return compute_bootstrap_intervals(self.classification, groups, seed)

    def compute_differences(
        self, baseline: Self, groups: GroupIdArray
    ) -> dict[str, ScoreDifference]:
        scores = self.compute_scores()
        baseline_scores = baseline.compute_scores()
        tests = run_paired_test(baseline.classification, self.classification, groups)
        return {
            name: ScoreDifference(
                difference,
                low=max(difference - half_width, -1),
                high=min(difference + half_width, 1),
                p_value=p_value,
                score=scores[name],
                baseline_score=baseline_scores[name],
            )
            for name, (difference, half_width, p_value) in tests.items()
        }


def compute_bootstrap_intervals(
    metrics: ClassificationMetrics, groups: GroupIdArray, seed: int
) -> dict[str, Bounds]:
    """Return the bounds of each score, which are NaN where it is undefined."""
    rng = np.random.RandomState(seed)
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    sums = metrics.sum_by_group((rng.permutation(len(group_ids)) % _MAX_BLOCKS)[group_indices])
    block_count = len(sums.correct)
    draw_count = _WEIGHT_BUDGET // max(block_count, 5 * metrics.class_count)
    draw_count = int(np.clip(draw_count, _MIN_DRAWS, _MAX_DRAWS))
    weights = rng.standard_exponential((draw_count, block_count))
    # Column-major, since NumPy is slow to sum along a short contiguous axis.
    draws = ClassSums(*np.split((np.hstack(sums).T @ weights.T).T, len(sums), axis=1))

    sizes = _estimate_pseudo_observation_size(sums.correct, sums.actual)
    ranked_sizes = _estimate_pseudo_observation_size(
        sums.positive_placements, sums.actual, is_ranking=True
    )
    support = metrics.total.actual
    present = np.flatnonzero(support)
    influence = np.maximum(sizes, ranked_sizes)[present] / support[present]
    candidates = present[np.argsort(-influence, kind="stable")[:_CANDIDATE_CLASS_COUNT]]

    scores = metrics.compute_scores()
    lower_bounds = dict(scores)
    upper_bounds = dict(scores)
    for class_index in candidates:
        fraction = 0.0
        if 0 < metrics.total.correct[class_index] < support[class_index]:
            fraction = _JEFFREYS_FRACTION * min(len(group_ids) / _LARGE_GROUP_COUNT, 1) ** 2
        major, minor = rng.standard_gamma([[1 - fraction], [fraction]], (2, draw_count))
        class_sizes = sizes[class_index], ranked_sizes[class_index]
        for bounds, correct, incorrect, percentile, select in (
            (lower_bounds, minor, major, 2.5, min),
            (upper_bounds, major, minor, 97.5, max),
        ):
            adjusted = _add_pseudo_observation(
                draws, class_index, correct, incorrect, class_sizes, metrics.total
            )
            for name, values in metrics.score_sums(adjusted).items():
                if not np.isnan(scores[name]):
                    bounds[name] = select(bounds[name], float(np.percentile(values, percentile)))
    return {name: (lower_bounds[name], upper_bounds[name]) for name in scores}


def _estimate_pseudo_observation_size(
    sums: FloatArray, actual: FloatArray, is_ranking: bool = False
) -> FloatArray:
    """Return, for each class, the number of rows that count as one independent observation.

    That is the design effect where enough groups estimate it, and the group size where few do.
    """
    support = np.maximum(actual.sum(axis=0), 1)
    rate = sums.sum(axis=0) / support
    squares = np.square(sums - rate * actual)
    design_effect = squares.sum(axis=0) / np.maximum(support * rate * (1 - rate), 1e-9)
    effective_groups = squares.sum(axis=0) ** 2 / np.maximum(np.square(squares).sum(axis=0), 1e-18)
    group_size = np.square(actual).sum(axis=0) / support
    if is_ranking:
        # A misranked row is rarely misranked against every row of the other class.
        pairs = np.maximum(support * (support.sum() - support) / np.maximum(group_size, 1) ** 2, 1)
        group_size *= np.sqrt(np.minimum(6 * (1 - rate) + 4 / pairs, 1))
        design_effect *= 1.5
        effective_groups /= 1.3
    shrinkage = _MIN_EFFECTIVE_GROUPS / np.maximum(effective_groups, _MIN_EFFECTIVE_GROUPS)
    return design_effect + np.maximum(group_size - design_effect, 0) * shrinkage


def _add_pseudo_observation(
    draws: ClassSums,
    class_index: int,
    correct_weights: FloatArray,
    incorrect_weights: FloatArray,
    sizes: tuple[float, float],
    total: ClassSums,
) -> ClassSums:
    size, ranked_size = sizes
    is_class = np.arange(len(total.actual)) == class_index
    # Errors go to classes that already occur, so that no new class enters a macro average.
    is_confused = ~is_class & (total.actual + total.predicted > 0)
    if not is_confused.any():
        is_confused = ~is_class
    # Transposed products keep the column-major order of `draws`.
    correct = np.outer(is_class, correct_weights).T
    observed = np.outer(is_class, correct_weights + incorrect_weights).T
    confused = np.outer(is_confused / is_confused.sum(), incorrect_weights).T
    return ClassSums(
        draws.correct + size * correct,
        draws.actual + size * observed,
        draws.predicted + size * (correct + confused),
        draws.positive_placements + ranked_size * correct,
        draws.negative_placements + ranked_size * np.outer(~is_class, correct_weights).T,
        draws.ranked + ranked_size * observed,
    )
