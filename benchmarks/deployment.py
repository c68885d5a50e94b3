"""Time and memory of predicting with and exporting a patient model, at two sizes."""

import time

import cv2
import numpy as np
import pandas as pd
from common import format_table, time_featboost

import featboost
from featboost.images.synthetic import generate_synthetic_tile

IMAGES_PER_PATIENT = 8
TIMES = "6,12"


def write_cohort(directory, patient_count):
    """Write a directory of images per patient, and a table in which survival follows their grade."""
    random = np.random.RandomState(0)
    tiles = [[generate_synthetic_tile(random, grade, 224) for _ in range(8)] for grade in range(3)]
    grades = np.arange(patient_count) % 3
    names = [f"patient{index:05}" for index in range(patient_count)]
    for name, grade in zip(names, grades, strict=True):
        (directory / "images" / name).mkdir(parents=True)
        for index in range(IMAGES_PER_PATIENT):
            # A shift and a tint make each image distinct, at a fraction of the cost of a new one.
            image = np.roll(tiles[grade][index % 8], random.randint(224, size=2), axis=(0, 1))
            image = (image * random.uniform(0.9, 1, 3)).astype(np.uint8)
            cv2.imwrite(str(directory / "images" / name / f"{index}.jpg"), image)
    event_times = random.exponential(40 * np.exp(-grades)) + 0.1
    table = pd.DataFrame({"patient": names, "age": random.randint(40, 80, patient_count)})
    table["months"] = event_times.clip(max=60).round(2)
    table["died"] = (event_times < 60).astype(int)
    table.to_csv(directory / "clinical.csv", index=False)
    return directory / "images", directory / "clinical.csv"


def format_cells(command, call):
    start_time = time.perf_counter()
    call()
    python_seconds = time.perf_counter() - start_time
    return f"{command.seconds:.1f} s, {command.megabytes:,.0f} MB", f"{python_seconds:.1f} s"


def measure_cohort(data, patient_count):
    """Return the cells of `predict` and of `export`, for a model that was fitted on the cohort."""
    directory = data.clear_path("deployment")
    images, table = write_cohort(directory, patient_count)
    options = {"label_column": "months", "event_column": "died", "covariates": ["age"]}
    model = featboost.run(
        images,
        labels=table,
        bags="group",
        folds=2,
        no_grouping=True,
        no_pictures=True,
        store=directory / "store.h5",
        output=directory / "run",
        **options,
    ).folder
    predict_cells = format_cells(
        time_featboost(
            "predict",
            model,
            images,
            "--labels",
            table,
            "--times",
            TIMES,
            "-o",
            directory / "cli.csv",
        ),
        lambda: featboost.predict(
            model, images, labels=table, times=TIMES, output=directory / "python.csv"
        ),
    )
    assert len(pd.read_csv(directory / "cli.csv")["survival_12"]) == patient_count
    export_cells = format_cells(
        time_featboost("export", model, "-o", directory / "cli.onnx"),
        lambda: featboost.export(model, output=directory / "python.onnx"),
    )
    return predict_cells, export_cells


def measure_scaling(data, patient_counts=(50, 500)):
    results = [measure_cohort(data, count) for count in patient_counts]
    header = [
        f"{count:,} patients: {name}" for count in patient_counts for name in ("CLI", "Python")
    ]
    rows = [
        [name, *(cell for result in results for cell in result[index])]
        for index, name in enumerate(["predict --labels --times", "export to ONNX"])
    ]
    return format_table(["", *header], *rows)
