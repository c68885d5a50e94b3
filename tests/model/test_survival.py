import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from starlette.testclient import TestClient

import featboost
from featboost import FeatboostError
from featboost.model import save_model
from featboost.model.survival import BaselineHazard
from featboost.serve import AccessPolicy, create_app


def generate_outcomes(random, risks):
    event_times, censoring_times = (
        random.exponential(20 * np.exp(-risks)),
        random.uniform(5, 60, len(risks)),
    )
    return np.minimum(event_times, censoring_times), (event_times < censoring_times).astype(int)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:lifelines")
def test_baseline_hazard_matches_lifelines():
    random = np.random.default_rng(0)
    risks = random.normal(size=200)
    times, events = generate_outcomes(random, 0.7 * risks)
    table = pd.DataFrame({"risk": risks, "time": times, "event": events})
    stated_times = np.sort(times[events > 0])[[5, 50, 100]].tolist()
    expected = (
        CoxPHFitter().fit(table, "time", "event").predict_survival_function(table, stated_times)
    )
    actual = BaselineHazard.fit(risks, times, events).predict_survival(risks, stated_times)
    np.testing.assert_allclose(actual, expected.T, atol=1e-4)


@pytest.fixture(scope="module")
def survival_study(make_store, tmp_path_factory):
    """A store whose first feature is the true log relative hazard, and that feature."""
    random = np.random.default_rng(1)
    features = random.normal(size=(600, 4)).astype("f4")
    times, events = generate_outcomes(random, features[:, 0])
    path = tmp_path_factory.mktemp("survival") / "s.h5"
    labels, columns = [f"{time:.4f}" for time in times], {"died": map(str, events)}
    return make_store(path, features, labels, np.arange(600), columns=columns), features[:, 0]


@pytest.mark.parametrize("split_options", [{"folds": 3}, {"test_size": 0.1}])
def test_predict_gives_the_true_survival_probabilities(
    cli, survival_study, run_cross_validation, split_options
):
    store, risks = survival_study
    save_model(
        run_cross_validation(store, event_column="died", **split_options).model, "m.featboost"
    )
    assert "S(12)" in cli("predict", "m.featboost", store, "--times", "0,12,24.5", "-o", "p.csv")
    actual = pd.read_csv("p.csv")[["survival_0", "survival_12", "survival_24.5"]]
    expected = np.exp(-np.outer(np.exp(risks), [0, 12, 24.5]) / 20)
    assert np.abs(actual - expected).to_numpy().mean() < 0.03


def test_predict_rejects_invalid_times(survival_study, run_cross_validation, model, tiles_store):
    store, _ = survival_study
    survival_model = run_cross_validation(store, event_column="died", folds=2).model
    for times, message in ((365, "365 is outside"), ([-1], "-1 is outside"), ("1y", "numbers")):
        with pytest.raises(FeatboostError, match=message):
            featboost.predict(survival_model, store, times=times)
    with pytest.raises(FeatboostError, match="survival"):
        featboost.predict(model, tiles_store, times=12)


def test_served_survival_probabilities_agree_with_predict(tiles, tiles_store, run_cross_validation):
    paths = sorted(tiles.glob("*/*"))
    table = pd.DataFrame({"path": paths, "label": 40 - np.arange(90) // 3, "died": 1})
    model = run_cross_validation(tiles_store, labels=table, event_column="died", folds=2).model
    client = TestClient(create_app(model, AccessPolicy()), "http://127.0.0.1:8000")
    files = {"files": ("a.jpg", paths[45].read_bytes())}
    (actual,) = client.post("/api/predict?times=20,30", files=files).json()["predictions"]
    (expected,) = model.predict(paths[45], times=[20, 30])
    assert 0 < expected["survival_30"] < expected["survival_20"] < 1
    assert actual["survival"] == {"20": expected["survival_20"], "30": expected["survival_30"]}
    assert client.post("/api/predict?times=900", files=files).status_code == 422
