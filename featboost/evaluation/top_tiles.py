"""The top-scoring instances of a run's test bags, each by the pipeline of its fold."""

import os
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.bags.batch import Batch, select_covariates
from featboost.bags.reader import split_into_blocks
from featboost.errors import FeatboostError
from featboost.evaluation.run_result import RunResult
from featboost.images import Pixels, read_pixels
from featboost.images.formats import translate_read_errors
from featboost.images.slides import open_slide
from featboost.model import Model, Predictions
from featboost.model.attribution import (
    compute_covariate_effects,
    compute_instance_scores,
    compute_margins,
)
from featboost.samples import Samples
from featboost.samples.table import IndexArray
from featboost.store import ExtractorCard
from featboost.store.card import IMPORTED

_EXAMPLE_COUNT = 6
_TOP_INSTANCE_COUNT = 6
_MAX_BACKGROUND_ROWS = 64


@dataclass(frozen=True, eq=False)
class TopTiles:
    """The instances of one test bag that score highest for its prediction.

    Attributes
    ----------
    prediction_index : int
    instances : Samples
    scores : array
        Signed as `compute_instance_scores` signs them.
    direction : {1, -1}
        The sign of a score that supports the prediction.
    supporting_count, instance_count : int
        Of the whole bag.
    covariate_effects : dict of str to float
        Each covariate's part of the bag's margin, relative to the mean test bag.
    image_effect : float
        The rest of it.
    """

    prediction_index: int
    instances: Samples
    scores: NDArray[np.float64]
    direction: int
    supporting_count: int
    instance_count: int
    covariate_effects: dict[str, float]
    image_effect: float


@dataclass(frozen=True, eq=False)
class ScoredBlock:
    """Some test bags of one fold, with the scores of their instances."""

    model: Model
    prediction_indices: IndexArray
    batch: Batch
    instances: Predictions


def iter_test_blocks(result: RunResult) -> Iterator[tuple[Model, IndexArray]]:
    """Yield prediction indices in blocks of bounded size, with the model that predicted them."""
    sizes = result.dataset.bag_statistics.sizes
    folds = result.predictions.extra_columns["fold"]
    for fold in np.unique(folds):
        indices = np.flatnonzero(folds == fold)
        model = result.get_fold_model(indices[0])
        for block in split_into_blocks(sizes[result.test_indices[indices]]):
            yield model, indices[block]


def predict_test_block(
    result: RunResult, model: Model, prediction_indices: IndexArray
) -> ScoredBlock:
    reader = result.dataset.bag_statistics.reader
    assert reader
    bag_indices = result.test_indices[prediction_indices]
    batch = result.dataset.read_batch(bag_indices)
    instances = model.predict_instances(reader.get_instances(bag_indices), batch)
    return ScoredBlock(model, prediction_indices, batch, instances)


def select_examples(result: RunResult, excluded_indices: IndexArray) -> list[int]:
    """Return the most confident predictions of each class, or of each end of the scale."""
    predictions = result.predictions
    if predictions.classes:
        categories, confidence = predictions.y_pred, predictions.confidence
    else:
        deviations = predictions.prediction - np.median(predictions.prediction)
        categories, confidence = (deviations > 0).astype(np.intp), np.abs(deviations)
    order = np.argsort(-confidence, kind="stable")
    order = order[~np.isin(order, excluded_indices)]
    present_categories = np.unique(categories[order])[::-1].tolist()
    if (positive_class := result.metrics.positive_class) is not None:
        present_categories.sort(key=lambda index: predictions.classes[index] != positive_class)
    quota = max(_EXAMPLE_COUNT // max(len(present_categories), 1), 1)
    return [
        index
        for category in present_categories[:_EXAMPLE_COUNT]
        for index in order[categories[order] == category][:quota].tolist()
    ]


def find_top_tiles(
    result: RunResult, block: ScoredBlock, attributed_indices: Container[int]
) -> Iterator[TopTiles]:
    """Yield each bag's top instances. Only `attributed_indices` get their covariates' effects."""
    predictions, dataset = result.predictions, result.dataset
    model, batch = block.model, block.batch
    class_indices = predictions.called[block.prediction_indices]
    scores = compute_instance_scores(model, block.instances, class_indices, batch)
    stride = max(len(result.test_indices) // _MAX_BACKGROUND_ROWS, 1)
    background = select_covariates(dataset.covariates, result.test_indices[::stride])
    # Each test row's margin for a class, less their mean.
    deviations = {}
    for class_index in set(class_indices.tolist()):
        margins = compute_margins(model, predictions.outputs, class_index)
        deviations[class_index] = margins - margins.mean()
    for bag_index, index in enumerate(block.prediction_indices.tolist()):
        class_index = int(class_indices[bag_index])
        deviation = float(deviations[class_index][index])
        direction = 1 if dataset.target.is_nominal or deviation > 0 else -1
        start, end = batch.offsets[bag_index : bag_index + 2]
        support = direction * scores[start:end]
        top_rows = start + np.argsort(-support, kind="stable")[:_TOP_INSTANCE_COUNT]
        effects = {}
        if background and index in attributed_indices:
            bag = batch.subset(np.array([bag_index]))
            effects = compute_covariate_effects(model, bag, class_index, background)
        yield TopTiles(
            prediction_index=index,
            instances=block.instances.samples.subset(top_rows),
            scores=scores[top_rows],
            direction=direction,
            supporting_count=int((support > 0).sum()),
            instance_count=len(support),
            covariate_effects=effects,
            image_effect=deviation - sum(effects.values()),
        )


def read_instance(instances: Samples, row: int, size: int, card: ExtractorCard) -> Pixels | None:
    """Return an instance's pixels, or None if its file is absent or has changed."""
    if card.network.backbone == IMPORTED:
        return None
    path = instances.get_file_path(row)
    location = instances.get_locations()[row]
    options = structs.replace(card.pixels, stain=None)
    try:
        with translate_read_errors(path):
            is_slide_tile = instances.is_tile[row] and not instances.is_slice[row]
            # Verifying a tile's hash would read its whole slide.
            if is_slide_tile and os.path.getsize(path) == instances.stamps[row, 0]:
                x, y, *mpp = location
                return open_slide(path).read_tile(int(x), int(y), size, options, *mpp)
        pixels, content_hash = read_pixels(path, size, options, location)
    except FeatboostError:
        return None
    return pixels if content_hash == instances.hashes[row] else None
