import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score

import featboost
from featboost import BagEstimator, FeatboostError
from featboost.bags.aggregator import Aggregator
from featboost.bags.registry import aggregators, register_aggregator


@pytest.fixture(scope="module")
def slide_store(write_slide_files, tmp_path_factory):
    """60 slides of 30 patients. A tumour slide has 2 key instances in 100."""
    directory = tmp_path_factory.mktemp("slides")
    patient_ids = np.arange(60) // 2
    names = write_slide_files(directory / "slides", 0.02 * (patient_ids % 2))
    table = pd.DataFrame({"path": list(names), "patient": [f"P{n}" for n in patient_ids]})
    table["label"] = np.array(["normal", "tumour"])[patient_ids % 2]
    table.to_csv(directory / "table.csv", index=False)
    return featboost.import_features(
        directory / "slides", labels=directory / "table.csv", output=directory / "slides.h5"
    )


@pytest.fixture(scope="module")
def graded_bags():
    random, grades = np.random.default_rng(0), np.arange(60) % 3
    return [random.normal(2 * grade, size=(random.integers(3, 9), 4)) for grade in grades], grades


def test_grid_search_selects_the_aggregator_on_grouped_folds(slide_store):
    bags = featboost.load_bags(slide_store, folds=3)
    assert (len(bags.X), len(set(bags.groups)), bags.X[0].shape) == (60, 30, (100, 32))
    for train_indices, test_indices in bags.folds:
        assert not set(bags.groups[train_indices]) & set(bags.groups[test_indices])
    grid = {"aggregator": ["mean", "summary"], "alpha": [0.1, 10]}
    search = GridSearchCV(BagEstimator("linear"), grid, scoring="roc_auc", cv=GroupKFold(3))
    search.fit(bags.X, bags.y, groups=bags.groups)
    assert search.best_params_["aggregator"] == "summary"
    assert search.best_score_ > 0.9
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    assert (restored.predict(bags.X) == search.predict(bags.X)).all()


def test_estimator_reproduces_the_predictions_of_classify(slide_store, run_cross_validation):
    bags = featboost.load_bags(slide_store, folds=3)
    actual = cross_val_predict(
        BagEstimator("linear"), bags.X, bags.y, cv=bags.folds, params={"groups": bags.groups}
    )
    expected = run_cross_validation(slide_store.path, folds=3).predictions
    assert dict(zip(bags.names, actual, strict=True)) == dict(
        zip(expected.paths, expected.prediction, strict=True)
    )


def test_ordinal_probabilities_follow_the_sorted_classes(graded_bags):
    X, grades = graded_bags
    order = ["low", "medium", "high"]
    estimator = BagEstimator(target="ordinal", classes=order)
    y = np.array(order)[grades]
    assert is_classifier(estimator)
    assert cross_val_score(estimator, X, y, scoring="roc_auc_ovr", cv=3).min() > 0.9
    assert clone(estimator).fit(X, y).classes_.tolist() == sorted(order)


def test_number_and_survival_are_scored(graded_bags):
    X, grades = graded_bags
    estimator = BagEstimator("linear", target="number").fit(X, grades)
    assert is_regressor(estimator)
    assert not hasattr(estimator, "predict_proba")
    assert estimator.score(X, grades) == pytest.approx(r2_score(grades, estimator.predict(X)))
    assert estimator.score(X, grades) > 0.9
    y = np.column_stack([10.0 - 3 * grades, np.arange(60) % 5 > 0])
    assert cross_val_score(BagEstimator("linear", target="survival"), X, y, cv=3).min() > 0.9


@pytest.mark.parametrize(
    ("parameters", "X", "message"),
    [
        ({}, [np.ones((2, 3)), np.ones((2, 4))], r"X\[1\] has shape \(2, 4\)"),
        ({}, [np.ones((2, 3)), np.ones((0, 3))], r"X\[1\] has shape \(0, 3\)"),
        ({}, np.ones((2, 3)), r"X\[0\] has shape \(3,\)"),
        ({"aggregator": "sumary"}, np.ones((2, 2, 3)), "Did you mean 'summary'"),
        ({"target": "numbr"}, np.ones((2, 2, 3)), "Did you mean 'number'"),
    ],
)
def test_fit_rejects_invalid_input(parameters, X, message):
    with pytest.raises(FeatboostError, match=message):
        BagEstimator(**parameters).fit(X, [0, 1])


def test_registered_aggregator_is_fitted_saved_and_loaded(slide_store, monkeypatch):
    monkeypatch.setitem(aggregators, "max", None)  # So that it is removed afterwards.

    @register_aggregator
    @dataclass(frozen=True)
    class MaxAggregator(Aggregator):
        kind = "max"

        def transform(self, batch):
            return batch.segments.reduce(np.maximum, batch.features)

    run = featboost.classify(slide_store, head="max", test_size=0.3, no_pictures=True)
    model = featboost.load_model(run.folder)
    assert isinstance(model.pipeline.aggregator, MaxAggregator)
    actual = model.predict(slide_store).to_dataframe().set_index("path")
    np.testing.assert_allclose(
        actual.loc[run.predictions["path"], "p_tumour"], run.predictions["p_tumour"], atol=1e-6
    )
