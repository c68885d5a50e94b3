"""Selection of the slides that may be re-encoded copies of each other, without reading them."""

import os

import numpy as np

from featboost.samples import Samples
from featboost.samples.bags import FileIndex
from featboost.samples.table import IndexArray, make_string_array

# In a training index, one row with this column replaces all tiles of a slide.
LAYOUT_COLUMN = "(tile layout)"

# Re-encoding changes which border tiles count as tissue, and so each statistic by up to this much.
_MAX_LOG_RATIO = 0.15
# Added before the logarithm, since one tile is a large relative change for a small slide.
_STATISTIC_OFFSETS = np.array([16, 4, 4])


def summarize_slides(slides: FileIndex, tiles: Samples) -> Samples:
    """Return one row per slide, with the layout of its rows of `tiles` in `LAYOUT_COLUMN`."""
    layouts = (
        _compute_layout(tiles, start, start + size)
        for start, size in zip(slides.starts.tolist(), slides.sizes.tolist(), strict=True)
    )
    cells = make_string_array(" ".join(map(str, layout)) for layout in layouts)
    return slides.samples.assign_columns({LAYOUT_COLUMN: cells})


def find_candidate_slides(samples: Samples) -> IndexArray:
    """Return the middle row of each available slide whose tiles are laid out like another's."""
    starts = samples.file_starts
    stops = np.append(starts[1:], len(samples))
    is_slide = samples.coords[starts, 1] >= 0
    cells = samples.columns.get(LAYOUT_COLUMN)
    rows, statistics = [], []
    for start, stop in zip(starts[is_slide].tolist(), stops[is_slide].tolist(), strict=True):
        if cells is not None and cells[start]:
            layout = list(map(float, cells[start].split()))
        else:
            layout = _compute_layout(samples, start, stop)
        if layout and os.path.exists(samples.get_file_path(start)):
            rows.append((start + stop) // 2)
            statistics.append(layout)
    if len(rows) < 2:
        return np.empty(0, np.intp)
    from scipy.spatial import KDTree

    points = np.log(np.array(statistics) + _STATISTIC_OFFSETS)
    distances, _ = KDTree(points).query(points, k=[2], p=np.inf)
    return np.array(rows)[distances[:, 0] < _MAX_LOG_RATIO]


def _compute_layout(tiles: Samples, start: int, stop: int) -> list[float]:
    """Return a slide's tile count and principal standard deviations, which rotation preserves."""
    tiling = tiles.tilings.get(tiles.paths[start])
    if not (tiling and tiling.side):
        return []
    positions = tiles.coords[start:stop] / tiling.side
    centred = positions - positions.mean(axis=0)
    variances = np.linalg.eigvalsh(centred.T @ centred / len(positions))
    return [len(positions), *np.sqrt(np.maximum(variances, 0)).tolist()]
