"""Build a table of samples from a directory of per-slide feature files."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec import structs
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.images import WHOLE, compute_content_hash
from featboost.images.formats import strip_suffix
from featboost.samples import Samples
from featboost.samples.identity import assign_identities, hash_features
from featboost.samples.table import GroupIdSource, Tiling
from featboost.samples.traversal import walk_directory
from featboost.store.card import UNKNOWN, ExtractorCard, Features
from featboost.store.feature_files import (
    FEATURE_SUFFIXES,
    HDF5_SUFFIXES,
    MICRONS_AT_1X,
    FeatureFile,
    UnreadableFeatureFileError,
    decode_attribute,
    read_feature_file,
)
from featboost.store.slide_identity import SlideIdentity

_MAX_LISTED_FILES = 50
# STAMP 1 wrote `feats` with no attributes, and coords in units of 256 µm per 224 px.
_STAMP_1_TILING = Tiling(256, 224, 0, "um")

_NO_TILES = "no tiles"
_OTHER_FORMAT = "the slide is imported from another format"
_ONLY_COORDS = "tile coordinates only, of a slide that is imported"
_NO_FEATURES = "tile coordinates only, and the slide has no feature file"
_NOT_FEATURES = "not a feature file"


@dataclass(frozen=True)
class ImportedSlides:
    """The arguments of `write_store` for a directory of feature files.

    `samples.notes` report the files that are not imported. `exported_groups` holds the group
    that `export` wrote to its tables for each file, or "" for another tool's file.
    """

    samples: Samples
    card: ExtractorCard
    blocks: Iterator[Features]
    exported_groups: list[str]


@dataclass
class _DirectoryScan:
    """What `_scan_directory` has read so far. Every path is relative to the directory."""

    slides: dict[str, Samples] = field(default_factory=dict)
    exported_groups: dict[str, str] = field(default_factory=dict)
    # Maps (extractor, feature count) to an example path.
    extractors: dict[tuple[str, int], str] = field(default_factory=dict)
    slide_embedding_path: str = ""
    coords_attributes: dict[str, Mapping[str, object]] = field(default_factory=dict)
    unused_reasons: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def read_slide_files(
    directory: Path, slide_mpp: float | None, skip_bad: bool, label_tables: Collection[str] = ()
) -> ImportedSlides:
    """Read every feature file below `directory` as one slide.

    `label_tables` are read by the caller, and so are not reported as unused.
    """
    scan = _scan_directory(directory, label_tables)
    _match_coords_files(scan)
    _check_has_slides(scan, directory, skip_bad)
    card = _build_card(scan, directory)
    samples = Samples.concatenate(list(scan.slides.values()))
    tilings = {
        path: _apply_slide_mpp(slide.tilings[path], slide.coords, slide_mpp)
        for path, slide in scan.slides.items()
    }
    samples = replace(samples, tilings=tilings, notes=_describe_unused_files(scan))
    exported_groups = [scan.exported_groups[path] for path in scan.slides]
    return ImportedSlides(samples, card, _iter_features(directory, scan.slides), exported_groups)


def compute_stride(coords: NDArray[np.int64]) -> float:
    """Return the most common distance between adjacent tiles, or 0 for a single tile."""
    gaps = np.concatenate([np.diff(np.unique(column)) for column in coords.T])
    values, counts = np.unique(gaps, return_counts=True)
    return float(values[counts.argmax()]) if len(gaps) else 0


def _scan_directory(directory: Path, label_tables: Collection[str]) -> _DirectoryScan:
    table_paths = {Path(table).expanduser().resolve() for table in label_tables}
    paths = [
        "/".join([*levels, name])
        for levels, names in walk_directory(str(directory), lambda entry: True)
        for name in names
    ]
    scan = _DirectoryScan()
    slide_keys: set[tuple[str, str]] = set()
    content_keys: set[tuple[str, int]] = set()
    # HDF5 files come first because they have the coords.
    for path in sorted(paths, key=lambda path: (not path.lower().endswith(HDF5_SUFFIXES), path)):
        if not path.lower().endswith(FEATURE_SUFFIXES):
            if (directory / path).resolve() not in table_paths:
                scan.unused_reasons[path] = _NOT_FEATURES
            continue
        is_hdf5 = path.lower().endswith(HDF5_SUFFIXES)
        slide_key = _get_slide_key(path)
        if not is_hdf5 and slide_key in slide_keys:
            scan.unused_reasons[path] = _OTHER_FORMAT
            continue
        slide = _read_slide(scan, directory, path)
        if slide is None:
            continue
        content_key = (slide_key[1], int(slide.identities[0]))
        if is_hdf5:
            slide_keys.add(slide_key)
            content_keys.add(content_key)
        elif content_key in content_keys:
            scan.unused_reasons[path] = _OTHER_FORMAT
            continue
        scan.slides[path] = slide
    scan.slides = dict(sorted(scan.slides.items()))
    return scan


def _get_slide_key(path: str) -> tuple[str, str]:
    """Return (directory, slide name), which are equal for CLAM's two files of one slide."""
    parent, name = posixpath.split(path)
    if posixpath.basename(parent) in ("h5_files", "pt_files"):
        parent = posixpath.dirname(parent)
    return parent, strip_suffix(name)


