"""Studies whose labels are unrelated to their pixels score at chance, however they are laid out.

Each patient's images share a colour and a texture, so that any overlap of patients between training
and test data raises the score. The number of images per patient may depend on the label.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import featboost

PATIENT_COUNT = 40
RETURNING_PATIENTS = range(30, 40)
NEW_PATIENTS = range(40, 52)
IMAGE_SIZE = 32
# Three standard errors of each score under the null hypothesis, for 40 patients.
NULL_SCORE_LIMITS = {"class": ("auc", 0.78), "ordinal": ("kappa", 0.47), "number": ("r2", 0.15)}
NULL_SCORE_LIMITS["survival"] = ("c_index", 0.69)


@dataclass(frozen=True)
class Layout:
    """Where a study's files lie, and which table, if any, gives ids and outcomes."""

    path_format: str
    table_key: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    is_manifest: bool = False


LAYOUTS = {
    "class/patient": Layout("{label}/{id}/{name}.png"),
    "class/file name": Layout("{label}/{id}_{name}.png"),
    "patient directories": Layout("{id}/{name}.png", "patient"),
    "pattern": Layout("{name}@{id}.png", "patient", (("group_pattern", r"@(.+)\.png"),)),
    "dicom": Layout("{name}.dcm", "PatientID"),
    "manifest column": Layout("{name}.png", "mrn", (("group_column", "mrn"),), is_manifest=True),
    "manifest directories": Layout("train/{id}/study{index}/{name}.png", is_manifest=True),
}
BAG_SIZES = {
    "equal": lambda random, rank: 3,
    "random": lambda random, rank: random.integers(1, 7),
    "by label": lambda random, rank: 2 + round(4 * rank) + random.integers(2),
}
# Each target is tried with both kinds of bag, and each kind of bag with each distribution of sizes.
CASES = [
    ("class/patient", "class", "by label", "group"),
    ("class/file name", "class", "random", "slide"),
    ("patient directories", "survival", "by label", "group"),
    ("pattern", "ordinal", "equal", "slide"),
    ("dicom", "ordinal", "random", "group"),
    ("dicom", "number", "by label", "slide"),
    ("manifest column", "survival", "random", "slide"),
    ("manifest directories", "number", "equal", "group"),
]


def draw_outcomes(random, target, count):
    """Return each patient's outcome columns, and its rank from 0 to 1."""
    ranks = random.permutation(count) / (count - 1)
    outcomes = {
        "class": np.where(ranks > 0.5, "tumour", "normal"),
        "ordinal": np.minimum(3 * ranks, 2).astype(int),
    }.get(target, (10 + 50 * ranks).round(2))
    return pd.DataFrame({"outcome": outcomes, "censored": (random.random(count) < 0.2) * 1}), ranks


def write_image(path, pixels, patient_id):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
        return
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.PatientID = patient_id
    dataset.set_pixel_data(pixels, "RGB", 8)
    dataset.save_as(path, enforce_file_format=True)


def write_cohort(name, layout, image_counts, outcomes, id_format, random):
    """Write a cohort, and return its data argument, its tables and each file stem's patient."""
    rows, patients_by_stem = [], {}
    for patient, image_count in image_counts.items():
        style = np.random.default_rng(patient)
        colour, contrast = style.uniform(60, 200, 3), style.uniform(10, 60)
        patient_id = id_format.format(patient)
        for index in range(image_count):
            stem = "".join(random.choice(list("bdfghjkmqvwz"), 10))
            fields = {"label": outcomes["outcome"][patient], "id": patient_id, "index": index}
            path = Path(name, layout.path_format.format(name=stem, **fields))
            noise = random.normal(0, contrast, (IMAGE_SIZE, IMAGE_SIZE, 1))
            write_image(path, np.uint8((colour + noise).clip(0, 255)), patient_id)
            patients_by_stem[stem] = patient
            row = {"path": path} if layout.is_manifest else {}
            row |= {layout.table_key: patient_id} if layout.table_key else {}
            rows.append(row | outcomes.loc[[patient]].to_dict("records")[0])
    pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    if layout.is_manifest:
        return f"{name}.csv", {}, patients_by_stem
    return name, {"labels": f"{name}.csv"} if layout.table_key else {}, patients_by_stem


def find_patient(row_name, patients_by_stem):
    """Return the patient of a prediction row, which is named by its file or by its patient."""
    for stem, patient in patients_by_stem.items():
        if stem in row_name:
            return patient
    return int(row_name.removeprefix("patient")[1:])


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(("layout_name", "target", "bag_sizes", "bags"), CASES)
def test_null_study_scores_at_chance_and_never_scores_a_training_patient(
    run_cross_validation, layout_name, target, bag_sizes, bags
):
    seed = CASES.index((layout_name, target, bag_sizes, bags))
    random, layout = np.random.default_rng(seed), LAYOUTS[layout_name]
    outcomes, ranks = draw_outcomes(random, target, NEW_PATIENTS.stop)
    image_counts = {n: BAG_SIZES[bag_sizes](random, ranks[n]) for n in range(PATIENT_COUNT)}
    data, tables, patients = write_cohort(
        "a", layout, image_counts, outcomes, "patient_{:03}", random
    )
    options = {**tables, **dict(layout.options), "target": target, "bags": bags, "seed": seed}
    if tables or layout.is_manifest:
        options["label_column"] = "outcome"
    if target == "survival":
        options["censor_column"] = "censored"
    store = featboost.extract(data, **dict(layout.options), no_grouping=True)
    run = run_cross_validation(store.path, folds=3, **options)

    row_patients = [find_patient(name, patients) for name in run.predictions.paths]
    assert set(row_patients) == set(range(PATIENT_COUNT))
    folds = run.predictions.extra_columns["fold"]
    assert len(set(zip(row_patients, folds, strict=True))) == PATIENT_COUNT
    metric, limit = NULL_SCORE_LIMITS[target]
    assert run.metrics[metric] < limit

    # The second cohort spells its ids otherwise, and is given none of the training options.
    image_counts = dict.fromkeys((*RETURNING_PATIENTS, *NEW_PATIENTS), 2)
    data, tables, patients = write_cohort("b", layout, image_counts, outcomes, "patient-{}", random)
    rows = featboost.evaluate(
        run.model, data, no_pictures=True, no_grouping=True, **tables
    ).predictions
    assert {find_patient(name, patients) for name in rows["path"]} == set(NEW_PATIENTS)
