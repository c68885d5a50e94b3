"""Restriction of samples to regions of interest: masks of images and volumes, GeoJSON of slides."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featboost.config import DataOptions, PixelOptions
from featboost.errors import BadImageError, FeatboostError, Option, format_count, format_list
from featboost.images import WHOLE, describe_image, read_mask
from featboost.images.annotations import classify_tiles, read_regions
from featboost.images.arrays import SERIES_FILE
from featboost.images.formats import (
    UnsupportedImageError,
    strip_suffix,
    translate_read_errors,
)
from featboost.images.previews import dim_preview_tiles
from featboost.images.regions import check_mask_shape, find_masked_slices
from featboost.images.slides import open_slide
from featboost.images.volumes import open_volume
from featboost.samples.column_names import match_headers
from featboost.samples.image_files import MASK_HINT
from featboost.samples.mask_lookup import find_masks_beside
from featboost.samples.normalization import normalize_key, normalize_label, parse_labels
from featboost.samples.table import MASK_COLUMN, Samples, make_blank_array, make_string_array

# This value of `mask_column` selects the masks beside the images, even for a manifest.
AUTO_MASKS = "auto"
_GEOJSON_SUFFIXES = (".geojson", ".json")
_MAX_LISTED_FAILURES = 20


def apply_masks(samples: Samples, options: DataOptions, pixels: PixelOptions) -> Samples:
    """Record each image's masks in `MASK_COLUMN`, and retain only the masked slices of volumes."""
    if pixels.mask_column is None:
        return samples
    if (samples.coords[:, 1] >= 0).any():
        raise FeatboostError(
            f"{Option('mask_column')} applies to images and volumes, and {samples.source} contains "
            f"slides.\nFor slides, use {Option('roi_directory')}."
        )
    cells = _get_mask_cells(samples, pixels.mask_column)
    masks = make_blank_array(len(samples))
    is_retained = np.ones(len(samples), bool)
    failures = []
    names = samples.names
    for rows in _list_file_rows(samples):
        try:
            with translate_read_errors(names[rows[0]]):
                row_masks = _locate_masks(samples, rows, names[rows[0]], cells)
                if samples.coords[rows[0], 1] != WHOLE:
                    is_retained[rows] = _select_slices(samples, rows, row_masks)
            masks[rows] = ["\n".join(files) for files in row_masks]
        except BadImageError as error:
            failures.append(str(error))
            is_retained[rows] = False
    excluded_count = int((~is_retained & samples.is_slice).sum())
    samples = samples.assign_columns({MASK_COLUMN: masks})
    samples = _exclude_rows(samples, is_retained, failures, options)
    # The note that discovery wrote would misreport the masks as unused.
    notes = tuple(note for note in samples.notes if not note.endswith(MASK_HINT))
    mask_files = {file for cell in set(samples.columns[MASK_COLUMN]) for file in cell.splitlines()}
    samples = replace(samples, notes=(*notes, f"Applied {format_count(len(mask_files), 'mask')}."))
    if excluded_count:
        samples = samples.add_note(
            f"Excluded {format_count(excluded_count, 'slice')} with no mask."
        )
    return samples


def _list_file_rows(samples: Samples) -> list[NDArray[np.intp]]:
    return np.split(np.arange(len(samples)), samples.file_starts[1:])


def _get_mask_cells(samples: Samples, column: str) -> list[str] | None:
    """Return each row's cell in the manifest's mask column, or None to look beside the images."""
    if headers := match_headers(column, samples.columns):
        return [cell if normalize_label(cell) else "" for cell in samples.columns[headers[0]]]
    is_manifest = samples.schema.path_column is not None
    if is_manifest and column != AUTO_MASKS and samples.training_schema is None:
        raise FeatboostError(
            f"{Option('mask_column')}: {samples.source} has no column '{column}'.\nName its column "
            f"of mask paths, or use {Option('mask_column', AUTO_MASKS)} for masks beside the images."
        )
    return None


def _locate_masks(
    samples: Samples, rows: NDArray[np.intp], name: str, cells: list[str] | None
) -> list[list[str]]:
    """Return the mask files of each of `rows`, which are one image or volume."""
    if cells is None:
        marker = samples.coords[rows[0], 1]
        path = name if marker == SERIES_FILE else samples.paths[rows[0]]
        files = find_masks_beside(
            os.path.abspath(os.path.join(samples.root, path)), marker != WHOLE
        )
        row_masks = [files] * len(rows)
    else:
        paths = (cells[row].replace("\\", "/") for row in rows)
        row_masks = [[os.path.join(samples.root, path)] if path else [] for path in paths]
    if not any(row_masks):
        source = "beside it, such as NAME_mask.png" if cells is None else "in the manifest"
        raise UnsupportedImageError(f"has no mask {source}")
    for file in {file for files in row_masks for file in files}:
        if not os.path.isfile(file):
            raise UnsupportedImageError(f"has the mask {file}, which does not exist")
    return row_masks


def _select_slices(
    samples: Samples, rows: NDArray[np.intp], row_masks: list[list[str]]
) -> NDArray[np.bool_]:
    file = samples.get_file_path(rows[0])
    is_series = samples.coords[rows[0], 1] == SERIES_FILE
    volume = None if is_series else open_volume(file)
    size = describe_image(file)[1:3] if volume is None else volume.size
    if all(files == row_masks[0] for files in row_masks):
        is_masked = find_masked_slices(row_masks[0], size, len(rows), volume)
    else:
        # Each file of a series has its own two-dimensional mask, or none.
        is_masked = np.zeros(len(rows), bool)
        for index, files in enumerate(row_masks):
            for mask_file in files:
                mask = read_mask(mask_file)
                check_mask_shape(mask_file, mask.shape[::-1], size)
                is_masked[index] |= mask.any()
    if not is_masked.any():
        raise UnsupportedImageError(f"has an empty mask, {next(filter(None, row_masks))[0]}")
    return is_masked


