"""QuPath's GeoJSON annotations, and the tiles that they contain."""

import json
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError
from featboost.images.arrays import import_opencv

_IGNORED_CLASS = "Ignore*"
_MAX_SAMPLES_PER_EDGE = 16
_MAX_RASTER_EDGE = 8192
_FRACTION_BITS = 4


class Region(NamedTuple):
    """A polygon's outer ring and holes, each an N×2 array of x and y; and its class, or ""."""

    rings: list[NDArray[np.float64]]
    class_name: str


def read_regions(file: str | os.PathLike[str]) -> list[Region]:
    """Return the polygons of a FeatureCollection, a list of features or one feature.

    Detections are ignored if the file also has annotations.
    """
    try:
        with open(file, "rb") as stream:
            document = json.load(stream)
        features = document if isinstance(document, list) else document.get("features", [document])
        annotations = [feature for feature in features if _is_annotation(feature)]
        regions = [region for feature in annotations or features for region in _parse(feature)]
    except OSError as error:
        raise FeatboostError(f"{file} cannot be opened: {error.strerror}.") from error
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise FeatboostError(
            f"{file} is not valid GeoJSON.\nIn QuPath, use File > Export objects as GeoJSON."
        ) from error
    return regions


def _is_annotation(feature: dict[str, Any]) -> bool:
    properties = feature.get("properties") or {}
    return properties.get("objectType", properties.get("object_type", "annotation")) == "annotation"


def _parse(feature: dict[str, Any]) -> list[Region]:
    classification = (feature.get("properties") or {}).get("classification") or {}
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    geometry = feature.get("geometry", feature)
    regions = []
    for part in geometry.get("geometries", [geometry]) if geometry else ():
        polygons = {"Polygon": [part["coordinates"]], "MultiPolygon": part["coordinates"]}
        for polygon in polygons.get(part["type"], ()):
            rings = [np.array(ring, float)[:, [0, 1]] for ring in polygon]
            if not rings or not all(np.isfinite(ring).all() for ring in rings):
                raise ValueError
            regions.append(Region(rings, str(classification)))
    return regions


def classify_tiles(
    regions: list[Region], corners: NDArray[np.int64], extent: int, origin: tuple[int, int]
) -> list[str | None]:
    """Return the class that covers most of each tile, or None unless over half of it is annotated.

    `corners` and `extent` are in level-0 pixels, and `origin` is where the regions' coordinates
    start. A smaller region overrides a larger one, and regions of the class Ignore* are holes.
    """
    cv2 = import_opencv()
    cells = corners // extent
    grid_size = cells.max(axis=0) + 1
    samples = int(np.clip(_MAX_RASTER_EDGE // grid_size.max(), 1, _MAX_SAMPLES_PER_EDGE))
    raster = np.zeros(grid_size[::-1] * samples, np.uint16)
    class_indices: dict[str | None, int] = {None: 0}
    areas = [cv2.contourArea(region.rings[0].astype(np.float32)) for region in regions]
    for index in np.argsort(np.negative(areas), kind="stable"):
        rings, class_name = regions[index]
        # QuPath's classes that end in an asterisk, such as Region*, are not labels.
        label = "" if class_name.endswith("*") else class_name
        key = None if class_name == _IGNORED_CLASS else label
        # OpenCV's coordinates are of pixel centres, in fixed point.
        scaled = (((ring + origin) * samples / extent - 0.5) * 2**_FRACTION_BITS for ring in rings)
        polygon = [np.rint(ring).clip(-(2**24), 2**24).astype(np.int32) for ring in scaled]
        value = class_indices.setdefault(key, len(class_indices))
        cv2.fillPoly(raster, polygon, value, shift=_FRACTION_BITS)
    blocks = raster.reshape(grid_size[1], samples, grid_size[0], samples)[
        cells[:, 1], :, cells[:, 0]
    ]
    counts = np.array([(blocks == index).sum(axis=(1, 2)) for index in range(len(class_indices))])
    # fillPoly includes the boundary, which adds up to one row of samples.
    is_inside = 2 * counts[1:].sum(axis=0) > samples * (samples + 2) - 2
    counts[0] = np.where(is_inside, -1, samples**2 + 1)
    names = list(class_indices)
    return [names[index] for index in counts.argmax(axis=0)]
