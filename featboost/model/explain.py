"""Occlusion heat maps. They need no gradients, so they work with any pipeline.

If features are pooled from spatial maps, half of the cells are occluded at once, and each cell's
effect is read from the maps at its own position, in five passes. Other networks take two per cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from featboost.bags.batch import Batch, Covariates, select_covariates
from featboost.engines import Pixels
from featboost.engines.spatial_features import CELL_COUNT, GRID_SIZE, SpatialFeatures
from featboost.extraction import Extractor
from featboost.extraction.extractor import apply_view
from featboost.heads.scoring import softmax
from featboost.images.arrays import import_opencv
from featboost.model.pipeline import Pipeline
from featboost.store import Features

_CELL_INDICES = np.arange(CELL_COUNT).reshape(GRID_SIZE, GRID_SIZE)
# The two masks of a checkerboard, whose cells share no edge.
_CHECKERBOARD_MASKS = np.stack([_CELL_INDICES % 2 == 0, _CELL_INDICES % 2 == 1])
# A head can use redundant evidence, so each cell is tested with this fraction already occluded.
_BASELINE_OCCLUSION = 0.2


@dataclass(frozen=True, eq=False)
class Explanation:
    """A heat map of one image.

    Attributes
    ----------
    pixels : ndarray
        The network's input.
    prediction : str
        The class that is explained; for a number or survival, the direction.
    heat : ndarray of shape (7, 7)
        Each cell's evidence in log-odds. Cells differ by how much the log-odds drop when each is
        occluded. For a class, they sum to its log-odds above chance.
    """

    pixels: Pixels
    prediction: str
    heat: NDArray[np.float64]


def compute_heat_map(
    pipeline: Pipeline,
    extractors: Sequence[Extractor],
    images: Sequence[Pixels],
    class_index: int | None,
    covariates: Covariates,
) -> tuple[NDArray[np.float64], int]:
    """Return an image's heat map for `class_index`, or for the predicted class, and that index.

    `images` are the image at each extractor's size, and `covariates` have its one row. The map of
    a number or a risk is the evidence for a higher one, and sums to 0.
    """
    has_maps = all(extractor.spatial_features for extractor in extractors)
    occlude = _occlude_feature_maps if has_maps else _occlude_pixels
    # For each kind of occlusion, one row per occluded cell and then one of the unchanged image.
    features = np.hstack(list(map(occlude, images, extractors, strict=True)))
    row_covariates = select_covariates(covariates, np.zeros(len(features), np.intp))
    outputs = pipeline.predict(Batch.from_instances(features, row_covariates))
    if outputs.shape[1] == 1:
        logits = (outputs - np.median(outputs)) / (np.ptp(outputs) + 1e-12)
        heat = _compute_class_heat(softmax(logits), 1)
        return heat - heat.mean(), 0
    if class_index is None:
        class_index = int(pipeline.postprocessor.predict_class_indices(outputs[-1:])[0])
    return _compute_class_heat(outputs + 1e-30, class_index), class_index


def _compute_class_heat(
    probabilities: NDArray[np.float64], class_index: int
) -> NDArray[np.float64]:
    # Probabilities saturate near 1, and their log-odds do not.
    complements = np.delete(probabilities, class_index, axis=1).sum(axis=1)
    log_odds = np.log(probabilities[:, class_index] / complements)
    log_odds_above_chance = log_odds[-1] + np.log(probabilities.shape[1] - 1)
    return _compute_relative_drops(log_odds) + log_odds_above_chance / CELL_COUNT


def _compute_relative_drops(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how much more the score drops for each occluded cell than for the average cell."""
    occluded_scores = scores.reshape(-1, CELL_COUNT + 1)[:, :CELL_COUNT]
    # The mean drop is the head's response to the occluder, not evidence in the image.
    drops = occluded_scores.mean(axis=1, keepdims=True) - occluded_scores
    # Each kind of occlusion has equal weight, unless the score barely responds to it.
    stds = drops.std(axis=1, keepdims=True)
    mean_std = stds.mean()
    scaled_drops = mean_std * drops / np.maximum(stds, mean_std / 4 + 1e-12)
    return scaled_drops.mean(axis=0).reshape(GRID_SIZE, GRID_SIZE)


