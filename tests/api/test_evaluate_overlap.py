from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import featboost
from featboost import FeatboostError
from featboost.samples.pseudonyms import compute_pseudonym


def import_cohort(name, patient_ids, seed, column="group"):
    """Import one new slide for each of `patient_ids`."""
    rng = np.random.RandomState(seed)
    Path(name).mkdir()
    paths = [f"{name}{index}.npy" for index in range(len(patient_ids))]
    for path in paths:
        np.save(f"{name}/{path}", rng.normal(size=(3, 8)).astype("f4"))
    labels = [("normal", "tumour")[index % 2] for index in range(len(paths))]
    table = pd.DataFrame({"path": paths, "label": labels, column: patient_ids})
    return featboost.import_features(name, labels=table, group_column=column)


def write_images(name, patient_ids, seed, is_dicom):
    """Write one new image for each patient, with its id in the DICOM header or else in the manifest."""
    rng = np.random.RandomState(seed)
    Path(name).mkdir()
    rows = []
    for index, patient_id in enumerate(patient_ids):
        pixels = rng.randint(0, 256, (8, 8)).repeat(8, axis=0).repeat(8, axis=1).astype(np.uint8)
        row = {"path": f"{name}/{index}.{'dcm' if is_dicom else 'png'}", "label": "ab"[index % 2]}
        if is_dicom:
            dataset = pydicom.Dataset()
            dataset.SOPClassUID = pydicom.uid.UltrasoundImageStorage
            dataset.SOPInstanceUID = pydicom.uid.generate_uid()
            dataset.Modality = "US"
            dataset.PatientID = patient_id
            dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
            dataset.save_as(row["path"], enforce_file_format=True)
        else:
            Image.fromarray(pixels).save(row["path"])
            row["group"] = patient_id
        rows.append(row)
    pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    return f"{name}.csv"


def format_ids(template, count):
    return [template.format(number) for number in range(1, count + 1)]


@pytest.fixture
def model(run_cross_validation):
    return run_cross_validation(import_cohort("train", format_ids("P_{:03}", 12), 0).path).model


@pytest.mark.parametrize(("template", "is_version_2"), [("p-{}", False), ("P-{:05}", True)])
@pytest.mark.usefixtures("skip_report")
def test_training_patients_are_excluded_in_any_spelling(model, template, is_version_2):
    if is_version_2:
        pseudonyms = np.array(sorted(map(compute_pseudonym, format_ids("P_{:03}", 12))), bytes)
        provenance = replace(model.provenance, patients=pseudonyms, has_normalized_ids=False)
        model = replace(model, provenance=provenance)
    ids = format_ids(template, 16)
    run = featboost.evaluate(model, import_cohort("new", ids, 1), no_pictures=True)
    assert set(run.predictions["group"]) == set(ids[12:])
    assert run.metrics.left_out.is_overlap_checked


@pytest.mark.parametrize("is_training_dicom", [False, True])
@pytest.mark.usefixtures("skip_report")
def test_dicom_ids_match_manifest_ids(run_cross_validation, is_training_dicom):
    store = featboost.extract(write_images("train", format_ids("M{:03}", 10), 0, is_training_dicom))
    model = run_cross_validation(store.path).model
    cohort = write_images("new", format_ids("M{}", 14), 1, not is_training_dicom)
    run = featboost.evaluate(model, cohort, no_pictures=True)
    assert {Path(path).stem for path in run.predictions["path"]} == {"10", "11", "12", "13"}


def test_dicom_store_of_another_key_is_rejected(run_cross_validation, monkeypatch):
    store = featboost.extract(write_images("train", format_ids("M{}", 10), 0, is_dicom=True))
    model = run_cross_validation(store.path).model
    with monkeypatch.context() as patch:
        patch.setenv("FEATBOOST_KEY", "a colleague's key")
        cohort = featboost.extract(write_images("new", format_ids("M{}", 10), 1, is_dicom=True))
    with pytest.raises(FeatboostError, match="different keys"):
        featboost.evaluate(model, cohort)


@pytest.mark.parametrize("obstacle", ["different keys", "has none for 1 file", "format version 1"])
def test_unchecked_overlap_needs_override(model, monkeypatch, obstacle):
    ids = format_ids("Q{}", 8)
    if obstacle == "different keys":
        monkeypatch.setenv("FEATBOOST_KEY", "a colleague's key")
    elif obstacle == "format version 1":
        model = replace(model, provenance=None)
    else:
        ids[3] = ""
    cohort = import_cohort("new", ids, 1)
    with pytest.raises(FeatboostError, match=f"(?s){obstacle}.*allow_unchecked_overlap"):
        featboost.evaluate(model, cohort)
    run = featboost.evaluate(model, cohort, allow_unchecked_overlap=True, no_pictures=True)
    assert (run.metrics.n_test, run.metrics.left_out.is_overlap_checked) == (8, False)
    assert "NOT CHECKED" in (run.folder / "report.html").read_text()


@pytest.mark.usefixtures("skip_report")
def test_cohort_without_model_id_column_is_rejected(run_cross_validation):
    model = run_cross_validation(import_cohort("train", format_ids("M{}", 12), 0, "mrn").path).model
    cohort = import_cohort("new", format_ids("case {}", 8), 1)
    with pytest.raises(FeatboostError, match="column 'mrn'"):
        featboost.evaluate(model, cohort)
    # A shared id shows that the two columns hold the same kind.
    cohort = import_cohort("same", format_ids("M{}", 16), 2)
    assert featboost.evaluate(model, cohort, no_pictures=True).metrics.n_test == 4


@pytest.mark.usefixtures("skip_report")
def test_override_flag_is_kept_in_recipe(model, cli):
    featboost.model.save_model(model, "model.featboost")
    cohort = import_cohort("new", [""] * 8, 1).path
    assert "--allow-unchecked-overlap" in cli("evaluate", "model.featboost", cohort, fails=True)
    cli("evaluate", "model.featboost", cohort, "--allow-unchecked-overlap", "-o", "external")
    assert "NOT CHECKED" in cli("run", "external/recipe.toml")


@pytest.mark.usefixtures("skip_report")
def test_resaved_training_images_are_excluded(run_cross_validation):
    manifest = write_images("train", [""] * 10, 0, is_dicom=False)
    model = run_cross_validation(featboost.extract(manifest).path).model
    table = pd.read_csv(manifest)
    for path in table["path"]:
        Image.open(path).save(path.replace(".png", ".bmp"))
        Path(path).unlink()
    table["path"] = table["path"].str.replace(".png", ".bmp")
    assert featboost.evaluate(model, table, no_grouping=True).metrics.left_out.n_trained_on == 10


@pytest.mark.parametrize("split", ["grouped", "random"])
def test_folds_are_independent_of_extractor(run_cross_validation, split):
    folds = []
    for seed, name in enumerate(("first", "second")):
        store = import_cohort(name, format_ids("P{}", 15) * 2, seed)
        predictions = run_cross_validation(store.path, split=split).predictions
        stems = (path.removeprefix(name) for path in predictions.paths)
        folds.append(dict(zip(stems, predictions.extra_columns["fold"], strict=True)))
    assert folds[0] == folds[1]
