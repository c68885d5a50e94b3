"""Patient ids in file names, and the checks that an inferred id must pass."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from featboost.errors import FeatboostError, Option, format_list
from featboost.images.formats import strip_suffix
from featboost.samples.normalization import normalize_id, normalize_text, parse_group_ids
from featboost.samples.table import (
    PATIENT_SOURCES,
    STATED_SOURCES,
    GroupIdSource,
    Samples,
    StringArray,
    make_blank_array,
    make_string_array,
)

NO_PATTERN = "none"
# Fewer distinct values than this are more often sites, stains or grades than patients.
MIN_DISTINCT_IDS = 5
PATIENT_WORDS = r"patient|pat|pt(?=[-_ ]?\d\d)|subject|subj|sub|person|participant|mrn|pid|donor"

_MAX_EXAMPLE_IDS = 2000
_RELIABLE_SOURCES = (*STATED_SOURCES, GroupIdSource.DICOM)
_DICOM_SOURCES = (GroupIdSource.DICOM, GroupIdSource.DICOM_NORMALIZED, GroupIdSource.DICOM_FILES)

_WORD_START = r"(?<![a-z0-9])"
_NUMBER = r"[-_ ]?(?:id|no)?[-_ ]?\d+"
_P_NUMBER = r"(?<![a-zA-Z0-9])(P\d{2,5})(?![a-zA-Z0-9])"
_P_DIGIT = r"(?<![a-zA-Z0-9])(P\d)(?![a-zA-Z0-9])"
_STAINS = {"P16", "P21", "P27", "P40", "P53", "P57", "P63", "P120"}
_DATE = re.compile(r"(19|20)\d\d([-_.]?)[01]\d\2[0-3]\d")
# Patterns that name a patient explicitly, with the descriptions that a run prints.
_EXPLICIT_PATTERNS = {
    rf"(?i){_WORD_START}(TCGA[-_][a-z0-9]{{2}}[-_][a-z0-9]{{4}})(?![a-z0-9])": "TCGA-site-patient",
    # One patient's slides differ in the letters that follow.
    r"(?i)^SOB_[BM]_[a-z]+[-_](\d+-\d+)": "BreaKHis's year-number",
    rf"(?i){_WORD_START}((?:{PATIENT_WORDS}){_NUMBER})": "a word for patient, then a number",
    rf"(?i){_WORD_START}((?:patient|subject|participant)[-_ ][a-z]{{1,3}}\d*)(?![a-z0-9])": (
        "a word for patient, then a code"
    ),
    _P_NUMBER: "P, then a number",
    _P_DIGIT: "P, then a number",
    # With nothing after it, "case12" is a running number.
    rf"(?i){_WORD_START}(case{_NUMBER})(?=[-_. ]*[a-z]|[-_. ]+\d)": "case, then a number",
}
_WORD_PARTS = r"(?:[^-_. \d]*[-_. ])*"
_NUMBERED_PART = r"[^-_. \d]*\d[^-_. ]*"
# Group 2 is the n-th part of a name that has a digit; group 1 is the name up to its end.
_PART_PATTERNS = {
    rf"^((?:{_WORD_PARTS}{_NUMBERED_PART}[-_. ]){{{index}}}{_WORD_PARTS}({_NUMBERED_PART}))[-_. ]": (
        f"the {ordinal} part with a digit"
    )
    for index, ordinal in enumerate(("first", "second", "third"))
}
_NON_ID_PART = re.compile(
    r"(?i)(?:.*[-_. ])?(?:(?:[xyzrc]|row|col|tile|patch|slice|frame|img|image|aug|level|mag|grade|class)"
    r"[-_. ]?\d+|\d+x|x\d+y\d+|\d+x\d+)|.*(?:tile|patch|slice|frame)[-_. ]?\d+"
)
# File managers append these to distinguish files of one name.
_COPY_SUFFIX = re.compile(r"( - Copy| copy| ?\(\d+\))+$")


def assign_filename_ids(samples: Samples, pattern: str | None) -> Samples:
    """Take ids from file names, and record all id sources in the schema.

    The ids are captured by `pattern`, or else by the pattern in the samples' schema. Without either,
    they follow the patterns of `samples.training_schema` and the common naming conventions.
    Directory ids that the other ids contradict are removed.
    """
    if pattern is None:
        pattern = samples.schema.group_pattern
    samples = samples.update_schema(group_pattern=pattern, filename_patterns=())
    for source in (GroupIdSource.PATTERN, GroupIdSource.NAME, GroupIdSource.NAME_PART):
        samples = samples.assign_ids(source, ())
    if pattern is not None and not is_pattern_disabled(pattern):
        samples = samples.assign_ids(GroupIdSource.PATTERN, _match_group_pattern(samples, pattern))
    samples = _remove_contradicted_ids(samples)
    training_pattern = samples.training_schema.group_pattern if samples.training_schema else None
    if pattern is None and not is_pattern_disabled(training_pattern):
        samples = _infer_filename_ids(samples)
        if training_pattern:
            samples = _apply_training_pattern(samples, training_pattern)
    id_sources = tuple(source.value for source in PATIENT_SOURCES if source in samples.ids)
    return samples.update_schema(id_sources=id_sources)


def is_pattern_disabled(pattern: str | None) -> bool:
    """Return whether `pattern` turns off the inference of ids from paths."""
    return pattern is not None and pattern.lower() == NO_PATTERN


def has_running_number_ids(samples: Samples) -> bool:
    """Return whether any `NAME_PART` ids only count from 1, as another study's may do too."""
    return _PART_PATTERNS.keys().isdisjoint(samples.schema.filename_patterns)


