import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost import FeatboostError


@pytest.fixture(scope="module")
def images(tiles):
    """Blends of two classes, whose probabilities are not saturated."""
    paths = sorted(tiles.rglob("*.jpg"))[::6]
    pixels = np.stack([Image.open(path).resize((224, 224)) for path in paths])
    return pixels // 2 + pixels[::-1] // 2


def open_session(path):
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    return session, {name: json.loads(text) for name, text in metadata.items()}


def check_exported_probabilities(path, model, images):
    session, metadata = open_session(path)
    size = metadata["preprocessing"]["size"]
    images = np.stack([Image.fromarray(image).resize(size) for image in images])
    (actual,) = session.run(None, {"pixels": images})
    np.testing.assert_allclose(actual, model.predict(list(images)).probabilities, atol=0.01)
    assert tuple(metadata["classes"]) == model.classes
    return metadata


def test_export_reproduces_the_default_model(cli, model, model_path, images):
    cli("export", model_path, "-o", "m.onnx")
    check_exported_probabilities("m.onnx", model, images)
    assert "exists" in cli("export", model_path, "-o", "m.onnx", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extractor_options", "head_options"),
    [
        ({"views": 8}, {"head": "linear"}),
        ({"backbone": "proposed-untrained"}, {"head": "lightgbm", "params": {"ridge": False}}),
    ],
)
def test_export_reproduces_other_networks_and_heads(
    run_cross_validation, tiles, images, extractor_options, head_options
):
    store = featboost.extract(tiles, no_grouping=True, **extractor_options)
    classes = "synthetic_benign,synthetic_solid"
    model = run_cross_validation(
        store.path, classes=classes, threshold=0.3, split="random", folds=2, **head_options
    ).model
    metadata = check_exported_probabilities(
        featboost.export(model, output="m.onnx"), model, images[:5]
    )
    assert (metadata["threshold"], metadata["positive_class"]) == (0.3, "synthetic_solid")


@pytest.fixture(scope="module")
def clinical_table(tiles):
    """30 patients of three images, but those with a tumour have only two."""
    paths = sorted(tiles.glob("*/*"))
    patient_indices = np.arange(90) // 3
    grades = patient_indices // 10
    table = pd.DataFrame({"path": list(map(str, paths))})
    table["patient"] = [f"P{index}" for index in patient_indices]
    table["diagnosis"] = np.where(grades > 0, "tumour", "normal")
    table["grade"] = grades
    table["months"] = 50 - 15 * grades + patient_indices % 7
    table["died"] = (patient_indices % 5 > 0).astype(int)
    table["age"] = np.where(patient_indices == 4, np.nan, 50 + 4 * grades + patient_indices % 13)
    table["sex"] = np.array(["f", "m"])[patient_indices % 2]
    table["site"] = np.where((grades == 2) | (patient_indices % 10 == 0), "south", "north")
    return table[(grades == 0) | (np.arange(90) % 3 > 0)]


@pytest.mark.parametrize(
    "options",
    [
        {"label_column": "diagnosis", "head": "lightgbm", "covariates": ["age", "sex"]},
        {
            "label_column": "diagnosis",
            "bags": "group",
            "covariates": ["age", "sex"],
            "site_column": "site",
        },
        {"label_column": "grade", "target": "ordinal", "bags": "group", "slides": "pooled"},
        {"label_column": "months", "event_column": "died", "bags": "group", "covariates": ["sex"]},
        pytest.param(
            {"label_column": "diagnosis", "bags": "group", "head": "attention", "test_size": 0.2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["images", "patients", "pooled", "survival", "attention"],
)
def test_export_reproduces_models_of_bags_and_covariates(
    run_cross_validation, tiles_store, clinical_table, images, options
):
    model = run_cross_validation(tiles_store, labels=clinical_table, **options).model
    session, metadata = open_session(featboost.export(model, output="m.onnx"))
    table = pd.DataFrame({"path": [f"{index}.png" for index in range(9)]})
    table["patient"] = ["a"] * 2 + ["b"] * 3 + ["c"] * 4
    table["age"] = table["patient"].map({"a": 52, "b": np.nan, "c": 66})
    table["sex"] = table["patient"].map({"a": "m", "b": "f", "c": ""})
    for path, image in zip(table["path"], images, strict=False):
        Image.fromarray(image).save(path)
    encoded = table.assign(sex=table["sex"].map({"f": 0, "m": 1}))
    names = [covariate["name"] for covariate in metadata["covariates"]]
    assert names == options.get("covariates", [])
    actual = []
    for _, rows in encoded.groupby("patient"):
        inputs = {"pixels": images[rows.index]}
        if names:
            inputs["covariates"] = rows[names].to_numpy("f4")[: 1 if "bags" in options else None]
        actual += session.run(None, inputs)
    np.testing.assert_allclose(np.concatenate(actual), model.predict(table).outputs, atol=0.01)


def test_export_names_an_unsupported_head(run_cross_validation, tiles_store):
    with pytest.raises(FeatboostError, match="The head svm cannot be exported"):
        featboost.export(run_cross_validation(tiles_store, "svm").model, output="m.onnx")
    assert not Path("m.onnx").exists()
