"""Sites, fold columns and repeats."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from sklearn.metrics import balanced_accuracy_score

import featboost
from featboost import FeatboostError
from featboost.auditing.likely_sites import check_likely_sites

PATIENT_COUNT = 48
PATIENT_INDICES = np.repeat(np.arange(PATIENT_COUNT), 2)
IS_TUMOUR = PATIENT_INDICES % 2 == 1
MIXED_SITES = np.array(["Oslo", "Lund", "Turku"])[PATIENT_INDICES // 2 % 3]
COINCIDENT_SITES = np.where(IS_TUMOUR, "Oslo", "Lund")
# One patient in eight is at the other class's site.
CONFOUNDED_SITES = np.where((PATIENT_INDICES % 16 < 2) != IS_TUMOUR, "Oslo", "Lund")
FOLDS = 1 + PATIENT_INDICES // 2 % 4


@pytest.fixture
def make_study(generate_patients, make_store, tmp_path):
    def make(ids=None, **columns):
        features, labels, _ = generate_patients(PATIENT_COUNT, 2, signal=1)
        columns = {name: list(map(str, values)) for name, values in columns.items()}
        groups = [f"p{index}" for index in PATIENT_INDICES] if ids is None else ids
        return make_store(tmp_path / "s.h5", features, labels, groups=groups, columns=columns)

    return make


def replace_value(values, index, value):
    return [value if position == index else old for position, old in enumerate(values)]


def test_site_split_holds_out_whole_sites(make_study, cli):
    store = make_study(site=replace_value(MIXED_SITES, 0, " oslo"))
    flags = ["--site-column", "site", "--split", "site", "--head", "linear"]
    assert "The site alone scores" in cli("classify", store, *flags, "-o", "run")
    run = featboost.load_run("run")
    table = run.predictions.assign(site=run.predictions["site"].str.strip().str.title())
    assert table.groupby("site")["fold"].nunique().tolist() == [1, 1, 1] and run.metrics.folds == 3
    sites = json.loads(Path("run/metrics.json").read_text())["sites"]
    for name, rows in table.groupby("site"):
        expected = balanced_accuracy_score(rows["label"], rows["prediction"])
        assert sites[name]["balanced_accuracy"] == pytest.approx(expected)
    assert run.metrics.site_baseline.balanced_accuracy < 0.6
    report = Path("run/report.html").read_text()
    assert "By site" in report and "We held out whole sites, in 3 folds" in report


def test_site_split_does_not_train_on_tested_patient(make_study, run_cross_validation):
    store = make_study(site=replace_value(MIXED_SITES, 0, "Lund"))
    metrics = run_cross_validation(store, site_column="site", split="site").metrics
    assert metrics.without_relatives is None and metrics.n_test == 2 * PATIENT_COUNT
    assert any("occur at several sites" in note for note in metrics.notes)


@pytest.mark.parametrize(
    ("sites", "site_score", "kind", "is_adjusted"),
    [
        (CONFOUNDED_SITES, 0.875, "confounder", True),
        (COINCIDENT_SITES, 1, "site-inseparable", False),
    ],
)
def test_site_that_predicts_label_has_warning(
    make_study, run_cross_validation, sites, site_score, kind, is_adjusted
):
    metrics = run_cross_validation(make_study(site=sites), site_column="site").metrics
    assert metrics.site_baseline.balanced_accuracy == pytest.approx(site_score)
    assert kind in [warning.kind for warning in metrics.warnings]
    assert metrics.is_site_adjusted == is_adjusted


@pytest.mark.parametrize("sites", [CONFOUNDED_SITES, MIXED_SITES], ids=["confounded", "mixed"])
@pytest.mark.parametrize("source", ["table", "barcode"])
def test_likely_site_is_tested_without_option(make_study, run_cross_validation, source, sites):
    options = {}
    if source == "barcode":
        pairs = zip(sites, PATIENT_INDICES, strict=True)
        store = make_study([f"TCGA-{site[:2].upper()}-{index:04}" for site, index in pairs])
    else:
        store = make_study()
        table = featboost.FeatureStore(store).to_dataframe()[["path", "label"]]
        options = {"labels": table.assign(Hospital=sites)}
    metrics = check_likely_sites(run_cross_validation(store, **options)).metrics
    texts = [warning.text for warning in metrics.warnings if warning.kind == "confounder"]
    assert len(texts) == (sites is CONFOUNDED_SITES)
    expected = "`site_column`" if source == "barcode" else "`site_column='Hospital'`"
    assert expected in " ".join(texts or metrics.notes)


def test_fold_column_is_followed(make_study):
    store = make_study(cv=np.where(PATIENT_INDICES < 4, -1, FOLDS))
    run = featboost.classify(store, fold_column="cv", head="linear")
    rows = run.predictions["path"].str[-9:-4].astype(int)
    assert run.predictions["fold"].tolist() == FOLDS[rows].tolist() and rows.min() == 8
    assert (run.metrics.folds, run.model.card.n_images) == (4, 2 * PATIENT_COUNT)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["Oslo"] * 96, {"site_column": "c"}, "'c' holds only one site"),
        (replace_value(MIXED_SITES, 3, "NA"), {"site_column": "c"}, "'c' is empty.*00003"),
        (COINCIDENT_SITES, {"site_column": "c", "split": "site"}, "cannot be separated.*'c'"),
        (MIXED_SITES, {"split": "site"}, "needs `site_column`"),
        (MIXED_SITES, {"site_column": "c", "split": "site", "repeats": 2}, "vary with the seed"),
        (replace_value(FOLDS, 0, 2), {"fold_column": "c"}, "'c' puts samples of one patient.*p0"),
        (np.where(PATIENT_INDICES == 1, 9, FOLDS), {"fold_column": "c"}, "'9' is all tumour"),
        ([1] * 96, {"fold_column": "c"}, "'c' holds only one fold"),
        (FOLDS, {"fold_column": "c", "folds": 3}, "fixes the folds"),
        (FOLDS, {"fold_column": "d"}, "no column 'd'"),
    ],
)
def test_invalid_design_is_rejected(make_study, values, options, message):
    with pytest.raises(FeatboostError, match=message):
        featboost.classify(make_study(c=values), **options)


def test_repeats_average_runs_of_consecutive_seeds(make_study, run_cross_validation, cli):
    store = make_study()
    output = cli("classify", store, "--repeats", 3, "--seed", 4, "--head", "linear", "-o", "run")
    metrics = featboost.load_run("run").metrics
    expected = pd.Series([run_cross_validation(store, seed=seed).metrics.auc for seed in (4, 5, 6)])
    assert [scores.auc for scores in metrics.repeats] == pytest.approx(expected.tolist())
    assert metrics.auc == metrics.heads[0].auc == pytest.approx(expected.mean())
    assert 0 < metrics.repeat_std["auc"] == pytest.approx(expected.std())
    assert "Mean of 3" in output and "Seed 6" in Path("run/report.html").read_text()


def test_scanner_model_is_tested_as_likely_site(run_cross_validation):
    rng = np.random.RandomState(0)
    for index in range(24):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.UltrasoundImageStorage
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.PatientID = f"M{index}"
        dataset.ManufacturerModelName = ("Logiq", "Voluson")[index % 2]
        dataset.set_pixel_data(rng.randint(0, 256, (32, 32), np.uint8), "MONOCHROME2", 8)
        directory = Path("scans", ("normal", "tumour")[index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    store = featboost.extract("scans", no_grouping=True)
    warnings = check_likely_sites(run_cross_validation(store.path)).metrics.warnings
    (warning,) = (warning for warning in warnings if warning.kind == "confounder")
    assert "scanner model alone predicts" in warning.text and "`site_column`" in warning.text