def list_filename_patterns(samples: Samples) -> list[tuple[str, str, str]]:
    """Return each pattern that gave ids, as its description, a file name and that file's id."""
    examples: dict[str, tuple[str, str, str]] = {}
    patterns_by_source = {
        GroupIdSource.NAME: _EXPLICIT_PATTERNS,
        GroupIdSource.NAME_PART: _PART_PATTERNS,
    }
    for source, patterns in patterns_by_source.items():
        ids = samples.ids.get(source, make_blank_array(0))
        for row in np.unique(ids, return_index=True)[1][:_MAX_EXAMPLE_IDS]:
            name = samples.paths[row].rpartition("/")[2]
            for pattern, description in patterns.items():
                if (match := re.search(pattern, _get_stem(name))) and ids[row] in match.groups():
                    examples.setdefault(description, (description, name, ids[row]))
                    break
    return list(examples.values())


def _remove_contradicted_ids(samples: Samples) -> Samples:
    stated_ids = set(samples.get_preferred_ids(STATED_SOURCES)) - {""}
    if len(set(samples.ids.get(GroupIdSource.DICOM, ()))) == 1 < len(stated_ids):
        # One PatientID for several stated patients is an anonymizer's.
        for source in _DICOM_SOURCES:
            samples = samples.assign_ids(source, ())
    directory_ids = samples.ids.get(GroupIdSource.DIRECTORY)
    reliable_ids = samples.get_preferred_ids(_RELIABLE_SOURCES)
    if directory_ids is not None and not _can_be_patients(directory_ids, reliable_ids):
        return samples.assign_ids(GroupIdSource.DIRECTORY, ())
    return samples


def _apply_training_pattern(samples: Samples, pattern: str) -> Samples:
    """Apply a model's `group_pattern` where it matches. It overrules no id that a table states."""
    ids = _capture_ids(pattern, _list_file_names(samples))
    if ids.all() and not samples.get_preferred_ids(STATED_SOURCES).any():
        return samples.assign_ids(GroupIdSource.PATTERN, ids).assign_ids(
            GroupIdSource.NAME_PART, ()
        )
    inferred_ids = samples.get_preferred_ids([GroupIdSource.NAME])
    return samples.assign_ids(GroupIdSource.NAME, np.where(ids == "", inferred_ids, ids))


