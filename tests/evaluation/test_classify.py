import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from featboost import FeatureStore
from featboost.heads import list_installed_heads


def test_run_directory_holds_metrics_and_predictions(trained_run, tiles_store):
    metrics = json.loads((trained_run / "metrics.json").read_text())
    rows = list(csv.DictReader((trained_run / "predictions.csv").open()))
    assert sorted(row["path"] for row in rows) == sorted(FeatureStore(tiles_store).paths)
    expected_accuracy = np.mean([row["prediction"] == row["path"].split("/")[0] for row in rows])
    assert metrics["accuracy"] == pytest.approx(expected_accuracy)
    assert (metrics["n_images"], metrics["n_groups"], metrics["split"]) == (90, 30, "grouped")
    assert len({(row["path"].rpartition("-")[0], row["fold"]) for row in rows}) == 30
    assert metrics["synthetic"]
    assert list(rows[0])[:5] == [
        "path",
        "prediction",
        "confidence",
        "unfamiliar",
        "p_synthetic_benign",
    ]


@pytest.mark.usefixtures("skip_report")
def test_resolved_recipe_reproduces_run(cli, trained_run):
    cli("run", trained_run / "recipe.toml", "-o", "again")
    assert (
        Path("again/predictions.csv").read_text() == (trained_run / "predictions.csv").read_text()
    )


@pytest.mark.parametrize("group_source", ["groups", "duplicate_groups"])
def test_grouped_split_scores_chance_on_patient_identity(
    generate_patients, run_cross_validation, make_store, tmp_path, group_source
):
    features, labels, patient_ids = generate_patients()
    grouping = {
        group_source: patient_ids
        if group_source == "duplicate_groups"
        else [f"p{n}" for n in patient_ids]
    }
    metrics = run_cross_validation(
        make_store(tmp_path / "s.h5", features, labels, **grouping), "svm"
    ).metrics
    assert metrics["accuracy"] < 0.7 < 0.95 < metrics["random_split"]["accuracy"]
    assert (metrics.patients and metrics.patients.n) == (60 if group_source == "groups" else None)


