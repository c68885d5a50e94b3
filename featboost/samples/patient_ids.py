"""Matching the ids of a patient table to the ids, directories and file names of the samples."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from featboost.images.formats import strip_suffix
from featboost.samples.filename_ids import MIN_DISTINCT_IDS
from featboost.samples.manifest_join import UNMATCHED
from featboost.samples.normalization import (
    make_ambiguous_id_error,
    normalize_id,
    normalize_spelling,
)
from featboost.samples.pseudonyms import make_dicom_ids
from featboost.samples.table import (
    PATIENT_SOURCES,
    STATED_SOURCES,
    GroupIdSource,
    IndexArray,
    Samples,
    StringArray,
    make_blank_array,
    make_string_array,
)

_MAX_STEM_PARTS = 6
_STEM_SEPARATOR = re.compile(r"[-_. ]+")
_DICOM_SOURCES = (GroupIdSource.DICOM_NORMALIZED, GroupIdSource.DICOM)


@dataclass(frozen=True)
class PatientMatch:
    """For each sample, the index of its patient in the table's ids, or `UNMATCHED`.

    `sample_ids` are the samples' own ids of the `source` that matched best.
    """

    indices: IndexArray
    sample_ids: StringArray
    source: GroupIdSource

    @property
    def matched_count(self) -> int:
        return int((self.indices != UNMATCHED).sum())


def match_patients(samples: Samples, table_ids: Sequence[str], table_name: str) -> PatientMatch:
    """Match each sample to one of the distinct `table_ids`.

    The samples' known ids are tried first. Unless an option or a table states their patients,
    directory names and file names are tried next.
    """
    indices_by_id = defaultdict(list)
    for index, table_id in enumerate(table_ids):
        indices_by_id[normalize_id(table_id)].append(index)
    indices_by_id.pop("", None)
    first_indices = {key: indices[0] for key, indices in indices_by_id.items()}
    best = _match_known_ids(samples, table_ids, first_indices)
    if not samples.get_preferred_ids(STATED_SOURCES).any():
        for candidate in _iter_path_matches(samples, first_indices):
            best = _combine_matches(samples, best, candidate)
            if best.matched_count == len(samples):
                break
    for index in np.unique(best.indices[best.indices != UNMATCHED]):
        spellings = [table_ids[i] for i in indices_by_id[normalize_id(table_ids[index])]]
        if len(set(map(normalize_spelling, spellings))) > 1:
            raise make_ambiguous_id_error(table_name, spellings)
    return best


def _match_known_ids(
    samples: Samples, table_ids: Sequence[str], first_indices: dict[str, int]
) -> PatientMatch:
    """Match by the first id source that is in the table. A stated id is never overruled."""
    indices = np.full(len(samples), UNMATCHED)
    is_stated = np.zeros(len(samples), bool)
    best_source = GroupIdSource.LABELS
    best_count = 0
    for source in filter(samples.ids.__contains__, PATIENT_SOURCES):
        if source is GroupIdSource.DICOM:
            source_indices = _match_dicom_ids(samples, table_ids, first_indices)
        else:
            source_indices = _find_indices(samples.ids[source], first_indices)
        is_new = (indices == UNMATCHED) & ~is_stated & (source_indices != UNMATCHED)
        if best_count and not _is_consistent(indices, source_indices):
            continue
        indices[is_new] = source_indices[is_new]
        if is_new.sum() > best_count:
            best_source, best_count = source, int(is_new.sum())
        if source in STATED_SOURCES and is_new.any():
            is_stated |= samples.ids[source] != ""
    return PatientMatch(indices, samples.patients, best_source)


def _match_dicom_ids(
    samples: Samples, table_ids: Sequence[str], first_indices: dict[str, int]
) -> IndexArray:
    """Samples hold only the pseudonyms of DICOM ids, so the table's ids are hashed alike."""
    pseudonym_indices = {
        normalize_id(pseudonym): first_indices[normalize_id(table_id)]
        for table_id in filter(None, table_ids)
        for pseudonym in make_dicom_ids(table_id)
    }
    # A table that featboost wrote has the pseudonyms themselves.
    indices = _find_indices(samples.ids[GroupIdSource.DICOM], first_indices)
    for source in filter(samples.ids.__contains__, _DICOM_SOURCES):
        source_indices = _find_indices(samples.ids[source], pseudonym_indices)
        indices = np.where(indices == UNMATCHED, source_indices, indices)
    return indices


