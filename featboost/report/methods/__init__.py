"""The Methods section of a report. It describes only the steps that ran, on the rows that were scored."""

from dataclasses import dataclass

from featboost.config import Recipe
from featboost.evaluation.run_result import RunResult
from featboost.report.methods.citations import find_references
from featboost.report.methods.data import describe_data
from featboost.report.methods.evaluation import describe_evaluation, describe_statistics
from featboost.report.methods.features import describe_features
from featboost.report.methods.model import describe_model
from featboost.report.methods.settings import list_settings


@dataclass(frozen=True)
class Methods:
    """Past-tense `paragraphs` by heading, the works that they cite, and the rows of a settings table."""

    paragraphs: dict[str, str]
    references: list[str]
    settings: list[tuple[str, str]]


def build_methods(result: RunResult, recipe: Recipe) -> Methods:
    sentences = {
        "Data": describe_data(result, recipe),
        "Features": describe_features(result.metrics),
        "Model": describe_model(result),
        "Evaluation": describe_evaluation(result, recipe),
        "Statistics": describe_statistics(result),
    }
    paragraphs = {heading: " ".join(paragraph) for heading, paragraph in sentences.items()}
    return Methods(
        paragraphs, find_references(" ".join(paragraphs.values())), list_settings(result)
    )