def apply_annotations(samples: Samples, options: DataOptions, needs_labels: bool) -> Samples:
    """Retain the tiles inside each slide's GeoJSON regions, and label them if requested.

    Samples without labels take the regions' classes even without `roi_labels`, if `needs_labels`.
    """
    if options.roi_directory is None:
        if options.roi_labels:
            raise FeatboostError(f"{Option('roi_labels', True)} needs {Option('roi_directory')}.")
        if samples.training_schema and samples.training_schema.has_annotated_regions:
            return samples.add_note(
                "The model was trained on annotated regions, and is applied to all tissue. "
                f"{Option('roi_directory')} restricts it."
            )
        return samples
    files_by_name = _index_annotation_files(options.roi_directory)
    if not samples.tilings:
        raise FeatboostError(
            f"{Option('roi_directory')} applies to slides, and {samples.source} contains none.\n"
            f"For images and volumes, use {Option('mask_column')}."
        )
    classes = make_blank_array(len(samples))
    is_retained = np.ones(len(samples), bool)
    failures = []
    previews = dict(samples.previews)
    used_files: dict[str, str] = {}
    for rows in _list_file_rows(samples):
        if samples.coords[rows[0], 1] < 0:
            continue
        path = samples.paths[rows[0]]
        try:
            with translate_read_errors(path):
                file = _find_annotation_file(path, files_by_name, options.roi_directory)
                if used_files.setdefault(file, path) != path:
                    raise FeatboostError(
                        f"{file} matches both {used_files[file]} and {path}.\nPut each slide's "
                        f"GeoJSON at the slide's relative path in {options.roi_directory}."
                    )
                tile_classes = _classify_slide(samples, rows, file)
        except BadImageError as error:
            failures.append(str(error))
            is_retained[rows] = False
            continue
        is_retained[rows] = [name is not None for name in tile_classes]
        classes[rows] = [name or "" for name in tile_classes]
        if path in previews:
            cells = samples.coords[rows][~is_retained[rows]] // int(samples.tilings[path].side)
            previews[path] = dim_preview_tiles(
                previews[path], _get_grid_shape(samples, rows[0]), cells
            )
    samples = replace(samples, previews=previews).update_schema(has_annotated_regions=True)
    if options.roi_labels and not classes.any():
        raise FeatboostError(
            f"{Option('roi_labels', True)}: no region in {options.roi_directory} has a class.\n"
            "Classify the annotations in QuPath, and export them again."
        )
    if options.roi_labels or (needs_labels and classes.any() and not samples.labels.any()):
        labels = make_string_array(parse_labels(classes.tolist(), options.roi_directory))
        samples = replace(samples, labels=labels)
        samples = samples.update_schema(label_source="regions", label_column=None)
    excluded_count = int((~is_retained).sum())
    samples = _exclude_rows(samples, is_retained, failures, options)
    return samples.add_note(f"Excluded {format_count(excluded_count, 'tile')} outside the regions.")


def _index_annotation_files(directory: str) -> Mapping[str, str]:
    """Map the case-folded relative path of each GeoJSON file, without its extension, to the file."""
    directory = os.path.expanduser(directory)
    if not os.path.isdir(directory):
        raise FeatboostError(f"{Option('roi_directory', directory)} is not a directory.")
    files = {}
    for suffix in reversed(_GEOJSON_SUFFIXES):
        for file in Path(directory).rglob(f"*{suffix}", case_sensitive=False):
            key = file.relative_to(directory).as_posix()[: -len(suffix)]
            files[normalize_key(key)] = str(file)
    return files


def _find_annotation_file(path: str, files_by_name: Mapping[str, str], directory: str) -> str:
    name = os.path.basename(path)
    for candidate in (path, name):
        stem = strip_suffix(candidate)
        for key in (candidate, stem, stem.removesuffix(".ome")):
            if file := files_by_name.get(normalize_key(key)):
                return file
    raise UnsupportedImageError(
        f"has no annotation file {strip_suffix(name)}.geojson in {directory}"
    )


def _classify_slide(samples: Samples, rows: NDArray[np.intp], file: str) -> list[str | None]:
    extent = int(samples.tilings[samples.paths[rows[0]]].side)
    origin = open_slide(samples.get_file_path(rows[0])).origin
    tile_classes = classify_tiles(read_regions(file), samples.coords[rows], extent, origin)
    if all(name is None for name in tile_classes):
        raise UnsupportedImageError(
            f"has no tissue tile inside the polygons of {file}, whose coordinates must be "
            "full-resolution pixels"
        )
    return tile_classes


def _get_grid_shape(samples: Samples, row: int) -> tuple[int, int]:
    width, height = open_slide(samples.get_file_path(row)).size
    extent = int(samples.tilings[samples.paths[row]].side)
    return height // extent, width // extent


def _exclude_rows(
    samples: Samples, is_retained: NDArray[np.bool_], failures: list[str], options: DataOptions
) -> Samples:
    if failures and not (options.skip_bad and is_retained.any()):
        lines = failures[:_MAX_LISTED_FAILURES]
        if len(failures) > len(lines):
            lines.append(f"... and {len(failures) - len(lines):,} more.")
        hint = (
            f", or use {Option('skip_bad', True)} to exclude such files"
            if is_retained.any()
            else ""
        )
        raise BadImageError("\n".join([*lines, f"Correct the regions of interest{hint}."]))
    if failures:
        details = format_list((failure.rstrip(".") for failure in failures), 3)
        samples = samples.add_note(f"Skipped {format_count(len(failures), 'file')}: {details}.")
    return samples.subset(is_retained)
