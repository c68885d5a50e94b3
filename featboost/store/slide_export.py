"""Write a store as the per-slide feature files and tables that CLAM, TRIDENT and STAMP read."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.images.formats import strip_suffix
from featboost.samples import Samples, write_csv
from featboost.samples.bags import FileIndex
from featboost.samples.filename_ids import assign_filename_ids
from featboost.samples.leakage_groups import compute_group_names, record_links
from featboost.samples.table import Tiling
from featboost.store.card import Features
from featboost.store.feature_files import (
    MICRONS_AT_1X,
    NO_COORDS_ATTRIBUTE,
)
from featboost.store.hdf5_io import create_hdf5
from featboost.store.reader import FeatureStore
from featboost.store.slide_identity import list_slide_identities
from featboost.store.torch_files import write_torch_tensor
from featboost.system import write_atomically

Layout = Literal["clam", "trident", "stamp"]
type _Attributes = dict[str, str | float]
type _Columns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class _Geometry:
    """The factor from a store's coords to a layout's unit, and the attributes that its loader reads.

    `scale` is None if the store has no coords for the slide.
    """

    scale: float | None
    attributes: _Attributes


def write_slide_files(store: FeatureStore, directory: Path, layout: Layout) -> None:
    """Write one file per slide, volume or image, labels.csv, and the tables that `layout` needs."""
    if layout not in get_args(Layout):
        raise FeatboostError(f"Unknown layout '{layout}'. {suggest_name(layout, get_args(Layout))}")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise FeatboostError(
            f"{directory} exists and is not empty.\nChoose another {Option('output')}."
        )
    start_indices = store.samples.file_starts
    files = FileIndex.from_samples(store.samples).samples
    slides = record_links(assign_filename_ids(files, None)).subset(files.file_starts)
    # Regions can give a slide's tiles different labels, and then the slide has none.
    is_other_label = store.labels != np.repeat(
        slides.labels, np.diff(start_indices, append=len(store))
    )
    is_mixed = np.logical_or.reduceat(is_other_label, start_indices)
    slides = replace(slides, labels=np.where(is_mixed, "", slides.labels))
    slide_ids = _make_slide_ids(slides, store.path, layout)
    slide_rows = np.split(np.arange(len(store)), start_indices[1:])
    # Computed first, so that an error leaves no partial output.
    geometries = [
        _compute_geometry(_get_tiling(store, rows), layout, store.paths[rows[0]])
        for rows in slide_rows
    ]
    groups = compute_group_names(slides).tolist()
    identities = list_slide_identities(slides, groups)
    network = store.card.network
    extractor = network.weights if store.card.is_imported else network.backbone
    hdf5_directory = directory / "h5_files" if layout == "clam" else directory
    for index, (slide_id, rows) in enumerate(zip(slide_ids, slide_rows, strict=True)):
        features = store.read(rows)
        identity = identities[index].to_attributes()
        write_file = _write_stamp_file if layout == "stamp" else _write_clam_file
        path = hdf5_directory / f"{slide_id}.h5"
        coords = np.maximum(store.coords[rows], 0)
        write_file(path, features, coords, geometries[index], extractor, identity)
        if layout == "clam":
            with write_atomically(directory / "pt_files" / f"{slide_id}.pt") as temporary_path:
                write_torch_tensor(temporary_path, features)
    _write_tables(directory, slides, slide_ids, groups, layout)


def _make_slide_ids(slides: Samples, store_path: Path, layout: Layout) -> list[str]:
    slide_ids = [strip_suffix(Path(name).name) for name in slides.names]
    counts = Counter(slide_id.casefold() for slide_id in slide_ids)
    if repeated := [slide_id for slide_id, count in counts.items() if count > 1]:
        raise FeatboostError(
            f"Files of {store_path} share a name ({format_list(repeated)}), and this layout identifies a "
            "slide by its name alone.\nRename them, or export to a .parquet file."
        )
    # CLAM parses a numeric column as numbers, and would open 7.pt for the slide 007.
    is_numeric = all(re.fullmatch(r"\d+(\.\d+)?", slide_id) for slide_id in slide_ids)
    if layout == "clam" and is_numeric and any(re.search(r"^0\d|\.", name) for name in slide_ids):
        return [f"slide_{slide_id}" for slide_id in slide_ids]
    return slide_ids


def _write_stamp_file(
    path: Path,
    features: Features,
    coords: NDArray[np.int64],
    geometry: _Geometry,
    extractor: str,
    identity: Mapping[str, object],
) -> None:
    with write_atomically(path) as temporary_path, create_hdf5(temporary_path) as file:
        file["feats"] = features
        if geometry.scale is None:
            # STAMP accepts a file without coords only under this name. It is a link, not a copy.
            file["patch_embeddings"] = file["feats"]
        else:
            file["coords"] = coords * float(geometry.scale)
        file.attrs.update(geometry.attributes, extractor=extractor, feat_type="tile", **identity)


def _write_clam_file(
    path: Path,
    features: Features,
    coords: NDArray[np.int64],
    geometry: _Geometry,
    extractor: str,
    identity: Mapping[str, object],
) -> None:
    """Write the HDF5 format that CLAM and TRIDENT share, whose loaders both require `coords`."""
    with write_atomically(path) as temporary_path, create_hdf5(temporary_path) as file:
        file["features"] = features
        file["features"].attrs["encoder"] = extractor
        file["coords"] = np.rint(coords * (geometry.scale or 1)).astype(np.int64)
        file["coords"].attrs.update(geometry.attributes, name=path.stem)
        file.attrs.update(identity)
        if geometry.scale is None:
            file.attrs[NO_COORDS_ATTRIBUTE] = True


def _write_tables(
    directory: Path, slides: Samples, slide_ids: list[str], groups: list[str], layout: Layout
) -> None:
    def write_table(name: str, columns: _Columns, extra_columns: _Columns) -> None:
        headers = {header.casefold() for header in columns}
        table = dict(columns)
        for header, values in extra_columns.items():
            if header.casefold() not in headers:
                table[header] = values
        write_csv(directory / name, table, zip(*table.values(), strict=True))

    file_names = [f"{slide_id}.h5" for slide_id in slide_ids]
    labels = slides.labels.tolist()
    extra_columns = {header: values.tolist() for header, values in slides.columns.items()}
    if slides.schema.label_column:  # A model looks for its outcome under the original header.
        for header in slides.schema.label_column.split("|"):
            extra_columns.setdefault(header, labels)
    write_table(
        "labels.csv",
        {"path": file_names, "label": labels, "group": groups, "split": slides.splits.tolist()},
        extra_columns,
    )
    if layout == "clam":
        columns = {"case_id": groups, "slide_id": slide_ids, "label": labels}
        write_table("dataset.csv", columns, extra_columns)
    elif layout == "stamp":
        write_table("slide_table.csv", {"PATIENT": groups, "FILENAME": file_names}, {})
        patients = list(dict.fromkeys(groups))
        patient_labels = _reduce_by_group(labels, groups)
        write_table(
            "clini_table.csv",
            {"PATIENT": patients, "label": patient_labels},
            {header: _reduce_by_group(cells, groups) for header, cells in extra_columns.items()},
        )
        unlabelled_patients = set(compress(patients, map(not_, patient_labels)))
        if conflicts := sorted(unlabelled_patients.intersection(compress(groups, labels))):
            warnings.warn(
                "STAMP takes one label per patient, so clini_table.csv has none for those whose "
                f"slides disagree: {format_list(conflicts)}. labels.csv has every slide's label.",
                stacklevel=4,
            )


def _reduce_by_group(values: Sequence[str], groups: Sequence[str]) -> list[str]:
    """Return each group's value, or "" where its slides disagree. STAMP has one row per patient."""
    distinct_values: dict[str, set[str]] = {group: set() for group in groups}
    for group, value in zip(groups, values, strict=True):
        if value:
            distinct_values[group].add(value)
    return [cells.pop() if len(cells) == 1 else "" for cells in distinct_values.values()]


