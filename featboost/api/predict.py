"""`featboost predict`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from featboost.api.heatmap_writer import (
    HEAT_MAP_DIRECTORY_NAME,
    HeatMapWriter,
    format_heat_map_name,
)
from featboost.api.options import build_recipe, check_argument_type
from featboost.api.output_paths import find_unused_path, reserve_path, resolve_predictions_path
from featboost.engines.engine import Device
from featboost.errors import FeatboostError, Option
from featboost.keywords import PredictKeywords
from featboost.model import Model, Predictions, load_model
from featboost.model.inputs import Inputs, list_inputs
from featboost.model.multi_label import MultiLabelModel, select_labels
from featboost.model.survival import Times
from featboost.store import FeatureStore
from featboost.store.hdf5 import is_store_path
from featboost.system import Progress, StrPath, discard_progress


@dataclass(frozen=True)
class PredictResult:
    """The predictions, and the paths of their `table` and of any `heat_maps`."""

    model: Model
    predictions: Predictions
    table: Path
    heat_maps: Path | None
    notes: list[str]


def predict(
    model: StrPath | Model,
    inputs: Inputs,
    *,
    output: StrPath | None = None,
    explain: bool = False,
    times: Times | None = None,
    progress: Progress = discard_progress,
    **options: Unpack[PredictKeywords],
) -> PredictResult:
    """Predict with a model and write the table, as the command does. `Model.predict` writes nothing.

    Parameters
    ----------
    model : path, Model or Run
    inputs : path, list of paths or DataFrame
        Files, directories, manifests or stores.
    output : path, optional
        A CSV file or a directory. The default is a new predictions.csv.
    explain : bool
        Write a heat map for each image. Slides always get one, and other bags a table.
    times : list of numbers, optional
        For survival: each adds a column `survival_TIME`, the probability of no event until then.
    **options
        The flags of `featboost predict`.

    Returns
    -------
    PredictResult
        With `predictions`, `notes`, and the paths `table` and `heat_maps`.

    Examples
    --------
    >>> result = featboost.predict(featboost.run("tiles").model, "other-tiles", output="new.csv")
    >>> len(result.predictions), result.table.name
    (45, 'new.csv')
    """
    check_argument_type(model, "a model or a run", Model)
    recipe = build_recipe(options, PredictKeywords)
    output_path = None if output is None else Path(output)
    table_path = resolve_predictions_path(output_path)
    if isinstance(inputs, Iterator):
        inputs = list(inputs)  # Such as `Path.glob`, which the check below would exhaust.
    if explain:
        _check_has_image_files(inputs)
    model = resolve_model(model, recipe.threads, recipe.extractor.device)
    model = select_labels(model, recipe.data.label_column)
    if explain and isinstance(model, MultiLabelModel):
        raise model.make_ambiguity_error(str(Option("explain", True)))
    model = model.with_slide_scale(options.get("mpp"), options.get("tile_size"))
    with threadpool_limits(recipe.threads) if recipe.threads else nullcontext():
        predictions = model.predict(inputs, recipe.data, progress, recipe.labels.tables, times)
    table_path = table_path or reserve_path((output_path or Path()) / "predictions.csv")
    predictions.to_csv(table_path)
    notes = list(predictions.samples.notes)
    directory = find_unused_path(
        table_path.with_name(f"{table_path.stem}-{HEAT_MAP_DIRECTORY_NAME}")
    )
    if predictions.tiles is not None:
        writer = HeatMapWriter(directory, predictions)
        writer.add_instances(model, predictions.tiles, predictions.bag_of_tile)
        notes += writer.write_table()
    if explain:
        notes += _write_explanations(model, predictions, directory, progress)
    has_slides = (predictions.samples.is_tile & ~predictions.samples.is_slice).any()
    if has_slides and model.card.trained_on == "images":
        pixels = model.card.extractors[0].pixels
        notes.append(
            f"Slides were cut into {pixels.tile_size} px tiles at {pixels.mpp:g} µm per pixel."
        )
    heat_map_directory = directory if directory.exists() else None
    return PredictResult(model, predictions, table_path, heat_map_directory, notes)


def resolve_model(model: StrPath | Model, threads: int | None, device: Device) -> Model:
    """Load `model` if it is a path. A loaded model keeps its device unless one is given."""
    if not isinstance(model, Model):
        return load_model(model, threads, device)
    return model if device == "auto" else replace(model, device=device)


def _check_has_image_files(inputs: Inputs) -> None:
    if hasattr(inputs, "columns"):
        return
    for item in list_inputs(inputs):
        if not isinstance(item, str) or is_store_path(item):
            name = item if isinstance(item, str | FeatureStore) else f"a {type(item).__name__}"
            raise FeatboostError(
                f"{Option('explain', True)} needs image files, and {name} is none.\n"
                "Name the images themselves."
            )


def _write_explanations(
    model: Model, predictions: Predictions, output_directory: Path, progress: Progress
) -> list[str]:
    """Write the heat map of each row that is one image, with that row's covariates. Returns notes."""
    from featboost.report.heat_maps import write_explanation

    samples, notes, failures = predictions.samples, [], []
    if model.card.takes_patients or samples.is_slice.any():
        notes.append("Patients and volumes get no heat map: evidence.csv scores their images.")
    rows = [] if model.card.takes_patients else np.flatnonzero(~samples.is_tile).tolist()
    covariates = model.pipeline.covariate_encoder.read(samples)
    for completed_count, row in enumerate(rows, 1):
        name = format_heat_map_name(predictions, row, predictions.paths[row])
        try:
            explanation = model.explain(
                samples.get_file_path(row),
                model.classes[predictions.called[row]] if model.classes else None,
                samples.subset([row]).get_locations()[0],
                covariates={key: column[row] for key, column in covariates.items()},
            )
            write_explanation(
                model, predictions, row, explanation, output_directory / f"{name}.png"
            )
        except FeatboostError as error:
            failures.append(str(error))
        progress("Drawing heat maps", completed_count, len(rows))
    if failures:
        notes.append(f"No heat map for {len(failures):,} of {len(rows):,}: {failures[0]}")
    return notes
