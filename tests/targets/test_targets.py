import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from PIL import Image
from scipy.stats import norm, pearsonr
from sklearn.linear_model import RidgeCV
from sklearn.metrics import cohen_kappa_score, mean_absolute_error, r2_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import featboost
from featboost import FeatboostError, make_head
from featboost.metrics import jackknife

GRADES = ["none", "mild", "severe"]
# lifelines itself calls deprecated functions of pandas and datetime.
ignore_lifelines_warnings = pytest.mark.filterwarnings("ignore::DeprecationWarning:lifelines")


def make_cohort(count=200, seed=0, width=12):
    """Return features, a number linear in them, its grade, and a censored time with that hazard."""
    random = np.random.RandomState(seed)
    features = random.normal(size=(count, width)).astype("f4")
    signal = features[:, :3].sum(axis=1)
    number = 50 + 5 * signal + 3 * random.normal(size=count)
    event, censoring = random.exponential(np.exp(-0.6 * signal)), random.exponential(2, count)
    return features, pd.DataFrame(
        {
            "number": number.round(2),
            "ordinal": np.array(GRADES)[np.digitize(number, [45, 56])],
            "survival": np.ceil(30 * np.minimum(event, censoring)),
            "event": (event < censoring).astype(int),
        }
    )


@pytest.fixture(scope="module")
def make_target_store(make_store, tmp_path_factory):
    def make(target, seed=0, count=200):
        features, table = make_cohort(count, seed)
        return make_store(
            tmp_path_factory.mktemp("store") / "s.h5",
            features,
            table[target].astype(str),
            groups=[f"{seed}-{row}" for row in range(count)],
            columns={"dead": table["event"].astype(str), "site": list("ab") * (count // 2)},
            hashes=[f"{seed:016x}{row:016x}" for row in range(count)],
        )

    return make


OPTIONS = {
    "number": {"target": "number"},
    "ordinal": {"target": "ordinal", "classes": GRADES},
    "survival": {"event_column": "dead"},
}


@pytest.fixture(scope="module")
def runs(make_target_store, tmp_path_factory):
    return {
        target: featboost.classify(
            make_target_store(target),
            output=tmp_path_factory.mktemp(target),
            subgroups="site",
            **options,
        )
        for target, options in OPTIONS.items()
    }


def test_number_scores_match_scikit_learn(runs):
    run = runs["number"]
    label, prediction = run.predictions["label"], run.predictions["prediction"]
    written = json.loads((run.folder / "metrics.json").read_text())
    assert written["mae"] == pytest.approx(mean_absolute_error(label, prediction))
    assert written["r2"] == pytest.approx(r2_score(label, prediction)) and written["r2"] > 0.8
    assert written["pearson"] == pytest.approx(pearsonr(label, prediction)[0])
    errors = prediction - label
    assert run.metrics.agreement.high == pytest.approx(errors.mean() + 1.96 * errors.std())
    assert (run.folder / "figures" / "bland-altman.png").exists()
    assert run.review["path"][0] == run.predictions["path"][errors.abs().idxmax()]


def test_kappa_matches_scikit_learn(runs):
    run = runs["ordinal"]
    expected = cohen_kappa_score(
        run.predictions["label"], run.predictions["prediction"], labels=GRADES, weights="quadratic"
    )
    assert run.metrics.kappa == pytest.approx(expected) and expected > 0.7
    assert run.metrics.classes == run.model.classes == tuple(GRADES)


@ignore_lifelines_warnings
def test_survival_scores_and_curves_match_lifelines(runs):
    run = runs["survival"]
    table = run.predictions
    assert run.metrics.c_index == pytest.approx(
        concordance_index(table["label"], -table["prediction"], table["event"])
    )
    high, low = (table[table["risk_group"] == name] for name in ("high", "low"))
    test = logrank_test(high["label"], low["label"], high["event"], low["event"])
    assert run.metrics.log_rank.statistic == pytest.approx(test.test_statistic)
    assert run.metrics.log_rank.p_value == pytest.approx(test.p_value) and test.p_value < 1e-6
    assert abs(len(high) - len(low)) < 30
    times, probabilities = run.plot("kaplan-meier").lines[0].get_data()
    assert np.allclose(
        probabilities[1:], KaplanMeierFitter().fit(low["label"], low["event"]).predict(times[1:])
    )


def test_log_rank_counts_each_patient_once(make_store, run_cross_validation, tmp_path):
    features, table = make_cohort(60)
    patient_ids = np.repeat(np.arange(60), 4)
    store = make_store(
        tmp_path / "s.h5",
        features[patient_ids],
        table["survival"][patient_ids].astype(str),
        groups=map(str, patient_ids),
        columns={"event": table["event"][patient_ids].astype(str)},
    )
    actual = run_cross_validation(store, target="survival").metrics.log_rank
    assert (actual.n_high + actual.n_low, actual.n_events) == (60, table["event"].sum())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 9)), min_size=1, max_size=40
    )
)
def test_c_index_matches_lifelines_with_ties(rows):
    times, events, risks = np.array([*rows, (0, True, 3), (7, False, 3)], float).T
    assert jackknife.build_c_index(times, events, risks).value == pytest.approx(
        concordance_index(times, -risks, events)
    )


