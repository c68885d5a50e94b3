import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from featboost import FeatboostError, make_head
from featboost.heads import list_installed_heads

parametrize_heads = pytest.mark.parametrize("name", list_installed_heads())

# Fewer boosting rounds, since the estimator checks fit hundreds of times.
FAST_PARAMS = {
    **{name: {"n_estimators": 10} for name in ("rf", "adaboost", "ngboost")},
    **{name: {"n_estimators": 20} for name in ("lightgbm", "lightgbm-default", "xgboost")},
    "mlp": {"hidden_layer_sizes": (32,), "max_iter": 60, "learning_rate_init": 0.02},
    "catboost": {"iterations": 20},
}


def make_labelled_blobs(class_sizes, std=1.0, feature_count=30):
    features, class_indices = make_blobs(
        class_sizes, feature_count, cluster_std=std, random_state=0
    )
    return features.astype(np.float32), np.array([f"class {index}" for index in class_indices])


@parametrize_with_checks(
    [make_head(name, **FAST_PARAMS.get(name, {})) for name in list_installed_heads()]
)
def test_head_passes_estimator_checks(estimator, check):
    check(estimator)


@parametrize_heads
@pytest.mark.parametrize("class_count", [2, 6])
def test_head_learns_from_five_samples_per_class(name, class_count):
    features, labels = make_labelled_blobs([15] * class_count)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:5] for label in set(labels)]))
    head = make_head(name).fit(features[rows], labels[rows])
    probabilities = head.predict_proba(features)
    assert probabilities.shape == (len(labels), class_count)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (head.predict(features) == labels).mean() > 0.8


@parametrize_heads
def test_head_is_deterministic_given_seed(name):
    features, labels = make_labelled_blobs([40] * 3, std=12)
    head = make_head(name, seed=7, **FAST_PARAMS.get(name, {}))
    first = clone(head).fit(features, labels).predict_proba(features + 1)
    second = clone(head).fit(features, labels).predict_proba(features + 1)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "rf"])
def test_head_output_is_independent_of_thread_count(name):
    features, labels = make_labelled_blobs([600] * 2, std=60, feature_count=900)
    serial = make_head(name, threads=1, n_estimators=5).fit(features, labels)
    parallel = make_head(name, threads=999, n_estimators=5).fit(features, labels)
    assert serial.threads_ == 1 <= parallel.threads_ < 999
    np.testing.assert_allclose(
        serial.predict_proba(features), parallel.predict_proba(features), atol=1e-6
    )


@pytest.mark.parametrize("name", ["lightgbm", "linear", "knn"])
def test_balanced_head_recalls_rare_class(name):
    random = np.random.RandomState(0)
    labels = np.repeat(["common", "rare"], [1900, 100])
    train, test = random.normal(size=(2, 2000, 2)) + (labels == "rare")[:, None]

    def score_head(balanced):
        head = make_head(name, balanced=balanced).fit(train, labels)
        return balanced_accuracy_score(labels, head.predict(test))

    assert score_head(balanced=True) > score_head(balanced=False) + 0.05


@pytest.mark.parametrize(("class_size", "expected"), [(100, False), (1500, True)])
def test_default_head_reports_subsampling(class_size, expected):
    head = make_head(n_estimators=2).fit(*make_labelled_blobs([class_size] * 2, feature_count=4))
    assert head.is_subsampled_ == expected


def test_grid_search_sets_library_params():
    search = GridSearchCV(make_head("lightgbm", n_estimators=5), {"num_leaves": [3, 5]}, cv=2)
    best = search.fit(*make_labelled_blobs([20] * 2)).best_estimator_
    assert best.estimator_.num_leaves == search.best_params_["num_leaves"]
    assert best.estimator_.n_estimators == 5


def test_make_head_suggests_known_names():
    with pytest.raises(FeatboostError, match="Did you mean 'lightgbm'"):
        make_head("LightGMB")
    with pytest.raises(FeatboostError, match="Did you mean 'num_leaves'"):
        make_head("lightgbm", num_leafs=3).fit(*make_labelled_blobs([5] * 2))


@pytest.mark.parametrize("target", ["class", "number"])
def test_head_rejects_too_many_samples(target):
    with pytest.raises(FeatboostError, match=r"at most 50,000 .*head='lightgbm'"):
        make_head("svm", target=target).fit(np.zeros((50_002, 1)), [0, 1] * 25_001)


def test_linear_head_converts_c_to_alpha():
    features, labels = make_labelled_blobs([20] * 2, std=20, feature_count=400)
    default = make_head("linear").fit(features, labels)
    tuned = make_head("linear", C=0.01).fit(features, labels)
    assert (default.estimator_.alpha, tuned.estimator_.alpha) == (4, 100)
    for params in ({"C": 0}, {"C": "1"}, {"C": 2, "alpha": 2}):
        with pytest.raises(FeatboostError, match="1 / alpha"):
            make_head("linear", **params).fit(features, labels)