def _read_slide(scan: _DirectoryScan, directory: Path, path: str) -> Samples | None:
    """Return the rows of one file, or record in `scan` why it has none."""
    try:
        file = read_feature_file(directory / path)
        identity = SlideIdentity.from_attributes(file.attributes)
    except msgspec.DecodeError:
        scan.errors[path] = f"{directory / path} has a corrupt featboost_identity attribute."
        return None
    except UnreadableFeatureFileError as error:
        scan.errors[path] = str(error)
        return None
    if file.features is None:
        scan.coords_attributes[path] = file.attributes
        return None
    if not len(file.features):
        scan.unused_reasons[path] = _NO_TILES
        return None
    row_count, feature_count = file.features.shape
    scan.extractors[file.extractor, feature_count] = path
    if file.is_slide_embedding:
        scan.slide_embedding_path = path

    file_hash = compute_content_hash(str(directory / path)).encode()
    hashes = [xxhash.xxh3_128_hexdigest(b"%b %d" % (file_hash, row)) for row in range(row_count)]
    slide = Samples.from_paths(str(directory.absolute()), [path] * row_count, hashes=hashes)
    slide = identity.apply_to_rows(slide.assign_ids(GroupIdSource.SLIDE, [path] * row_count))
    scan.exported_groups[path] = identity.group_name
    coords, tiling = _get_coords_and_tiling(file, row_count)
    slide = replace(slide, coords=coords, tilings={path: tiling})
    return assign_identities(slide, hash_features(file.features))


def _get_coords_and_tiling(file: FeatureFile, row_count: int) -> tuple[NDArray[np.int64], Tiling]:
    if file.coords is None:
        tile_indices = np.column_stack([np.arange(row_count), np.zeros(row_count, np.int64)])
        return tile_indices if row_count > 1 else np.full((1, 2), WHOLE), Tiling(0, 0, 0, "none")
    coords = np.maximum(np.rint(file.coords), 0).astype(np.int64)
    tiling = _parse_tiling(file.attributes)
    is_unitless_stamp_file = file.feature_key == "feats" and tiling == Tiling(0, 0, 0)
    if is_unitless_stamp_file and compute_stride(coords) == _STAMP_1_TILING.pixels:
        microns = coords * _STAMP_1_TILING.side / _STAMP_1_TILING.pixels
        return np.rint(microns).astype(np.int64), _STAMP_1_TILING
    return coords, tiling


def _parse_tiling(attributes: Mapping[str, object]) -> Tiling:
    def get_number(*names: str) -> float:
        values = (attributes[name] for name in names if name in attributes)
        return next((float(value) for value in values if isinstance(value, np.number)), 0)

    if "tile_size_um" in attributes or decode_attribute(attributes.get("unit")) == "um":
        side = get_number("tile_size_um", "tile_size")
        return Tiling(side, int(get_number("tile_size_px")), get_number("mpp"), "um")
    side = get_number("patch_size_level0")
    # CLAM's `patch_size` is in pixels of `patch_level`, whose downsampling it does not record.
    if not side and not get_number("patch_level"):
        side = get_number("patch_size")
    magnification = get_number("level0_magnification")
    mpp = get_number("mpp") or (magnification and MICRONS_AT_1X / magnification)
    return Tiling(side, int(get_number("patch_size")), mpp)