def _get_tiling(store: FeatureStore, rows: NDArray[np.intp]) -> Tiling:
    if tiling := store.samples.tilings.get(store.paths[rows[0]]):
        return tiling
    if store.card.is_imported:
        return Tiling(0, 0, 0)
    pixels = store.card.pixels
    return Tiling(pixels.tile_size, pixels.tile_size, pixels.mpp)  # An image counts as one tile.


def _compute_geometry(tiling: Tiling, layout: Layout, slide_path: str) -> _Geometry:
    if tiling.unit == "none":
        return _Geometry(None, {})
    unit = "um" if layout == "stamp" else "px"
    if tiling.unit != unit and not tiling.mpp:
        raise FeatboostError(
            f"The coords of {slide_path} are in {tiling.unit} with no resolution, and the {layout} "
            f"layout needs {unit}.\nImport it again with {Option('slide_mpp')}."
        )
    scale = 1.0
    if tiling.unit != unit:
        scale = tiling.mpp if unit == "um" else 1 / tiling.mpp
    side = tiling.side * scale
    attributes: _Attributes = {"mpp": tiling.mpp} if tiling.mpp else {}
    if layout == "stamp":
        if not side:  # Neither an attribute nor a second tile gives the size that STAMP requires.
            return _Geometry(None, {})
        attributes |= {"unit": "um", "tile_size_um": side}
        attributes["tile_size_px"] = tiling.pixels or round(side / (tiling.mpp or 1))
    elif side:
        attributes |= _get_patch_attributes(tiling, side, layout)
    return _Geometry(scale, attributes)


def _get_patch_attributes(tiling: Tiling, side: float, layout: Layout) -> _Attributes:
    """Return the attributes of `coords` for tiles of `side` level-0 pixels."""
    # CLAM reads `patch_size` at `patch_level`, and TRIDENT at `target_magnification`.
    patch_size = round(side) if layout == "clam" else tiling.pixels or round(side)
    attributes: _Attributes = {
        "patch_size": patch_size,
        "patch_size_level0": round(side),
        "overlap": 0,
    }
    if layout == "clam":
        attributes["patch_level"] = 0
    if tiling.mpp:
        magnification = MICRONS_AT_1X / tiling.mpp
        if magnification > 8:  # Objectives are nominally 10×, 20× or 40×.
            magnification = round(magnification / 10) * 10
        attributes["level0_magnification"] = magnification
        attributes["target_magnification"] = magnification * patch_size / side
    return attributes
