import numpy as np
import pytest

import featboost
from featboost.evaluation.thresholds import ThresholdRule


def generate_study(random, count):
    is_tumour = np.arange(count) % 2 == 1
    features = random.normal(size=(count, 6)) + 0.7 * is_tumour[:, None]
    return features.astype(np.float32), np.where(is_tumour, "tumour", "normal")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "label"), [("sensitivity", "tumour"), ("specificity", "normal")]
)
def test_threshold_reaches_target_on_new_patients(
    make_store, run_cross_validation, tmp_path, metric, label
):
    random, achieved, reported = np.random.RandomState(0), [], []
    features, labels = generate_study(random, 4000)
    new_store = make_store(tmp_path / "new.h5", features, labels)
    for _ in range(25):
        store = make_store(tmp_path / "s.h5", *generate_study(random, 160), range(160))
        result = run_cross_validation(store, threshold=f"{metric}=0.95", folds=3)
        achieved.append(
            (result.model.predict(new_store).prediction[labels == label] == label).mean()
        )
        reported.append(result.metrics[metric])
    assert np.mean(achieved) == pytest.approx(0.95, abs=0.02)
    assert np.mean(reported) == pytest.approx(0.95, abs=0.02)


def test_threshold_is_independent_of_test_labels(make_store, run_cross_validation, tmp_path):
    features, labels = generate_study(np.random.RandomState(0), 200)
    splits, thresholds = ["train"] * 150 + ["test"] * 50, set()
    for test_labels in (labels[150:], labels[150:][::-1]):
        store = make_store(
            tmp_path / "s.h5", features, [*labels[:150], *test_labels], range(200), splits=splits
        )
        thresholds.add(run_cross_validation(store, threshold="youden").metrics.threshold)
    assert len(thresholds) == 1


def test_saved_model_applies_its_threshold(make_store, tmp_path):
    store = make_store(
        tmp_path / "s.h5", *generate_study(np.random.RandomState(0), 200), range(200)
    )
    run = featboost.classify(store, threshold=0.2, output="run")
    rows, predictions = run.predictions, featboost.load_model("run/model.featboost").predict(store)
    assert ((rows["prediction"] == "tumour") == (rows["p_tumour"] >= 0.2)).all()
    assert ((predictions.prediction == "tumour") == (predictions.probabilities[:, 1] >= 0.2)).all()
    assert ((predictions.probabilities[:, 1] < 0.5) & (predictions.prediction == "tumour")).any()
    is_correct = rows["prediction"] == rows["label"]
    for name, predicted_class in (("ppv", "tumour"), ("npv", "normal")):
        low, high = run.metrics.intervals[name]
        assert (
            low
            < run.metrics[name]
            == pytest.approx(is_correct[rows["prediction"] == predicted_class].mean())
        )
        assert run.metrics[name] < high


def test_random_split_applies_threshold(make_store, run_cross_validation, tmp_path):
    store = make_store(
        tmp_path / "s.h5", *generate_study(np.random.RandomState(0), 400), np.arange(400) // 2
    )
    metrics = run_cross_validation(store, threshold=0.05).metrics
    assert metrics.random_split.specificity == pytest.approx(metrics.specificity, abs=0.1)


def test_youden_threshold_maximizes_index():
    scores, is_positive = (
        np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.7]),
        np.array([0, 0, 1, 1, 0, 1], bool),
    )
    assert ThresholdRule.from_text("Youden").select_threshold(scores, is_positive) == pytest.approx(
        0.25
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("sensitivity=95", "between 0 and 1"), ("recall=0.9", "youden"), ("0.3", "needs two classes")],
)
def test_threshold_rejects_invalid_rule(cli, tiles_store, text, message):
    assert message in cli("classify", tiles_store, "--threshold", text, fails=True)
