"""Clinical tables in the layouts of the GDC, cBioPortal and TCGA-CDR, with invented values."""

from pathlib import Path

import pytest

from featboost import FeatboostError
from featboost.samples.survival import EVENT_COLUMN

BARCODES = [f"TCGA-AB-{number:04}" for number in range(3)]
SLIDES = [f"{barcode}-01Z-00-DX1.png" for barcode in BARCODES]
GDC_MISSING = "'--"


def get_outcomes(samples):
    assert list(samples.patients) == BARCODES
    return list(zip(samples.labels, samples.columns[EVENT_COLUMN], strict=True))


@pytest.mark.parametrize(
    "headers",
    [
        "case_id case_submitter_id days_to_death vital_status days_to_last_follow_up stage",
        "case_id submitter_id days_to_death vital_status days_to_last_follow_up stage",
        "cases.case_id cases.submitter_id demographic.days_to_death demographic.vital_status "
        "diagnoses.days_to_last_follow_up diagnoses.stage",
    ],
)
def test_gdc_clinical_table_is_joined(label_files, write_table, headers):
    patients = [
        ("uuid-a", BARCODES[0], 310, "Dead", GDC_MISSING, "Stage II"),
        ("uuid-b", BARCODES[1], GDC_MISSING, "Alive", "1500.0", "Stage I"),
        ("uuid-c", BARCODES[2], GDC_MISSING, "Alive", "88.0", "Not Reported"),
    ]
    padding = [GDC_MISSING] * 220
    rows = [[*(f"unused{index}" for index in range(220)), *headers.split(), "treatment_type"]]
    rows[0].append("diagnoses.diagnosis_is_primary_disease")
    for patient in patients:
        rows.append([*padding, *patient[:4], GDC_MISSING, "Stage IV", "Surgery", "false"])
        rows += [[*padding, *patient, treatment, "true"] for treatment in ("Radiation", "Drug")]
    samples = label_files(
        SLIDES,
        labels=write_table("clinical.tsv", rows, "\t"),
        label_column="days_to_death|days_to_last_follow_up",
        event_column="vital_status",
        covariates="stage",
    )
    assert get_outcomes(samples) == [("310", "1"), ("1500", "0"), ("88", "0")]
    stages = next(column for header, column in samples.columns.items() if "stage" in header)
    assert list(stages) == ["Stage II", "Stage I", "Not Reported"]


def test_cbioportal_comment_rows_are_skipped(label_files, write_table):
    rows = [
        ("#Patient ID", "Overall Survival Status", "OS Months"),
        ("#Identifier of a patient.", '"Living" or deceased', "Months, since diagnosis"),
        ("#STRING", "STRING", "NUMBER"),
        ("#1", "1", "1"),
        ("PATIENT_ID", "OS_STATUS", "OS_MONTHS"),
        *zip(BARCODES, ("1:DECEASED", "0:LIVING", "0:LIVING"), (10.5, 49, 3), strict=True),
    ]
    table = write_table("data_clinical_patient.txt", rows, "\t")
    samples = label_files(SLIDES, labels=table, label_column="OS_MONTHS", event_column="OS_STATUS")
    assert get_outcomes(samples) == [("10.5", "1"), ("49", "0"), ("3", "0")]


def test_cdr_workbook_is_read_from_its_sheet(label_files, make_workbook):
    def make_sheet(*rows):
        return {
            f"{letter}{number}": value
            for number, row in enumerate(rows, 1)
            for letter, value in zip("BCDE", row, strict=True)
        }

    endpoints = make_sheet(
        ("bcr_patient_barcode", "type", "OS", "OS.time"),
        *zip(BARCODES, "xyx", (1, 0, 0), (310, 1500, 88), strict=True),
        ("TCGA-ZZ-9999", "x", "#N/A", "not imaged"),
    )
    extra = make_sheet(
        ("bcr_patient_barcode", "type", "PFS", "PFS.time"),
        *zip(BARCODES, "uvu", (1, 1, 0), (100, 200, 88), strict=True),
    )
    Path("cdr.xlsx").write_bytes(make_workbook(endpoints, {"A1": "Notes"}, extra))
    samples = label_files(SLIDES, labels="cdr.xlsx", label_column="OS.time", event_column="OS")
    assert get_outcomes(samples) == [("310", "1"), ("1500", "0"), ("88", "0")]
    options = {"labels": "cdr.xlsx", "label_column": "type"}
    assert list(label_files(SLIDES, sheet="s2", **options).labels) == list("uvu")
    with pytest.raises(FeatboostError, match=r"(?s)several sheets: S0, S2.*`sheet`"):
        label_files(SLIDES, **options)
    with pytest.raises(FeatboostError, match="no such worksheet"):
        label_files(SLIDES, sheet="TCGA", **options)


def test_repeated_patient_rows_must_agree_only_in_used_columns(label_files, write_table):
    rows = [("patient", "label", "age", "drug")]
    for barcode, label in zip(BARCODES, "aba", strict=True):
        rows += [(barcode, label, "60", "x"), (barcode.lower(), "NA", "60.0", "y")]
    rows += [("TCGA-ZZ-9999", "a", 1, "x"), ("TCGA-ZZ-9999", "b", 2, "x")]
    table = write_table("t.csv", rows)
    assert list(label_files(SLIDES, labels=table, covariates="age").labels) == list("aba")
    with pytest.raises(FeatboostError, match="column 'drug': 'x' in row 2, 'y' in row 3"):
        label_files(SLIDES, labels=table, subgroups="drug")


def test_patient_table_may_supply_only_covariates(label_files, write_table):
    paths = [f"{label}/{slide}" for label, slide in zip("aab", SLIDES, strict=True)]
    rows = [("patient", "age", "drug"), *zip(BARCODES, (50, 60, 70), "xyz", strict=True)]
    samples = label_files(paths, labels=write_table("t.csv", rows), covariates="age")
    assert list(samples.labels) == list("aab") and list(samples.columns) == ["age"]


@pytest.mark.parametrize("key", ["path", "patient"])
@pytest.mark.parametrize("option", ["label_column", "covariates", "subgroups"])
def test_named_column_must_exist_once(label_files, write_table, key, option):
    keys = SLIDES if key == "path" else BARCODES
    rows = [(key, "label", "grade", "Grade", "site"), *((k, "a", 1, 2, "x") for k in keys)]
    table = write_table("t.csv", rows)
    with pytest.raises(FeatboostError, match="more than one 'grade' column"):
        label_files(SLIDES, labels=table, **{option: "grade"})
    with pytest.raises(FeatboostError, match="Did you mean 'site'"):
        label_files(SLIDES, labels=table, **{option: "stie"})
