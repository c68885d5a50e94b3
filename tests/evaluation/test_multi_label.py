"""Runs with several label columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, mannwhitneyu
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import featboost
from featboost import FeatboostError
from featboost.metrics.association import compute_association_p_value

NAMES = ["effusion", "nodule", "subtype", "noise"]
LABEL_COLUMN = ",".join(NAMES)


def write_cohort(directory, patient_count, seed, tile_count=1):
    """Import two files per patient. Each label but `noise` follows two features of its own."""
    random = np.random.RandomState(seed)
    directory.mkdir()
    rows = []
    for index in range(patient_count):
        latent = random.normal(size=3)
        values = {
            "group": f"p{seed}x{index:03}",
            "effusion": int(latent[0] > 0),
            "nodule": "" if index % 2 else int(latent[1] > 0.4),
            "subtype": "" if index % 7 == 0 else "abc"[np.searchsorted([-0.5, 0.5], latent[2])],
            "noise": random.randint(2),
            "volume": round(50 + 10 * latent[0], 2),
            "density": "" if index % 5 == 0 else round(latent[1], 3),
            "age": random.randint(40, 80),
            "site": "xy"[index % 4 // 2],
        }
        for file_index in range(2):
            name = f"s{seed}x{index:03}x{file_index}.npy"
            features = 0.5 * random.normal(size=(tile_count, 10))
            features[:, :6] += np.repeat(latent, 2)
            np.save(directory / name, features.astype("f4"))
            rows.append({"path": name} | values)
    table = directory.with_suffix(".csv")
    pd.DataFrame(rows).to_csv(table, index=False)
    return featboost.import_features(directory, output=directory.with_suffix(".h5")), table


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("labels") / "training", 90, seed=1)


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("labels") / "external", 40, seed=2)


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    store, table = cohort
    output = tmp_path_factory.mktemp("run")
    return featboost.classify(store, labels=table, label_column=NAMES, folds=3, output=output)


def test_each_label_is_scored_on_its_own_rows(run):
    metrics = json.loads((run.folder / "metrics.json").read_text())
    table = pd.read_csv(run.folder / "predictions.csv", dtype=str, encoding="utf-8-sig")
    assert list(metrics["labels"]) == NAMES
    assert len(table) == metrics["n_test"] == 180
    assert [metrics["labels"][name]["n_test"] for name in NAMES] == [180, 90, 154, 180]
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    for name, scores in metrics["labels"].items():
        rows = table.dropna(subset=f"{name}_label")
        expected = balanced_accuracy_score(rows[f"{name}_label"], rows[f"{name}_prediction"])
        assert scores["balanced_accuracy"] == pytest.approx(expected)
    expected_auc = roc_auc_score(table["effusion_label"], table["effusion_p_1"].astype(float))
    assert metrics["labels"]["effusion"]["auc"] == pytest.approx(expected_auc)
    label_scores = [scores["balanced_accuracy"] for scores in metrics["labels"].values()]
    assert metrics["balanced_accuracy"] == pytest.approx(np.mean(label_scores))


def test_label_table_has_corrected_p_values(run):
    table = pd.read_csv(run.folder / "label-scores.csv", encoding="utf-8-sig", index_col="label")
    np.testing.assert_allclose(
        table["corrected_p_value"], false_discovery_control(table["p_value"])
    )
    assert (table["corrected_p_value"] < 0.01).tolist() == [True, True, True, False]
    assert all(name in (run.folder / "report.html").read_text() for name in NAMES)
    assert "nodule: Excluded, with no label: 90 images." in run.metrics.notes


@pytest.mark.parametrize("name", NAMES[:3])
def test_joint_fit_is_as_accurate_as_single_label_fit(run, cohort, external, name):
    rows = pd.read_csv(cohort[1], dtype=str).set_index("path").loc[cohort[0].paths, name]
    is_labelled = rows.notna().to_numpy()
    single = featboost.make_head().fit(cohort[0].features[is_labelled], rows[is_labelled].tolist())
    y_true = pd.read_csv(external[1], dtype=str).set_index("path").loc[external[0].paths, name]
    features, y_true = external[0].features[y_true.notna()], y_true.dropna().tolist()
    model = run.model.labels[name]
    y_pred = np.array(model.classes)[model.probabilities(features).argmax(axis=1)]
    expected = balanced_accuracy_score(y_true, single.predict(features))
    assert balanced_accuracy_score(y_true, y_pred) > max(expected - 0.08, 0.65)


def test_saved_model_predicts_every_label(cli, run, external):
    model = featboost.load_model(run.folder)
    table = model.predict(external[0]).to_dataframe()
    for name in NAMES:
        expected = run.model.labels[name].predict(external[0])
        assert table[f"{name}_prediction"].tolist() == expected.prediction.tolist()
        np.testing.assert_allclose(table[f"{name}_confidence"], expected.confidence, atol=1e-6)
    assert "subtype" in cli("predict", run.folder, external[0].path, "-o", "all.csv")
    cli("predict", run.folder, external[0].path, "--label-column", "nodule", "-o", "one.csv")
    actual = pd.read_csv("one.csv", dtype=str)["prediction"]
    assert actual.tolist() == pd.read_csv("all.csv", dtype=str)["nodule_prediction"].tolist()
    assert "subtype" in cli("info", run.folder / "model.featboost")
    with pytest.raises(FeatboostError, match="needs one label"):
        model.probabilities(external[0].features)


def test_evaluate_scores_every_label_and_excludes_training_patients(run, cohort, external):
    result = featboost.evaluate(run, external[0], labels=external[1])
    assert [scores.n_test for scores in result.metrics.labels.values()] == [80, 40, 68, 80]
    single = featboost.evaluate(run, external[0], labels=external[1], label_column="nodule")
    assert single.metrics.auc == result.metrics.labels["nodule"].auc > 0.8
    assert result.predictions["nodule_p_1"].isna().sum() == 40
    assert featboost.evaluate(run, cohort[0], labels=cohort[1]).metrics.n_test == 0
    pd.read_csv(external[1]).drop(columns="subtype").to_csv("partial.csv", index=False)
    with pytest.raises(FeatboostError, match="subtype"):
        featboost.evaluate(run, external[0], labels="partial.csv")


def test_mean_is_undefined_if_a_label_lacks_the_score(cli, run, external):
    table = pd.read_csv(external[1], dtype=str)
    table.loc[table["site"] == "y", "effusion"] = ""
    table.assign(nodule="0").to_csv("table.csv", index=False)
    flags = ["--labels", "table.csv", "--site-column", "site", "-o", "scored"]
    assert "Mean" in cli("evaluate", run.folder, external[0].path, *flags)
    metrics = featboost.load_run("scored").metrics
    assert metrics.labels["effusion"].auc > 0.8
    assert metrics.labels["nodule"].auc is metrics.auc is None
    assert metrics.accuracy is not None
    assert metrics.sites["y"].accuracy is None


def test_recipe_repeats_run_of_several_labels(cli, run):
    output = cli("run", run.folder / "recipe.toml", "-o", "again")
    assert "Corrected p" in output
    assert featboost.load_run("again").metrics.auc == run.metrics.auc


@pytest.mark.parametrize(
    ("options", "metric_name"),
    [
        ({"label_column": "volume,density", "target": "number"}, "r2"),
        ({"head": "linear", "threshold": "youden", "covariates": "age"}, "auc"),
        ({"test_size": 0.3, "repeats": 2}, "auc"),
        ({"site_column": "site"}, "auc"),
    ],
    ids=["numbers", "threshold", "repeats", "sites"],
)
def test_several_labels_compose_with_other_options(cohort, options, metric_name):
    options = {"label_column": "effusion,nodule"} | options
    run = featboost.classify(cohort[0], labels=cohort[1], **options)
    for scores in run.metrics.labels.values():
        assert scores[metric_name] > 0.75
        assert len(scores.repeats) == options.get("repeats", 0)
        assert len(scores.sites) == 2 * ("site_column" in options)
        assert (scores.threshold is not None) == ("threshold" in options)
    assert len(featboost.load_model(run.folder).labels) == 2
    metrics = featboost.load_run(run.folder).metrics
    report = (run.folder / "report.html").read_text()
    assert len(metrics.repeats) == options.get("repeats", 0) == report.count("Mean, seed")
    assert len(metrics.sites) == 2 * ("site_column" in options) == report.count("Mean, site")
    for name, site in metrics.sites.items():
        expected = np.mean([scores.sites[name].auc for scores in metrics.labels.values()])
        assert site.auc == pytest.approx(expected)


def test_several_labels_of_patient_bags(tmp_path):
    store, table = write_cohort(tmp_path / "slides", 48, seed=3, tile_count=4)
    options = {"labels": table, "bags": "group", "folds": 3}
    run = featboost.classify(store, label_column="effusion,nodule", **options)
    assert [scores.n_test for scores in run.metrics.labels.values()] == [48, 24]
    assert all(scores.auc > 0.85 for scores in run.metrics.labels.values())
    assert featboost.load_model(run.folder).predict(
        store, tables=[str(table)]
    ).prediction.shape == (48, 2)


def test_images_run_serves_several_labels(tiles):
    from starlette.testclient import TestClient

    from featboost.serve import AccessPolicy, create_app

    paths = sorted(tiles.glob("*/*.jpg"))
    table = pd.DataFrame({"path": paths})
    for name in ("solid", "glandular"):
        table[name] = [int(name in path.parent.name) for path in paths]
    run = featboost.run(table, label_column="solid,glandular", folds=3)
    expected = run.model.predict(paths[-1])
    client = TestClient(
        create_app(featboost.load_model(run.folder), AccessPolicy()), "http://127.0.0.1:8000"
    )
    response = client.post("/api/predict?explain=1", files={"file": paths[-1].read_bytes()}).json()
    for name, actual in response["predictions"][0]["labels"].items():
        assert actual["confidence"] == pytest.approx(expected.labels[name].confidence[0], abs=1e-5)
    assert response["csv"].startswith(client.get("/api/model").json()["csv_header"])
    with pytest.raises(FeatboostError, match="needs one label"):
        featboost.export(run, output="all.onnx")
    assert featboost.export(run, output="solid.onnx", label_column="solid").exists()


def test_label_map_and_header_with_comma(cohort):
    table = pd.read_csv(cohort[1], dtype=str).rename(columns={"effusion": "effusion, pleural"})
    table.loc[:3, "nodule"] = "-1"
    table.to_csv("table.csv", index=False)
    options = {"labels": "table.csv", "folds": 2, "no_pictures": True}
    single = featboost.classify(cohort[0], label_column="effusion, pleural", **options)
    assert single.metrics.classes == ("0", "1")
    names = ["effusion, pleural", "nodule"]
    run = featboost.classify(cohort[0], label_column=names, label_map={"-1": "0"}, **options)
    assert {name: scores.classes for name, scores in run.metrics.labels.items()} == dict.fromkeys(
        names, ("0", "1")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "effusion,nodlue"}, "nodlue.*Did you mean 'nodule'"),
        ({"label_column": "effusion,Effusion"}, "twice"),
        ({"label_column": "effusion,constant"}, "Label 'constant'.*only the class"),
        ({"label_column": "effusion,rare"}, "Label 'rare'.*no training sample"),
        ({"label_column": "effusion,volume"}, "Label 'volume'.*number"),
        ({"covariates": "noise"}, "outcome"),
        ({"head": "linear,svm"}, "one `head`"),
        ({"label_map": {"7": "1"}}, "no label has the class 7"),
        ({"event_column": "effusion"}, "Survival takes one"),
    ],
)
def test_several_labels_reject_bad_input(cohort, options, message):
    table = pd.read_csv(cohort[1], dtype=str)
    table.assign(constant=1, rare=(table.index < 2).astype(int)).to_csv("table.csv", index=False)
    with pytest.raises(FeatboostError, match=f"(?s){message}"):
        featboost.classify(
            cohort[0], labels="table.csv", **{"label_column": LABEL_COLUMN} | options
        )
    assert not Path("runs").exists()


def test_association_test_matches_mann_whitney():
    random = np.random.RandomState(0)
    labels = random.rand(300) < 0.2
    scores = random.normal(size=300) + 0.4 * labels
    actual = compute_association_p_value(
        labels[:, None].astype(float), scores[:, None], np.arange(300), np.zeros(300, int), False
    )
    expected = mannwhitneyu(scores[labels], scores[~labels], False, "greater").pvalue
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("feature_count", [2, 100])
def test_association_test_controls_false_positives_under_cross_validation(feature_count):
    """Each patient has four nearly equal rows, and a label that is independent of them."""
    random = np.random.RandomState(0)
    groups = np.repeat(np.arange(60), 4)
    folds = groups % 5
    p_values = []
    for _ in range(400):
        features = random.normal(size=(60, feature_count))[groups]
        features += 0.1 * random.normal(size=features.shape)
        labels = random.randint(2, size=(60, 1)).astype(float)[groups]
        scores = np.empty(labels.shape)
        for fold in range(5):
            train = folds != fold
            scores[~train] = features[~train] @ (
                features[train].T @ (labels[train] - labels[train].mean())
            )
        p_values.append(compute_association_p_value(labels, scores, groups, folds, True))
    assert np.mean(np.array(p_values) < 0.05) < 0.075
