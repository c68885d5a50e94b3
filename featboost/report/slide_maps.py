"""Writes a slide's tile scores as a heat map and as GeoJSON for QuPath."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.ImageColor import getrgb

from featboost.errors import Option
from featboost.flags import format_as_flags
from featboost.images import compute_tile_extent, read_slide_thumbnail
from featboost.images.arrays import Pixels
from featboost.images.slides import open_slide
from featboost.model import Model, Predictions
from featboost.report.formatting import describe_prediction
from featboost.report.legend import abbreviate_class_names, get_class_colour
from featboost.report.thumbnails import (
    NEGATIVE_COLOUR,
    POSITIVE_COLOUR,
    CaptionLine,
    blend_colours,
    write_panel_figure,
)
from featboost.samples import Samples
from featboost.samples.table import IndexArray, Tiling
from featboost.store import ExtractorCard
from featboost.store.card import IMPORTED
from featboost.store.slide_import import compute_stride
from featboost.targets import TARGETS

_THUMBNAIL_SIZE = 1024
_BLANK_SIZE = 512
_TILE_SHADE = 250
_BACKGROUND_SHADE = 190
# Evidence below this many standard deviations is not scaled up to full strength.
_STRONG_EVIDENCE = 3
_FEATURE_TEMPLATE = (
    '{"type":"Feature","geometry":{"type":"Polygon",'
    '"coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{"objectType":"tile",%s"measurements":{MEASUREMENTS}}}'
)


class _TileColours(NamedTuple):
    """Each tile's RGB colour and its strength from 0 to 1, and the lines of the legend."""

    colours: NDArray[np.integer]
    strengths: NDArray[np.floating]
    legend: list[CaptionLine]


@dataclass(frozen=True, eq=False)
class _TileLayout:
    """The tiles' `corners` and `edge_length`, and the scanned area's `origin`, in level-0 pixels.

    `downsample` is the level-0 pixels per thumbnail pixel. `caveat` says what is unknown.
    """

    corners: NDArray[np.int64]
    edge_length: int
    origin: tuple[int, int] = (0, 0)
    thumbnail: Pixels | None = None
    downsample: float = 1
    caveat: str = ""


def has_coordinates(tiles: Samples) -> NDArray[np.bool_]:
    """Return a mask of the rows that are tiles with known slide coordinates."""
    is_slide_tile = tiles.is_tile & ~tiles.is_slice
    unlocated_paths = {path for path, tiling in tiles.tilings.items() if tiling.unit == "none"}
    if not unlocated_paths:
        return is_slide_tile
    return is_slide_tile & [path not in unlocated_paths for path in tiles.paths]


def write_slide_map(
    model: Model, bag: Predictions, tiles: Predictions, path: Path, include_images: bool
) -> tuple[Pixels, str]:
    """Write the PNG and GeoJSON of one slide's `tiles`, whose prediction is the row of `bag`.

    Returns the heat map, and a caveat or "".
    """
    card = model.card.extractors[0]
    layout = _build_layout(tiles.samples, card, include_images)
    colours = (
        _compute_class_colours(tiles) if tiles.classes else _compute_signed_colours(model, tiles)
    )
    remarks = []
    if layout.thumbnail is not None:
        remarks.append(f"Tiles are {card.pixels.tile_size} px at {card.pixels.mpp} µm per pixel.")
    remarks.append("Stronger colour is stronger evidence. Grey is no evidence, or was not scored.")
    if tiles.unfamiliar.any():
        remarks.append(f"Striped: out-of-distribution ({tiles.unfamiliar.sum():,} tiles).")
    if model.card.takes_bags:
        remarks.append("The model was fitted on whole bags: a tile's score is only a guide.")
    if layout.caveat:
        remarks.append(format_as_flags(layout.caveat))
    lines: list[CaptionLine] = [(None, text) for text in describe_prediction(model, bag, 0)]
    lines += [*colours.legend, *((None, text) for text in remarks)]
    heatmap = _render_tiles(layout, colours, tiles.unfamiliar)
    panels = [heatmap] if layout.thumbnail is None else [layout.thumbnail, heatmap]
    write_panel_figure(path, panels, lines)
    path.with_suffix(".geojson").write_text(_format_geojson(tiles, layout), encoding="utf-8")
    return heatmap, layout.caveat


def _compute_class_colours(tiles: Predictions) -> _TileColours:
    names = abbreviate_class_names(tiles.classes)
    palette = np.array([getrgb(get_class_colour(index)) for index in range(len(names))])
    strengths = tiles.confidence
    counted_classes = tiles.called
    template = "{}: {:,} of {:,} tiles"
    if tiles.is_evidence:
        # Every tile favours some class, so only those with strong evidence are counted.
        evidence = np.log(strengths * (len(names) - 1) / (1 - strengths + 1e-12))
        strengths = (evidence / max(evidence.max(), _STRONG_EVIDENCE)).clip(0)
        counted_classes = tiles.called[evidence > _STRONG_EVIDENCE]
        template = "Evidence for {}: strong in {:,} of {:,} tiles"
    counts = np.bincount(counted_classes, minlength=len(names))
    legend: list[CaptionLine] = [
        (get_class_colour(index), template.format(names[index], counts[index], len(tiles)))
        for index in np.unique(tiles.called).tolist()
    ]
    return _TileColours(palette[tiles.called], strengths, legend)


