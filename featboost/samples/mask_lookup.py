"""Lookup of the masks that belong to an image, by their names and directories."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from featboost.images.companion_files import find_pair_partner
from featboost.images.formats import IMAGE_SUFFIXES, strip_suffix
from featboost.samples.masks import MASK_DIRECTORY, MASK_FILE, strip_last_token

# A mask directory is beside one of the image's nearest ancestors, as in images/tumour/1.png.
_MAX_ANCESTOR_COUNT = 3


def find_masks_beside(path: str, is_volume: bool) -> list[str]:
    """Return the mask files of the image, volume or series directory at the absolute `path`."""
    directory, name = os.path.split(path)
    stem = strip_suffix(name)
    # A volume's mask may serve all its sequences (case_t1, case_seg), share only its number
    # (volume-7, segmentation-7), or be the only one in its directory.
    keys = [stem, strip_last_token(stem), re.split(r"[-_ ]", stem)[-1], ""] if is_volume else [stem]
    number = stem.removeprefix(strip_last_token(stem))[1:]
    if number.isdecimal():
        # The mask of case_1 is case_mask_1 or case_mask, and never case_mask_2.
        prefix = strip_last_token(stem)
        keys[1:2] = [f"{prefix}/{number}", f"{prefix}/"] if is_volume else [f"{prefix}/{number}"]
    indices = [
        _index_masks(candidate, candidate != directory, os.stat(candidate).st_mtime_ns)
        for candidate in _iter_directories(directory)
    ]
    for key in keys:
        for index in indices:
            if masks := [mask for mask in index.get(key, ()) if mask != path]:
                return masks
    return []


def _iter_directories(directory: str) -> Iterator[str]:
    yield directory
    parent = directory
    below: list[str] = []
    for _ in range(_MAX_ANCESTOR_COUNT + 1):
        for name in _list_mask_directories(parent, os.stat(parent).st_mtime_ns):
            # It replaces the level below `parent`, or is inserted above it.
            for levels in dict.fromkeys([tuple(below[1:]), tuple(below)]):
                if os.path.isdir(candidate := os.path.join(parent, name, *levels)):
                    yield candidate
        parent, level = os.path.split(parent)
        below.insert(0, level)


@functools.lru_cache(maxsize=256)
def _list_mask_directories(directory: str, stamp: int) -> list[str]:
    if not os.access(directory, os.R_OK):
        return []
    return sorted(filter(MASK_DIRECTORY.fullmatch, os.listdir(directory)))


@functools.lru_cache(maxsize=256)
def _index_masks(directory: str, is_mask_directory: bool, stamp: int) -> Mapping[str, list[str]]:
    """Map the stem of an image to its masks in `directory`. "" maps to masks that name no image.

    "STEM/NUMBER" maps to those whose name ends in that number, and "STEM/" to those without one.
    """
    index = defaultdict(list)
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        is_pair_header = name.lower().endswith(".hdr") and find_pair_partner(path)
        if name.startswith(".") or is_pair_header or not name.lower().endswith(IMAGE_SUFFIXES):
            continue
        stem = strip_suffix(name)
        match = MASK_FILE.fullmatch(stem)
        image_stem = (match[1] or match[3]) if match else stem
        if MASK_DIRECTORY.fullmatch(image_stem):
            # "mask.nii" and "Segmentation.seg.nrrd".
            index[""].append(path)
        elif match or is_mask_directory:
            index[image_stem].append(path)
            number = re.findall(r"\d*$", stem)[0] if match and match[1] else ""
            index[f"{image_stem}/{number}"].append(path)
    return index
