import json
import re
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import featboost
from featboost.bags import attention, reader
from featboost.heads import list_installed_heads

CLASS_NAMES = np.array(["normal", "tumour"])


def import_slides(directory, names, labels, **columns):
    table_path = f"{directory}.csv"
    pd.DataFrame({"path": list(names), "label": labels, **columns}).to_csv(table_path, index=False)
    return featboost.import_features(directory, labels=table_path, output=f"{directory}.h5").path


@pytest.fixture(scope="module")
def sparse_study(write_slide_files, tmp_path_factory):
    """Two cohorts whose tumour slides have 2 key instances in 100, and a run on the first."""
    directory, study = tmp_path_factory.mktemp("sparse"), SimpleNamespace(instance_labels={})
    for name, slide_count, seed in (("training_store", 80, 1), ("external_store", 30, 2)):
        class_indices = np.arange(slide_count) % 2
        instance_labels = write_slide_files(directory / name, 0.02 * class_indices, seed)
        store = import_slides(directory / name, instance_labels, CLASS_NAMES[class_indices])
        setattr(study, name, store)
        study.instance_labels |= instance_labels
    study.run = featboost.classify(study.training_store, output=directory / "run")
    return study


def compute_tile_auc(directory, instance_labels, measurement="p_tumour"):
    scores, y_true = [], []
    for path in Path(directory).glob("*.geojson"):
        for tile in json.loads(path.read_text())["features"]:
            (x, y), _, corner = tile["geometry"]["coordinates"][0][:3]
            assert corner == [x + 256, y + 256]
            scores.append(tile["properties"]["measurements"][measurement])
            y_true.append(instance_labels[path.stem.partition("-")[2]][x // 256 * 10 + y // 256])
    return roc_auc_score(y_true, scores)


def test_summary_detects_sparse_evidence_that_the_mean_misses(sparse_study, run_cross_validation):
    run = sparse_study.run
    pooled = run_cross_validation(sparse_study.training_store, "lightgbm", slides="pooled")
    assert run.metrics.auc > 0.97
    assert pooled.metrics.auc < 0.8
    assert run.predictions["path"].nunique() == len(run.predictions) == 80
    assert (run.metrics.unit, run.metrics.bags.n_parts) == ("slides", 8000)


def test_heat_maps_rank_key_instances_first(sparse_study):
    directory = sparse_study.run.folder / "heat-maps"
    assert len(list(directory.glob("*.png"))) == len(list(directory.glob("*.geojson"))) == 80
    assert compute_tile_auc(directory, sparse_study.instance_labels) > 0.95


def test_report_lists_key_instances(sparse_study):
    page = (sparse_study.run.folder / "report.html").read_text()
    pattern = r'(?s)id="examples".*?class="path">(\w+)\.h5.*?<bdi>at (\d+), (\d+)'
    name, x, y = re.search(pattern, page).groups()
    assert sparse_study.instance_labels[name][int(x) // 128 * 10 + int(y) // 128]


def test_saved_model_predicts_and_evaluates_new_slides(sparse_study):
    run = sparse_study.run
    result = featboost.predict(run.folder / "model.featboost", sparse_study.external_store)
    probabilities = result.predictions.probabilities[:, 1]
    assert roc_auc_score(np.arange(30) % 2, probabilities) > 0.97
    assert compute_tile_auc(result.heat_maps, sparse_study.instance_labels) > 0.95
    external = featboost.evaluate(run.folder, sparse_study.external_store)
    np.testing.assert_allclose(external.predictions["p_tumour"], probabilities, atol=1e-4)
    assert featboost.evaluate(run, sparse_study.training_store).metrics.left_out.n_trained_on == 80


def test_compare_accepts_runs_on_bags(sparse_study):
    pooled = featboost.classify(sparse_study.training_store, slides="pooled", no_pictures=True)
    auc = featboost.compare(pooled, sparse_study.run).table.set_index("metric").loc["auc"]
    assert auc["difference"] == pytest.approx(sparse_study.run.metrics.auc - pooled.metrics.auc)
    assert auc["p_value"] < 0.01


@pytest.mark.parametrize("head", [*list_installed_heads(), "auto"])
def test_summary_works_with_every_head(sparse_study, run_cross_validation, head):
    result = run_cross_validation(sparse_study.training_store, head, folds=2)
    assert result.metrics.balanced_accuracy > 0.8


def test_shuffled_labels_score_at_chance(sparse_study, run_cross_validation):
    store, scores = sparse_study.training_store, []
    table = pd.read_csv(store.with_suffix(".csv"))
    for seed in range(6):
        table["label"] = np.random.RandomState(seed).permutation(table["label"])
        scores.append(run_cross_validation(store, "lightgbm", labels=table).metrics.auc)
    assert 0.4 < np.mean(scores) < 0.58


def test_prediction_is_independent_of_other_test_slides(sparse_study, run_cross_validation):
    shutil.copytree(sparse_study.training_store.with_suffix(""), "changed")
    names = [path.stem for path in sorted(Path("changed").iterdir())]
    labels = CLASS_NAMES[np.arange(80) % 2]
    splits = np.where(np.arange(80) < 20, "test", "train")
    before = run_cross_validation(import_slides("changed", names, labels, split=splits), "lightgbm")
    for name in names[1:20]:
        with h5py.File(f"changed/{name}.h5", "r+") as file:
            file["feats"][:] = 3 * file["feats"][:] + 5
    labels[1:20] = labels[1:20][::-1]
    Path("changed.h5").unlink()
    after = run_cross_validation(import_slides("changed", names, labels, split=splits), "lightgbm")
    assert after.predictions.paths[0] == f"{names[0]}.h5"
    assert (before.predictions.probabilities[0] == after.predictions.probabilities[0]).all()
    assert (before.predictions.probabilities[1] != after.predictions.probabilities[1]).all()


def test_summary_matches_the_mean_on_dense_evidence(make_store, run_cross_validation, tmp_path):
    summary_aucs, mean_aucs = [], []
    patient_ids = np.repeat(np.arange(120), 20)
    labels = CLASS_NAMES[patient_ids % 2]
    for seed in range(6):
        random = np.random.RandomState(seed)
        features = random.normal(size=(len(patient_ids), 40))
        features += 0.5 * random.normal(size=(120, 40))[patient_ids]
        features[:, :8] += 0.4 * (patient_ids % 2)[:, None]
        store = make_store(
            tmp_path / f"{seed}.h5", features.astype("f4"), labels, groups=map(str, patient_ids)
        )
        for slides, aucs in (("summary", summary_aucs), ("pooled", mean_aucs)):
            result = run_cross_validation(store, "lightgbm", bags="group", slides=slides)
            aucs.append(result.metrics.auc)
    assert np.mean(mean_aucs) > 0.8
    assert np.mean(summary_aucs) > np.mean(mean_aucs) - 0.01


def test_bags_are_streamed_in_bounded_memory(write_slide_files, run_cross_validation, monkeypatch):
    class_indices = np.arange(40) % 2
    instance_labels = write_slide_files("large", 0.02 * class_indices, width=384, tiles=2000)
    store = import_slides("large", instance_labels, CLASS_NAMES[class_indices])
    monkeypatch.setattr(reader, "_MAX_RETAINED_VALUES", 2_000_000)
    run_cross_validation(store, folds=2, threads=1, slides="pooled")
    tracemalloc.start()
    metrics = run_cross_validation(store, folds=2, threads=1).metrics
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert metrics.auc > 0.95
    assert peak_bytes < 0.9 * store.stat().st_size


@pytest.mark.parametrize("slide_count", [4, 6, 10])
def test_classify_runs_on_few_slides(write_slide_files, run_cross_validation, slide_count):
    class_indices = np.arange(slide_count) % 2
    names = write_slide_files("few", 0.9 * class_indices)
    store = import_slides("few", names, CLASS_NAMES[class_indices])
    assert run_cross_validation(store, "lightgbm", folds=2).metrics.auc >= 0.75


def test_summary_detects_key_instances_of_three_classes(make_store, run_cross_validation, tmp_path):
    random, patient_ids = np.random.RandomState(0), np.repeat(np.arange(90), 50)
    features = random.normal(size=(len(patient_ids), 30))
    features += random.normal(size=(90, 30))[patient_ids]
    features[::50] += 2 * random.normal(size=(3, 30))[np.arange(90) % 3]
    labels = np.array(list("abc"))[patient_ids % 3]
    store = make_store(
        tmp_path / "s.h5", features.astype("f4"), labels, groups=map(str, patient_ids)
    )
    assert run_cross_validation(store, "lightgbm", bags="group").metrics.balanced_accuracy > 0.9


@pytest.mark.parametrize(
    ("target", "metric"), [("number", "r2"), ("ordinal", "kappa"), ("survival", "c_index")]
)
def test_summary_supports_every_target(write_slide_files, target, metric):
    random, grades = np.random.RandomState(0), np.arange(60) % 3
    labels = random.exponential(np.exp(-2.0 * grades)) if target == "survival" else grades
    instance_labels = write_slide_files("slides", np.array([0, 0.02, 0.2])[grades])
    table = pd.DataFrame({"path": list(instance_labels), "label": labels})
    table["event"] = (np.arange(60) % 7 > 0).astype(int)
    store = featboost.import_features("slides")
    run = featboost.classify(store, labels=table, target=target, folds=3, no_pictures=True)
    assert run.metrics[metric] > 0.7
    assert compute_tile_auc(run.folder / "heat-maps", instance_labels, "evidence") > 0.9
    assert len(featboost.load_model(run.folder).predict(store)) == 60


@pytest.mark.slow
def test_attention_learns_sparse_evidence_and_is_saved_as_arrays(write_slide_files, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_EPOCHS", 30)
    pytest.importorskip("torch")
    class_indices = np.arange(80) % 2
    instance_labels = write_slide_files("slides", 0.05 * class_indices)
    store = import_slides("slides", instance_labels, CLASS_NAMES[class_indices])
    run = featboost.classify(store, head="attention", test_size=0.3, no_pictures=True)
    assert run.metrics.auc > 0.95
    assert compute_tile_auc(run.folder / "heat-maps", instance_labels) > 0.9
    actual = featboost.load_model(run.folder).predict(store).to_dataframe().set_index("path")
    np.testing.assert_allclose(
        actual.loc[run.predictions["path"], "p_tumour"], run.predictions["p_tumour"], atol=1e-4
    )


def test_attention_requires_bags(cli, tiles_store):
    assert "--bags group" in cli("classify", tiles_store, "--head", "attention", fails=True)


def test_patient_of_plain_images_is_one_bag(tiles):
    paths = sorted(tiles.glob("*/*"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table["patient"] = [path.stem.rpartition("-")[0] for path in paths]
    run = featboost.run(table, bags="group")
    assert sorted(run.predictions["path"]) == sorted(set(table["patient"]))
    assert (run.metrics.unit, run.metrics.n_test) == ("patients", 30)
    assert len(pd.read_csv(run.folder / "heat-maps" / "evidence.csv")) == 90
    assert (run.folder / "report.html").read_text().count('<img src="data:image/jpeg') >= 9
    ordered = run.model.predict(table).to_dataframe().set_index("path")
    shuffled = run.model.predict(table.sample(frac=1, random_state=0)).to_dataframe()
    pd.testing.assert_frame_equal(shuffled.set_index("path").loc[ordered.index], ordered, atol=1e-4)
    assert featboost.evaluate(run, table).metrics.left_out.n_trained_on == 30
    with pytest.raises(featboost.FeatboostError, match="a bag is a patient"):
        run.model.predict(table[["path"]].head(4))


def test_positive_image_determines_the_patients_label(
    make_store, run_cross_validation, generate_patients, tmp_path
):
    features, labels, patient_ids = generate_patients(signal=3)
    labels[::5] = "normal"
    store = make_store(tmp_path / "s.h5", features, labels, groups=map(str, patient_ids))
    result = run_cross_validation(store, bags="group")
    actual = dict(zip(result.predictions.paths, result.predictions.samples.labels, strict=True))
    assert actual == {str(index): CLASS_NAMES[index % 2] for index in range(60)}
    assert re.search(r"normal\b.*\b30 patients", " ".join(result.metrics.notes))


def test_patient_with_two_positive_labels_is_rejected(
    make_store, run_cross_validation, generate_patients, tmp_path
):
    features, _, patient_ids = generate_patients()
    labels = np.array(["luad", "lusc"])[patient_ids % 2]
    labels[35] = "luad"
    store = make_store(tmp_path / "s.h5", features, labels, groups=map(str, patient_ids))
    with pytest.raises(featboost.FeatboostError, match="images of 7 have different labels"):
        run_cross_validation(store, bags="group")
