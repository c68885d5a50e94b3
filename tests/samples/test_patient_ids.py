"""One id normalization serves tables, directory names, file names and DICOM."""

from pathlib import Path

import numpy as np
import pydicom
import pytest

from featboost import FeatboostError
from featboost.config import DataOptions
from featboost.samples import compute_leakage_groups, find_samples
from featboost.samples.pseudonyms import compute_patient_pseudonyms
from featboost.samples.schema import StudySchema

PATIENT_COUNT = 12
LABELS = ["ab"[number % 2] for number in range(PATIENT_COUNT)]


def write_dicom(path, patient_id):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.PatientID = patient_id
    dataset.set_pixel_data(np.zeros((8, 8), np.uint8), "MONOCHROME2", 8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    ("path_format", "id_format"),
    [
        ("{:03}/{view}.png", "{}"),
        ("{}/{view}.png", "{:04}"),
        ("site/LU_{:02}/{view}.png", "lu-{}"),
        ("P{}_{view}.png", "P{:03}"),
        ("{view}/H{}.png", "H{}"),
        ("TCGA_AB_{:04}_01Z_{view}.png", "TCGA-AB-{:04}"),
        ("patient_{:02}_{view}.png", "Patient-{}"),
        ("{}_{view}.png", "{}.0"),
    ],
)
def test_patient_table_matches_ids_in_paths(label_files, write_table, path_format, id_format):
    expected = {
        path_format.format(number, view=view): (id_format.format(number), label)
        for number, label in enumerate(LABELS)
        for view in ("left", "right")
    }
    table = write_table("t.csv", [("patient_id", "label"), *set(expected.values())])
    samples = label_files(expected, labels=table)
    actual = zip(samples.patients, samples.labels, strict=True)
    assert dict(zip(samples.paths, actual, strict=True)) == expected
    assert len(set(compute_leakage_groups(samples))) == PATIENT_COUNT


@pytest.mark.parametrize(("header_format", "id_format"), [("MRN_{:04}", "mrn-{}"), ("{}", "{:03}")])
def test_patient_table_matches_dicom_ids(label_files, write_table, header_format, id_format):
    # The file numbers are other patients' ids, and must not be taken for them.
    for number in range(PATIENT_COUNT):
        write_dicom(f"data/{(number + 1) % PATIENT_COUNT}.dcm", header_format.format(number))
    rows = [(id_format.format(number), label) for number, label in enumerate(LABELS)]
    samples = label_files([], labels=write_table("t.csv", [("PatientID", "label"), *rows]))
    for path, patient_id, label in zip(
        samples.paths, samples.patients, samples.labels, strict=True
    ):
        assert (patient_id, label) == rows[int(Path(path).stem) - 1]


def test_patient_table_does_not_match_running_numbers(label_files, write_table):
    paths = [f"{name}/{number}.png" for name in ("ann", "bob") for number in range(PATIENT_COUNT)]
    table = write_table("t.csv", [("patient", "label"), *enumerate(LABELS)])
    with pytest.raises(FeatboostError, match="names none of the images' patients"):
        label_files(paths, labels=table)


@pytest.mark.parametrize("spellings", [("7", "007"), ("A-1", "A_1")])
def test_ambiguous_ids_are_rejected(label_files, write_table, spellings):
    first, second = spellings
    patients = write_table("patients.csv", [("patient", "label"), (first, "a"), (second, "a")])
    with pytest.raises(FeatboostError, match=f"patients.csv has the ids '{first}' and '{second}'"):
        label_files([f"{first}/x.png", "other9/x.png"], labels=patients)
    rows = [("data/x.png", "a", first), ("data/y.png", "b", second)]
    manifest = write_table("files.csv", [("path", "label", "patient"), *rows])
    with pytest.raises(FeatboostError, match="may be one patient or two"):
        label_files(["x.png", "y.png"], manifest)


def test_two_spellings_of_one_patient_form_one_group(label_files, write_table):
    rows = [("data/x.png", "a", "P-01"), ("data/y.png", "a", "p_1"), ("data/z.png", "b", "P-10")]
    manifest = write_table("files.csv", [("path", "label", "patient"), *rows])
    first, second, third = compute_leakage_groups(
        label_files(["x.png", "y.png", "z.png"], manifest)
    )
    assert first == second != third


@pytest.mark.parametrize("is_manifest", [True, False])
def test_file_id_matches_without_its_leading_zeros(label_files, write_table, is_manifest):
    table = write_table("t.csv", [("slide_id", "label"), (7, "a"), (70, "b")])
    options = {"source": table, "root": "data"} if is_manifest else {"labels": table}
    samples = label_files(["007.png", "070.png"], **options)
    assert dict(zip(samples.paths, samples.labels, strict=True)) == {"007.png": "a", "070.png": "b"}


