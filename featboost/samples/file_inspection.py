"""Expansion of files to rows by their content: slides to tiles, and volumes to slices."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from featboost.config import DataOptions, PixelOptions
from featboost.errors import BadImageError, FeatboostError, Option, format_count, format_list
from featboost.images.arrays import FRAME, SERIES_FILE, WHOLE
from featboost.images.dicom_headers import DicomHeader, read_dicom_header
from featboost.images.formats import RASTER_SUFFIXES, is_dicom, translate_read_errors
from featboost.images.profiles import DecoderProfile, get_decoder_profile
from featboost.images.slides import FileKind, detect_file_kind, open_slide
from featboost.images.tiff_metadata import PLAUSIBLE_MPP, is_plausible_mpp
from featboost.images.volumes import open_volume
from featboost.samples.dicom_series import (
    find_non_images,
    group_series,
    group_slide_levels,
    make_volume_names,
)
from featboost.samples.leakage_groups import record_links
from featboost.samples.normalization import normalize_key, normalize_label
from featboost.samples.pseudonyms import assign_dicom_patients
from featboost.samples.table import GroupIdSource, Samples, Tiling, make_blank_array

# A slide that retains fewer tiles than both limits is reported.
_MIN_TILE_COUNT = 20
_MIN_TILE_FRACTION = 0.02


@dataclass(frozen=True)
class _Bag:
    """The tiles of one slide or the slices of one volume: each one's input row and coords."""

    rows: list[int]
    coords: NDArray[np.int64]
    name: str


