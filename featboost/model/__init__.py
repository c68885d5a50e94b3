"""A fitted model: extractors, a pipeline and a card. It is saved, loaded, applied and explained."""

from featboost.model.card import ModelCard
from featboost.model.explain import Explanation
from featboost.model.model import Model
from featboost.model.pipeline import Pipeline
from featboost.model.predictions import Predictions
from featboost.model.serialization import load_model, save_model

__all__ = [
    "Explanation",
    "Model",
    "ModelCard",
    "Pipeline",
    "Predictions",
    "load_model",
    "save_model",
]