def test_groups_merge_patients_and_near_duplicates(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients()
    actual = np.arange(len(patient_ids))
    actual[5] = actual[0]  # One image of patient 1 is a copy of one of patient 0.
    store = make_store(
        tmp_path / "s.h5", features, labels, actual, groups=[f"p{n}" for n in patient_ids]
    )
    assert run_cross_validation(store).metrics["n_groups"] == 59


def test_groups_merge_and_report_id_spellings(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients()
    groups = [f"p{n}" for n in patient_ids]
    groups[0] = "P 0"
    metrics = run_cross_validation(
        make_store(tmp_path / "s.h5", features, labels, groups=groups)
    ).metrics
    assert metrics["n_groups"] == 60
    assert any("'P 0' and 'p0'" in note for note in metrics["notes"])


@pytest.mark.parametrize("head", [*list_installed_heads(), "auto"])
def test_shuffled_labels_score_chance(
    generate_patients, run_cross_validation, make_store, tmp_path, head
):
    features, labels, patient_ids = generate_patients(200, 1, signal=3)
    shuffled = np.random.RandomState(0).permutation(labels)
    store = make_store(tmp_path / "s.h5", features, shuffled, patient_ids)
    assert run_cross_validation(store, head, folds=2).metrics["balanced_accuracy"] == pytest.approx(
        0.5, abs=0.11
    )


@pytest.mark.parametrize("split", [{}, {"test_size": 0.5}])
def test_calibration_corrects_overconfident_head(
    generate_patients, run_cross_validation, make_store, tmp_path, split
):
    features, labels, patient_ids = generate_patients(4000, 1, signal=0.6)
    metrics = run_cross_validation(
        make_store(tmp_path / "s.h5", features, labels, patient_ids),
        "lightgbm",
        params={"learning_rate": 0.5, "ridge": False},
        **split,
    ).metrics
    assert metrics["temperature"] > 1.5
    assert metrics["ece"] < 0.06


def test_given_split_is_also_scored_without_overlap(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients()
    splits = np.where(patient_ids < 40, "train", "test").astype(object)
    splits[:50:5] = "test"
    evaluation = run_cross_validation(
        make_store(tmp_path / "s.h5", features, labels, patient_ids, splits=splits), split="given"
    )
    leakage_free = evaluation.metrics["without_relatives"]
    assert (evaluation.metrics["split"], evaluation.metrics["n_test"]) == ("given", 110)
    assert (leakage_free["n_test"], leakage_free["n_left_out"]) == (100, 10)
    assert evaluation.model.card.n_images == 190


def test_random_holdout_is_stratified(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, _ = generate_patients(100)
    metrics = run_cross_validation(
        make_store(tmp_path / "s.h5", features, labels), split="random", test_size=0.6
    ).metrics
    assert [row["n"] for row in metrics["per_class"].values()] == [150, 150]


@pytest.mark.parametrize(
    ("names", "chosen", "positive"),
    [
        (("cancer", "normal"), None, "cancer"),
        (("lung_aca", "lung_n"), None, "lung_aca"),
        (("abnormal", "normal"), None, "abnormal"),
        (("0", "1"), None, "1"),
        (("benign", "malignant"), None, "malignant"),
        (("Parasitized", "Uninfected"), None, "Parasitized"),
        (("COVID", "non-COVID"), None, "COVID"),
        (("DR", "No_DR"), None, "DR"),
        (("melanoma", "nevus"), None, "melanoma"),
        (("no", "yes"), None, "yes"),
        (("NORMAL", "PNEUMONIA"), None, "PNEUMONIA"),
        (("cataract", "control"), None, "cataract"),
        (("cancer", "normal"), "normal", "normal"),
    ],
)
def test_positive_class_defaults_to_disease(
    generate_patients, run_cross_validation, make_store, tmp_path, names, chosen, positive
):
    features, _, patient_ids = generate_patients(20)
    store = make_store(tmp_path / "s.h5", features, np.array(names)[patient_ids % 2], patient_ids)
    metrics = run_cross_validation(store, positive=chosen).metrics
    assert metrics["positive_class"] == positive
    assert [warning.kind for warning in metrics.warnings] == ["chance"]
    assert metrics["sensitivity"] == metrics["per_class"][positive]["sensitivity"]


def test_head_all_reports_scores_and_timings(generate_patients, cli, make_store, tmp_path):
    features, labels, patient_ids = generate_patients(40, 1, signal=4)
    store = make_store(tmp_path / "s.h5", features, labels, patient_ids)
    assert "Fit s" in cli("classify", store, "--head", "all", "--folds", 2, "-o", "run")
    heads = json.loads(Path("run/metrics.json").read_text())["heads"]
    assert [row["name"] for row in heads] == list_installed_heads()
    assert all(row["fit_seconds"] > 0 and row["accuracy"] > 0.7 for row in heads)


@pytest.mark.parametrize(
    ("count", "grouped", "flags", "expected_phrases"),
    [
        (20, False, [], ["--no-grouping", "--split random"]),
        (4, True, [], ["only 4 groups", "--folds 4"]),
        (3, True, [], ["fewer than two groups", "tumour"]),
        (20, True, ["--split", "given"], ["--split grouped"]),
        (20, True, ["--split", "unseen"], ["trained weights"]),
        (20, True, ["--classes", "normal,tumor"], ["Did you mean 'tumour'"]),
        (20, True, ["--classes", "normal"], ["only the class normal"]),
        (20, True, ["--head", "svn"], ["Did you mean 'svm'"]),
        (20, True, ["--folds", "1"], ["split.folds", ">= 2"]),
    ],
)
def test_classify_rejects_invalid_split_or_options(
    generate_patients, cli, make_store, tmp_path, count, grouped, flags, expected_phrases
):
    features, labels, patient_ids = generate_patients(count)
    store = make_store(tmp_path / "s.h5", features, labels, patient_ids if grouped else None)
    message = cli("classify", store, *flags, fails=True)
    assert all(phrase in message for phrase in expected_phrases), message
    assert not Path("runs").exists()


@pytest.mark.usefixtures("skip_report")
def test_misnamed_test_classes_error_suggests_label_map(
    generate_patients, cli, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients(20)
    splits = np.where(patient_ids < 14, "train", "test")
    labels = [f"{a} grade 2" if b == "train" else a for a, b in zip(labels, splits, strict=True)]
    store = make_store(tmp_path / "s.h5", features, labels, patient_ids, splits=splits)
    suggested_flags = shlex.split(cli("classify", store, fails=True).splitlines()[-1])
    assert "given split" in cli("classify", store, "--head", "linear", *suggested_flags)


@pytest.mark.parametrize("form", ["{}", "D:\\scans\\{}", "name", "stem"])
def test_manifest_relabels_store_without_images(
    generate_patients, run_cross_validation, make_store, tmp_path, form
):
    features, labels, patient_ids = generate_patients(20)
    store = make_store(tmp_path / "s.h5", features, labels)
    short = {"name": lambda path: Path(path).name, "stem": lambda path: Path(path).stem}
    rows = [
        f"{short.get(form, form.format)(path)},grade {n % 2},{n:03}"
        for path, n in zip(FeatureStore(store).paths, patient_ids, strict=True)
    ]
    Path("m.csv").write_text("\n".join(["path,label,group", *reversed(rows[10:])]))
    data = run_cross_validation(store, labels="m.csv").dataset
    rows = [int(Path(path).stem) for path in data.samples.paths]
    assert sorted(rows) == list(range(10, 100))
    assert list(data.samples.groups) == [f"{n:03}" for n in patient_ids[rows]]
    np.testing.assert_array_equal(data.features, features[rows])
    assert data.samples.notes == ("Excluded, with no label: 10 images.",)


def test_classify_does_not_overwrite_user_files(cli, tiles_store, tmp_path):
    Path("report.html").write_text("mine")
    assert "would be overwritten" in cli("classify", tiles_store, "-o", ".", fails=True)
    assert Path("report.html").read_text() == "mine"


def test_guessed_positive_class_has_warning(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, _, patient_ids = generate_patients(20)
    store = make_store(
        tmp_path / "s.h5", features, np.array(["left", "right"])[patient_ids % 2], patient_ids
    )
    assert [item.kind for item in run_cross_validation(store).metrics.warnings] == [
        "chance",
        "positive-guessed",
    ]
    assert not run_cross_validation(store, positive="left").metrics.is_positive_guessed


def test_folds_are_independent_of_row_order(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients(30)
    hashes, actual = np.array([f"{row:032x}" for row in range(len(patient_ids))]), []
    for order in (
        np.arange(len(patient_ids)),
        np.random.RandomState(0).permutation(len(patient_ids)),
    ):
        known = {"groups": [f"p{n}" for n in patient_ids[order]], "hashes": hashes[order]}
        tested = run_cross_validation(
            make_store(tmp_path / "s.h5", features[order], labels[order], **known)
        ).predictions
        actual.append(dict(zip(tested.samples.hashes, tested.extra_columns["fold"], strict=True)))
    assert actual[0] == actual[1]


def test_mixed_label_patients_are_scored_by_most_suspicious_image(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    _, _, patient_ids = generate_patients(40)
    is_tumour = (patient_ids % 2 == 1) & (np.arange(len(patient_ids)) % 5 == 0)
    features = np.random.RandomState(0).normal(size=(len(patient_ids), 6)) + 6 * is_tumour[:, None]
    labels, groups = np.where(is_tumour, "tumour", "normal"), [f"p{n}" for n in patient_ids]
    store = make_store(tmp_path / "s.h5", features.astype(np.float32), labels, groups=groups)
    actual = run_cross_validation(store).metrics.patients
    assert (actual.n, actual.n_mixed, actual.sensitivity, actual.specificity) == (40, 20, 1, 1)
    assert "most suspicious image" in actual.rule


def test_excluded_rows_still_link_groups(
    generate_patients, run_cross_validation, make_store, tmp_path
):
    features, labels, patient_ids = generate_patients(21)
    labels, actual = np.where(patient_ids == 20, "other", labels), np.arange(len(patient_ids))
    actual[[-1, -2]] = actual[[0, 5]]  # Patient 20 holds copies of images of patients 0 and 1.
    store = make_store(
        tmp_path / "s.h5", features, labels, actual, groups=[f"p{n}" for n in patient_ids]
    )
    assert run_cross_validation(store, classes="normal,tumour").metrics.n_groups == 19


def test_store_folds_are_grouped_scikit_learn_cv(generate_patients, make_store, tmp_path):
    features, labels, patient_ids = generate_patients()
    store = FeatureStore(
        make_store(tmp_path / "s.h5", features, labels, groups=map(str, patient_ids))
    )
    nearest = KNeighborsClassifier(1), store.features, store.labels
    assert cross_val_score(*nearest, cv=store.folds()).mean() < 0.7
    assert cross_val_score(*nearest, cv=KFold(shuffle=True, random_state=0)).mean() > 0.95
    assert sorted(np.concatenate([test for _, test in store.folds()])) == list(range(300))


def test_manifest_id_matches_file_exactly(
    run_cross_validation, make_store, generate_patients, tmp_path
):
    store = make_store(tmp_path / "s.h5", *generate_patients(20, 1))
    rows = [f"{n:05},{'ab'[n % 2]}" for n in range(1, 20)]
    Path("m.csv").write_text("\n".join(["path,label", "00000.2,b", *rows]))
    assert "normal/00000.png" not in run_cross_validation(store, labels="m.csv").predictions.paths


def test_table_with_unused_label_column_is_rejected(cli, make_store, generate_patients, tmp_path):
    store = make_store(tmp_path / "s.h5", *generate_patients(20, 1))
    Path("m.csv").write_text("path,grade\n" + "".join(f"{n:05},{n % 2}\n" for n in range(20)))
    message = cli("classify", store, "--labels", "m.csv", fails=True)
    assert "'grade'" in message and "--label-column" in message


def test_split_column_may_mark_only_test_rows(
    run_cross_validation, make_store, generate_patients, tmp_path
):
    store = make_store(
        tmp_path / "s.h5", *generate_patients(20, 1), splits=[""] * 14 + ["test"] * 6
    )
    result = run_cross_validation(store)
    assert (result.metrics.split, result.metrics.n_test, result.model.card.n_images) == (
        "given",
        6,
        14,
    )
