"""Reviewers' statistics, against lifelines, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, roc_auc_score

import featboost
from featboost.metrics.class_intervals import compute_class_intervals
from featboost.metrics.classification import ClassificationMetrics
from featboost.metrics.decision_curve import compute_net_benefit
from featboost.metrics.survival import (
    build_time_dependent_auc,
    estimate_kaplan_meier,
    fit_hazard_ratios,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")


@pytest.fixture(scope="module")
def lifelines():
    return pytest.importorskip("lifelines")


def simulate_survival(count=120, seed=0, has_ties=False):
    random = np.random.default_rng(seed)
    matrix = np.column_stack([random.normal(size=count), random.normal(60, 10, count)])
    event_times = random.exponential(20 * np.exp(-matrix[:, 0] - (matrix[:, 1] - 60) / 20))
    censoring_times = random.exponential(40, count)
    times = np.minimum(event_times, censoring_times)
    events = (event_times <= censoring_times).astype(float)
    return matrix, np.ceil(times) if has_ties else times, events


def fit_lifelines_cox(lifelines, matrix, times, events, **options):
    table = pd.DataFrame(matrix).add_prefix("x").assign(time=times, event=events)
    if "cluster_col" in options:
        table["group"] = np.arange(len(times)) // 3
    fit_options = {"precision": 1e-12, "r_precision": 1e-14}
    return lifelines.CoxPHFitter().fit(table, "time", "event", fit_options=fit_options, **options)


@pytest.mark.parametrize("has_ties", [False, True])
def test_hazard_ratios_match_lifelines(lifelines, has_ties):
    matrix, times, events = simulate_survival(has_ties=has_ties)
    actual = fit_hazard_ratios(matrix, times, events, np.arange(len(times)))
    expected = fit_lifelines_cox(lifelines, matrix, times, events)
    np.testing.assert_allclose(actual.coefficients, expected.params_, rtol=1e-4)
    np.testing.assert_allclose(actual.standard_errors, expected.standard_errors_, rtol=1e-4)


def test_clustered_standard_errors_match_lifelines(lifelines):
    matrix, times, events = simulate_survival()
    actual = fit_hazard_ratios(matrix, times, events, np.arange(len(times)) // 3)
    expected = fit_lifelines_cox(lifelines, matrix, times, events, cluster_col="group")
    np.testing.assert_allclose(actual.standard_errors, expected.standard_errors_, rtol=1e-4)


def test_inestimable_hazard_ratios_are_nan_and_spare_the_others():
    matrix, times, events = simulate_survival()
    has_no_event = (events == 0) & (np.arange(len(times)) < 30)
    matrix = np.column_stack([matrix, np.ones(len(times)), 2 * matrix[:, 0], has_no_event])
    estimates = fit_hazard_ratios(matrix, times, events, np.arange(len(times)))
    assert np.isnan(estimates.coefficients).tolist() == [False, False, True, True, True]


def test_kaplan_meier_band_matches_lifelines(lifelines):
    _, times, events = simulate_survival(has_ties=True)
    curve = estimate_kaplan_meier(times, events)
    expected = lifelines.KaplanMeierFitter().fit(times, events)
    np.testing.assert_allclose(curve.survival, expected.survival_function_.iloc[:, 0])
    np.testing.assert_allclose(np.c_[curve.low, curve.high], expected.confidence_interval_)


def test_time_dependent_auc_matches_weighted_roc_auc(lifelines):
    matrix, times, events = simulate_survival()
    risks = matrix[:, 0].round(1)
    censoring = lifelines.KaplanMeierFitter().fit(times, 1 - events).predict(times).to_numpy()
    is_case = (times <= 10) & (events > 0)
    weights = np.where(is_case, 1 / np.maximum(censoring, 1e-9), times > 10)
    metric = build_time_dependent_auc(times, events, risks, horizon=10)
    assert metric.value == pytest.approx(roc_auc_score(is_case, risks, sample_weight=weights))
    low, high = metric.compute_intervals(np.arange(len(times)))["auc"]
    assert 0.5 < low < metric.value < high < 1


def test_net_benefit_matches_confusion_matrix():
    random = np.random.default_rng(0)
    probabilities = random.random(200).round(1)
    is_positive = random.random(200) < probabilities
    thresholds = np.array([0.1, 0.5, 0.75])
    expected = []
    for threshold in thresholds:
        (_, false_positives), (_, true_positives) = confusion_matrix(
            is_positive, probabilities >= threshold, normalize="all"
        )
        expected.append(true_positives - false_positives * threshold / (1 - threshold))
    np.testing.assert_allclose(
        compute_net_benefit(is_positive, probabilities, thresholds), expected
    )


def simulate_classes(random, group_count, group_size):
    groups = np.repeat(np.arange(group_count), group_size)
    y_true = groups % 3
    noise = random.normal(size=(group_count, 3))[groups] + random.normal(size=(len(groups), 3))
    scores = np.exp(2.5 * np.eye(3)[y_true] + noise)
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    return ClassificationMetrics.from_probabilities(y_true, probabilities), groups


def test_class_intervals_of_independent_images_are_clopper_pearson():
    metrics, groups = simulate_classes(np.random.default_rng(0), 90, 1)
    matrix = confusion_matrix(metrics.y_true, metrics.y_pred)
    intervals = compute_class_intervals(metrics, groups)
    for name, totals in (("sensitivity", matrix.sum(axis=1)), ("precision", matrix.sum(axis=0))):
        for index, total in enumerate(totals):
            expected = binomtest(matrix[index, index], total).proportion_ci()
            np.testing.assert_allclose(intervals[name][index], expected, rtol=1e-6)


@pytest.mark.parametrize(("group_count", "group_size"), [(18, 8), (90, 4)])
def test_class_intervals_cover_true_scores_of_grouped_images(group_count, group_size):
    random = np.random.default_rng(0)
    population = simulate_classes(random, 30_000, 1)[0].compute_class_scores()
    population["precision"] = population["ppv"]
    trials = [
        compute_class_intervals(*simulate_classes(random, group_count, group_size))
        for _ in range(150)
    ]
    for name in trials[0]:
        low, high = np.transpose([trial[name] for trial in trials], (2, 0, 1))
        assert ((low <= population[name]) & (population[name] <= high)).mean() > 0.93


def test_binary_run_has_class_intervals_and_decision_curve(make_store, generate_patients, tmp_path):
    store = make_store(tmp_path / "s.h5", *generate_patients(60, 1, signal=1.5))
    run = featboost.classify(store, head="linear", output="run")
    metrics = featboost.load_run("run").metrics
    assert metrics.chance.is_better and not metrics.warnings
    assert metrics.per_class["tumour"].intervals["sensitivity"] == metrics.intervals["sensitivity"]
    assert metrics.per_class["normal"].intervals["sensitivity"] == metrics.intervals["specificity"]
    is_treated = run.predictions["p_tumour"] >= 0.5
    is_tumour = run.predictions["label"] == "tumour"
    point = next(point for point in metrics.decision_curve if point.threshold == 0.5)
    expected = (is_treated & is_tumour).mean() - (is_treated & ~is_tumour).mean()
    assert (point.net_benefit, point.treat_all) == pytest.approx((expected, 0))
    assert (run.folder / "figures" / "decision-curve.svg").is_file()
    assert run.plot("decision-curve").get_ylabel() == "Net benefit"


@pytest.mark.parametrize("target", ["class", "ordinal", "number", "survival"])
@pytest.mark.parametrize("signal", [0, 3])
def test_chance_warning_comes_first_only_without_signal(
    make_store, run_cross_validation, tmp_path, target, signal
):
    random = np.random.default_rng(1)
    grades = np.arange(90) % 3
    features = (random.normal(size=(90, 4)) + signal * grades[:, None]).astype(np.float32)
    labels = grades + 1 + (random.random(90).round(2) if target in ("number", "survival") else 0)
    columns = {"event": ["1"] * 90} if target == "survival" else {}
    store = make_store(tmp_path / "s.h5", features, labels.astype(str), range(90), columns=columns)
    metrics = run_cross_validation(store, target=target).metrics
    assert [warning.kind for warning in metrics.warnings[:1]] == ([] if signal else ["chance"])


def write_survival_store(make_store, path, seed):
    matrix, times, events = simulate_survival(100, seed)
    features = matrix[:, :1] + np.random.default_rng(seed).normal(size=(100, 4))
    columns = {"event": events.astype(int).astype(str), "age": matrix[:, 1].astype(str)}
    hashes = [f"{seed}-{row}" for row in range(100)]
    make_store(
        path, features.astype("f4"), times.astype(str), range(100), columns=columns, hashes=hashes
    )
    return path, matrix[:, 1], times, events


def test_survival_run_and_evaluation_report_statistics(lifelines, make_store, tmp_path):
    store, *_ = write_survival_store(make_store, tmp_path / "train.h5", seed=0)
    run = featboost.classify(store, target="survival", covariates="age", head="linear")
    rows = run.predictions
    is_high_risk = (rows[["risk_group"]] == "high").to_numpy(float)
    outcomes = rows["label"].astype(float).to_numpy(), rows["event"].astype(float).to_numpy()
    expected = fit_lifelines_cox(lifelines, is_high_risk, *outcomes).summary.iloc[0]
    actual = run.metrics.hazard_ratios[0]
    assert [actual.ratio, *actual.interval, actual.p_value] == pytest.approx(
        list(expected[["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]]), rel=1e-3
    )
    image_score, age = run.metrics.covariates.hazard_ratios
    assert image_score.interval[0] > 1
    assert age.interval[0] < np.exp(1 / 20) < age.interval[1]
    assert len(run.metrics.time_dependent_auc) == 3
    assert "Hazard ratio" in (run.folder / "report.html").read_text()

    cohort, ages, times, events = write_survival_store(make_store, tmp_path / "cohort.h5", seed=1)
    ablation = featboost.evaluate(run.folder, cohort).metrics.covariates
    # A Cox model of one covariate ranks patients as that covariate does.
    expected_c_index = lifelines.utils.concordance_index(times, -ages, events)
    assert ablation.alone.c_index == pytest.approx(expected_c_index)
    assert ablation.gain > 0 and ablation.p_value < 0.05


def test_auc_gain_over_covariates_matches_delong(make_store, generate_patients, tmp_path):
    stores = []
    for seed in (0, 1):
        features, labels, patient_ids = generate_patients(120, 1, signal=1, seed=seed)
        ages = np.random.default_rng(seed).normal(60 + 6 * (labels == "tumour"), 10)
        hashes = [f"{seed}-{row}" for row in patient_ids]
        columns = {"age": ages.astype(str)}
        path = tmp_path / f"{seed}.h5"
        stores.append(
            make_store(path, features, labels, patient_ids, columns=columns, hashes=hashes)
        )
    run = featboost.classify(stores[0], covariates="age", head="linear", no_pictures=True)
    assert run.metrics.covariates.auc_gain == pytest.approx(
        run.metrics.auc - run.metrics.covariates.alone.auc
    )
    evaluation = featboost.evaluate(run.folder, stores[1], no_pictures=True)
    ablation = evaluation.metrics.covariates
    is_tumour = labels == "tumour"
    paths = featboost.FeatureStore(stores[1]).paths
    probabilities = evaluation.predictions.set_index("path")["p_tumour"][paths].to_numpy()
    gain = roc_auc_score(is_tumour, probabilities) - roc_auc_score(is_tumour, ages)
    assert ablation.auc_gain == pytest.approx(gain, abs=1e-3)
    wins = [np.sign(x[is_tumour, None] - x[~is_tumour]) / 2 for x in (probabilities, ages)]
    variance = sum((wins[0] - wins[1]).mean(axis).var(ddof=1) / 60 for axis in (0, 1))
    low, high = ablation.auc_gain_interval
    assert (high - low) / 2 == pytest.approx(1.96 * variance**0.5, rel=0.03)
    assert ablation.auc_p_value < 0.05