def test_single_digit_file_ids_are_patients_beside_longer_ones(touch_files):
    samples = find_samples(touch_files(Path("data"), *(f"P{number}.png" for number in range(12))))
    assert sorted(samples.patients) == sorted(f"P{number}" for number in range(12))


@pytest.mark.parametrize(
    ("path_format", "group_count"),
    [
        ("train/patient{patient:05}/study{study}/frontal.png", PATIENT_COUNT),
        ("{label}/H{patient}K/{study}/frontal.png", PATIENT_COUNT),
        ("images_{patient:03}/{label}{study}.png", 0),
        ("{label}/img{patient}{study}.png", 0),
    ],
)
def test_manifest_takes_patients_from_directories(
    label_files, write_table, path_format, group_count
):
    labels = {
        path_format.format(patient=patient, study=study, label=label): label
        for patient, label in enumerate(LABELS)
        for study in range(3)
    }
    manifest = write_table("m.csv", [("path", "label"), *labels.items()])
    assert len(set(label_files(labels, manifest, root="data").patients) - {""}) == group_count
    assert not label_files(labels, manifest, root="data", group_pattern="none").patients.any()


@pytest.mark.parametrize("layout", ["{}/{view}.png", "batch/{}/{view}/x.png", "{}/40x/{view}.png"])
@pytest.mark.parametrize("names", [("ann", "bob", "cy"), ("H17K", "H2Q", "K9")])
def test_cohort_directories_are_patients_of_a_patient_model(touch_files, layout, names):
    expected = {
        layout.format(name, view=view): name for name in names for view in ("left", "right")
    }
    schema = StudySchema(bags="group", classes=("a", "b"), id_sources=("folder",))
    root = touch_files(Path("data"), *expected)
    samples = find_samples(root, needs_labels=False, training_schema=schema)
    assert dict(zip(samples.paths, samples.patients, strict=True)) == expected
    assert not samples.classes


def test_cohort_reuses_the_training_file_name_pattern(touch_files):
    paths = [f"{'ab'[number % 2]}/H{number}7K_{n}.png" for number in range(8) for n in range(3)]
    training = find_samples(touch_files(Path("training"), *paths))
    cohort = touch_files(Path("cohort"), "H37K_9.png", "H99Z_1.png")
    assert not find_samples(cohort).patients.any()
    samples = find_samples(cohort, training_schema=training.schema)
    assert list(samples.patients) == ["H37K", "H99Z"]
    assert list(find_overlap(training, samples)) == [True, False]


def test_cohort_reuses_the_training_group_pattern(touch_files):
    options = DataOptions(group_pattern="^(..)x")
    training = find_samples(touch_files(Path("training"), "abx.png", "cdx.png"), options)
    cohort = touch_files(Path("cohort"), "abxy.png", "efxy.png")
    samples = find_samples(cohort, training_schema=training.schema)
    assert list(find_overlap(training, samples)) == [True, False]


def find_overlap(training, cohort):
    pseudonyms = set().union(*compute_patient_pseudonyms(training, is_training=True)) - {""}
    return np.isin(compute_patient_pseudonyms(cohort), list(pseudonyms)).any(axis=0)


def test_dicom_and_manifest_ids_have_the_same_pseudonyms(touch_files, write_table):
    write_dicom("dicom/a.dcm", "MRN_0012")
    write_dicom("dicom/b.dcm", "MRN_0013")
    touch_files(Path(), "x.png", "y.png")
    rows = [("path", "patient"), ("x.png", "mrn-12"), ("y.png", "mrn-120")]
    dicom, manifest = find_samples("dicom"), find_samples(write_table("m.csv", rows))
    assert (
        list(find_overlap(dicom, manifest)) == list(find_overlap(manifest, dicom)) == [True, False]
    )


def test_study_wide_numbers_in_file_names_identify_training_patients(touch_files):
    paths = [f"{'ab'[number % 2]}/{number}_{side}.png" for number in range(1, 13) for side in "lr"]
    training = find_samples(touch_files(Path("training"), *paths))
    cohort = touch_files(Path("cohort"), "12_u.png", "13_u.png")
    assert list(find_overlap(training, find_samples(cohort, training_schema=training.schema))) == [
        True,
        False,
    ]


def test_patient_column_links_rows_beside_a_group_column(touch_files, write_table):
    rows = [("w.png", "u", "P1"), ("x.png", "v", "P01"), ("y.png", "w", "P2")]
    touch_files(Path(), "w.png", "x.png", "y.png")
    samples = find_samples(write_table("m.csv", [("path", "group", "subject"), *rows]))
    first, second, third = compute_leakage_groups(samples)
    assert first == second != third
    training = find_samples(write_table("t.csv", [("path", "patient"), ("w.png", "P2")]))
    assert list(find_overlap(training, samples)) == [False, False, True]