def _apply_slide_mpp(tiling: Tiling, coords: NDArray[np.int64], slide_mpp: float | None) -> Tiling:
    if not slide_mpp or tiling.mpp or tiling.unit == "none":
        return tiling
    return structs.replace(tiling, mpp=slide_mpp, side=tiling.side or compute_stride(coords))


def _match_coords_files(scan: _DirectoryScan) -> None:
    """Classify the coordinate-only files, and take the tile size that CLAM records only there."""
    paths_by_name = defaultdict(list)
    for path in scan.slides:
        paths_by_name[_get_slide_key(path)[1]].append(path)
    for coords_path, attributes in scan.coords_attributes.items():
        name = _get_slide_key(coords_path)[1]
        paths = paths_by_name[name] or paths_by_name[name.removesuffix("_patches")]
        scan.unused_reasons[coords_path] = _ONLY_COORDS if paths else _NO_FEATURES
        if len(paths) == 1 and scan.slides[paths[0]].tilings[paths[0]] == Tiling(0, 0, 0):
            tilings = {paths[0]: _parse_tiling(attributes)}
            scan.slides[paths[0]] = replace(scan.slides[paths[0]], tilings=tilings)


def _check_has_slides(scan: _DirectoryScan, directory: Path, skip_bad: bool) -> None:
    if scan.errors and not (skip_bad and scan.slides):
        lines = list(scan.errors.values())[:_MAX_LISTED_FILES]
        if len(scan.errors) > len(lines):
            lines.append(f"... and {len(scan.errors) - len(lines):,} more.")
        lines.append(
            f"Recreate these files, move them elsewhere, or use {Option('skip_bad', True)}."
        )
        raise FeatboostError("\n".join(lines))
    if scan.slides:
        return
    if scan.coords_attributes:
        raise FeatboostError(
            f"{directory} has tile coordinates but no `features`: {format_list(scan.coords_attributes)}."
            "\nRun the tool's feature extraction, and import its output directory."
        )
    if _NO_TILES in scan.unused_reasons.values():
        raise FeatboostError(
            f"Every feature file in {directory} is empty.\nCheck the tool's tissue segmentation."
        )
    raise FeatboostError(
        f"{directory} has no {format_list(FEATURE_SUFFIXES)} files.\n"
        "Pass the directory of per-slide features."
    )


def _build_card(scan: _DirectoryScan, directory: Path) -> ExtractorCard:
    names = {name for name, _ in scan.extractors} - {"", UNKNOWN}
    feature_counts = {feature_count for _, feature_count in scan.extractors}
    if len(names) > 1 or len(feature_counts) > 1:
        descriptions = (
            f"{name or 'unnamed'} with {feature_count} features in {path}"
            for (name, feature_count), path in scan.extractors.items()
        )
        raise FeatboostError(
            f"{directory} mixes extractors: {format_list(descriptions)}.\n"
            "Pass the directory of one extractor."
        )
    tile_paths = [path for path, slide in scan.slides.items() if len(slide) > 1]
    if scan.slide_embedding_path and tile_paths:
        raise FeatboostError(
            f"{directory} mixes slide embeddings ({scan.slide_embedding_path}) and tile features "
            f"({tile_paths[0]}).\nPass the directory of one kind."
        )
    return ExtractorCard.from_imported_features(feature_counts.pop(), *names)


def _describe_unused_files(scan: _DirectoryScan) -> tuple[str, ...]:
    notes = []
    for reason in (_NO_TILES, _NO_FEATURES, _OTHER_FORMAT, _ONLY_COORDS, _NOT_FEATURES):
        if paths := [path for path, actual in scan.unused_reasons.items() if actual == reason]:
            # The other reasons lose no slide, and can apply to every slide of a study.
            max_count = len(paths) if reason in (_NO_TILES, _NO_FEATURES) else _MAX_LISTED_FILES
            notes.append(
                f"Skipped {format_count(len(paths), 'file')} ({reason}): {format_list(paths, max_count)}."
            )
    notes += [f"Skipped: {error}" for error in scan.errors.values()]
    return tuple(notes)


def _iter_features(directory: Path, slides: Mapping[str, Samples]) -> Iterator[Features]:
    """Read the features a second time, so that only one slide is in memory."""
    for path, slide in slides.items():
        features = read_feature_file(directory / path).features
        if features is None or len(features) != len(slide):
            raise FeatboostError(f"{directory / path} changed during the import.\nImport it again.")
        yield features
