"""Training on grades, numbers and survival."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost import FeatboostError

pytestmark = pytest.mark.slow

QUICK_OPTIONS = {"backbone": "lite-v0", "size": 16, "batch_size": 16, "no_pictures": True}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Noise images whose labels follow their mean intensity."""
    directory = tmp_path_factory.mktemp("intensities")
    random = np.random.RandomState(0)
    intensities = random.uniform(40, 200, 120)
    paths = [directory / f"{index}.png" for index in range(len(intensities))]
    for path, intensity in zip(paths, intensities, strict=True):
        pixels = intensity + random.normal(0, 15, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    event_times = random.exponential(np.exp(-(intensities - 120) / 20))
    return pd.DataFrame(
        {
            "path": paths,
            "group": [f"patient{index}" for index in range(len(paths))],
            "volume": 1000 * intensities,
            "grade": np.array(["low", "mid", "high"])[np.searchsorted([95, 145], intensities)],
            "months": event_times.clip(max=8),
            "died": event_times < 8,
        }
    )


@pytest.mark.parametrize(
    ("options", "metric_name", "min_score"),
    [
        ({"label_column": "volume", "target": "number"}, "r2", 0.8),
        ({"label_column": "grade", "target": "ordinal", "classes": "low,mid,high"}, "kappa", 0.8),
        ({"label_column": "months", "event_column": "died"}, "c_index", 0.75),
    ],
    ids=["number", "ordinal", "survival"],
)
def test_train_learns_target_and_saves_its_model(manifest, options, metric_name, min_score):
    run = featboost.train(manifest, epochs=6, no_grouping=True, **QUICK_OPTIONS, **options)
    assert run.metrics[metric_name] > min_score
    losses = run.metrics.training.history["loss"]
    assert losses[-1] < 0.9 * losses[0]

    paths = [
        manifest["path"][0].with_name(path.rpartition("/")[2]) for path in run.predictions["path"]
    ]
    actual = featboost.load_model(run.folder).predict(paths).to_dataframe()
    column = "confidence" if metric_name == "kappa" else "prediction"
    np.testing.assert_allclose(actual[column], run.predictions[column], rtol=1e-3, atol=2e-3)
    if metric_name == "c_index":
        table = featboost.load_model(run.folder).predict(paths, times=[4]).to_dataframe()
        assert table["survival_4"].corr(table["prediction"], method="spearman") < -0.9


def test_cox_loss_matches_partial_likelihood_with_ties():
    from featboost.training.objectives import CoxLoss

    times = np.array([3, 1, 3, 2, 5, 2], np.float32)
    events = np.array([1, 1, 0, 1, 0, 1], np.float32)
    risks = np.random.RandomState(0).normal(size=6).astype(np.float32)
    expected = sum(
        np.log(np.exp(risks[times >= times[row]]).sum()) - risks[row]
        for row in np.flatnonzero(events)
    )
    actual = CoxLoss()(np.column_stack([times, events]), risks[:, None] + 100)
    assert float(actual) == pytest.approx(expected / 6, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "number", "monitor": "macro_f1"}, "needs class labels"),
        ({"target": "number", "covariates": ["volume"]}, "single images"),
        ({"event_column": "died", "batch_size": 1}, "at least 2"),
    ],
)
def test_train_rejects_options_that_do_not_apply(manifest, options, message):
    with pytest.raises(FeatboostError, match=message):
        featboost.train(manifest, label_column="months", **QUICK_OPTIONS | options)


def test_train_rejects_validation_set_without_events(manifest):
    manifest = manifest.assign(died=manifest.index == 0)
    with pytest.raises(FeatboostError, match="no event among"):
        featboost.train(
            manifest, label_column="months", event_column="died", no_grouping=True, **QUICK_OPTIONS
        )
