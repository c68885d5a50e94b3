from pathlib import Path

import numpy as np
import pytest
from scipy.special import ndtr

import featboost
from featboost.metrics.classification import ClassificationMetrics
from featboost.metrics.paired_test import run_paired_test


def simulate_models(rng, groups, y_true, separations=(1.5, 1.5)):
    shared = rng.normal(size=len(y_true))
    for separation in separations:
        model_noise = rng.normal(size=groups.max() + 1)[groups] + rng.normal(size=len(y_true)) / 2
        probabilities = ndtr(shared / 2 + model_noise + separation * (y_true - 0.5))
        yield ClassificationMetrics.from_probabilities(
            y_true, np.c_[1 - probabilities, probabilities], 1
        )


@pytest.mark.parametrize(
    ("count", "images", "positive_period"), [(200, 1, 2), (40, 10, 2), (60, 5, 6)]
)
def test_paired_test_has_nominal_type_1_error(count, images, positive_period):
    rng, groups = np.random.RandomState(0), np.repeat(np.arange(count), images)
    y_true = (groups % positive_period == 0).astype(int)
    tests = [run_paired_test(*simulate_models(rng, groups, y_true), groups) for _ in range(1000)]
    for name in ("balanced_accuracy", "auc"):
        assert 0.02 < np.mean([item[name][2] < 0.05 for item in tests]) <= 0.065, name


def test_paired_auc_test_matches_delong():
    groups = np.arange(300)
    y_true = (groups % 3 == 0).astype(int)
    models = list(simulate_models(np.random.RandomState(0), groups, y_true, (1.5, 1.8)))
    first, second = (
        np.greater.outer(item.probabilities[y_true == 1, 1], item.probabilities[y_true == 0, 1])
        for item in models
    )
    gains = second.astype(float) - first
    variance = gains.mean(axis=1).var(ddof=1) / 100 + gains.mean(axis=0).var(ddof=1) / 200
    difference, _, p_value = run_paired_test(*models, groups)["auc"]
    assert difference == pytest.approx(gains.mean())
    assert p_value == pytest.approx(2 * ndtr(-abs(difference) / variance**0.5), abs=0.003)


@pytest.mark.usefixtures("skip_report")
def test_compare_pairs_samples_and_applies_holm_correction(
    cli, make_store, generate_patients, tmp_path
):
    for name, signal, flags in (("weak", 0.3, []), ("50%_strong", 1.5, ["--seed", 1])):
        features, labels, patient_ids = generate_patients(100, 2, signal)
        store = make_store(tmp_path / f"{name}.h5", features, labels, patient_ids)
        cli("classify", store, "--head", "linear", "-o", name, *flags)
    assert "The folds of 50%_strong and weak differ" in cli(
        "compare", "weak", "50%_strong", "-o", "c"
    )
    assert {path.suffix for path in Path("c").glob("compare.*")} >= {".csv", ".md", ".tex", ".png"}
    assert r"50\%\_strong" in Path("c/compare.tex").read_text()
    weak, strong = map(featboost.load_run, ("weak", "50%_strong"))
    first_difference = featboost.compare(weak, strong).differences[0]
    difference = strong.metrics.balanced_accuracy - weak.metrics.balanced_accuracy
    assert 0 < first_difference.low < first_difference.difference == pytest.approx(difference)
    assert (first_difference.n, first_difference.n_groups) == (200, 100)
    assert (
        featboost.compare(weak, strong, weak).differences[0].p_value == 2 * first_difference.p_value
    )


@pytest.mark.usefixtures("skip_report")
def test_compare_rejects_disjoint_runs(cli, make_store, generate_patients, trained_run, tmp_path):
    cli(
        "classify",
        make_store(tmp_path / "s.h5", *generate_patients(20)),
        "--head",
        "linear",
        "-o",
        "other",
    )
    assert "share no test samples" in cli("compare", trained_run, "other", fails=True)
