"""The report's view of a test bag: its heat map, its top-scoring instances and what decided it."""

import re
from dataclasses import dataclass, field

import numpy as np

from featboost.evaluation.run_result import RunResult
from featboost.evaluation.top_tiles import TopTiles, read_instance
from featboost.images import Pixels
from featboost.report.formatting import format_instance_names
from featboost.report.thumbnails import encode_jpeg_uri, shrink_image

_JPEG_QUALITY = 80
# Thumbnails shrink as the number of panels grows, so that every error has some.
_PIXEL_BUDGET_PER_POSITION = 1_200_000
_MIN_THUMBNAIL_SIZE = 80
_MAX_THUMBNAIL_SIZE = 224
_INDEX_INSTANCE_COUNT = 3


@dataclass(frozen=True)
class InstanceThumbnail:
    """`source` is a data URI, or empty if the instance's pixels are unavailable."""

    name: str
    score: str
    is_supporting: bool
    source: str


@dataclass(frozen=True)
class BagPanel:
    instances: list[InstanceThumbnail]
    supporting_count: int
    instance_count: int
    effects: list[tuple[str, str]]
    heatmap_source: str
    heatmap_caption: str


@dataclass
class BagSection:
    """All that the report shows of a run's bags, by prediction index.

    Errors and `example_indices` have `panels`. Every bag has its `top_instances` as text, and its
    `heatmap_files` relative to the report.
    """

    example_indices: list[int] = field(default_factory=list)
    panels: dict[int, BagPanel] = field(default_factory=dict)
    top_instances: dict[int, str] = field(default_factory=dict)
    heatmap_files: dict[int, list[str]] = field(default_factory=dict)

    @property
    def has_thumbnails(self) -> bool:
        return any(
            panel.heatmap_source or any(instance.source for instance in panel.instances)
            for panel in self.panels.values()
        )


def format_top_instances(result: RunResult, top_tiles: TopTiles) -> str:
    pairs = zip(_get_short_names(result, top_tiles), top_tiles.scores, strict=True)
    return "; ".join([f"{name} ({score:+.2f})" for name, score in pairs][:_INDEX_INSTANCE_COUNT])


def build_bag_panel(
    result: RunResult, top_tiles: TopTiles, heatmap: tuple[str, Pixels] | None, panel_count: int
) -> BagPanel:
    """`heatmap` is a slide's path and its map. `panel_count` is that of the whole report."""
    size = int(np.sqrt(_PIXEL_BUDGET_PER_POSITION / panel_count))
    size = min(max(size, _MIN_THUMBNAIL_SIZE), _MAX_THUMBNAIL_SIZE)
    instances = []
    for row, name in enumerate(_get_short_names(result, top_tiles)):
        score = top_tiles.scores[row]
        pixels = read_instance(top_tiles.instances, row, size, result.dataset.cards[0])
        source = "" if pixels is None else _encode_thumbnail(pixels, size)
        instances.append(
            InstanceThumbnail(name, f"{score:+.2f}", score * top_tiles.direction > 0, source)
        )
    heatmap_source, heatmap_caption = "", "Heat map"
    if heatmap:
        slide_path, painted = heatmap
        heatmap_source = _encode_thumbnail(painted, 2 * size)
        if slide_path != result.predictions.paths[top_tiles.prediction_index]:
            heatmap_caption += f" of {slide_path}"
    return BagPanel(
        instances,
        top_tiles.supporting_count,
        top_tiles.instance_count,
        _format_effects(result, top_tiles),
        heatmap_source,
        heatmap_caption,
    )


def _format_effects(result: RunResult, top_tiles: TopTiles) -> list[tuple[str, str]]:
    if not top_tiles.covariate_effects:
        return []
    row = result.test_indices[top_tiles.prediction_index]
    effects = [("images", f"{top_tiles.image_effect:+.2f}")]
    for name, effect in top_tiles.covariate_effects.items():
        value = result.dataset.covariates[name][row]
        if isinstance(value, float):
            value = "" if np.isnan(value) else f"{value:g}"
        effects.append((f"{name} ({value or 'missing'})", f"{effect:+.2f}"))
    return effects


def _get_short_names(result: RunResult, top_tiles: TopTiles) -> list[str]:
    """Return the instances' names, without the path where it is the bag's own."""
    bag_name = result.predictions.paths[top_tiles.prediction_index]
    prefix = re.compile(f"^{re.escape(bag_name)},? (?=at |slice )")
    return [prefix.sub("", name) for name in format_instance_names(top_tiles.instances)]


def _encode_thumbnail(pixels: Pixels, size: int) -> str:
    return encode_jpeg_uri(shrink_image(pixels, size), _JPEG_QUALITY)
