"""Writing instances' scores: a heat map and GeoJSON for each slide, and a table of the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featboost.api.output_paths import make_slug
from featboost.errors import FeatboostError
from featboost.images import Pixels
from featboost.images.formats import strip_suffix
from featboost.model import Model, Predictions
from featboost.samples import write_csv
from featboost.samples.table import IndexArray

HEAT_MAP_DIRECTORY_NAME = "heat-maps"
# In UTF-8, this many characters always fit in a file name.
_MAX_NAME_LENGTH = 50


def format_heat_map_name(predictions: Predictions, row: int, path: str) -> str:
    """The name starts with the row's number, since files in different directories share names."""
    name = make_slug(strip_suffix(Path(path).name))[:_MAX_NAME_LENGTH]
    return f"{row + 1:0{len(str(len(predictions)))}}-{name}"


@dataclass
class HeatMapWriter:
    """Writes the heat maps of `bags` as their instances are added.

    Parameters
    ----------
    output_directory : Path
    bags : Predictions
    include_images : bool
        Whether a map may be drawn on its slide's thumbnail.
    retained_paths : mapping of int to str
        For some rows of `bags`, the slide whose map is kept in `retained_maps` for the report.
    file_names : dict of int to list of str
        The maps that were written for each row of `bags`.
    """

    output_directory: Path
    bags: Predictions
    include_images: bool = True
    retained_paths: Mapping[int, str] = field(default_factory=dict)
    retained_maps: dict[int, tuple[str, Pixels]] = field(default_factory=dict)
    file_names: dict[int, list[str]] = field(default_factory=dict)
    _table_parts: list[tuple[Predictions, IndexArray]] = field(default_factory=list)
    _caveats: list[str] = field(default_factory=list)

    def add_instances(self, model: Model, instances: Predictions, bag_rows: IndexArray) -> None:
        """Write the maps of whole bags. Instances without coordinates wait for `write_table`."""
        from featboost.report.slide_maps import has_coordinates

        is_located, paths = has_coordinates(instances.samples), instances.paths
        if not is_located.all():
            self._table_parts.append((instances.take(~is_located), bag_rows[~is_located]))
        if not is_located.any():
            return
        rows = np.flatnonzero(is_located)
        starts_slide = (paths[rows[1:]] != paths[rows[:-1]]) | (np.diff(bag_rows[rows]) != 0)
        used_names: set[str] = set()
        for slide_rows in np.split(rows, np.flatnonzero(starts_slide) + 1):
            # A slide that was given twice has every tile twice.
            coordinate_keys = instances.samples.coords[slide_rows] @ [2**32, 1]
            slide_rows = slide_rows[np.sort(np.unique(coordinate_keys, return_index=True)[1])]
            bag_row = int(bag_rows[slide_rows[0]])
            name = format_heat_map_name(self.bags, bag_row, paths[slide_rows[0]])
            # A patient's slides may share a name too.
            if name.casefold() in used_names:
                name += f"-{len(used_names)}"
            used_names.add(name.casefold())
            self._write_slide(model, bag_row, instances.take(slide_rows), name)

    def write_table(self) -> list[str]:
        """Write evidence.csv, if any instance has no coordinates. Returns notes on the maps."""
        if self._table_parts:
            instances = Predictions.concatenate([part for part, _ in self._table_parts])
            bag_rows = np.concatenate([rows for _, rows in self._table_parts])
            columns = {"bag": self.bags.paths[bag_rows], "path": instances.paths}
            if instances.samples.is_tile.any():
                columns["part"] = instances.samples.coords[:, 0]
            names = [f"p_{name}" for name in instances.classes] or ["evidence"]
            columns |= dict(zip(names, instances.outputs.T.round(8), strict=True))
            order = np.argsort(bag_rows, kind="stable")
            rows = zip(*(column[order].tolist() for column in columns.values()), strict=True)
            write_csv(self.output_directory / "evidence.csv", columns, rows)
        if not self._caveats:
            return []
        return [f"Of the heat maps of {len(self._caveats):,} slides: {min(self._caveats)}"]

    def _write_slide(self, model: Model, bag_row: int, tiles: Predictions, name: str) -> None:
        from featboost.report.slide_maps import write_slide_map

        bag, path = self.bags.take(np.array([bag_row])), self.output_directory / f"{name}.png"
        try:
            heat_map, caveat = write_slide_map(model, bag, tiles, path, self.include_images)
        except FeatboostError as error:
            self._caveats.append(f"There is none. {error.cause}")
            return
        self.file_names.setdefault(bag_row, []).append(path.name)
        if caveat:
            self._caveats.append(caveat)
        if self.retained_paths.get(bag_row) == tiles.paths[0]:
            self.retained_maps[bag_row] = tiles.paths[0], heat_map
