"""Pipelines that release 0.2.0 saved with joblib load and predict as they did. Never regenerate them."""

import json
from pathlib import Path

import joblib
import numpy as np
import pytest

RECORD_DIRECTORY = Path(__file__).parent / "recorded"
EXPECTED_OUTPUTS = json.loads((RECORD_DIRECTORY / "estimators.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def make_inputs(name):
    random = np.random.RandomState(0)
    if name == "extractor":
        return random.randint(0, 256, (6, 8, 8, 3)).repeat(8, 1).repeat(8, 2).astype(np.uint8)
    return random.normal(size=(6, 4)).astype(np.float32)


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_released_pipeline_predicts_as_recorded(name):
    pipeline = joblib.load(RECORD_DIRECTORY / f"{name}.joblib")
    inputs, expected = make_inputs(name), EXPECTED_OUTPUTS[name]
    if "probabilities" not in expected:
        np.testing.assert_allclose(pipeline.predict(inputs), expected["predictions"], atol=1e-4)
        return
    assert pipeline.predict(inputs).tolist() == expected["predictions"]
    assert pipeline.classes_.tolist() == list(expected["probabilities"])
    np.testing.assert_allclose(
        pipeline.predict_proba(inputs).T, list(expected["probabilities"].values()), atol=2e-3
    )
