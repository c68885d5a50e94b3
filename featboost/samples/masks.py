"""Detection of segmentation masks among a directory's images, by name and by content."""

import os
import re
from contextlib import suppress

from featboost.errors import BadImageError
from featboost.images.formats import (
    VOXEL_SUFFIXES,
    is_voxel_file,
    strip_suffix,
    translate_read_errors,
)
from featboost.images.volumes import open_voxel_volume
from featboost.images.voxel_statistics import find_labels
from featboost.samples.traversal import Listing

_WORDS = r"masks?|seg|segs|segmentations?|annotations?|gt|ground[-_ ]?truths?|labels?"
_ANY_WORD = re.compile(_WORDS)
MASK_DIRECTORY = re.compile(
    rf"(?i)(.*[-_ ])?(masks|segmentations?|ground[-_ ]?truths?)|{_WORDS}|labels(tr|ts|val?)"
)
MASK_FILE = re.compile(rf"(?i)(.+?)[-_. ]({_WORDS})(?:[-_ ]?\d+)?|(?:{_WORDS})[-_](.+)")
# Beside one of these, a directory named "mask" is a class.
_UNMASKED_DIRECTORY = re.compile(r"(?i)(no|non|without|un)[-_ ]?mask.*")
_LABEL_MAP_NAME = re.compile(r"(?i)mask|seg|label|annot|truth|(?<![a-z])(gt|roi)(?![a-z])")

_MAX_UNNAMED_LABEL_COUNT = 128
_MAX_UNNAMED_LABEL = 255


def find_masks(root: str, listings: list[Listing]) -> list[str]:
    """Return the paths of the masks in `listings`. If all files are masks, they are the samples."""
    directory_names = {level for levels, _ in listings for level in levels}
    mask_directories = set()
    if not any(map(_UNMASKED_DIRECTORY.fullmatch, directory_names)):
        mask_directories = set(filter(MASK_DIRECTORY.fullmatch, directory_names))
    mask_names = _find_mask_names([name for _, names in listings for name in names])
    named_masks, label_maps = [], []
    for levels, names in listings:
        is_mask_directory = not mask_directories.isdisjoint(levels)
        for name in names:
            if is_mask_directory or name in mask_names:
                named_masks.append("/".join([*levels, name]))
            elif name.lower().endswith(VOXEL_SUFFIXES):
                path = "/".join([*levels, name])
                if _is_label_map(os.path.join(root, path), name):
                    label_maps.append(path)
    file_count = sum(len(names) for _, names in listings)
    candidates = (named_masks + label_maps, named_masks)
    return next((sorted(paths) for paths in candidates if len(paths) < file_count), [])


def _find_mask_names(names: list[str]) -> set[str]:
    matches = {
        name: match
        for name in names
        if _ANY_WORD.search(name.lower()) and (match := MASK_FILE.fullmatch(strip_suffix(name)))
    }
    if not matches:
        return set()
    stems = set(map(strip_suffix, names))
    # "case1" for "case1_t1", whose mask is "case1_seg".
    prefixes = {strip_last_token(strip_suffix(name)) for name in names if name not in matches}
    mask_names = set()
    for name, match in matches.items():
        image_stem, word = match[1] or match[3], (match[2] or "").lower()
        # The suffix "mask" is unambiguous. Any other word needs the image that it belongs to.
        if (
            image_stem in stems
            or word.startswith("mask")
            or (word.startswith("seg") and image_stem in prefixes)
        ):
            mask_names.add(name)
    return mask_names


def strip_last_token(stem: str) -> str:
    return re.sub(r"[-_. ][^-_. ]*$", "", stem)


def _is_label_map(file: str, name: str) -> bool:
    # Decoding reports an unreadable file.
    with suppress(BadImageError), translate_read_errors(file):
        if not is_voxel_file(file):
            return False
        volume = open_voxel_volume(file)
        is_named = _LABEL_MAP_NAME.search(name) is not None
        labels = find_labels(volume.iter_value_blocks())
        if labels is not None:
            has_small_labels = labels.max(initial=0) <= _MAX_UNNAMED_LABEL
            return is_named or bool(has_small_labels and len(labels) <= _MAX_UNNAMED_LABEL_COUNT)
    return False