def _infer_filename_ids(samples: Samples) -> Samples:
    start_indices = samples.file_starts
    files = samples.subset(start_indices)
    row_counts = np.diff(start_indices, append=len(samples))
    stems = [_get_stem(path.rpartition("/")[2]) for path in files.paths]
    training_patterns = samples.training_schema.filename_patterns if samples.training_schema else ()

    explicit_ids, patterns = _find_explicit_ids(files, stems, training_patterns)
    directory_ids = files.ids.get(GroupIdSource.DIRECTORY)
    if directory_ids is not None and _is_crossed(directory_ids, explicit_ids):
        samples = samples.assign_ids(GroupIdSource.DIRECTORY, ())
        files = files.assign_ids(GroupIdSource.DIRECTORY, ())

    part_ids = make_blank_array(len(files))
    rows = np.flatnonzero((explicit_ids == "") & (files.patients == ""))
    part_ids[rows], part_pattern = _infer_part_ids(
        [stems[row] for row in rows], files.labels[rows], training_patterns
    )
    if part_pattern:
        patterns.append(part_pattern)
    samples = samples.assign_ids(GroupIdSource.NAME, np.repeat(explicit_ids, row_counts))
    samples = samples.assign_ids(GroupIdSource.NAME_PART, np.repeat(part_ids, row_counts))
    return samples.update_schema(filename_patterns=tuple(patterns))


def _find_explicit_ids(
    files: Samples, stems: Sequence[str], training_patterns: Sequence[str]
) -> tuple[StringArray, list[str]]:
    """Return each file's id by the first explicit pattern that fits, and the patterns used."""
    ids = make_blank_array(len(files))
    used_patterns: list[str] = []
    for pattern in _EXPLICIT_PATTERNS:
        # Alone, "P1" may be a position or a patch. Beside "P10" it is a patient.
        if pattern == _P_DIGIT and _P_NUMBER not in (*used_patterns, *training_patterns):
            continue
        new_ids = np.where(ids == "", _capture_ids(pattern, stems), "")
        if not new_ids.any():
            continue
        # A directory may be a date or a batch, so it overrules only what may be a patch number.
        if pattern in (_P_NUMBER, _P_DIGIT) and _has_non_date_ids(files):
            known_ids = files.patients
        else:
            known_ids = files.get_preferred_ids(_RELIABLE_SOURCES)
        is_stain = set(new_ids) - {""} <= _STAINS and pattern not in training_patterns
        if not (is_stain or _is_crossed(new_ids, known_ids)):
            ids = np.where(ids == "", new_ids, ids)
            used_patterns.append(pattern)
    return ids, used_patterns


def _infer_part_ids(
    stems: Sequence[str], labels: StringArray, training_patterns: Sequence[str]
) -> tuple[StringArray, str | None]:
    """Return the first numbered part that files share, and its pattern unless it only counts."""
    for pattern in filter(_PART_PATTERNS.__contains__, training_patterns):
        if (parts := _capture_parts(pattern, stems)[1]).any():
            return parts, pattern
    for pattern in _PART_PATTERNS:
        prefixes, parts = _capture_parts(pattern, stems)
        prefix_count = len(set(prefixes) - {""})
        counts_by_class = Counter(
            label for label, part in set(zip(labels, parts, strict=True)) if part
        )
        if prefix_count < MIN_DISTINCT_IDS or max(counts_by_class.values()) < 3:
            continue
        if not (_is_shared(prefixes, labels) and _is_naming_scheme(prefixes)):
            break
        # Each class may count from 1. Any other id is the same patient under every prefix.
        numbers = set(parts) - {""}
        is_counter = all(part.isdecimal() and int(part) <= len(set(prefixes)) for part in numbers)
        is_study_wide = (prefixes == parts).all() and counts_by_class.total() < 1.5 * len(numbers)
        if is_counter and not is_study_wide:
            return prefixes, None
        return parts, pattern
    return make_blank_array(len(stems)), None


