from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from sklearn import metrics

from featboost.metrics.bootstrap import compute_bootstrap_intervals
from featboost.metrics.classification import ClassificationMetrics
from featboost.samples.folds import assign_folds


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 5), st.integers(0, 999))
def test_scores_match_scikit_learn(classes, seed):
    rng = np.random.RandomState(seed)
    y_true = np.r_[np.arange(classes), rng.randint(classes, size=60)]
    # Few distinct values, so that there are ties.
    fractions = rng.randint(1, 4, (len(y_true), classes)) + np.eye(classes)[y_true]
    fractions /= fractions.sum(axis=1, keepdims=True)
    scores = ClassificationMetrics.from_probabilities(y_true, fractions, None).compute_scores()
    arguments = {"y_true": y_true, "y_pred": fractions.argmax(axis=1)}
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(**arguments))
    assert scores["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(**arguments)
    )
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(**arguments, average="macro"))
    assert scores["mcc"] == pytest.approx(metrics.matthews_corrcoef(**arguments))
    aucs = [metrics.roc_auc_score(y_true == c, fractions[:, c]) for c in range(classes)]
    assert scores["auc"] == pytest.approx(np.mean(aucs))


def test_sensitivity_and_specificity_refer_to_positive_class():
    y_true, probabilities = np.array([0, 0, 0, 0, 1, 1]), np.eye(2)[[0, 0, 0, 1, 1, 0]]
    for positive, expected in ((1, (0.5, 0.75)), (0, (0.75, 0.5))):
        scores = ClassificationMetrics.from_probabilities(
            y_true, probabilities, positive
        ).compute_scores()
        assert (scores["sensitivity"], scores["specificity"]) == expected


def test_interval_is_not_narrowed_by_duplicates():
    groups = np.repeat(np.arange(100), 20)
    y_true = groups % 2
    probabilities = np.eye(2)[np.where(groups < 80, y_true, 1 - y_true)]
    low, high = compute_bootstrap_intervals(
        ClassificationMetrics.from_probabilities(y_true, probabilities, None), groups, seed=0
    )["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.8 * 0.2 / 100), rel=0.15)


@pytest.mark.parametrize("images", [1, 20])
def test_interval_matches_clopper_pearson(images):
    groups = np.repeat(np.arange(30), images)
    y_true = (groups < 5).astype(int)
    intervals = compute_bootstrap_intervals(
        ClassificationMetrics.from_probabilities(y_true, np.eye(2)[y_true], 1), groups, seed=0
    )
    assert intervals["sensitivity"] == pytest.approx((0.478, 1), abs=0.02)
    assert all(low < high for low, high in intervals.values())


@pytest.mark.slow
@pytest.mark.parametrize(("positives", "negatives", "images"), [(5, 5, 8), (3, 60, 1), (30, 30, 4)])
def test_bootstrap_intervals_have_nominal_coverage(positives, negatives, images):
    rng, separation, studies = np.random.RandomState(0), 2.4, 150
    groups = np.repeat(np.arange(positives + negatives), images)
    y_true = (groups < positives).astype(int)
    expected = dict.fromkeys(
        ("sensitivity", "specificity", "balanced_accuracy"), ndtr(separation / 2)
    )
    expected["auc"] = ndtr(separation / 2**0.5)
    covered = Counter()
    for _ in range(studies):
        noise = rng.normal(size=groups.max() + 1)[groups] + rng.normal(size=len(groups))
        probabilities = ndtr(noise / 2**0.5 + separation * (y_true - 0.5))
        intervals = compute_bootstrap_intervals(
            ClassificationMetrics.from_probabilities(
                y_true, np.c_[1 - probabilities, probabilities], 1
            ),
            groups,
            seed=0,
        )
        covered.update(
            name
            for name, value in expected.items()
            if intervals[name][0] <= value <= intervals[name][1]
        )
    assert all(covered[name] >= 0.93 * studies for name in expected), covered


def test_intervals_are_finite_for_constant_predictions():
    y_true = np.arange(30) % 3
    intervals = compute_bootstrap_intervals(
        ClassificationMetrics.from_probabilities(y_true, np.eye(3)[[0] * 30]), np.arange(30), seed=0
    )
    assert all(-1 <= low < high <= 1 for low, high in intervals.values())


def test_calibration_error_is_confidence_minus_accuracy():
    y_true = np.array([0] * 6 + [1] * 4)
    assert ClassificationMetrics.from_probabilities(
        y_true, np.tile([0.9, 0.1], (10, 1)), None
    ).compute_calibration_error() == pytest.approx(0.3)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 6), st.integers(0, 999))
def test_assign_folds_is_grouped_and_stratified(count, seed):
    rng = np.random.RandomState(seed)
    groups = rng.randint(300, size=2000)
    class_indices = np.where(rng.rand(2000) < 0.1, rng.randint(3, size=2000), groups % 3)
    folds = assign_folds(class_indices, groups, [1 / count] * count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    for code in range(3):
        fractions = np.bincount(folds[class_indices == code]) / (class_indices == code).sum()
        np.testing.assert_allclose(fractions, 1 / count, atol=0.03)
    assert (folds != assign_folds(class_indices, groups, [1 / count] * count, seed + 1)).any()
