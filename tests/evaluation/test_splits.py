from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import featboost
from featboost import FeatboostError, FeatureStore


def format_ids(patient_indices):
    return [f"p{index}" for index in patient_indices]


def collect_store_folds(store):
    return [sorted(set(store.paths[test])) for _, test in store.folds()]


def collect_run_folds(result):
    predictions = result.predictions
    return [sorted(predictions.paths[predictions.extra_columns["fold"] == k]) for k in range(5)]


@pytest.fixture
def overlapping_store(generate_patients, make_store, tmp_path):
    """Labels are unrelated to features. The first image of each of `test_count` patients is tested."""

    def make(test_count, link="groups"):
        features, labels, patient_indices = generate_patients(80)
        is_test = (patient_indices < test_count) & (np.arange(len(labels)) % 5 == 0)
        links = format_ids(patient_indices) if link == "groups" else patient_indices
        splits = np.where(is_test, "test", "train")
        return make_store(tmp_path / "s.h5", features, labels, splits=splits, **{link: links})

    return make


@pytest.mark.parametrize("link", ["groups", "duplicate_groups"])
def test_auto_split_drops_overlapping_training_samples(
    overlapping_store, run_cross_validation, link
):
    store = overlapping_store(40, link)
    result = run_cross_validation(store, "svm")
    metrics = result.metrics
    assert (metrics.split, metrics.n_test, result.model.card.n_images) == ("given", 40, 200)
    assert result.excluded_row_counts == {"overlaps_test": 160}
    assert metrics.balanced_accuracy < 0.7 and metrics.without_relatives is None
    published = run_cross_validation(store, "svm", split="given").metrics
    assert published.as_published is None and published.without_relatives.n_left_out == 40
    assert metrics.as_published.balanced_accuracy == published.balanced_accuracy > 0.95
    assert metrics.as_published.n_overlapping == 40


@pytest.mark.parametrize("test_count", [77, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("skip_report")
def test_auto_split_uses_grouped_folds_if_too_little_is_left(overlapping_store, cli, test_count):
    output = cli("classify", overlapping_store(test_count), "--head", "svm", "-o", "run")
    metrics = featboost.load_run("run").metrics
    assert (metrics.split, metrics.n_test) == ("grouped", 400)
    assert metrics.balanced_accuracy < 0.7 < 0.95 < metrics.as_published.balanced_accuracy
    assert "Grouped folds replace the predefined split" in output and "As published" in output


def test_auto_split_keeps_predefined_split_without_overlap(
    generate_patients, make_store, run_cross_validation, tmp_path
):
    features, labels, patient_indices = generate_patients(20)
    splits = np.where(patient_indices < 14, "train", "test")
    store = make_store(tmp_path / "s.h5", features, labels, patient_indices, splits=splits)
    result = run_cross_validation(store)
    assert (result.metrics.n_test, len(result.train_indices)) == (30, 70)
    assert result.metrics.as_published is None


@pytest.mark.parametrize("target", ["class", "number"])
def test_store_folds_equal_run_folds(generate_patients, run_cross_validation, target):
    features, labels, patient_indices = generate_patients(40, 2)
    if target == "number":
        labels = features[:, 0].round(3)
    Path("files").mkdir()
    paths = [f"s{index}.npy" for index in range(80)]
    for path, row in zip(paths, features, strict=True):
        np.save(f"files/{path}", row[None])
    table = pd.DataFrame({"path": paths, "label": labels, "group": format_ids(patient_indices)})
    store = featboost.import_features("files", labels=table)
    expected = collect_run_folds(run_cross_validation(store.path, target=target))
    assert collect_store_folds(store) == expected


def test_store_folds_keep_slides_whole_as_a_run_does(write_slide_files, run_cross_validation):
    names = list(write_slide_files("slides", [0] * 20, tiles=10))
    table = pd.DataFrame({"path": names, "label": list("ab") * 10})
    store = featboost.import_features("slides", labels=table)
    assert collect_store_folds(store) == collect_run_folds(run_cross_validation(store.path))
    assert [len(test) for _, test in store.folds()] == [40] * 5


@pytest.mark.parametrize(
    ("patient_count", "is_grouped", "message"),
    [(20, False, "No groups are known"), (4, True, "only 4 groups"), (3, True, "fewer than two")],
)
def test_store_folds_reject_what_classify_rejects(
    generate_patients, make_store, tmp_path, patient_count, is_grouped, message
):
    features, labels, patient_indices = generate_patients(patient_count)
    path = make_store(tmp_path / "s.h5", features, labels, patient_indices if is_grouped else None)
    with pytest.raises(FeatboostError, match=message):
        featboost.classify(path)
    with pytest.raises(FeatboostError, match=message):
        FeatureStore(path).folds()


@pytest.mark.usefixtures("skip_report")
def test_predictions_show_user_ids(generate_patients, make_store, tmp_path):
    features, labels, patient_indices = generate_patients(12, 2)
    ids = [f"{20 - index:03}" if index else "" for index in patient_indices]
    store = make_store(tmp_path / "s.h5", features, labels, patient_indices, groups=ids)
    table = featboost.classify(store, head="linear").predictions.set_index("path")
    actual = table.loc[FeatureStore(store).paths, "group"].tolist()
    assert actual[2:] == ids[2:]
    assert actual[0] == actual[1] and actual[0].startswith("picture-")
    assert table["leakage_group"].nunique() == 12
