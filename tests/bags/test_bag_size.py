"""A bag's features must not reveal its instance count, and must keep sparse evidence."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from featboost import BagEstimator, load_model
from featboost.model import save_model

FEATURE_COUNT = 24


def generate_bags(random, size_ranges, bag_count, distribution="normal", key_instance_count=0):
    """Bags of alternating classes, whose sizes are drawn from their class's range."""
    y = np.arange(bag_count) % 2
    bags = []
    for label in y:
        size = random.integers(*size_ranges[label], endpoint=True)
        bag = getattr(random, distribution)(size=(size, FEATURE_COUNT))
        bag[: label * key_instance_count, :8] += 3
        bags.append(bag)
    return bags, y


def compute_test_auc(estimator, seed, size_ranges, **design):
    random = np.random.default_rng(seed)
    estimator.fit(*generate_bags(random, size_ranges, 60, **design))
    bags, y = generate_bags(random, size_ranges, 120, **design)
    return roc_auc_score(y, estimator.predict_proba(bags)[:, 1])


@pytest.mark.parametrize(
    ("aggregator", "head", "size_ranges", "distribution"),
    [
        ("summary", "lightgbm", [(60, 180), (20, 60)], "normal"),
        ("summary", "lightgbm", [(4, 6), (200, 300)], "normal"),
        ("summary", "linear", [(20, 20), (200, 200)], "exponential"),
        ("summary", "svm", [(100, 200), (10, 30)], "lognormal"),
        ("mean", "lightgbm", [(4, 6), (200, 300)], "normal"),
        ("mean", "lightgbm", [(100, 300), (5, 20)], "lognormal"),
        ("mean", "svm", [(60, 180), (20, 60)], "normal"),
    ],
)
def test_noise_scores_at_chance_when_size_predicts_the_label(
    aggregator, head, size_ranges, distribution
):
    estimator = BagEstimator(head, aggregator=aggregator, threads=1)
    scores = [
        compute_test_auc(estimator, seed, size_ranges, distribution=distribution)
        for seed in range(4)
    ]
    assert 0.38 < np.mean(scores) < 0.62


def test_size_as_a_number_is_not_predictable():
    random = np.random.default_rng(0)
    sizes = random.integers(5, 200, 200)
    bags = [random.normal(size=(size, FEATURE_COUNT)) for size in sizes]
    estimator = BagEstimator(target="number", threads=1).fit(bags[:100], sizes[:100])
    assert estimator.score(bags[100:], sizes[100:]) < 0.1


@pytest.mark.parametrize(
    "size_ranges", [[(60, 180), (20, 60)], [(20, 60), (100, 300)], [(20, 500), (20, 500)]]
)
def test_summary_keeps_two_key_instances_at_any_size(size_ranges):
    assert compute_test_auc(BagEstimator(threads=1), 0, size_ranges, key_instance_count=2) > 0.97


def test_negative_bags_larger_than_in_training_stay_negative():
    random = np.random.default_rng(0)
    estimator = BagEstimator("linear", threads=1)
    estimator.fit(*generate_bags(random, [(30, 30)] * 2, 80, key_instance_count=1))
    bags, is_large = generate_bags(random, [(30, 30), (1000, 1000)], 60)
    assert not estimator.predict(bags)[is_large == 1].any()
    assert roc_auc_score(is_large, estimator.predict_proba(bags)[:, 1]) < 0.75


@pytest.mark.parametrize("slides", ["summary", "pooled"])
def test_size_normalization_is_saved_with_the_model(
    make_store, run_cross_validation, tmp_path, slides
):
    bags, y = generate_bags(np.random.default_rng(0), [(5, 10), (40, 80)], 40, "normal", 4)
    patient_ids = np.repeat(np.arange(40), list(map(len, bags)))
    labels = np.array(["normal", "tumour"])[y[patient_ids]]
    features = np.concatenate(bags).astype("f4")
    store = make_store(tmp_path / "s.h5", features, labels, groups=map(str, patient_ids))
    result = run_cross_validation(store, bags="group", slides=slides, test_size=0.25)
    save_model(result.model, "m.featboost")
    actual = load_model("m.featboost").predict(store).to_dataframe().set_index("path")
    np.testing.assert_allclose(
        actual.loc[result.predictions.paths, "p_tumour"],
        result.predictions.outputs[:, 1],
        atol=1e-5,
    )
