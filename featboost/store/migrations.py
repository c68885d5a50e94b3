"""Supply what stores of format versions 1 and 2 do not record."""

import json
import re
from dataclasses import replace

import h5py
import numpy as np

from featboost.config import PixelOptions
from featboost.images import WHOLE
from featboost.samples.normalization import is_duplicate_group, parse_group_ids
from featboost.samples.table import GroupIdSource, Samples, Tiling, make_string_array
from featboost.store.card import ExtractorCard
from featboost.store.hdf5_io import read_strings


def migrate_samples(samples: Samples, file: h5py.File, card: ExtractorCard) -> Samples:
    """Return the `samples` read from `file` as the current format would hold them."""
    if "samples" not in file.attrs:  # Version 1.
        samples = _split_groups_by_source(samples, file)
        if not card.is_imported:
            samples = replace(samples, tilings=_infer_tilings(samples, card.pixels))
    elif "schema" not in (metadata := json.loads(file.attrs["samples"])):  # Version 2.
        samples = samples.update_schema(group_pattern=metadata["group_pattern"])
    return samples


def _split_groups_by_source(samples: Samples, file: h5py.File) -> Samples:
    """Version 1 holds the ids of every source in the one dataset `groups`."""
    groups = make_string_array(parse_group_ids(read_strings(file["groups"]).tolist()))
    sources = make_string_array(map(_infer_id_source, groups, samples.paths, strict=True))
    for source in set(sources):
        samples = samples.assign_ids(GroupIdSource(source), np.where(sources == source, groups, ""))
    return samples


def _infer_id_source(group: str, path: str) -> GroupIdSource:
    if re.fullmatch("patient-[0-9a-f]{16}", group):
        return GroupIdSource.DICOM
    if group == path:
        return GroupIdSource.SLIDE
    if is_duplicate_group(group):
        return GroupIdSource.NEAR_DUPLICATES
    return GroupIdSource.MANIFEST


def _infer_tilings(samples: Samples, pixels: PixelOptions) -> dict[str, Tiling]:
    """Version 1 records no tile size, but a slide's coords are multiples of it."""
    start_indices = samples.file_starts
    slide_coords = np.split(samples.coords, start_indices[1:])
    tilings = {}
    for path, coords in zip(samples.paths[start_indices], slide_coords, strict=True):
        if coords.min() > WHOLE:
            side = int(np.gcd.reduce(coords, axis=None)) or pixels.tile_size
            tilings[path] = Tiling(side, pixels.tile_size, pixels.mpp * pixels.tile_size / side)
    return tilings