@ignore_lifelines_warnings
def test_cox_coefficients_match_lifelines():
    features, table = make_cohort(300)
    times = table["survival"] + np.random.RandomState(0).uniform(size=300)
    actual = make_head("linear", target="survival").fit(features, np.c_[times, table["event"]])
    frame = pd.DataFrame(features).rename(columns=str).assign(time=times, event=table["event"])
    expected = [
        CoxPHFitter(penalizer=12 * 3.0**power / 300).fit(frame, "time", "event").params_
        for power in range(-3, 3)
    ]
    assert min(np.abs(item - actual.ridge_.weights[:, 0]).max() for item in expected) < 0.005


@pytest.mark.parametrize("target", OPTIONS)
def test_model_is_saved_evaluated_and_compared(runs, make_target_store, target, cli):
    run, other = runs[target], make_target_store(target, seed=1, count=100)
    key = run.metrics.headline
    low, high = run.metrics.intervals[key]
    assert low < run.metrics[key] < high and run.metrics.subgroups["site"]["a"][key] is not None
    cli("evaluate", run.folder / "model.featboost", other, "-o", "external")
    external = featboost.load_run("external")
    assert external.metrics.n_test == 100
    assert external.metrics[key] == pytest.approx(run.metrics[key], rel=0.2)
    cli("predict", run.folder / "model.featboost", other, "-o", "new.csv")
    predicted = (
        pd.read_csv("new.csv").set_index("path").loc[external.predictions["path"], "prediction"]
    )
    assert predicted.tolist() == pytest.approx(external.predictions["prediction"].tolist())
    assert target in cli("info", run.folder)

    cli("run", run.folder / "recipe.toml", "--head", "linear", "--seed", 1, "-o", "again")
    row = featboost.compare(run.folder, "again").table.set_index("metric").loc[key]
    assert row["difference"] == pytest.approx(
        featboost.load_run("again").metrics[key] - run.metrics[key]
    )
    assert row["low"] < row["difference"] < row["high"]


@pytest.mark.parametrize("target", OPTIONS)
@pytest.mark.parametrize("new_patient_count", [0, 1])
def test_evaluate_handles_cohort_with_few_new_patients(
    runs, make_store, tmp_path, target, new_patient_count
):
    features, table = make_cohort(10)
    store = make_store(
        tmp_path / "s.h5",
        features,
        table[target].astype(str),
        groups=[f"{'new' if row < new_patient_count else 0}-{row}" for row in range(10)],
        columns={"dead": table["event"].astype(str)},
        hashes=[f"{row + 1:x}".ljust(32, "f") for row in range(10)],
    )
    metrics = featboost.evaluate(runs[target], store, no_pictures=True).metrics
    assert (metrics.n_test, metrics.left_out.n_trained_on) == (
        new_patient_count,
        10 - new_patient_count,
    )


@pytest.mark.usefixtures("skip_report")
def test_compare_rejects_different_targets(runs, make_target_store):
    times = featboost.classify(make_target_store("survival"), target="number")
    with pytest.raises(FeatboostError, match="differ in their targets"):
        featboost.compare(times, runs["survival"])


