import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

import featboost
from featboost.images.synthetic import write_synthetic


@pytest.fixture(scope="module")
def model(trained_run):
    return trained_run / "model.featboost"


@pytest.fixture
def cohort():
    write_synthetic("cohort", sources_per_class=6, copies=1, seed=7)
    return Path("cohort")


@pytest.mark.usefixtures("skip_report")
def test_evaluate_matches_given_split_and_scikit_learn(tiles, cohort):
    shutil.copytree(tiles, "study/train")
    shutil.copytree(cohort, "study/test")
    # Wrong labels, so that the scores are not all 1.
    for file in sorted(Path("study/test/synthetic_solid").iterdir())[:2]:
        shutil.move(file, "study/test/synthetic_benign")
    given = featboost.run("study", no_pictures=True)
    actual = featboost.evaluate(given, "study/test")
    assert (given.metrics.split, actual.metrics.split) == ("given", "external")
    for name in ("balanced_accuracy", "auc", "ece", "confusion_matrix", "unfamiliar"):
        assert actual.metrics[name] == given.metrics[name], name
    assert actual.metrics.intervals["auc"] == pytest.approx(
        given.metrics.intervals["auc"], abs=0.01
    )
    rows = pd.read_csv(actual.folder / "predictions.csv")
    pair, scores = (rows["label"], rows["prediction"]), actual.metrics
    assert 1 > scores.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert scores.mcc == pytest.approx(metrics.matthews_corrcoef(*pair))
    auc = metrics.roc_auc_score(rows["label"], rows.filter(regex="^p_"), multi_class="ovr")
    assert scores.auc == pytest.approx(auc)


def test_evaluate_does_not_score_training_data(cli, model, tiles):
    assert "trained on 90 of these 90" in cli("evaluate", model, tiles, "-o", "run")
    run = featboost.load_run("run")
    assert run.metrics.balanced_accuracy is None and not len(run.predictions)


def test_evaluate_excludes_near_duplicates_and_unknown_classes(model, tiles, cohort):
    for number, file in enumerate(sorted(tiles.glob("*solid/*-0.jpg"))[:3]):
        Image.open(file).rotate(90).save(cohort / "synthetic_solid" / f"{'abc'[number]}.png")
    (cohort / "synthetic_benign").rename(cohort / "other")
    run = featboost.evaluate(model, cohort, no_pictures=True)
    left_out = run.metrics.left_out
    assert (run.metrics.n_test, left_out.n_trained_on, left_out.new_classes) == (
        12,
        3,
        {"other": 6},
    )
    assert len(pd.read_csv(run.folder / "left-out.csv")) == 9
    assert any("No test image is of synthetic_benign" in note for note in run.metrics.notes)


@pytest.mark.usefixtures("skip_report")
def test_evaluate_excludes_new_images_of_training_patients(make_store, generate_patients, tmp_path):
    features, labels, patient_ids = generate_patients(40, signal=2)
    groups, first = [f"p{n}" for n in patient_ids], patient_ids < 25
    known = make_store(tmp_path / "a.h5", features[first], labels[first], groups=groups[:125])
    hashes = [f"{row:032x}" for row in range(900, 1000)]
    new = make_store(
        tmp_path / "b.h5", features[100:], labels[100:], groups=groups[100:], hashes=hashes
    )
    actual = featboost.evaluate(featboost.classify(known, head="linear"), new).metrics
    assert (actual.left_out.n_trained_patients, actual.n_test, actual.patients.n) == (5, 75, 15)


def test_evaluate_rejects_cohort_without_model_classes(cli, model, cohort):
    for number, directory in enumerate(list(cohort.iterdir())):
        directory.rename(cohort / f"grade {number}")
    assert "--label-map" in cli("evaluate", model, cohort, fails=True)


def test_evaluate_omits_undefined_scores_for_one_class(model, cohort):
    actual = featboost.evaluate(model, cohort / "synthetic_solid", no_pictures=True).metrics
    assert (actual.n_test, actual.balanced_accuracy, actual.ppv, actual.mcc) == (
        6,
        None,
        None,
        None,
    )
    assert actual.intervals["accuracy"][0] < 0.6 < actual.accuracy
    assert "missing-classes" in {item.kind for item in actual.warnings}
    assert "its patients are not recognised" in actual.kept_apart
