"""Whatever the layout, the source of ids and the chain of commands, no patient spans two folds."""

import re
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

import featboost
from featboost.api.extract import load_samples
from featboost.api.options import build_recipe
from featboost.config import TrainOptions
from featboost.images.synthetic import generate_synthetic_tile
from featboost.keywords import RunKeywords
from featboost.training.data_split import make_training_split, select_training_samples

PATIENT_COUNT, IMAGES_PER_PATIENT = 24, 3
# Every name ends in letters for its image's number, from which the test knows the patient.
LAYOUTS = {
    "class/patient": "{label}/p{patient}/{name}.png",
    "patient/class": "patient{patient}/{label}/{name}.png",
    "magnification": "{label}/{n}0x/case{patient}/{name}.png",
    "name": "{label}/patient{patient:02}_{name}.png",
    "barcode": "{label}/TCGA-AB-{patient:04}-01Z_{name}.png",
    "pattern": "{label}/{code}{name}.png",
    "manifest": "images/{name}.png",
    "dicom": "{label}/run{row}/{name}.dcm",
}
LETTERS = str.maketrans("0123456789", "bcdfghjklm")
DIGITS = str.maketrans("bcdfghjklm", "0123456789")


def parse_row_index(path):
    return int(re.search(r"z(\w{3})\.", path)[1].translate(DIGITS))


def write_study(layout, random):
    """Labels are drawn for indices patient. Each patient has a colour; two share an image."""
    labels, rows = random.permutation(["normal", "tumour"] * (PATIENT_COUNT // 2)), []
    labels[1] = labels[0]
    tints = random.uniform(0.4, 1, (PATIENT_COUNT, 3))
    tiles = [
        generate_synthetic_tile(random, 1, 96) * tints[row // IMAGES_PER_PATIENT]
        for row in range(PATIENT_COUNT * IMAGES_PER_PATIENT)
    ]
    tiles[IMAGES_PER_PATIENT] = np.rot90(tiles[0])
    for row, tile in enumerate(np.uint8(tiles)):
        patient, n = divmod(row, IMAGES_PER_PATIENT)
        name, code = f"z{row:03}".translate(LETTERS), f"{patient:02}".translate(LETTERS)
        path = Path(
            "data",
            LAYOUTS[layout].format(
                label=labels[patient], patient=patient, n=n + 1, row=row, name=name, code=code
            ),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.append(f"{path},{labels[patient]},{patient}")
        if layout == "dicom":
            dataset = pydicom.Dataset()
            dataset.SOPClassUID, dataset.PatientID = (
                pydicom.uid.SecondaryCaptureImageStorage,
                str(patient),
            )
            dataset.set_pixel_data(tile, "RGB", 8)
            dataset.save_as(path, enforce_file_format=True)
        else:
            Image.fromarray(tile).save(path)
    Path("m.csv").write_text("\n".join(["path,label,patient", *random.permutation(rows)]))
    options = {"group_pattern": "^(..)"} if layout == "pattern" else {}
    return "m.csv" if layout == "manifest" else "data", options, labels


def assert_no_overlap(paths, folds):
    groups = [max(parse_row_index(path) // IMAGES_PER_PATIENT, 1) for path in paths]
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups)) > PATIENT_COUNT // 2


def merge_shards(data, options, store):
    shards = [featboost.extract(data, shard=f"{n}/2", **options) for n in (1, 2)]
    return featboost.merge(shards, output="joined.h5")


def export_and_import(data, options, store):
    directory = featboost.export(store, output="slides")
    return featboost.import_features(directory, labels=directory / "labels.csv")


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_folds_share_no_patient_and_no_near_duplicate(run_cross_validation, seed, layout):
    random = np.random.RandomState(seed)
    data, options, labels = write_study(layout, random)
    stores = [featboost.extract(data, **options)]
    for step in (merge_shards, export_and_import):
        if random.rand() < 0.7:
            stores.append(step(data, options, stores[-1]))
    for store in stores:
        # Labels alone, for most of the images, and with a third class.
        names = {parse_row_index(path): path for path in store.paths if random.rand() < 0.9}
        rows = [
            f"{path},{labels[row // IMAGES_PER_PATIENT] if row % 11 else 'other'}"
            for row, path in names.items()
        ]
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))
        for label_options in ({}, {"labels": "labels.csv", "classes": "normal,tumour"}):
            result = run_cross_validation(store.path, seed=seed, folds=2, **label_options)
            assert_no_overlap(result.predictions.paths, result.predictions.extra_columns["fold"])
            assert result.metrics.intervals["balanced_accuracy"][0] < 0.55


@pytest.mark.parametrize("layout", ["class/patient", "name", "dicom"])
def test_distillation_excludes_test_patients(layout):
    data, _, labels = write_study(layout, np.random.RandomState(0))
    samples = load_samples(build_recipe({}, RunKeywords, data))
    labelled_rows = [
        f"{path},{labels[parse_row_index(path) // IMAGES_PER_PATIENT]}"
        for path in samples.paths
        if parse_row_index(path) % 3
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *labelled_rows]))
    recipe, options = (
        build_recipe({"labels": "labels.csv"}, RunKeywords, data),
        TrainOptions(teacher="any"),
    )
    all_samples, rows = select_training_samples(samples, recipe, options)
    training_split = make_training_split(all_samples, rows, all_samples.classes, recipe, options)
    training_patients, test_patients = (
        {
            parse_row_index(path) // IMAGES_PER_PATIENT
            for path in training_split.samples.paths[indices]
        }
        for indices in (
            training_split.development_rows,
            training_split.labelled_rows[training_split.split.test_indices],
        )
    )
    assert (
        test_patients
        and not training_patients & test_patients
        and (training_split.samples.labels[training_split.train_rows] == "").any()
    )
