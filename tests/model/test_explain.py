from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost import FeatboostError


def generate_image(random, spot_cell=None):
    image = random.randint(120, 140, (224, 224, 3)).astype(np.uint8)
    if spot_cell is not None:
        y, x = 32 * np.array(spot_cell) + 4
        image[y : y + 24, x : x + 24] = (200, 30, 120)
    return image


def test_heat_map_peaks_at_the_discriminative_cell(cli, run_cross_validation):
    random = np.random.RandomState(0)
    for index in range(24):
        directory = Path("data", ["clear", "spot"][index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        image = generate_image(random, random.randint(7, size=2) if index % 2 else None)
        Image.fromarray(image).save(directory / f"{index}.png")
    cli("extract", "data", "-o", "s.h5", "--no-grouping")
    model = run_cross_validation("s.h5", "lightgbm", split="random").model
    for cell in ((1, 5), (3, 3), (6, 2)):
        explanation = model.explain(generate_image(random, cell))
        assert explanation.prediction == "spot"
        assert np.unravel_index(explanation.heat.argmax(), (7, 7)) == cell


@pytest.fixture(scope="module")
def age_study(tiles, tiles_store, run_cross_validation):
    """A model whose class is decided by age alone, and its table."""
    table = pd.DataFrame({"path": sorted(map(str, tiles.glob("*/*")))})
    table["age"] = 30 + np.arange(90) // 3 * 7 % 40
    table["label"] = np.where(table["age"] > 50, "tumour", "normal")
    model = run_cross_validation(tiles_store, labels=table, covariates=["age"], folds=2).model
    return model, table


def test_explanation_has_the_class_and_log_odds_of_the_prediction(age_study):
    model, table = age_study
    rows = table.iloc[:18:3]
    predictions = model.predict(rows)
    assert set(predictions.prediction) == {"normal", "tumour"}
    for (_, row), expected in zip(rows.iterrows(), predictions, strict=True):
        explanation = model.explain(row["path"], covariates=row)
        assert explanation.prediction == expected["prediction"]
        probability = 1 / (1 + np.exp(-explanation.heat.sum()))
        assert probability == pytest.approx(expected["confidence"], abs=1e-4)


def test_explain_requires_the_models_covariates(age_study):
    model, table = age_study
    with pytest.raises(FeatboostError, match="lacks age"):
        model.explain(table["path"][0])
    with pytest.raises(FeatboostError, match="'old'"):
        model.explain(table["path"][0], covariates={"age": "old"})
    assert model.explain(table["path"][0], covariates={"Age": None}).heat.shape == (7, 7)


def test_predict_explains_each_row_of_a_dataframe(age_study):
    model, table = age_study
    result = featboost.predict(model, table.iloc[:3], explain=True)
    assert len(list(result.heat_maps.glob("*.png"))) == 3


def test_predict_explains_the_paths_of_a_generator(model, tiles):
    result = featboost.predict(model, tiles.glob("*/*-000-0.jpg"), explain=True)
    assert len(result.predictions) == len(list(result.heat_maps.glob("*.png"))) == 3