def _compute_signed_colours(model: Model, tiles: Predictions) -> _TileColours:
    values, min_scale = tiles.prediction, float(_STRONG_EVIDENCE)
    if not tiles.is_evidence:
        values, min_scale = values - values.mean(), 1e-12
    strengths = np.abs(values) / max(np.abs(values).max(), min_scale)
    quantity = TARGETS[model.card.target].output_description or "a higher grade"
    legend: list[CaptionLine] = [
        (POSITIVE_COLOUR, f"Evidence for {quantity}"),
        (NEGATIVE_COLOUR, f"Evidence against {quantity}"),
    ]
    colours = np.where(values[:, None] > 0, POSITIVE_COLOUR, NEGATIVE_COLOUR)
    return _TileColours(colours, strengths, legend)


def _build_layout(tiles: Samples, card: ExtractorCard, include_images: bool) -> _TileLayout:
    path, file_size = tiles.get_file_path(0), tiles.stamps[0, 0]
    is_imported = card.network.backbone == IMPORTED
    if not is_imported and os.path.isfile(path) and file_size in (0, os.path.getsize(path)):
        given_mpp = tiles.subset([0]).get_locations()[0][2:]
        edge_length = compute_tile_extent(path, card.pixels, *given_mpp)
        thumbnail = read_slide_thumbnail(path, _THUMBNAIL_SIZE) if include_images else ()
        return _TileLayout(tiles.coords, edge_length, open_slide(path).origin, *thumbnail)
    tiling = tiles.tilings.get(tiles.paths[0], Tiling(0, 0, 0))
    scale = 1 / tiling.mpp if tiling.unit == "um" and tiling.mpp else 1
    caveat = ""
    if tiling.unit == "um" and not tiling.mpp:
        caveat = f"The GeoJSON is in microns. For pixels, import the features with {Option('slide_mpp')}."
    elif not is_imported:
        caveat = "The slide is absent or has changed, so its tiles are drawn without it."
    edge_length = round(scale * (tiling.side or compute_stride(tiles.coords))) or 1
    return _TileLayout(np.rint(scale * tiles.coords).astype(np.int64), edge_length, caveat=caveat)


def _rasterize_tiles(layout: _TileLayout, strengths: NDArray[np.floating]) -> IndexArray:
    """Return the index of the tile at each pixel of the map, or -1."""
    corners, downsample = layout.corners, layout.downsample
    if layout.thumbnail is None:
        corners = corners - corners.min(axis=0)
        downsample = (corners.max() + layout.edge_length) / _BLANK_SIZE
    starts = np.rint(corners / downsample).astype(int)
    ends = np.maximum(np.rint((corners + layout.edge_length) / downsample).astype(int), starts + 1)
    shape = ends.max(axis=0)[::-1] if layout.thumbnail is None else layout.thumbnail.shape[:2]
    tile_indices = np.full(shape, -1)
    # The strongest are drawn last, so that no overlapping tile hides them.
    order = np.argsort(strengths, kind="stable")
    boxes = np.c_[starts, ends][order].tolist()
    for index, (left, top, right, bottom) in zip(order.tolist(), boxes, strict=True):
        tile_indices[top:bottom, left:right] = index
    return tile_indices


def _render_tiles(
    layout: _TileLayout, tile_colours: _TileColours, is_striped: NDArray[np.bool_]
) -> Pixels:
    tile_indices = _rasterize_tiles(layout, tile_colours.strengths)
    # Index -1 selects these last entries, which are the background's.
    colours = np.vstack([tile_colours.colours, [0, 0, 0]])
    strengths = np.r_[tile_colours.strengths, 0]
    shades = np.full((len(strengths), 3), _TILE_SHADE, np.uint8)
    shades[-1] = _BACKGROUND_SHADE
    if layout.thumbnail is None and not is_striped.any():
        # Blending once per tile is much faster than once per pixel.
        return blend_colours(shades[None], colours, strengths[None])[0][tile_indices]
    background = shades[tile_indices] if layout.thumbnail is None else layout.thumbnail
    is_on_stripe = np.indices(tile_indices.shape).sum(axis=0) % 12 >= 8
    is_on_stripe &= np.r_[is_striped, False][tile_indices]
    pixel_strengths = strengths.astype("f4")[tile_indices] * ~is_on_stripe
    return blend_colours(background, colours.astype("f4")[tile_indices], pixel_strengths)


def _format_geojson(tiles: Predictions, layout: _TileLayout) -> str:
    """A string template is used because it is fast enough for millions of tiles."""
    if tiles.classes:
        measurements = {"confidence": tiles.confidence}
        classifications = []
        for index, name in enumerate(tiles.classes):
            measurements[f"p_{name}"] = tiles.outputs[:, index]
            classification = json.dumps({"name": name, "color": getrgb(get_class_colour(index))})
            classifications.append(f'"classification":{classification},')
        tile_classifications = [classifications[index] for index in tiles.called.tolist()]
    else:
        measurements = {"evidence" if tiles.is_evidence else "prediction": tiles.outputs[:, 0]}
        tile_classifications = [""] * len(tiles)
    fields = [f"{json.dumps(name).replace('%', '%%')}:%.5g" for name in measurements]
    template = _FEATURE_TEMPLATE.replace("MEASUREMENTS", ",".join([*fields, '"unfamiliar":%d']))
    # QuPath's origin is the corner of the scanned area.
    corners = layout.corners - layout.origin
    left, top = corners.T.tolist()
    right, bottom = (corners + layout.edge_length).T.tolist()
    ring = left, top, right, top, right, bottom, left, bottom, left, top
    values = (column.tolist() for column in (*measurements.values(), tiles.unfamiliar))
    rows = zip(*ring, tile_classifications, *values, strict=True)
    features = ",".join(template % row for row in rows)
    return f'{{"type":"FeatureCollection","features":[{features}]}}'
