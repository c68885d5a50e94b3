"""A site that follows the label in training must not be learned, for any target or unit."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from featboost import load_model
from featboost.bags import attention
from featboost.model import save_model

FEATURE_COUNT = 40
SITE_OFFSETS = 1.5 * np.random.RandomState(0).normal(size=(3, FEATURE_COUNT))


@pytest.fixture
def make_cohort(make_store, tmp_path):
    """Returns a store, and each patient's class and site. `agreement` is how often those are equal."""

    def make(name, agreement, patient_count=200, bag_size=1, site_scale=1, is_sparse=False):
        random = np.random.RandomState(sum(map(ord, name)))
        y = np.arange(patient_count) % 2
        sites = np.where(np.arange(patient_count) // 2 % 20 < 20 * agreement, y, 1 - y)
        bags = random.normal(size=(patient_count, bag_size, FEATURE_COUNT))
        if is_sparse:
            bags[:, :2, :8] += 3 * y[:, None, None]
            # A kind of tile that only one site has, such as ink.
            bags[:, 2:5, 8:16] += 4 * sites[:, None, None]
        else:
            bags[..., :8] += 0.9 / np.sqrt(bag_size) * y[:, None, None]
        bags += site_scale * SITE_OFFSETS[sites][:, None]
        columns = {
            "site": np.array(["north", "south"])[sites],
            "size": (y + 0.2 * random.normal(size=patient_count)).round(3),
            "months": (random.exponential(np.exp(4 - 3 * y)) + 0.1).round(2),
            "died": np.ones(patient_count, int),
        }
        rows = np.repeat(np.arange(patient_count), bag_size)
        store = make_store(
            tmp_path / f"{name}.h5",
            bags.reshape(-1, FEATURE_COUNT).astype("f4"),
            np.array(["normal", "tumour"])[y[rows]],
            groups=(f"{name}{row}" for row in rows),
            columns={key: map(str, column[rows]) for key, column in columns.items()},
        )
        return store, y, sites

    return make


@pytest.fixture
def fit_model(run_cross_validation):
    def fit(store, head="lightgbm", **options):
        result = run_cross_validation(store, head, site_column="site", test_size=0.1, **options)
        save_model(result.model, "m.featboost")
        return load_model("m.featboost")

    return fit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "svm"},
        {"target": "ordinal", "classes": ["normal", "tumour"]},
        {"target": "number", "label_column": "size"},
        {"label_column": "months", "event_column": "died"},
        {"bags": "group", "slides": "pooled"},
        {"bags": "group"},
    ],
    ids=["class", "svm", "ordinal", "number", "survival", "pooled", "summary"],
)
def test_adjusted_model_follows_the_label_and_not_the_site(make_cohort, fit_model, options):
    bag_size = 6 if "bags" in options else 1
    store, *_ = make_cohort("train", 0.9, bag_size=bag_size)
    external, y, sites = make_cohort("test", 0.5, bag_size=bag_size)
    adjusted = fit_model(store, **options).predict(external).outputs[:, -1]
    plain = fit_model(store, no_site_adjustment=True, **options).predict(external).outputs[:, -1]
    assert spearmanr(adjusted, sites).statistic < 0.3 < spearmanr(plain, sites).statistic
    # A survival time is a noisy label, so it leaves more doubt about what is the site's effect.
    min_auc = 0.8 if "event_column" in options else 0.85
    assert roc_auc_score(y, adjusted) > max(min_auc, roc_auc_score(y, plain) + 0.04)


@pytest.mark.parametrize("head", ["linear", pytest.param("attention", marks=pytest.mark.slow)])
def test_adjusted_aggregator_ignores_tiles_that_only_one_site_has(
    make_cohort, fit_model, monkeypatch, head
):
    monkeypatch.setattr(attention, "_MAX_EPOCHS", 30)
    design = {"patient_count": 80, "bag_size": 20, "is_sparse": True}
    store, *_ = make_cohort("train", 0.9, **design)
    external, y, sites = make_cohort("test", 0.5, **design)
    scores = fit_model(store, head, bags="group").predict(external).outputs[:, 1]
    assert roc_auc_score(y, scores) > 0.93
    assert roc_auc_score(sites, scores) < 0.7


@pytest.mark.parametrize(("agreement", "site_scale"), [(0.5, 1), (0.5, 0), (0.8, 0)])
def test_adjustment_costs_nothing_without_confounding(
    make_cohort, fit_model, agreement, site_scale
):
    store, *_ = make_cohort("train", agreement, site_scale=site_scale)
    external, y, _ = make_cohort("test", 0.5, patient_count=1000, site_scale=site_scale)
    adjusted, plain = (
        roc_auc_score(y, fit_model(store, "linear", **options).predict(external).outputs[:, 1])
        for options in ({}, {"no_site_adjustment": True})
    )
    assert adjusted > plain - 0.01
