import pytest

from featboost import load_model


@pytest.fixture(scope="module")
def model_path(trained_run):
    return trained_run / "model.featboost"


@pytest.fixture(scope="module")
def model(model_path):
    return load_model(model_path)
