"""Measure the coverage and width of the 95% confidence intervals in simulated studies.

The width is relative to a plain percentile bootstrap over groups.
"""

import argparse
from itertools import product

import numpy as np
from common import format_table
from scipy.special import expit

from featboost.metrics.bootstrap import compute_bootstrap_intervals
from featboost.metrics.classification import ClassificationMetrics, ClassSums

SCORES = ("balanced_accuracy", "accuracy", "sensitivity", "specificity", "f1", "auc", "mcc")
# (mean images per group, intraclass correlation, distance between the classes)
STUDY_DESIGNS = ((1, 0.0, 1.5), (1, 0.0, 3.0), (8, 0.5, 2.0), (8, 0.1, 2.5))
BOOTSTRAP_SAMPLES = 400


def count_positive_groups(group_count, class_ratio):
    return max(2, round(group_count / (1 + class_ratio)))


def simulate_study(random, group_count, class_ratio, group_size, correlation, distance):
    groups = np.repeat(np.arange(group_count), random.integers(1, 2 * group_size, group_count))
    y_true = (groups < count_positive_groups(group_count, class_ratio)).astype(int)
    noise = correlation**0.5 * random.normal(size=group_count)[groups]
    noise += (1 - correlation) ** 0.5 * random.normal(size=len(groups))
    probabilities = expit(noise + distance * (y_true - 0.5))
    y_pred = (probabilities > 0.5).astype(int)
    return ClassificationMetrics(y_true, np.c_[1 - probabilities, probabilities], y_pred, 1), groups


def compute_percentile_widths(random, metrics, groups):
    sums = metrics.sum_by_group(groups)
    group_count = len(sums.correct)
    draws = random.integers(group_count, size=(BOOTSTRAP_SAMPLES, group_count))
    weights = np.stack([np.bincount(draw, minlength=group_count) for draw in draws])
    with np.errstate(invalid="ignore"):
        scores = metrics.score_sums(ClassSums(*(weights @ values for values in sums)))
    return [np.ptp(np.nanpercentile(scores[name], [2.5, 97.5])) for name in SCORES]


def measure_coverage(group_count, class_ratio, design, repeat_count):
    """Return the coverage and the relative width for each of `SCORES`."""
    random = np.random.default_rng(0)
    actual_ratio = group_count / count_positive_groups(group_count, class_ratio) - 1
    population_scores = simulate_study(random, 200_000, actual_ratio, *design)[0].compute_scores()
    true_values = np.array([population_scores[name] for name in SCORES])
    is_covered = []
    widths = []
    percentile_widths = []
    for seed in range(repeat_count):
        metrics, groups = simulate_study(random, group_count, class_ratio, *design)
        intervals = compute_bootstrap_intervals(metrics, groups, seed)
        low, high = np.array([intervals[name] for name in SCORES]).T
        is_covered.append((low <= true_values) & (true_values <= high))
        widths.append(high - low)
        percentile_widths.append(compute_percentile_widths(random, metrics, groups))
    return np.mean(is_covered, axis=0), np.mean(widths, axis=0) / np.mean(percentile_widths, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=250, help="for each of four study designs")
    repeat_count = parser.parse_args().repeats
    rows = []
    for group_count, class_ratio in product((10, 50, 200, 500), (1, 5, 20)):
        results = [
            measure_coverage(group_count, class_ratio, design, repeat_count)
            for design in STUDY_DESIGNS
        ]
        coverage, width = np.mean(results, axis=0)
        cells = {
            "Groups": group_count,
            "Classes": f"1:{class_ratio}",
            "Coverage: balanced accuracy": f"{coverage[0]:.1%}",
            "Minimum of seven scores": f"{coverage.min():.1%}",
            "Width: balanced accuracy": f"{width[0]:.2f}",
            "Maximum of seven": f"{width.max():.2f}",
        }
        rows.append(cells)
    print(format_table(rows[0].keys(), *(row.values() for row in rows)))


if __name__ == "__main__":
    main()
