"""Every target, prediction unit and kind of head, with and without covariates, end to end."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost.api import run_writer
from featboost.images.synthetic import generate_synthetic_tile
from featboost.model import save_model

TARGET_OPTIONS = {
    "class": {"label_column": "diagnosis", "threshold": 0.3},
    "ordinal": {"label_column": "grade", "classes": ["low", "mid", "high"]},
    "number": {"label_column": "size"},
    "survival": {"label_column": "months", "event_column": "died"},
}
TRAINING_PATIENT_COUNT = 30
EXTERNAL_PATIENT_COUNT = 6


def write_cohort(directory, has_slides, patient_count, seed):
    """Write two files per patient, whose grade is in the files and in the age."""
    random, rows = np.random.RandomState(seed), []
    (directory / "files").mkdir()
    for index in range(2 * patient_count):
        patient_index = index // 2
        grade = patient_index % 3
        path = directory / "files" / f"f{seed}x{index:03}.{'npz' if has_slides else 'png'}"
        if has_slides:
            features = random.normal(size=(12, 8)).astype("f4")
            features[:3, :4] += 3 * grade
            np.savez(path, features=features, coords=256 * np.argwhere(np.ones((3, 4))))
        else:
            Image.fromarray(generate_synthetic_tile(random, grade, 64)).save(path)
        rows.append(
            {
                "path": path.name if has_slides else str(path),
                "patient": f"P{seed}x{patient_index:02}",
                "diagnosis": "tumour" if grade else "normal",
                "grade": ["low", "mid", "high"][grade],
                "size": 10 * grade + patient_index % 7 / 2,
                "months": 40 - 15 * grade + patient_index % 7,
                "died": int(patient_index % 5 > 0),
                "age": 50 + 5 * grade + patient_index % 11,
                "sex": "fm"[patient_index % 2],
            }
        )
    table = directory / "table.csv"
    pd.DataFrame(rows).to_csv(table, index=False)
    if has_slides:
        store = featboost.import_features(directory / "files", output=directory / "s.h5")
    else:
        store = featboost.extract(table, output=directory / "s.h5", no_grouping=True)
    return SimpleNamespace(store=store.path, table=str(table))


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    return {
        has_slides: [
            write_cohort(tmp_path_factory.mktemp("cohort"), has_slides, patient_count, seed)
            for seed, patient_count in enumerate([TRAINING_PATIENT_COUNT, EXTERNAL_PATIENT_COUNT])
        ]
        for has_slides in (False, True)
    }


@pytest.mark.parametrize("head", ["lightgbm", "linear", "xgboost"])
@pytest.mark.parametrize("covariates", [[], ["age", "sex"]], ids=["features", "covariates"])
@pytest.mark.parametrize("unit", ["images", "slides", "patients"])
@pytest.mark.parametrize("target", TARGET_OPTIONS)
def test_pipeline_is_fitted_saved_applied_evaluated_and_explained(
    cohorts, run_cross_validation, monkeypatch, target, unit, covariates, head
):
    if head != "linear" or not covariates:
        # The report takes most of the time, and is written for one case of each target and unit.
        monkeypatch.setattr(run_writer, "write_report", lambda *arguments: None)
    training, external = cohorts[unit == "slides"]
    result = run_cross_validation(
        training.store,
        head,
        labels=training.table,
        target=target,
        bags="group" if unit == "patients" else "slide",
        covariates=covariates,
        test_size=0.2,
        params={} if head == "linear" else {"n_estimators": 5},
        **TARGET_OPTIONS[target],
    )
    save_model(result.model, "m.featboost")
    model = featboost.load_model("m.featboost")
    assert (model.card.target, model.card.trained_on, model.card.head) == (target, unit, head)

    # The loaded model gives the held-out rows the outputs that were scored.
    predictions = model.predict(training.store, tables=[training.table])
    rows = [predictions.paths.tolist().index(path) for path in result.predictions.paths]
    np.testing.assert_allclose(predictions.outputs[rows], result.predictions.outputs, atol=1e-4)
    assert predictions.called[rows].tolist() == result.predictions.called.tolist()

    predicted = featboost.predict(model, external.store, labels=external.table)
    expected = predicted.predictions.to_dataframe()
    assert len(expected) == EXTERNAL_PATIENT_COUNT * (1 if unit == "patients" else 2)
    evaluated = featboost.evaluate(model, external.store, labels=external.table, no_pictures=True)
    actual = evaluated.predictions[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5, check_dtype=False)

    if unit == "images":
        row = pd.read_csv(external.table).iloc[-1]
        explanation = model.explain(row["path"], covariates=row)
        assert np.isfinite(explanation.heat).all()
        if model.classes:
            assert explanation.prediction == expected["prediction"].iloc[-1]
    elif unit == "slides":
        paths = sorted(Path(predicted.heat_maps).glob("*.geojson"))
        assert [len(json.loads(path.read_text())["features"]) for path in paths] == [12] * 12
    else:
        evidence = pd.read_csv(predicted.heat_maps / "evidence.csv")
        assert evidence["bag"].tolist() == np.repeat(expected["path"], 2).tolist()
