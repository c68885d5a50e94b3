"""Samples from a directory tree, whose levels are splits, classes and patients."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from featboost.errors import FeatboostError, format_list
from featboost.samples.class_severity import has_class_word
from featboost.samples.filename_ids import MIN_DISTINCT_IDS, PATIENT_WORDS
from featboost.samples.image_files import list_image_files
from featboost.samples.normalization import (
    normalize_key,
    parse_group_ids,
    parse_labels,
    parse_split,
)
from featboost.samples.table import GroupIdSource, Samples

PATIENT_DIRECTORY = re.compile(rf"(?i)({PATIENT_WORDS}|case)[-_ ]?(id)?[-_ ]?[a-z]?\d.*|tcga[-_].*")
# Magnifications, sequences, views, visits and file types.
NON_PATIENT_DIRECTORY = re.compile(
    r"(?i)(mag)?[-_ ]?(\d+(\.\d+)?[-_ ]?(x|px|um|mm)|x\d+|\d+x\d+)"
    r"|(images?|imgs?|pictures?|photos?|tiles|patches|crops|slices|frames|scans|slides|data|files"
    r"|raw|original|augmented|resized|processed|jpe?g|png|tiff?|dicom|dcm|rgb|gr[ae]y|he|h&e|ihc"
    r"|ct|mri?|t1|t2|t1c|t1ce|t1gd|flair|dwi|adc|axial|coronal|sagittal|left|right|cc|mlo)"
    r"|(series|se|visit|day|week|level|fold|part|batch|site|cent(er|re)|hospital|scanner)"
    r"[-_ ]?(\d\d?|[a-z])"
)


@dataclass
class _Directory:
    """A directory that holds images. `levels` are the parts of its path that have no role yet."""

    levels: list[str]
    paths: list[str]
    label: str = ""
    split: str = ""
    patient_id: str = ""


def read_directory(root: str) -> Samples:
    """Return every image below `root`, sorted by directory and then by name."""
    listings, notes = list_image_files(root)
    if not listings and notes:
        raise FeatboostError(f"{root} contains no supported images.\n{notes[0]}")
    if not listings:
        raise FeatboostError(
            f"{root} holds no images.\nGive a directory of JPEG, PNG, TIFF, DICOM or slide files, "
            "with one subdirectory for each class. Unpack any archives first."
        )
    directories = [
        _Directory(list(levels), ["/".join([*levels, name]) for name in names])
        for levels, names in listings
    ]
    _assign_splits(directories, root)
    _assign_classes_and_patients([directory for directory in directories if directory.levels], root)

    def repeat_per_file(values: Iterable[str]) -> list[str]:
        pairs = zip(values, directories, strict=True)
        return [value for value, directory in pairs for _ in directory.paths]

    labels = parse_labels([directory.label for directory in directories], root)
    samples = Samples.from_paths(
        root,
        (path for directory in directories for path in directory.paths),
        labels=repeat_per_file(labels),
        splits=repeat_per_file(directory.split for directory in directories),
    )
    # An id omits the class and split, so that a patient who is in two of them is one group.
    patient_ids = parse_group_ids([directory.patient_id for directory in directories])
    samples = samples.assign_ids(GroupIdSource.DIRECTORY, repeat_per_file(patient_ids))
    samples = samples.update_schema(label_source="directories" if any(labels) else "none")
    return replace(samples, notes=notes)


def has_digit(name: str) -> bool:
    """Return whether `name` has a digit, as ids do and most class names do not."""
    return any(map(str.isdigit, name))


def _assign_classes_and_patients(directories: list[_Directory], root: str) -> None:
    for directory in directories:
        directory.label = directory.levels.pop(0)
        # Unpacking normal.zip often gives normal/normal.
        if directory.levels[:1] == [directory.label]:
            del directory.levels[0]
    if all(directory.levels for directory in directories):
        _assign_splits(directories, root)
    for directory in directories:
        directory.levels = [
            level for level in directory.levels if not NON_PATIENT_DIRECTORY.fullmatch(level)
        ]
    is_patient_first, has_classes = _detect_patient_level(directories, root)
    if not is_patient_first:
        _assign_patients_below_classes(directories)
        return
    for directory in directories:
        directory.patient_id = directory.label
        directory.label = directory.levels[0] if has_classes and directory.levels else ""


def _assign_patients_below_classes(directories: list[_Directory]) -> None:
    while nested := [directory for directory in directories if directory.levels]:
        names = [directory.levels.pop(0) for directory in nested]
        pairs = list(zip(nested, names, strict=True))
        # A few words are subtypes or sources if they recur across classes or have subdirectories.
        is_categorical = len(set(names)) < MIN_DISTINCT_IDS and not any(map(has_digit, names))
        is_recurring = len({(directory.label, name) for directory, name in pairs}) > len(set(names))
        if not (is_categorical and (is_recurring or all(directory.levels for directory in nested))):
            for directory, name in pairs:
                directory.patient_id = name
            return


def _detect_patient_level(directories: list[_Directory], root: str) -> tuple[bool, bool]:
    """Return whether the top level holds patients, and whether the next then holds classes."""
    top_names = {directory.label for directory in directories}
    pairs = {(d.label, normalize_key(d.levels[0])) for d in directories if d.levels}
    second_names = Counter(name for _, name in pairs)
    is_recurring = 1 < len(second_names) < len(pairs) and not any(
        map(PATIENT_DIRECTORY.fullmatch, second_names)
    )
    has_class_names = is_recurring and any(map(has_class_word, second_names))
    has_only_words = not any(map(has_digit, second_names))
    is_binary = set(second_names) == {"0", "1"}
    if top_names and all(map(PATIENT_DIRECTORY.fullmatch, top_names)):
        return True, has_class_names or (is_recurring and has_only_words) or is_binary
    if any(map(has_class_word, top_names)) or not is_recurring:
        return False, False
    if len(top_names) > len(second_names) and all(map(has_digit, top_names)):
        if has_class_names or has_only_words or is_binary:
            return True, True
        if len(top_names) >= 2 * len(second_names):
            raise FeatboostError(
                f"{root} has the directories {format_list(sorted(top_names), 3)}, with "
                f"{format_list(sorted(second_names), 3)} in them. Either level could be the "
                "patients.\nList the images in a manifest, with the columns path, label and group."
            )
    return has_class_names and len(top_names) >= len(second_names), True


def _assign_splits(directories: list[_Directory], root: str) -> None:
    """Consume the leading levels that have only one name, or only the names of splits."""
    while nested := [directory for directory in directories if directory.levels]:
        splits = {directory.levels[0]: parse_split(directory.levels[0]) for directory in nested}
        other_names = [name for name, split in splits.items() if split is None]
        if len(splits) > 1 and other_names:
            _check_not_split_level(nested, splits, other_names, root)
            return
        for directory in nested:
            split = splits[directory.levels.pop(0)]
            if split and len(splits) > 1:
                directory.split = directory.split or split


def _check_not_split_level(
    directories: list[_Directory], splits: dict[str, str | None], other_names: list[str], root: str
) -> None:
    """Reject "train" beside "extra". "valid" beside "invalid" is a class."""
    split_names = [name for name in splits if name not in other_names]
    names_in_splits = {
        level
        for directory in directories
        if splits[directory.levels[0]]
        for level in directory.levels[1:2]
    }
    if "train" in splits.values() or len(split_names) > 1 or names_in_splits & set(other_names):
        raise FeatboostError(
            f"{root} has directories that name a split ({format_list(split_names)}) beside "
            f"directories that do not ({format_list(other_names)}).\n"
            "Move the latter into a split or elsewhere, or list the images in a manifest."
        )
