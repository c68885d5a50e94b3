"""Writes a run directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from featboost.api.bag_writer import write_test_bags
from featboost.api.output_directory import (
    RUN_FILES,
    OutputDirectory,
    check_can_overwrite,
    read_written_files,
)
from featboost.api.output_paths import RUN_DIRECTORY, make_slug
from featboost.api.results import Run
from featboost.auditing.shortcuts import find_shortcut_warnings, split_at_median
from featboost.config import Recipe
from featboost.engines.archive import MODEL_FILE
from featboost.errors import FeatboostError, Option
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.error_analysis import GradCam, build_error_gallery, build_review_columns
from featboost.evaluation.run_result import RunResult
from featboost.execution import ExecutionContext
from featboost.extraction.training_overlap import save_training_index
from featboost.model import Model, save_model
from featboost.recipes import write_recipe
from featboost.report.run import write_report
from featboost.samples import write_csv
from featboost.store.card import IMPORTED, ExtractorCard
from featboost.system import Progress

BACKBONE_FILE = "backbone.featboost"
_TRAINING_FILES = ("weights.npz", "training.json", BACKBONE_FILE)
_STAGE = "Writing the model and the report"


def prepare_run_directory(output: Path | None, name: str, recipe: Recipe) -> OutputDirectory:
    """Return a new directory under runs/, or `output` if writing there loses no input of the run."""
    if output is None:
        return OutputDirectory(RUN_DIRECTORY / make_slug(name), is_new=True)
    check_can_overwrite(output, RUN_FILES)
    replaced_paths = {os.path.realpath(output / name) for name in read_written_files(output)}
    for input_path in filter(None, (recipe.data.path, *recipe.labels.tables, recipe.model)):
        if os.path.realpath(input_path) in replaced_paths:
            raise FeatboostError(
                f"{input_path} is needed by this run, and belongs to the run that it would "
                f"replace.\nChoose another directory with {Option('output')}."
            )
    return OutputDirectory(output, is_new=False)


@contextmanager
def stage_run(output_directory: OutputDirectory, recipe: Recipe) -> Iterator[Path]:
    """Yield a staging directory with the run's recipe. Only a training replaces a trained network."""
    directory, train = output_directory.path, recipe.train
    weight_paths = recipe.extractor.weights, train.teacher if train else None
    input_paths = {os.path.realpath(path) for path in weight_paths if path}

    def is_input(name: str) -> bool:
        return os.path.realpath(directory / name) in input_paths

    retained_names = [name for name in _TRAINING_FILES if not train or is_input(name)]
    retained_names += [
        name for name in read_written_files(directory) if name.startswith(("audit.", "groups."))
    ]
    with output_directory.stage(retained_names) as staging_directory:
        write_recipe(recipe, staging_directory / "recipe.toml")
        holds_trained_model = (
            not output_directory.is_new
            and not train
            and (directory / "weights.npz").exists()
            and (directory / MODEL_FILE).exists()
        )
        has_backup = is_input(MODEL_FILE) or (directory / BACKBONE_FILE).exists()
        if holds_trained_model and not has_backup:
            shutil.copyfile(directory / MODEL_FILE, staging_directory / BACKBONE_FILE)
        yield staging_directory


def write_run(
    result: RunResult,
    recipe: Recipe,
    directory: Path,
    progress: Progress,
    grad_cam: GradCam | None = None,
) -> RunResult:
    """Write a result's files into an empty `directory`, and return the result as it was written."""
    progress(_STAGE, 0, 1)
    dataset = result.dataset
    context = ExecutionContext.from_options(recipe.threads, progress)
    include_images = recipe.report.pictures
    result = complete_metrics(result, recipe)
    # A bag is shown by its instances, which `write_test_bags` reads.
    gallery = build_error_gallery(
        result, include_images and not dataset.has_bags, grad_cam, context.thread_count
    )
    bags = None
    if dataset.has_bags and result.metrics.n_test:
        bags, notes = write_test_bags(
            result, gallery.error_indices, include_images, directory, context
        )
        result = result.update_metrics(notes=notes)
    save_model(result.model, directory / MODEL_FILE)
    write_json(result.metrics, directory / "metrics.json")
    result.predictions.to_csv(directory / "predictions.csv")
    review = build_review_columns(result.predictions)
    review_rows = zip(*(column.tolist() for column in review.values()), strict=True)
    write_csv(directory / "review.csv", review, review_rows)
    write_report(result, gallery, recipe, directory, bags)
    progress(_STAGE, 1, 1)
    return result


def apply_extractor_card(recipe: Recipe, card: ExtractorCard) -> Recipe:
    """Return `recipe` with the extractor and pixel options that produced the features."""
    return structs.replace(recipe, extractor=card.to_options(), pixels=card.pixels)


def index_training_images(model: Model, dataset: Dataset) -> None:
    """Record where the training images are, so that `evaluate` can find their near-duplicates."""
    if model.provenance and dataset.cards[0].network.backbone != IMPORTED:
        save_training_index(model.provenance.name, dataset.get_images())


def save_run(
    result: RunResult, recipe: Recipe, output_directory: OutputDirectory, progress: Progress
) -> Run:
    """Write a run's files, and replace the contents of `output_directory` atomically."""
    with stage_run(output_directory, recipe) as staging_directory:
        result = write_run(result, recipe, staging_directory, progress)
    return Run(output_directory.path, result.metrics, result.model)


def write_json(value: object, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def complete_metrics(result: RunResult, recipe: Recipe) -> RunResult:
    """Add the shortcut warnings, and the outcome's unit."""
    samples = result.dataset.samples
    if not result.metrics.classes:
        samples = replace(samples, labels=split_at_median(samples.labels))
    result = result.update_metrics(
        find_shortcut_warnings(
            samples, result.dataset.groups, recipe.labels.subgroups, recipe.seed
        ),
        outcome_unit=result.model.card.training_schema.unit or "",
    )
    # A program that reads only `notes` must not miss a warning.
    notes = (*(warning.text for warning in result.metrics.warnings), *result.metrics.notes)
    return replace(result, metrics=structs.replace(result.metrics, notes=notes))
