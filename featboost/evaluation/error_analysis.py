"""A run's largest errors, with images and heat maps, and the labels most worth reviewing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from featboost.bags.batch import select_covariates
from featboost.errors import FeatboostError
from featboost.evaluation.run_result import RunResult
from featboost.evaluation.source_images import SourceImage, load_source_image
from featboost.images import Pixels
from featboost.model import Predictions
from featboost.model.explain import compute_heat_map
from featboost.samples.table import IndexArray
from featboost.store.card import IMPORTED
from featboost.system import open_thread_pool
from featboost.targets import TARGETS
from featboost.targets.protocol import Columns

type HeatMap = NDArray[np.floating]
type GradCam = Callable[[Pixels, str], HeatMap]

_REVIEW_COLUMNS = (
    *("path", "label", "event", "prediction", "p_of_label", "misfit", "confidence", "unfamiliar"),
    *("group", "x", "y"),
)
_TOP_ERROR_COUNT = 6
# These bound the report's size and the time to write it, however many errors there are.
_MAX_IMAGES = 200
_MAX_PIXELS = 10_000_000
# Forward passes per heat map, for a network with spatial features and for any other.
_SPATIAL_PASS_COUNT = 5
_OCCLUSION_PASS_COUNT = 100
_MAX_PASSES = 600
# Parameters times passes.
_MAX_COST = 3_600_000_000
# A larger network is slow even to load, and gets no heat maps.
_MAX_PARAMETERS = 72_000_000


@dataclass
class Gallery:
    """The errors that a report shows. All indices are of the run's predictions.

    Attributes
    ----------
    error_indices : array
        Every misclassification, the most confident first; or the rows with the largest loss.
    method : str
        The name of the heat-map method.
    top_error_indices : list of int
        The errors to show first, each of a different group.
    images, heat_maps : dict
    notes : list of str
        What is not shown, and why.
    """

    error_indices: IndexArray
    method: str
    top_error_indices: list[int] = field(default_factory=list)
    images: dict[int, Pixels] = field(default_factory=dict)
    heat_maps: dict[int, HeatMap] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def build_review_columns(predictions: Predictions) -> Columns:
    """Return the columns of review.csv: all test rows, by descending held-out loss."""
    losses = _compute_sample_losses(predictions)
    columns = predictions.get_columns()
    if predictions.classes:
        columns["p_of_label"] = -losses.round(8)
    else:
        columns["misfit"] = losses
    order = np.argsort(-losses, kind="stable")
    return {name: columns[name][order] for name in _REVIEW_COLUMNS if name in columns}


def build_error_gallery(
    result: RunResult, include_images: bool, grad_cam: GradCam | None = None, thread_count: int = 1
) -> Gallery:
    """List the errors, and load images of the worst and of some for each pair of classes."""
    dataset = result.dataset
    gallery = Gallery(_rank_errors(result.predictions), "Grad-CAM" if grad_cam else "occlusion")
    if not len(gallery.error_indices) or not include_images or dataset.has_bags:
        return gallery
    if any(card.network.backbone == IMPORTED for card in dataset.cards):
        gallery.notes.append("The features came from another tool, so there are no images.")
        return gallery
    top_indices, other_indices = _select_errors(result, gallery.error_indices)
    source_images: dict[int, SourceImage] = {}
    missing_count = 0
    decoded_pixel_count = 0
    for index in [*top_indices, *other_indices]:
        if decoded_pixel_count >= _MAX_PIXELS and index not in top_indices:
            break
        if source_image := load_source_image(dataset, result.test_indices[index]):
            source_images[index] = source_image
            decoded_pixel_count += source_image.decoded_pixel_count
        else:
            missing_count += 1
    if missing_count:
        gallery.notes.append(
            f"{missing_count} of the {missing_count + len(source_images)} images cannot be shown: "
            "their files are missing, or have changed since their features were extracted."
        )
    gallery.top_error_indices = [index for index in top_indices if index in source_images]
    gallery.images = {index: source_image.pixels for index, source_image in source_images.items()}
    if dataset.classes:
        _add_heat_maps(gallery, source_images, result, grad_cam, thread_count)
    return gallery


def _compute_sample_losses(predictions: Predictions) -> NDArray[np.floating]:
    if not len(predictions):
        return np.empty(0)
    return TARGETS[predictions.target].compute_sample_loss(predictions.y_true, predictions.outputs)


def _rank_errors(predictions: Predictions) -> IndexArray:
    if not predictions.classes:
        order = np.argsort(-_compute_sample_losses(predictions), kind="stable")
        return order[: 2 * _TOP_ERROR_COUNT]
    indices = np.flatnonzero(predictions.called != predictions.y_true)
    return indices[np.argsort(-predictions.confidence[indices], kind="stable")]


def _select_errors(result: RunResult, error_indices: IndexArray) -> tuple[list[int], list[int]]:
    """Return the most confident errors, one per group, and then others to show.

    The others alternate among the pairs of classes, with repeats of a group last.
    """
    predictions = result.predictions
    if not predictions.classes:
        return error_indices.tolist(), []
    groups = result.dataset.groups[result.test_indices[error_indices]]
    top = np.flatnonzero(_count_previous_occurrences(groups) == 0)[:_TOP_ERROR_COUNT]
    pairs = (predictions.y_true * len(predictions.classes) + predictions.called)[error_indices]
    is_repeat = _count_previous_occurrences(groups * (pairs.max() + 1) + pairs) > 0
    others = np.lexsort((_count_previous_occurrences(2 * pairs + is_repeat), is_repeat))
    others = others[~np.isin(others, top)]
    if result.dataset.unit != "images":
        # Verifying a slide's hash reads the whole file, so no further slides are opened.
        names = predictions.samples.names[error_indices]
        others = others[np.isin(names[others], names[top])]
    others = others[: _MAX_IMAGES - len(top)]
    return error_indices[top].tolist(), error_indices[others].tolist()


def _count_previous_occurrences(keys: IndexArray) -> IndexArray:
    order = np.argsort(keys, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _add_heat_maps(
    gallery: Gallery,
    source_images: dict[int, SourceImage],
    result: RunResult,
    grad_cam: GradCam | None,
    thread_count: int,
) -> None:
    def explain_error(index: int) -> HeatMap:
        return _explain_prediction(result, index, source_images[index].inputs, grad_cam)

    try:
        max_count, limit_note = _get_heat_map_limit(result, grad_cam)
        indices = list(source_images)[:max_count]
        # Grad-CAM and pixel occlusion already use every thread for one map.
        is_serial = grad_cam or max_count * _OCCLUSION_PASS_COUNT <= _MAX_PASSES
        with threadpool_limits(1), open_thread_pool(1 if is_serial else thread_count) as pool:
            gallery.heat_maps = dict(zip(indices, pool.map(explain_error, indices), strict=True))
    except FeatboostError as error:
        gallery.notes.append(f"Heat maps could not be made here: {error}")
        return
    if max_count < min(len(source_images), _TOP_ERROR_COUNT):
        gallery.notes.append(limit_note)


def _explain_prediction(
    result: RunResult, index: int, inputs: list[Pixels], grad_cam: GradCam | None
) -> HeatMap:
    class_index = int(result.predictions.called[index])
    if grad_cam:
        return grad_cam(inputs[0], result.predictions.classes[class_index])
    covariates = select_covariates(result.dataset.covariates, result.test_indices[[index]])
    pipeline = result.get_fold_model(index).pipeline
    # The folds share the final model's engines, which take longer to load than a heat map takes.
    return compute_heat_map(pipeline, result.model.extractors, inputs, class_index, covariates)[0]


def _get_heat_map_limit(result: RunResult, grad_cam: GradCam | None) -> tuple[int, str]:
    """Return the maximum number of heat maps, and the note to show if that omits top errors."""
    if grad_cam:
        return _TOP_ERROR_COUNT, ""
    if not result.model.graphs:
        return 0, "The model holds no network, so there are no heat maps."
    note = (
        "Heat maps are slow with a network this large, so some or all are omitted. "
        "`featboost predict` explains any image."
    )
    cost = sum(card.network.parameters * card.views for card in result.dataset.cards)
    if cost > _MAX_PARAMETERS:
        return 0, note
    is_spatial = all(extractor.spatial_features for extractor in result.model.extractors)
    pass_count = _SPATIAL_PASS_COUNT if is_spatial else _OCCLUSION_PASS_COUNT
    return min(_MAX_COST // max(cost, 1), _MAX_PASSES) // pass_count, note
