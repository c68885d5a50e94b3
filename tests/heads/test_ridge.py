import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

from featboost import make_head
from featboost.heads.ridge import fit_ridge_classifier


def make_weak_signal(random, row_count, feature_count=200):
    labels = (random.rand(row_count) < 0.15).astype(int)
    features = random.normal(size=(row_count, feature_count)) + 0.2 * labels[:, None]
    return features.astype(np.float32), labels


@pytest.mark.parametrize("row_count", [120, 600], ids=["wide", "tall"])
def test_ridge_matches_scikit_learn(row_count):
    features, labels = make_weak_signal(np.random.RandomState(0), row_count)
    weights = (row_count / 2 / np.bincount(labels))[labels]
    ridge, _ = fit_ridge_classifier(features, labels, weights, np.arange(row_count), seed=0)
    actual = ridge(features)[:, 0]
    scaled = StandardScaler().fit(features, sample_weight=weights).transform(features)
    candidates = [
        Ridge(200 * 3.0**exponent).fit(scaled, labels, weights).predict(scaled)
        for exponent in range(-6, 7)
    ]
    assert max(np.corrcoef(actual, expected)[0, 1] for expected in candidates) > 0.99999


@pytest.mark.parametrize("feature_count", [60, 600])
def test_ridge_held_out_scores_exclude_own_group(feature_count):
    random = np.random.RandomState(0)
    patient_ids = np.repeat(np.arange(60), 5)
    labels = patient_ids % 2
    features = random.normal(size=(60, feature_count))[patient_ids]
    features += 0.05 * random.normal(size=features.shape)

    def compute_accuracy(groups):
        _, held_out = fit_ridge_classifier(features, labels, np.ones(300), groups, seed=0)
        return np.mean((held_out[:, 0] > 0) == labels)

    assert compute_accuracy(patient_ids) < 0.65
    assert compute_accuracy(np.arange(300)) > 0.95


def test_default_head_beats_plain_trees_on_weak_linear_signal():
    random = np.random.RandomState(0)
    training_data = make_weak_signal(random, 600)
    features, labels = make_weak_signal(random, 4000)
    default, linear, plain = (
        balanced_accuracy_score(labels, head.fit(*training_data).predict(features))
        for head in (make_head(), make_head("linear"), make_head(ridge=False))
    )
    assert default > linear
    assert default > plain + 0.1


def test_default_head_learns_nonlinear_boundary():
    train, test = np.random.RandomState(0).normal(size=(2, 2000, 4))
    y_train, y_test = (np.abs(features[:, :2]).max(axis=1) < 1 for features in (train, test))
    assert make_head().fit(train, y_train).score(test, y_test) > 0.9
