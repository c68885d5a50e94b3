from pathlib import Path

import numpy as np
import pytest

import featboost


@pytest.fixture
def store(make_store, generate_patients, tmp_path):
    features, labels, patient_ids = generate_patients(80, 2, signal=0.8)
    site = np.where((patient_ids % 2 == 1) ^ (patient_ids < 6), "north", "south")
    columns = {"Site": site, "sex": np.array(["F", "M"])[patient_ids // 2 % 2]}
    return make_store(tmp_path / "s.h5", features, labels, patient_ids, columns=columns)


def test_subgroups_scores_each_level_and_reports_confounder(store):
    run = featboost.classify(store, subgroups="site,sex", head="linear")
    rows = run.predictions
    for level, scores in run.metrics.subgroups["sex"].items():
        is_correct = (rows["prediction"] == rows["label"])[rows["sex"] == level]
        assert (scores.n_test, scores.accuracy) == (80, pytest.approx(is_correct.mean()))
        assert scores.intervals["accuracy"][0] < scores.accuracy < scores.intervals["accuracy"][1]
    texts = [warning.text for warning in run.metrics.warnings if warning.kind == "confounder"]
    assert texts and all("column 'site'" in text.lower() for text in texts)
    assert "north" in (run.folder / "report.html").read_text()


def test_subgroups_rejects_unknown_column(cli, store):
    assert "Did you mean 'sex'" in cli("classify", store, "--subgroups", "sexx", fails=True)


def test_subgroup_column_stays_aligned_with_rows(cli, run_cross_validation, tiles):
    files = sorted(tiles.rglob("*.jpg"), reverse=True)
    rows = [f"{file},{file.parent.name},=s{file.stem[-1]}" for file in files]
    Path("m.csv").write_text("\n".join(["path,label,scanner", *rows]))
    cli("extract", "m.csv", "-o", "s.h5")
    predictions = run_cross_validation(
        "s.h5", subgroups=["scanner"], classes="synthetic_benign,synthetic_solid"
    ).predictions
    assert list(predictions.extra_columns["scanner"]) == [
        f"=s{path[-5]}" for path in predictions.paths
    ]
    predictions.to_csv("p.csv")
    assert ",=s" not in Path("p.csv").read_text()


def test_review_ranks_mislabelled_rows_first(make_store, generate_patients, tmp_path):
    features, labels, patient_ids = generate_patients(400, 1, signal=2)
    mislabelled_rows = np.random.RandomState(0).choice(400, 20, replace=False)
    labels[mislabelled_rows] = np.where(labels[mislabelled_rows] == "normal", "tumour", "normal")
    review = featboost.classify(make_store(tmp_path / "s.h5", features, labels, patient_ids)).review
    assert len({int(Path(path).stem) for path in review["path"][:40]} & set(mislabelled_rows)) >= 18