def test_jackknife_intervals_have_nominal_coverage():
    def draw(count, seed):
        random, patient_ids = np.random.RandomState(seed), np.repeat(np.arange(count), 3)
        y_true, error = random.normal(size=(2, count))[:, patient_ids]
        predicted = 0.7 * y_true + 0.6 * error + 0.2 * random.normal(size=len(patient_ids))
        grades = [np.digitize(item, [-0.5, 0.5]).astype(float) for item in (y_true, predicted)]
        actual = [
            item(y_true, predicted)
            for item in (jackknife.build_mae, jackknife.build_r2, jackknife.build_pearson)
        ]
        events = (random.uniform(size=count) < 0.7)[patient_ids].astype(float)
        return [
            *actual,
            jackknife.build_quadratic_kappa(*grades),
            jackknife.build_c_index(norm.cdf(-y_true), events, predicted),
        ], patient_ids

    true_scores, covered = [item.value for item in draw(20_000, 0)[0]], []
    for seed in range(1, 401):
        actual, patient_ids = draw(30, seed)
        bounds = np.array([item.compute_intervals(patient_ids)[item.name] for item in actual])
        covered.append((bounds[:, 0] <= true_scores) & (true_scores <= bounds[:, 1]))
    assert (np.mean(covered, axis=0) > 0.925).all() and (np.mean(covered, axis=0) < 0.995).all()


def test_perfect_kappa_has_nonzero_interval():
    grades = np.arange(12.0) % 3
    assert jackknife.build_quadratic_kappa(grades, grades).compute_intervals(np.arange(12))[
        "kappa"
    ] == pytest.approx((0.025 ** (1 / 12), 1))


def test_number_head_fits_nonlinearity_and_matches_ridge_otherwise():
    features, table = make_cohort(600)
    folds, ridge = KFold(3), make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 13)))
    for nonlinearity, max_ratio in ((0, 1.01), (8, 0.9)):
        y = table["number"] + nonlinearity * np.abs(features[:, 5])
        actual, expected = (
            mean_absolute_error(y, cross_val_predict(item, features, y, cv=folds))
            for item in (make_head(target="number"), ridge)
        )
        assert actual < max_ratio * expected


def test_survival_estimator_accepts_arrays_frames_and_records():
    features, table = make_cohort()
    frame = table[["survival", "event"]]
    records = np.rec.fromarrays([table["event"] > 0, table["survival"]])
    scores = [
        cross_val_score(make_head(target="survival"), features, y, cv=2)
        for y in (frame, frame.to_numpy(), records)
    ]
    assert np.ptp(scores, axis=0).max() == 0 and np.mean(scores) > 0.68


def test_ordinal_estimator_uses_given_order():
    features, table = make_cohort()
    head = make_head(target="ordinal", classes=GRADES).fit(features, table["ordinal"])
    assert head.score(features, table["ordinal"]) > 0.75


@parametrize_with_checks([make_head("linear", target=each) for each in ("number", "ordinal")])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "format_number", [str, lambda n: str(int(n)), lambda n: str(n).replace(".", ",")]
)
def test_numeric_labels_require_target(make_store, cli, tmp_path, format_number):
    features, table = make_cohort()
    store = make_store(tmp_path / "s.h5", features, ["x"] * 200, groups=map(str, range(200)))
    paths = featboost.FeatureStore(store).paths
    pd.DataFrame({"path": paths, "label": map(format_number, table["number"])}).to_csv(
        "t.csv", sep=";"
    )
    assert "--target number" in cli("classify", store, "--labels", "t.csv", fails=True)


def test_number_labels_accept_locale_formats(make_store, run_cross_validation, tmp_path):
    typed = {
        "1,5": 1.5,
        " 2 ": 2,
        "−3": -3,
        "1.234,5": 1234.5,
        "1e2": 100,
        "4.0": 4,
        "NA": None,
        "unknown": None,
    }
    store = make_store(tmp_path / "s.h5", make_cohort(8)[0], list(typed), groups=map(str, range(8)))
    assert sorted(run_cross_validation(store, target="number").predictions.y_true) == sorted(
        filter(None, typed.values())
    )