def _occlude_feature_maps(image: Pixels, extractor: Extractor) -> Features:
    assert extractor.spatial_features
    view_features = []
    for view in range(extractor.views):
        pixels = np.ascontiguousarray(apply_view(image[None], view)[0])
        features = _estimate_occluded_features(pixels, extractor.spatial_features)
        if view:
            cell_order = apply_view(_CELL_INDICES[None], view).ravel()
            features[:, cell_order] = features[:, :CELL_COUNT].copy()
        view_features.append(features.reshape(-1, features.shape[-1]))
    return sum(view_features[1:], view_features[0]) / np.float32(len(view_features))


def _estimate_occluded_features(image: Pixels, spatial_features: SpatialFeatures) -> Features:
    """Return the features with each cell blurred, black, and excluded from the pooling."""
    checkerboards = [
        _occlude_cells(image, mask, fill)
        for fill in _make_fills(image)
        for mask in _CHECKERBOARD_MASKS
    ]
    features, (original, *masked) = spatial_features(np.stack([image, *checkerboards]))
    weights = spatial_features.weights[:, None]
    is_even = _CHECKERBOARD_MASKS[0].reshape(-1, 1, 1)
    pool = spatial_features.pool_moments
    occlusions = []
    for even, odd in zip(masked[::2], masked[1::2], strict=True):
        occluded = np.where(is_even, even, odd)
        # A visible cell has all of its neighbors occluded, or none; their mean approximates some.
        visible = (np.where(is_even, odd, even) + original) / 2
        baseline = _BASELINE_OCCLUSION * pool(occluded) + (1 - _BASELINE_OCCLUSION) * pool(visible)
        occlusions.append([baseline + weights * (occluded - visible), baseline[None]])
    baseline = pool(original)
    occlusions.append([(baseline - weights * original) / (1 - weights), baseline[None]])
    estimates = np.stack(
        [spatial_features.compute_features(np.concatenate(moments)) for moments in occlusions]
    )
    # Only the differences are estimated, so that the last row is exactly the image's features.
    rows = np.tile(features[0], (len(occlusions), CELL_COUNT + 1, 1))
    rows[..., : estimates.shape[-1]] += estimates - estimates[-1, -1]
    return rows


def _occlude_pixels(image: Pixels, extractor: Extractor) -> Features:
    fills = _make_fills(image)

    def load_image(index: int) -> tuple[Pixels, str]:
        fill_index, cell_index = divmod(index, CELL_COUNT + 1)
        return _occlude_cells(image, np.equal(_CELL_INDICES, cell_index), fills[fill_index]), ""

    return extractor.embed_all(len(fills) * (CELL_COUNT + 1), load_image).features


def _make_fills(image: Pixels) -> list[Pixels]:
    """A blur removes texture and keeps color; black removes both, and adds edges."""
    cv2 = import_opencv()
    thumbnail = cv2.resize(image, (4 * GRID_SIZE, 4 * GRID_SIZE), interpolation=cv2.INTER_AREA)
    blurred = cv2.resize(cv2.GaussianBlur(thumbnail, (0, 0), 1.1), image.shape[:2])
    return [blurred, np.zeros_like(image)]


def _occlude_cells(image: Pixels, cell_mask: NDArray[np.bool_], fill: Pixels) -> Pixels:
    cv2 = import_opencv()
    mask = cv2.resize(cell_mask.astype(np.uint8), image.shape[:2], interpolation=cv2.INTER_NEAREST)
    return cv2.copyTo(fill, mask, image.copy())
