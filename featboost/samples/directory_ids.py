"""Patient directories in paths that no class layout explains: a manifest's, or a new cohort's."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile, zip_longest

from featboost.samples.directory_layout import NON_PATIENT_DIRECTORY, PATIENT_DIRECTORY, has_digit
from featboost.samples.filename_ids import (
    MIN_DISTINCT_IDS,
    assign_filename_ids,
    is_pattern_disabled,
)
from featboost.samples.normalization import normalize_key, normalize_label, parse_split
from featboost.samples.number_parsing import MAX_NUMERIC_LEVELS
from featboost.samples.schema import StudySchema
from featboost.samples.table import (
    STATED_SOURCES,
    GroupIdSource,
    Samples,
    StringArray,
    make_blank_array,
    make_string_array,
)

# Numbered directories that divide a download or a cohort into parts.
_PART_DIRECTORY = re.compile(
    r"(?i).*(images?|imgs?|batch|part|chunk|shard|fold|set|archive|class|grade|stage|site)[-_ ]?\d+"
    r"|(19|20)\d\d([-_.]\d\d){0,2}|tcga[-_][a-z]+"
)


def assign_path_ids(samples: Samples, pattern: str | None, can_infer: bool = True) -> Samples:
    """Take ids from file names and, unless a table or `pattern` states them, from directories.

    Directories such as "patient07" always count. With `can_infer`, so does a level of numbered
    directories, if the samples have no other patient ids.
    """
    samples = assign_filename_ids(samples, pattern)
    schema = samples.schema
    if (
        schema.label_source == "directories"
        or is_pattern_disabled(schema.group_pattern)
        or samples.get_preferred_ids(STATED_SOURCES).all()
    ):
        return samples
    patient_ids = _find_named_directories(samples)
    if not patient_ids.any() and can_infer and not samples.patients.any():
        patient_ids = next(_iter_id_levels(samples), patient_ids)
    if not patient_ids.any():
        return samples
    return assign_filename_ids(samples.assign_ids(GroupIdSource.DIRECTORY, patient_ids), pattern)


def assign_cohort_directories(samples: Samples, needs_labels: bool = True) -> Samples:
    """Take a patient model's bags from the cohort's directories, if nothing else names patients.

    A cohort to be predicted has no class level, so its top directories are the patients.
    """
    schema = samples.training_schema
    if schema is None or schema.bags != "group":
        return samples
    is_trained_on_directories = GroupIdSource.DIRECTORY in schema.id_sources
    sources = set(samples.schema.id_sources)
    if is_trained_on_directories:
        sources.discard(GroupIdSource.NAME_PART)
    has_class_level = any(
        normalize_key(name) in _get_class_keys(schema) for name in samples.classes
    )
    are_labels_ids = samples.schema.label_source == "directories" and not has_class_level
    if are_labels_ids and not needs_labels and all(map(has_digit, samples.classes)):
        sources.discard(GroupIdSource.DIRECTORY)  # That level lies below the patients.
    if sources:
        return samples
    patient_ids = _find_cohort_directories(samples, schema, is_trained_on_directories)
    if not patient_ids.any():
        return samples
    if are_labels_ids:
        samples = replace(samples, labels=make_blank_array(len(samples)))
        samples = samples.update_schema(label_source="none")
    return assign_filename_ids(samples.assign_ids(GroupIdSource.DIRECTORY, patient_ids), None)


def _get_class_keys(schema: StudySchema) -> set[str]:
    return set(map(normalize_key, (*schema.classes, *schema.label_map)))


def _find_cohort_directories(
    samples: Samples, schema: StudySchema, can_be_one_patient: bool
) -> StringArray:
    """Return each file's first directory that is not a wrapper, a class, a split or a view."""
    class_keys = _get_class_keys(schema)

    def can_be_patient(name: str) -> bool:
        is_other = NON_PATIENT_DIRECTORY.fullmatch(name) or parse_split(name)
        return bool(name) and not is_other and normalize_key(name) not in class_keys

    directories = _list_directories(samples)
    common_levels = _find_common_levels(directories)
    patient_ids = {
        directory: next(filter(can_be_patient, directory.split("/")[len(common_levels) :]), "")
        for directory in set(directories)
    }
    if can_be_one_patient and not any(patient_ids.values()) and not samples.classes:
        levels = [os.path.basename(samples.root), *common_levels]
        patient_ids = dict.fromkeys(patient_ids, next(filter(can_be_patient, reversed(levels)), ""))
    return make_string_array(map(patient_ids.__getitem__, directories))


def _list_directories(samples: Samples) -> list[str]:
    return [path.rpartition("/")[0] for path in samples.paths]


def _find_common_levels(directories: list[str]) -> list[str]:
    levels = zip(*(directory.split("/") for directory in set(directories)), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def _find_named_directories(samples: Samples) -> StringArray:
    """Return each file's first directory that is named as a patient, below those that all share."""
    directories = _list_directories(samples)
    levels = {directory: directory.split("/") for directory in set(directories)}
    common_count = len(_find_common_levels(directories))
    # For a model's cohort, one directory can be one patient.
    start = max(common_count - 1, 0) if samples.training_schema else common_count
    patient_ids = {
        directory: next(filter(_is_named_patient, names[start:]), "")
        for directory, names in levels.items()
    }
    return make_string_array(map(patient_ids.__getitem__, directories))


def _is_named_patient(name: str) -> bool:
    return bool(PATIENT_DIRECTORY.fullmatch(name)) and not _PART_DIRECTORY.fullmatch(name)


def _iter_id_levels(samples: Samples) -> Iterator[StringArray]:
    """Yield each directory level whose names are numbered, and are neither classes nor parts."""
    directories = _list_directories(samples)
    distinct_directories = list(set(directories))
    levels = zip_longest(
        *(directory.split("/") for directory in distinct_directories), fillvalue=""
    )
    for level in levels:
        names = set(level)
        if len(names) < MIN_DISTINCT_IDS or not all(map(_can_be_id, names)):
            continue
        names_by_directory = dict(zip(distinct_directories, level, strict=True))
        ids = make_string_array(map(names_by_directory.__getitem__, directories))
        pairs = set(zip(ids, samples.labels, strict=True))
        is_named_by_label = all(normalize_label(name) == label for name, label in pairs)
        is_class_level = len(pairs) == len(samples.classes) == len(names) <= MAX_NUMERIC_LEVELS
        if not (is_named_by_label or is_class_level):
            yield ids


def _can_be_id(name: str) -> bool:
    is_other = NON_PATIENT_DIRECTORY.fullmatch(name) or _PART_DIRECTORY.fullmatch(name)
    return has_digit(name) and not is_other