@pytest.mark.parametrize(
    ("labels", "events", "flags", "cause"),
    [
        (["1", "2", "3 mm"], "101", ["--target", "number"], "not a number: '3 mm'"),
        (["1,200", "900", "3"], "101", ["--target", "number"], "thousands or decimals"),
        (["5", "5", "5"], "101", ["--target", "number"], "only the"),
        (["a", "b", "c"], "101", ["--target", "ordinal"], "--classes"),
        (["1", "2", "3"], "121", ["--target", "survival"], "holds '2'"),
        (["1", "2", "3"], "000", ["--target", "survival"], "No event"),
        (["1", "-2", "3"], "101", ["--target", "survival"], "below 0"),
        (["1", "2", "3"], "101", ["--event-column", "died"], "no column 'died'"),
        (["1", "2", "3"], "101", ["--target", "survival", "--head", "svm"], "not support"),
        (["1", "2", "3"], "101", ["--target", "number", "--threshold", "0.3"], "two classes"),
        (
            ["1", "2", "3"],
            "101",
            ["--target", "survival", "--covariates", "Event"],
            "to be predicted",
        ),
    ],
)
def test_invalid_target_input_error_names_cause(
    make_store, cli, tmp_path, labels, events, flags, cause
):
    store = make_store(
        tmp_path / "s.h5",
        make_cohort(30)[0],
        labels * 10,
        groups=map(str, range(30)),
        columns={"event": list(events) * 10},
    )
    assert cause in " ".join(cli("classify", store, *flags, fails=True).split())


@pytest.mark.parametrize("target", ["number", "ordinal"])
@pytest.mark.usefixtures("skip_report")
def test_regression_model_explains_and_exports(tiles, target):
    import onnxruntime

    files = sorted(tiles.glob("*/*"))
    values = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    run = featboost.run(
        pd.DataFrame({"path": files, "label": values}), target=target, no_pictures=True
    )
    assert run.metrics.r2 > 0.5 if target == "number" else run.metrics.kappa > 0.5
    assert len(list(featboost.predict(run.model, files[0], explain=True).heat_maps.iterdir())) == 1
    session = onnxruntime.InferenceSession(featboost.export(run, output="m.onnx"))
    (exported,) = session.run(None, {"pixels": run.model.explain(files[0]).pixels[None]})
    assert np.allclose(exported, run.model.predict(files[0]).outputs, atol=0.02)


@pytest.mark.usefixtures("skip_report")
def test_evaluate_rejects_patient_with_two_grades(make_store, tmp_path):
    def make_patient_store(name, grades, start):
        rows = range(start, start + len(grades))
        return make_store(
            tmp_path / name,
            make_cohort(len(grades), start)[0],
            list(grades),
            groups=[f"p{row // 2}" for row in rows],
            hashes=[f"{row:032x}" for row in rows],
        )

    options = {"target": "ordinal", "bags": "group", "head": "linear", "folds": 2}
    run = featboost.classify(make_patient_store("training.h5", "0011" * 8, 0), **options)
    mixed_store = make_patient_store("mixed.h5", "01" + "0011" * 8, 100)
    with pytest.raises(FeatboostError, match="different labels"):
        featboost.classify(mixed_store, **options)
    with pytest.raises(FeatboostError, match="different labels"):
        featboost.evaluate(run, mixed_store)


def test_unlisted_grade_is_counted(make_target_store, run_cross_validation):
    notes = run_cross_validation(
        make_target_store("ordinal"), target="ordinal", classes="none,severe"
    ).metrics.notes
    assert (
        f"no grade of `classes`: mild {(make_cohort()[1]['ordinal'] == 'mild').sum()}."
        in " ".join(notes)
    )


def test_audit_detects_numeric_labels(writable_tiles):
    files = sorted(writable_tiles.glob("*/*"))
    for file in files[45:]:
        Image.open(file).resize((200, 200)).save(file)
    actual = featboost.audit(pd.DataFrame({"path": files, "label": np.arange(90) // 3})).findings
    assert (actual["imbalance"].status, actual["shortcuts"].status) == ("skipped", "problem")
