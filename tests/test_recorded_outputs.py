"""Predictions and metrics for target × prediction unit × covariates, against a recorded run.

A refactoring must leave them unchanged. After a deliberate change to a result, record the affected
cases again with FEATBOOST_RECORD_OUTPUTS=1, and give the reason in the commit.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import featboost

RECORD_PATH = Path(__file__).parent / "recorded" / "outputs.json"
FEATURE_COUNT = 12
TILE_COUNT = 12
RECORDED_ROW_COUNT = 8
# BLAS kernels round differently among CPUs, and iterative solvers amplify the difference.
OUTPUT_TOLERANCE = 0.01
# Rank-based and count-based metrics move in steps when two nearly tied outputs swap.
METRIC_TOLERANCE = 0.02

TARGET_OPTIONS = {
    "class": {"label_column": "diagnosis"},
    "ordinal": {"label_column": "grade", "target": "ordinal", "classes": ["low", "mid", "high"]},
    "number": {"label_column": "size", "target": "number"},
    "survival": {"label_column": "months", "event_column": "died"},
}
METRIC_NAMES = {
    "class": ["balanced_accuracy", "auc"],
    "ordinal": ["kappa", "balanced_accuracy"],
    "number": ["mae", "r2", "pearson"],
    "survival": ["c_index"],
}


def write_cohort(directory, unit, patient_count, seed):
    """Import generated features, whose signal is in three tiles of each slide.

    Returns the store and its manifest. For `unit="patient"`, each patient has two slides.
    """
    random = np.random.RandomState(seed)
    directory.mkdir()
    rows = []
    for patient_index in range(patient_count):
        severity = random.normal()
        age = round(random.normal(60, 10))
        risk = severity + (age - 60) / 20
        event_time = random.exponential(30 * np.exp(-1.5 * risk))
        clinical_values = {
            "group": f"patient{seed}x{patient_index:03}",
            "diagnosis": "tumour" if risk + 0.3 * random.normal() > 0 else "normal",
            "grade": ["low", "mid", "high"][np.searchsorted([-0.5, 0.5], risk)],
            "size": round(5 + risk + 0.3 * random.normal(), 3),
            "months": round(min(event_time, 60) + 0.1, 2),
            "died": int(event_time < 60),
            "age": age,
            "sex": "fm"[random.randint(2)],
        }
        for file_index in range(2 if unit == "patient" else 1):
            name = f"file{seed}x{patient_index:03}x{file_index}.npz"
            if unit == "image":
                features = random.normal(size=(1, FEATURE_COUNT))
                features[:, :4] += severity
                np.savez(directory / name, features=features.astype("f4"))
            else:
                features = random.normal(size=(TILE_COUNT, FEATURE_COUNT))
                features += 0.7 * random.normal(size=FEATURE_COUNT)
                features[:3, :4] += 3 * np.logaddexp(0, 2 * severity)
                coordinates = 256 * np.argwhere(np.ones((3, TILE_COUNT // 3)))
                np.savez(directory / name, features=features.astype("f4"), coords=coordinates)
            rows.append({"path": name} | clinical_values)
    manifest = directory.with_suffix(".csv")
    pd.DataFrame(rows).to_csv(manifest, index=False)
    return featboost.import_features(directory, output=directory.with_suffix(".h5")), manifest


@pytest.fixture(scope="module", params=["image", "slide", "patient"])
def cohorts(request, tmp_path_factory):
    """The prediction unit, a training cohort and an external cohort."""
    directory = tmp_path_factory.mktemp(request.param)
    training = write_cohort(directory / "training", request.param, patient_count=48, seed=1)
    external = write_cohort(directory / "external", request.param, RECORDED_ROW_COUNT, seed=2)
    return request.param, training, external


def select_outputs(predictions):
    """Return the probabilities or predicted values of the first rows, in the order of their labels."""
    columns = sorted(name for name in predictions if name.startswith("p_")) or ["prediction"]
    return predictions[columns][:RECORDED_ROW_COUNT].to_numpy(float).round(4).tolist()


@pytest.mark.parametrize("covariates", [[], ["age", "sex"]], ids=["features", "covariates"])
@pytest.mark.parametrize("target", TARGET_OPTIONS)
def test_outputs_match_record(request, cohorts, target, covariates):
    unit, (store, manifest), (external_store, external_manifest) = cohorts
    if not (covariates and unit == "patient"):
        request.getfixturevalue("skip_report")
    run = featboost.classify(
        store,
        output="run",
        labels=manifest,
        bags="group" if unit == "patient" else "slide",
        covariates=covariates,
        folds=3,
        threads=1,
        no_pictures=True,
        **TARGET_OPTIONS[target],
    )
    model = featboost.load_model("run/model.featboost")
    external = model.predict(external_store, tables=[str(external_manifest)])
    actual = {
        "metrics": {name: round(run.metrics[name], 4) for name in METRIC_NAMES[target]},
        "cross_validation": select_outputs(run.predictions),
        "external": select_outputs(external.to_dataframe()),
    }

    case = f"{unit}-{target}-{'covariates' if covariates else 'features'}"
    record = json.loads(RECORD_PATH.read_text())
    if os.environ.get("FEATBOOST_RECORD_OUTPUTS"):
        record[case] = actual
        lines = [f"{json.dumps(name)}: {json.dumps(record[name])}" for name in sorted(record)]
        RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    expected = record[case]
    assert len(run.predictions) == 48
    assert actual["metrics"] == pytest.approx(expected["metrics"], abs=METRIC_TOLERANCE)
    for name in ("cross_validation", "external"):
        np.testing.assert_allclose(
            actual[name], expected[name], atol=OUTPUT_TOLERANCE, err_msg=name
        )