def _capture_parts(pattern: str, stems: Sequence[str]) -> tuple[StringArray, StringArray]:
    """Return groups 1 and 2 of a part pattern, except for coordinates and tile numbers."""
    matches = list(map(re.compile(pattern).match, stems))
    non_ids = set(filter(_NON_ID_PART.fullmatch, {match[1] for match in matches if match}))
    matches = [None if match and match[1] in non_ids else match for match in matches]
    prefixes = make_string_array(match[1] if match else "" for match in matches)
    parts = make_string_array(match[2] if match else "" for match in matches)
    return prefixes, parts


def _get_stem(name: str) -> str:
    return _COPY_SUFFIX.sub("", strip_suffix(name))


def _has_non_date_ids(files: Samples) -> bool:
    return not all(map(_DATE.fullmatch, set(files.patients) - {""}))


def _is_naming_scheme(ids: StringArray) -> bool:
    """Return whether many files share their id, rather than a few by coincidence."""
    counts = Counter(ids[ids != ""])
    return sum(count for count in counts.values() if count > 1) > 0.25 * counts.total()


def _is_shared(ids: StringArray, labels: StringArray) -> bool:
    """Return whether two files of one class have the same id, as running numbers never do."""
    has_id = ids != ""
    pairs = set(zip(map(normalize_id, ids[has_id]), labels[has_id], strict=True))
    return bool(len(pairs) < has_id.sum())


def _can_be_patients(inferred_ids: StringArray, known_ids: StringArray) -> bool:
    has_both = (inferred_ids != "") & (known_ids != "")
    inferred_count = len(set(inferred_ids[has_both]))
    is_coarse = inferred_count < min(MIN_DISTINCT_IDS, len(set(known_ids[has_both])))
    return not (is_coarse or _is_crossed(inferred_ids, known_ids))


def _is_crossed(inferred_ids: StringArray, known_ids: StringArray) -> bool:
    """Return whether ids recur across patients, as "series1" under every patient does."""
    has_both = (inferred_ids != "") & (known_ids != "")
    pair_count = len(set(zip(inferred_ids[has_both], known_ids[has_both], strict=True)))
    inferred_count = len(set(inferred_ids[has_both]))
    known_count = len(set(known_ids[has_both]))
    return pair_count > 1.2 * max(inferred_count, known_count) and pair_count >= 2 * inferred_count


def _capture_ids(pattern: str, names: Sequence[str]) -> StringArray:
    matches = map(re.compile(pattern).search, names)
    return make_string_array((match and match[1]) or "" for match in matches)


def _list_file_names(samples: Samples) -> list[str]:
    return [normalize_text(path.rpartition("/")[2]) for path in samples.paths]


def _match_group_pattern(samples: Samples, pattern: str) -> list[str]:
    """Return the first capture group of `pattern` in each file's name. Every name must match."""
    option = Option("group_pattern", pattern)
    hint = "Put the patient id in parentheses, as in '^(P[0-9]+)_'."
    try:
        group_count = re.compile(pattern).groups
    except re.error as error:
        raise FeatboostError(f"{option} is not a regular expression: {error}.\n{hint}") from error
    if not group_count:
        raise FeatboostError(f"{option} has no capture group.\n{hint}")
    ids = _capture_ids(pattern, _list_file_names(samples))
    if len(unmatched_paths := samples.paths[ids == ""]):
        raise FeatboostError(
            f"{option} finds no group in {len(unmatched_paths):,} of {len(ids):,} file names: "
            f"{format_list(dict.fromkeys(unmatched_paths))}.\n"
            "Change the pattern, or give the groups in a manifest."
        )
    return parse_group_ids(ids.tolist())