def _iter_path_matches(samples: Samples, first_indices: dict[str, int]) -> Iterator[PatientMatch]:
    """Yield the matches of each directory level, then those of file names."""
    directories = [path.split("/")[:-1] for path in samples.paths]
    deferred_matches = []
    for depth in range(max(map(len, directories))):
        names = make_string_array(
            parts[depth] if depth < len(parts) else "" for parts in directories
        )
        match = PatientMatch(_find_indices(names, first_indices), names, GroupIdSource.DIRECTORY)
        if len(set(names) - {""}) >= MIN_DISTINCT_IDS:
            yield match
        else:
            deferred_matches.append(match)  # These may be classes called 0 and 1.
    names = _find_stem_ids(samples.paths, first_indices)
    yield PatientMatch(_find_indices(names, first_indices), names, GroupIdSource.NAME)
    yield from deferred_matches


def _find_stem_ids(paths: StringArray, known_ids: Collection[str]) -> StringArray:
    """Return the longest leading part of each file's stem that is one of `known_ids`."""
    stem_ids = make_blank_array(len(paths))
    directories_by_number = defaultdict(set)
    for row, path in enumerate(paths):
        directory, _, name = path.rpartition("/")
        stem = strip_suffix(name)
        ends = [match.start() for match in _STEM_SEPARATOR.finditer(stem)][:_MAX_STEM_PARTS]
        prefixes = (stem[:end] for end in (len(stem), *reversed(ends)))
        stem_ids[row] = next((p for p in prefixes if normalize_id(p) in known_ids), "")
        if stem_ids[row].isdigit():
            directories_by_number[stem_ids[row]].add(directory)
    # A number that recurs in several directories counts files, not patients.
    is_running_number = any(len(names) > 1 for names in directories_by_number.values())
    return make_blank_array(len(paths)) if is_running_number else stem_ids


def _combine_matches(samples: Samples, best: PatientMatch, candidate: PatientMatch) -> PatientMatch:
    """Extend `best` by a candidate that agrees with it, or replace it by a much better one."""
    if not candidate.matched_count or _has_divided_patients(samples, candidate.indices):
        return best
    if 2 * best.matched_count < candidate.matched_count:
        return candidate
    is_new = (best.indices == UNMATCHED) & (samples.patients == "")
    is_same_kind = (
        best.source is not GroupIdSource.DIRECTORY and candidate.source is GroupIdSource.NAME
    )
    if is_same_kind and _is_consistent(best.indices, candidate.indices):
        return PatientMatch(
            np.where(is_new, candidate.indices, best.indices),
            np.where(is_new, candidate.sample_ids, best.sample_ids),
            best.source,
        )
    return best


def _has_divided_patients(samples: Samples, indices: IndexArray) -> bool:
    """Return whether the files of one DICOM patient would match different patients."""
    dicom_ids = samples.get_preferred_ids([GroupIdSource.DICOM])
    is_known = (dicom_ids != "") & (indices != UNMATCHED)
    pairs = set(zip(dicom_ids[is_known], indices[is_known].tolist(), strict=True))
    patient_count = len(set(dicom_ids[is_known]))
    # One id for all files is an anonymizer's.
    return 1 < patient_count < len(pairs)


def _is_consistent(indices: IndexArray, other_indices: IndexArray) -> bool:
    is_in_both = (indices != UNMATCHED) & (other_indices != UNMATCHED)
    return bool((indices[is_in_both] == other_indices[is_in_both]).all())


def _find_indices(sample_ids: StringArray, indices_by_id: dict[str, int]) -> IndexArray:
    find_index = cache(lambda sample_id: indices_by_id.get(normalize_id(sample_id), UNMATCHED))
    return np.array(list(map(find_index, sample_ids)), np.intp)
