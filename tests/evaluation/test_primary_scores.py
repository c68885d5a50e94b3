from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score

import featboost


def compute_patient_c_index(predictions):
    patients = predictions.groupby("group")[["label", "prediction", "event"]].mean()
    return concordance_index(patients["label"], -patients["prediction"], patients["event"])


@pytest.mark.usefixtures("skip_report")
def test_c_index_is_by_patient(make_store, tmp_path):
    rng = np.random.RandomState(0)
    patient_indices = np.repeat(np.arange(40), rng.choice([1, 12], 40))
    risks = rng.normal(size=40)
    times = rng.exponential(np.exp(-risks)).round(3) + 0.01
    features = rng.normal(size=(len(patient_indices), 6)) + 0.3 * risks[patient_indices, None]
    store = make_store(
        tmp_path / "s.h5",
        features.astype("f4"),
        times[patient_indices].astype(str),
        groups=[f"p{index}" for index in patient_indices],
        columns={"event": (patient_indices % 4 > 0).astype(int).astype(str)},
    )
    first, second = (
        featboost.classify(store, target="survival", head="linear", seed=seed) for seed in (0, 1)
    )
    rows = first.predictions
    expected = compute_patient_c_index(rows)
    by_row = concordance_index(rows["label"], -rows["prediction"], rows["event"])
    assert first.metrics.c_index == pytest.approx(expected) != pytest.approx(by_row, abs=1e-4)
    assert (first.metrics.patients.n, first.metrics.heads[0].c_index) == (
        40,
        pytest.approx(expected),
    )
    (difference,) = featboost.compare(first, second).differences
    assert difference.against_score == pytest.approx(expected)
    assert difference.score == pytest.approx(compute_patient_c_index(second.predictions))


def test_instance_count_baseline_is_reported(cli):
    rng = np.random.RandomState(0)
    is_tumour = np.arange(40) % 2 == 1
    counts = np.where(is_tumour, rng.randint(5, 25, 40), rng.randint(18, 60, 40))
    Path("slides").mkdir()
    for index, count in enumerate(counts):
        np.save(f"slides/s{index}.npy", rng.normal(size=(count, 8)).astype("f4"))
    labels = np.where(is_tumour, "tumour", "normal")
    table = pd.DataFrame({"path": [f"s{index}.npy" for index in range(40)], "label": labels})
    store = featboost.import_features("slides", labels=table)
    assert "instance count alone" in cli("classify", store.path, "--head", "linear", "-o", "run")
    baseline = featboost.load_run("run").metrics.instance_count_baseline
    assert baseline.auc == pytest.approx(roc_auc_score(is_tumour, -counts), abs=0.03)
    assert "instance count alone" in Path("run/report.html").read_text()


def test_unclear_positive_class_leads_with_symmetric_metrics(
    generate_patients, make_store, run_cross_validation, tmp_path
):
    features, _, patient_indices = generate_patients(30, signal=1)
    labels = np.array(["left", "right"])[(patient_indices % 3 == 0).astype(int)]
    store = make_store(tmp_path / "s.h5", features, labels, patient_indices)
    guessed = run_cross_validation(store).metrics
    swapped = run_cross_validation(store, positive="left").metrics
    assert guessed.positive_class == "right" and "sensitivity" in swapped.metric_names
    assert guessed.sensitivity != swapped.sensitivity
    for name in guessed.metric_names:
        assert guessed[name] == pytest.approx(swapped[name]), name
