"""The schema is inferred once, stored in the store and the model, and reused for later cohorts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import featboost
from featboost import FeatboostError
from featboost.config import DataOptions, LabelOptions
from featboost.model.serialization import save_model
from featboost.samples.labels import apply_label_options
from featboost.samples.schema import StudySchema, describe_schema

SLIDE_COUNT = 20

pytestmark = pytest.mark.usefixtures("skip_report")


def import_cohort(name, first_patient, columns=None, **options):
    """Import slides whose features separate the values 0 and 1 of `status`, with their table."""
    random = np.random.default_rng(first_patient)
    numbers = np.arange(first_patient, first_patient + SLIDE_COUNT)
    table = pd.DataFrame(
        {
            "scan": [f"{name}{'x' * number}" for number in range(SLIDE_COUNT)],
            "mrn": [f"M{number:03}" for number in numbers],
            "status": numbers % 2,
            "months": np.where(numbers % 2, 5, 50) + random.uniform(0, 9, SLIDE_COUNT).round(1),
            "censored": (numbers % 5 == 0).astype(int),
            "age": 40 + numbers,
            "surname": [f"Secret{number}" for number in numbers],
        }
    )
    Path(name).mkdir()
    for scan, status in zip(table["scan"], table["status"], strict=True):
        np.save(f"{name}/{scan}.npy", random.normal(3 * status, 1, (1, 16)).astype("f4"))
    table.rename(columns=columns or {}).to_csv(f"{name}.csv", index=False)
    if options:
        options |= {"labels": f"{name}.csv", "path_column": "scan"}
    return featboost.import_features(name, output=f"{name}.h5", **options)


@pytest.fixture
def fit_model(run_cross_validation):
    """Return the model of a store, after a round trip through its file."""

    def fit(store, **options):
        save_model(run_cross_validation(store.path, **options).model, "model.featboost")
        return featboost.load_model("model.featboost")

    return fit


def test_evaluate_reuses_columns_ids_and_label_map(fit_model):
    options = {"path_column": "scan", "label_column": "status", "group_column": "mrn"}
    model = fit_model(import_cohort("a", 0), labels="a.csv", label_map={0: 1, 1: 0}, **options)
    assert describe_schema(model.card.schema) == [
        ("Label source", "column 'status'"),
        ("Label map", "0 → 1, 1 → 0"),
        ("Patient ids", "column 'mrn'"),
    ]
    assert not model.card.schema.table_sets
    result = featboost.evaluate(model, import_cohort("b", 12), labels="b.csv", no_pictures=True)
    assert (result.metrics.n_test, result.metrics.left_out.n_trained_patients) == (12, 8)
    assert result.metrics.auc == 1
    # A store that was imported without `group_column` gets it from its unchanged table.
    store = import_cohort("c", 15, label_column="status")
    assert featboost.evaluate(model, store, no_pictures=True).metrics.n_test == 15


def test_evaluate_reuses_the_event_coding(fit_model):
    options = {"label_column": "months", "group_column": "mrn"}
    model = fit_model(import_cohort("a", 0, **options), censor_column="censored")
    result = featboost.evaluate(model, import_cohort("b", 100, **options), no_pictures=True)
    assert result.predictions["event"].sum() == 16 and result.metrics.c_index > 0.65


def test_evaluate_rejects_a_cohort_without_the_outcome_column(fit_model):
    model = fit_model(import_cohort("a", 0, label_column="status", group_column="mrn"))
    store = import_cohort("b", 100, {"status": "label"}, group_column="mrn")
    with pytest.raises(
        FeatboostError, match=r"predicts 'status', and b\.h5 has no column 'status'"
    ):
        featboost.evaluate(model, store)
    result = featboost.evaluate(model, store, label_column="label", no_pictures=True)
    assert result.metrics.auc == 1


def test_predict_reuses_the_patient_and_covariate_columns(fit_model):
    store = import_cohort("a", 0, label_column="status", group_column="mrn")
    model = fit_model(store, bags="group", covariates="age")
    expected = [f"M{number}" for number in range(100, 100 + SLIDE_COUNT)]
    assert sorted(model.predict(import_cohort("b", 100), tables=["b.csv"]).paths) == expected
    assert sorted(model.predict(import_cohort("c", 100, label_column="status")).paths) == expected


def test_store_keeps_only_named_columns():
    store = import_cohort("a", 0, label_column="status", keep_columns="age")
    assert list(store.samples.columns) == ["age"]
    content = store.path.read_bytes()
    assert not any(text in content for text in (b"Secret", b"surname", b"M001"))
    with pytest.raises(FeatboostError, match="Did you mean 'age'"):
        import_cohort("b", 0, label_column="status", keep_columns="agee")


def test_extract_keeps_only_named_columns(tiles):
    paths = sorted(tiles.glob("*/*"))[:3]
    table = pd.DataFrame({"path": paths, "label": list("aab"), "surname": "Secret", "age": 61})
    table.to_csv("m.csv", index=False)
    store = featboost.extract("m.csv", keep_columns="age")
    assert list(store.samples.columns) == ["age"] and b"Secret" not in store.path.read_bytes()
    assert store.samples.schema.label_column == "label"


def test_classify_reads_other_columns_from_an_unchanged_table(run_cross_validation):
    store = import_cohort("a", 0, label_column="status", keep_columns="months").path
    result = run_cross_validation(store, label_column="age", target="number", group_column="mrn")
    samples = result.predictions.samples
    assert [f"M{int(age) - 40:03}" for age in samples.labels] == list(samples.patients)
    with pytest.raises(FeatboostError, match=r"no column 'agee'\. Did you mean 'age'"):
        run_cross_validation(store, label_column="agee")
    with pytest.raises(FeatboostError, match="no column 'nrm'"):
        run_cross_validation(store, group_column="nrm")

    Path("a.csv").write_text(Path("a.csv").read_text().replace("Secret", "Changed"))
    with pytest.raises(FeatboostError, match=r"(?s)a\.csv has changed.*`labels`.*keep_columns"):
        run_cross_validation(store, subgroups="age")
    assert run_cross_validation(store, label_column="months", target="number").metrics.r2 > 0.5


def test_merged_store_reads_each_part_from_its_own_table(run_cross_validation):
    stores = [
        import_cohort(name, start, label_column="status") for name, start in (("a", 0), ("b", 50))
    ]
    merged = featboost.merge(stores, output="merged.h5", no_grouping=True)
    result = run_cross_validation(
        merged.path, label_column="age", target="number", group_column="mrn"
    )
    assert sorted(map(int, result.predictions.samples.labels)) == [*range(40, 60), *range(90, 110)]


def test_patient_with_two_subtypes_is_rejected(make_store, run_cross_validation, tmp_path):
    labels = ["clear_cell", "papillary"] * 10
    groups = [f"P{min(row, 18)}" for row in range(20)]
    store = make_store(tmp_path / "s.h5", np.eye(20, dtype="f4"), labels, groups=groups)
    with pytest.raises(FeatboostError, match="P18 have different labels"):
        run_cross_validation(store, bags="group")


def test_label_map_is_not_applied_to_a_cohort_that_is_already_mapped(label_files):
    schema = label_files(["1/a.png", "2/b.png"], label_map={1: 0, 2: 1}).schema
    assert list(label_files([], training_schema=schema).labels) == ["0", "1"]
    Path("data/2").rename("data/0")
    with pytest.raises(FeatboostError, match="label map may not apply"):
        label_files([], training_schema=schema)
    assert list(label_files([], training_schema=schema, label_map={1: 1}).labels) == ["0", "1"]


def test_merge_rejects_stores_of_different_outcomes():
    stores = [
        import_cohort("a", 0, label_column="status"),
        import_cohort("b", 50, label_column="age"),
    ]
    with pytest.raises(FeatboostError, match=r"'status'.*'age'"):
        featboost.merge(stores, output="merged.h5", no_grouping=True)


def test_exported_store_retains_its_outcome_column(fit_model):
    store = import_cohort("a", 0, label_column="status", group_column="mrn")
    directory = featboost.export(
        import_cohort("b", 12, label_column="status", group_column="mrn"), output="x"
    )
    cohort = featboost.import_features(directory, labels=directory / "labels.csv")
    assert featboost.evaluate(fit_model(store), cohort, no_pictures=True).metrics.n_test == 12


def test_record_numbers_group_a_run_but_are_not_stored(run_cross_validation):
    store = import_cohort("a", 0, label_column="status")
    assert not store.samples.patients.any() and b"M001" not in store.path.read_bytes()
    assert "M001" in run_cross_validation(store.path).predictions.samples.patients


@pytest.mark.parametrize("option", ["label_column", "group_column"])
def test_column_option_without_a_table_is_rejected(tiles, option):
    with pytest.raises(FeatboostError, match="no column 'grade'"):
        featboost.extract(tiles, **{option: "grade"})


def test_stray_cell_among_numeric_labels_is_not_a_class(run_cross_validation):
    store = import_cohort("a", 0)
    table = pd.read_csv("a.csv").assign(label=[1, 2, 3, ">10"] * 5)
    options = {"labels": table, "path_column": "scan"}
    with pytest.raises(FeatboostError, match="holds numbers, but also '>10'"):
        run_cross_validation(store.path, **options)
    assert ">10" in run_cross_validation(store.path, target="class", **options).metrics.classes


def test_patient_scores_take_no_subtype_for_healthy(make_store, run_cross_validation, tmp_path):
    labels = ["clear_cell"] * 17 + ["papillary"] * 19
    groups = [f"P{row // 3}" for row in range(36)]
    store = make_store(tmp_path / "s.h5", np.eye(36, dtype="f4"), labels, groups=groups)
    assert run_cross_validation(store).metrics.patients.n_per_class == {
        "clear_cell": 6,
        "papillary": 6,
    }


@pytest.mark.parametrize("source", ["data", "m.csv"])
def test_version_2_store_rejects_a_column_that_its_source_lacks(label_files, write_table, source):
    write_table("m.csv", [("path", "grade"), ("data/a/x.png", "low"), ("data/b/y.png", "high")])
    label_column = "grade" if source == "m.csv" else None
    samples = label_files(["a/x.png", "b/y.png"], source, label_column=label_column)
    samples = replace(samples, schema=StudySchema())
    options = DataOptions(label_column=label_column)
    assert apply_label_options(samples, LabelOptions(), options, "s.h5").classes == samples.classes
    with pytest.raises(FeatboostError, match="no column 'stage'"):
        apply_label_options(samples, LabelOptions(), DataOptions(label_column="stage"), "s.h5")


def test_patient_bag_rejects_a_subgroup_that_differs_within_it(
    make_store, run_cross_validation, tmp_path
):
    scanners = ["x", "NA"] * 11 + ["x", "y"]
    store = make_store(
        tmp_path / "s.h5",
        np.eye(24, dtype="f4"),
        ["ab"[row // 2 % 2] for row in range(24)],
        groups=[f"P{row // 2}" for row in range(24)],
        columns={"scanner": scanners, "sex": ["", "f"] * 12},
    )
    with pytest.raises(FeatboostError, match="P11 have different values of 'scanner'"):
        run_cross_validation(store, bags="group", subgroups="scanner")
    result = run_cross_validation(store, bags="group", subgroups="sex", folds=2)
    assert list(result.metrics.subgroups["sex"]) == ["f"]
