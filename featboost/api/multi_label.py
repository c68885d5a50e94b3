"""Fitting and writing a run with several label columns."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from featboost.api.output_directory import OutputDirectory
from featboost.api.results import Run
from featboost.api.run_writer import (
    apply_extractor_card,
    complete_metrics,
    index_training_images,
    stage_run,
    write_json,
)
from featboost.auditing.likely_sites import check_likely_sites
from featboost.config import Recipe
from featboost.engines.archive import MODEL_FILE
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.multi_label.experiment import MultiLabelExperiment
from featboost.evaluation.multi_label.selection import select_labels
from featboost.evaluation.multi_label.summary import (
    LabelResult,
    combine_predictions,
    summarize_labels,
)
from featboost.evaluation.results import Evaluation
from featboost.evaluation.selection import read_sample_table
from featboost.execution import ExecutionContext
from featboost.extraction.concatenation import make_concatenated_reader
from featboost.model import Predictions, save_model
from featboost.model.multi_label import MultiLabelModel
from featboost.report.label_report import LABEL_TABLE_FILE, write_label_report, write_label_table
from featboost.report.methods.data import get_source_name
from featboost.samples import write_csv
from featboost.store import FeatureStore


def classify_labels(
    stores: Sequence[FeatureStore],
    names: Sequence[str],
    recipe: Recipe,
    output_directory: OutputDirectory,
    seconds: Mapping[str, float],
    context: ExecutionContext,
) -> Run:
    """Run `classify` for the label columns `names`. `seconds` are those of earlier stages."""
    start_time = time.perf_counter()
    selection = select_labels(
        read_sample_table(stores), recipe, names, str(stores[0].path), len(stores[0].skipped)
    )
    cards = tuple(store.card for store in stores)
    dataset = Dataset.from_selection(
        selection.union, make_concatenated_reader(stores), cards, context
    )
    experiment = MultiLabelExperiment(dataset, selection, recipe, context)
    results = {
        name: LabelResult.from_run_result(complete_metrics(check_likely_sites(result), recipe))
        for name, result in experiment.iter_results()
    }
    model = MultiLabelModel.from_labels({name: result.model for name, result in results.items()})
    index_training_images(model, dataset)
    seconds = {**seconds, "evaluation": time.perf_counter() - start_time}
    resolved = apply_extractor_card(recipe, cards[0])
    with stage_run(output_directory, resolved) as directory:
        metrics = write_label_run(results, model, resolved, directory, seconds)
    return Run(output_directory.path, metrics, model)


def write_label_run(
    results: Mapping[str, LabelResult],
    model: MultiLabelModel,
    recipe: Recipe,
    directory: Path,
    seconds: Mapping[str, float],
) -> Evaluation:
    """Write the files of a run with several labels into an empty `directory`."""
    metrics = structs.replace(summarize_labels(results), seconds=dict(seconds))
    save_model(model, directory / MODEL_FILE)
    write_json(metrics, directory / "metrics.json")
    predictions = {name: result.predictions for name, result in results.items()}
    write_label_predictions(predictions, directory / "predictions.csv")
    write_label_table(metrics, directory / LABEL_TABLE_FILE)
    first = next(iter(results.values()))
    title = recipe.title or get_source_name(first.samples) or "Report"
    write_label_report(metrics, title, first.is_joint_fit, directory / "report.html")
    return metrics


def write_label_predictions(predictions: Mapping[str, Predictions], path: Path) -> None:
    columns = combine_predictions(predictions)
    write_csv(path, columns, zip(*(column.tolist() for column in columns.values()), strict=True))
