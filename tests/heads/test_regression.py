import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.metrics import cohen_kappa_score, get_scorer, log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from featboost import FeatboostError, make_head, register_head
from featboost.heads import heads, list_installed_heads

GRADES = ["low", "mid", "high"]


def make_cohort(row_count, seed):
    """Return features and, for each target, labels that depend on their first three columns."""
    random = np.random.RandomState(seed)
    features = random.normal(size=(row_count, 8)).astype(np.float32)
    risks = features[:, :3].sum(axis=1)
    event_times = random.exponential(np.exp(-risks))
    return features, {
        "ordinal": np.array(GRADES)[np.searchsorted([-0.8, 0.8], risks)],
        "number": 5000 + 300 * (risks + 0.3 * random.normal(size=row_count)),
        "survival": np.column_stack([event_times.clip(max=2), event_times < 2]),
    }


TRAIN_FEATURES, TRAIN_LABELS = make_cohort(200, seed=0)
TEST_FEATURES, TEST_LABELS = make_cohort(400, seed=1)


def fit_head(name, target, **params):
    if target == "ordinal":
        params["classes"] = GRADES
    return make_head(name, target=target, **params).fit(TRAIN_FEATURES, TRAIN_LABELS[target])


def compute_kappa(head):
    predictions = head.predict(TEST_FEATURES)
    return cohen_kappa_score(
        TEST_LABELS["ordinal"], predictions, labels=GRADES, weights="quadratic"
    )


@pytest.fixture
def register_custom_head():
    def register(build, **details):
        register_head("custom", **details)(build)
        return "custom"

    yield register
    heads.pop("custom", None)


def test_registry_declares_targets():
    required = {"lightgbm", "xgboost", "svm", "rf", "adaboost", "linear"}
    for target in ("class", "ordinal", "number"):
        assert required <= set(list_installed_heads(target))
    assert list_installed_heads("survival") == ["lightgbm", "xgboost", "linear"]
    with pytest.raises(FeatboostError, match=r"(?s)target='survival'.*lightgbm, xgboost, linear"):
        make_head("svm", target="survival")


@parametrize_with_checks(
    [
        make_head("svm", target="number"),
        make_head("svm", target="ordinal"),
        make_head("xgboost", target="number", n_estimators=20),
    ]
)
def test_library_regression_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", list_installed_heads("number"))
def test_number_head_predicts_in_label_unit(name):
    assert fit_head(name, "number").score(TEST_FEATURES, TEST_LABELS["number"]) > 0.65


@pytest.mark.parametrize("name", list_installed_heads("ordinal"))
def test_ordinal_head_predicts_grades_at_training_frequency(name):
    head = fit_head(name, "ordinal")
    assert compute_kappa(head) > 0.7
    _, counts = np.unique(head.predict(TEST_FEATURES), return_counts=True)
    np.testing.assert_allclose(counts / 400, 1 / 3, atol=0.12)
    assert log_loss(TEST_LABELS["ordinal"], head.predict_proba(TEST_FEATURES)) < 0.75


@pytest.mark.parametrize("name", list_installed_heads("survival"))
def test_survival_head_predicts_centred_log_hazard(name):
    head = fit_head(name, "survival")
    assert head.score(TEST_FEATURES, TEST_LABELS["survival"]) > 0.75
    assert np.median(head.predict(TRAIN_FEATURES)) == pytest.approx(0, abs=0.15)
    slope, _ = np.polyfit(TEST_FEATURES[:, :3].sum(axis=1), head.predict(TEST_FEATURES), 1)
    assert 0.5 < slope < 1.3


def test_xgboost_survival_keeps_events_at_time_zero():
    features = np.repeat([[0.0], [1.0]], 20, axis=0)
    labels = np.repeat([[5, 0], [0, 1]], 20, axis=0)
    low_risk, high_risk = (
        make_head("xgboost", target="survival").fit(features, labels).predict([[0], [1]])
    )
    assert high_risk > low_risk + 1


@pytest.mark.parametrize("name", ["lightgbm", "svm"])
@pytest.mark.parametrize("order", [GRADES, ["c", "a", "b"], [30, 10, 20]], ids=str)
def test_ordinal_head_works_under_scorers(name, order):
    renamed = dict(zip(GRADES, order, strict=True))
    y_train = [renamed[grade] for grade in TRAIN_LABELS["ordinal"]]
    y_test = [renamed[grade] for grade in TEST_LABELS["ordinal"]]
    head = make_head(name, target="ordinal", classes=order).fit(TRAIN_FEATURES, y_train)
    assert head.classes_.tolist() == sorted(order)
    for scorer, min_score in {
        "roc_auc_ovr": 0.9,
        "roc_auc_ovo": 0.9,
        "neg_log_loss": -0.6,
    }.items():
        assert get_scorer(scorer)(head, TEST_FEATURES, y_test) > min_score


def test_binary_ordinal_head_works_under_roc_auc():
    labels = np.where(TRAIN_FEATURES[:, 0] > 0, "high", "low")
    head = make_head(target="ordinal", classes=["low", "high"]).fit(TRAIN_FEATURES, labels)
    assert get_scorer("roc_auc")(head, TRAIN_FEATURES, labels) > 0.95


def test_ordinal_head_names_order_of_encoded_labels():
    def predict_probabilities(classes):
        head = make_head("linear", target="ordinal", classes=classes)
        return cross_val_predict(
            head, TRAIN_FEATURES, TRAIN_LABELS["ordinal"], method="predict_proba"
        )

    with pytest.raises(FeatboostError, match=r"classes=\[1, 2, 0\]"):
        predict_probabilities(GRADES)
    assert log_loss(TRAIN_LABELS["ordinal"], predict_probabilities([1, 2, 0])) < 0.5


def test_registered_regressor_predicts_numbers_and_grades(register_custom_head):
    name = register_custom_head(lambda context: BayesianRidge(), targets=("ordinal", "number"))
    expected = BayesianRidge().fit(TRAIN_FEATURES, TRAIN_LABELS["number"]).predict(TEST_FEATURES)
    np.testing.assert_allclose(fit_head(name, "number").predict(TEST_FEATURES), expected, rtol=1e-3)
    assert compute_kappa(fit_head(name, "ordinal")) > 0.9
    with pytest.raises(FeatboostError, match="registered with targets ordinal, number"):
        make_head(name)


def test_registered_classifier_predicts_grades_but_not_numbers(register_custom_head):
    name = register_custom_head(lambda context: LogisticRegression(), targets=("ordinal", "number"))
    assert compute_kappa(fit_head(name, "ordinal")) > 0.9
    with pytest.raises(FeatboostError, match="must return a regressor"):
        fit_head(name, "number")


def test_registered_regressor_without_targets_is_rejected(register_custom_head):
    name = register_custom_head(lambda context: BayesianRidge())
    with pytest.raises(FeatboostError, match=r"targets=\('ordinal', 'number'\)"):
        make_head(name).fit(TRAIN_FEATURES, TRAIN_LABELS["ordinal"])


@pytest.mark.parametrize(
    ("targets", "message"), [(("numbers",), "Did you mean 'number'"), ("number", "a tuple")]
)
def test_register_head_rejects_invalid_targets(register_custom_head, targets, message):
    with pytest.raises(FeatboostError, match=message):
        register_custom_head(lambda context: BayesianRidge(), targets=targets)