@dataclass
class _Expansion:
    """The bags that replace input rows. A row with an empty list of bags is dropped."""

    bags: dict[int, list[_Bag]] = field(default_factory=dict)
    ids: dict[GroupIdSource, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    tilings: dict[str, Tiling] = field(default_factory=dict)
    previews: dict[str, bytes] = field(default_factory=dict)
    sparse_slides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pen_marked_count: int = 0
    blurred_count: int = 0

    def drop_rows(self, rows: list[int]) -> None:
        self.bags.update((row, []) for row in rows)


def inspect_files(
    samples: Samples, options: DataOptions, pixels: PixelOptions, ids: bool
) -> Samples:
    """Return one row per image, tile and slice. With `ids`, DICOM patient ids are assigned.

    A file that cannot be opened retains its single row, so that decoding reports it.
    """
    kinds, headers = _classify_files(samples, pixels.decoder)
    if ids:
        patient_ids = {row: header.ids for row, header in headers.items()}
        samples = assign_dicom_patients(samples, patient_ids)
    expansion = _Expansion()
    profile = get_decoder_profile(pixels.decoder)
    if profile.groups_dicom_files:
        headers = _exclude_non_images(samples, headers, profile, expansion)
        for base_row, *other_rows in group_slide_levels(samples, headers):
            kinds[base_row] = "slide"
            expansion.drop_rows(other_rows)
        _expand_series(samples, headers, profile, expansion)
    for row, kind in kinds.items():
        if kind == "image" or row in expansion.bags:
            continue
        with suppress(BadImageError), translate_read_errors(samples.get_file_path(row)):
            if kind == "slide":
                _expand_slide(samples, row, options, pixels, expansion)
            else:
                _expand_volume_file(samples, row, pixels, expansion)
    return _apply_expansion(samples, expansion)


def split_mixed_label_series(samples: Samples) -> Samples:
    """Convert each series whose files differ in label to single images of one group."""
    rows = np.flatnonzero((samples.coords[:, 1] == SERIES_FILE) & (samples.labels != ""))
    names = samples.names
    pairs = set(zip(names[rows], samples.labels[rows], strict=True))
    label_counts = Counter(name for name, _ in pairs)
    mixed_names = {name for name, count in label_counts.items() if count > 1}
    if not mixed_names:
        return samples
    is_mixed = np.array([name in mixed_names for name in names])
    volume_ids = np.where(is_mixed, "", samples.ids[GroupIdSource.VOLUME])
    samples = record_links(samples).assign_ids(GroupIdSource.VOLUME, volume_ids)
    return replace(samples, coords=np.where(is_mixed[:, None], WHOLE, samples.coords))


def _classify_files(
    samples: Samples, decoder: int
) -> tuple[dict[int, FileKind], dict[int, DicomHeader]]:
    kinds: dict[int, FileKind] = {}
    headers: dict[int, DicomHeader] = {}
    for row, path in enumerate(samples.paths):
        if path.lower().endswith(RASTER_SUFFIXES):
            continue
        file = samples.get_file_path(row)
        with suppress(BadImageError), translate_read_errors(file):
            kinds[row] = detect_file_kind(file, decoder)
            if kinds[row] == "image" and is_dicom(file):
                headers[row] = read_dicom_header(file)
                kinds[row] = "stack" if headers[row].frame_count > 1 else "image"
    return kinds, headers


def _exclude_non_images(
    samples: Samples,
    headers: dict[int, DicomHeader],
    profile: DecoderProfile,
    expansion: _Expansion,
) -> dict[int, DicomHeader]:
    """Drop and count the non-image DICOM objects, and return the other headers."""
    reasons = find_non_images(headers, profile)
    if not reasons:
        return headers
    counts = format_list(
        f"{reason} {count:,}" for reason, count in Counter(reasons.values()).items()
    )
    details = f"({counts}): {format_list(samples.paths[list(reasons)], 3)}."
    if len(reasons) == len(samples):
        raise FeatboostError(
            f"These DICOM files are not images to classify {details}\nPass the scans or slides."
        )
    expansion.drop_rows(list(reasons))
    expansion.notes.append(f"Excluded {format_count(len(reasons), 'DICOM file')} {details}")
    return {row: header for row, header in headers.items() if row not in reasons}


def _expand_series(
    samples: Samples,
    headers: dict[int, DicomHeader],
    profile: DecoderProfile,
    expansion: _Expansion,
) -> None:
    series = group_series(samples, headers, profile)
    volumes = [rows for parts in series for rows in parts if len(rows) > 1]
    for rows, name in zip(volumes, make_volume_names(samples, volumes), strict=True):
        expansion.drop_rows(rows)
        expansion.bags[min(rows)] = [
            _Bag(rows, _make_slice_coords(0, len(rows), SERIES_FILE), name)
        ]
    for parts in series:
        if len(parts) > 1:
            link = samples.paths[parts[0][0]]
            expansion.ids[GroupIdSource.RECORDED_LINKS].update(
                (row, link) for rows in parts for row in rows
            )


def _expand_volume_file(
    samples: Samples, row: int, pixels: PixelOptions, expansion: _Expansion
) -> None:
    path = samples.paths[row]
    slice_counts = open_volume(samples.get_file_path(row), pixels.decoder).slice_counts
    bags = []
    start = 0
    for number, count in enumerate(slice_counts, 1):
        name = f"{path}#{number}" if len(slice_counts) > 1 else path
        bags.append(_Bag([row] * count, _make_slice_coords(start, count, FRAME), name))
        start += count
    expansion.bags[row] = bags
    if len(bags) > 1:
        # The volumes of one file are of one patient, even if no id says so.
        expansion.ids[GroupIdSource.RECORDED_LINKS][row] = path


def _make_slice_coords(start: int, count: int, marker: int) -> NDArray[np.int64]:
    return np.column_stack([np.arange(start, start + count), np.full(count, marker)])


def _expand_slide(
    samples: Samples, row: int, options: DataOptions, pixels: PixelOptions, expansion: _Expansion
) -> None:
    path = samples.paths[row]
    manifest_mpp = _parse_manifest_mpp(samples, row)
    expansion.ids[GroupIdSource.SLIDE][row] = path
    slide = open_slide(samples.get_file_path(row))
    given_mpp = manifest_mpp or (0 if slide.mpp else options.slide_mpp or 0)

    def record_tiling(extent: int) -> None:
        mpp = given_mpp or slide.mpp
        expansion.tilings[path] = Tiling(extent, pixels.tile_size, mpp, is_given=bool(given_mpp))

    # If tissue detection fails, decoding needs the same mpp to report the same cause.
    record_tiling(0)
    tissue = slide.find_tissue_tiles(pixels, given_mpp)
    record_tiling(slide.compute_tile_extent(pixels, given_mpp))
    tile_count = len(tissue.corners)
    expansion.bags[row] = [_Bag([row] * tile_count, tissue.corners, "")]
    expansion.previews[path] = tissue.preview
    expansion.pen_marked_count += tissue.pen_marked_count
    expansion.blurred_count += tissue.blurred_count
    if tile_count < min(_MIN_TILE_COUNT, _MIN_TILE_FRACTION * tissue.total_tile_count):
        expansion.sparse_slides.append(
            f"{path} ({tile_count} of {tissue.total_tile_count:,} tiles)"
        )


def _parse_manifest_mpp(samples: Samples, row: int) -> float:
    """Return the value of the manifest's mpp column, or 0 if there is none."""
    columns = (column for name, column in samples.columns.items() if normalize_key(name) == "mpp")
    text = normalize_label(next((column[row] for column in columns), ""))
    if not text:
        return 0
    with suppress(ValueError):
        if is_plausible_mpp(mpp := float(text.replace(",", "."))):
            return mpp
    raise FeatboostError(
        f"{samples.source} gives {samples.paths[row]} an mpp of '{text}'.\nUse microns per pixel, "
        f"from {PLAUSIBLE_MPP[0]} to {PLAUSIBLE_MPP[1]}: about 0.25 at 40×."
    )


def _apply_expansion(samples: Samples, expansion: _Expansion) -> Samples:
    for source, ids in expansion.ids.items():
        column = samples.ids.get(source, make_blank_array(len(samples))).copy()
        column[list(ids)] = list(ids.values())
        samples = samples.assign_ids(source, column)
    notes = [*samples.notes, *expansion.notes]
    if expansion.pen_marked_count or expansion.blurred_count:
        notes.append(
            f"Excluded {format_count(expansion.pen_marked_count, 'tile')} with pen marks and "
            f"{format_count(expansion.blurred_count, 'blurred tile')}. "
            f"{Option('keep_artifacts', True)} retains them."
        )
    if expansion.sparse_slides:
        notes.append(f"Almost no tissue was found in {format_list(expansion.sparse_slides)}.")
    samples = replace(
        samples, tilings=expansion.tilings, previews=expansion.previews, notes=tuple(notes)
    )
    if not expansion.bags:
        return samples
    bags = [
        bag
        for row in range(len(samples))
        for bag in expansion.bags.get(row, [_Bag([row], samples.coords[row : row + 1], "")])
    ]
    expanded = samples.subset([row for bag in bags for row in bag.rows])
    expanded = replace(expanded, coords=np.concatenate([bag.coords for bag in bags]))
    if not any(bag.name for bag in bags):
        return expanded
    return expanded.assign_ids(GroupIdSource.VOLUME, (bag.name for bag in bags for _ in bag.rows))
