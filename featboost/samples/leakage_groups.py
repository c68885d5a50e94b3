"""Leakage groups: the rows that no split may separate. Only this module computes them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from featboost.samples.identity import BLANK_IDENTITY, UNKNOWN_IDENTITY
from featboost.samples.normalization import format_duplicate_group, normalize_id, normalize_spelling
from featboost.samples.table import (
    PATIENT_SOURCES,
    GroupIdArray,
    GroupIdSource,
    IndexArray,
    Samples,
    StringArray,
    make_string_array,
)


def compute_leakage_groups(samples: Samples) -> GroupIdArray:
    """Return each row's connected component under shared ids, near-duplicates and equal content.

    Groups are numbered in the order of `compute_sample_ranks`.
    """
    return _group_ranked_rows(samples, compute_sample_ranks(samples))


def _group_ranked_rows(samples: Samples, ranks: IndexArray) -> GroupIdArray:
    is_blank = samples.identities == BLANK_IDENTITY
    identities = np.where(is_blank, UNKNOWN_IDENTITY, samples.identities).astype(np.int64)
    links = [
        _map_to_first_rows(np.where(is_blank, "", samples.hashes)),
        _map_to_first_rows(identities, blank=UNKNOWN_IDENTITY),
        _map_to_first_rows(samples.duplicate_groups, blank=-1),
    ]
    groups = _find_linked_components(
        len(samples), [*links, *_compute_id_links(samples, GroupIdSource)]
    )
    min_ranks = np.full(groups.max(initial=0) + 1, len(samples))
    np.minimum.at(min_ranks, groups, ranks)
    return np.unique(min_ranks[groups], return_inverse=True)[1].astype(np.int64)


def compute_patient_indices(samples: Samples) -> GroupIdArray:
    """Return an index for each row's patient, slide or volume, or -1 if it has none."""
    sources = (
        *PATIENT_SOURCES,
        GroupIdSource.DICOM_FILES,
        GroupIdSource.DICOM_NORMALIZED,
        GroupIdSource.SLIDE,
        GroupIdSource.VOLUME,
    )
    indices = _find_linked_components(len(samples), _compute_id_links(samples, sources))
    return np.where(samples.get_preferred_ids(sources) == "", -1, indices)


def compute_sample_ranks(samples: Samples) -> IndexArray:
    """Return each row's rank by patient id, then by slide or volume, and then by file content.

    It does not depend on the order of the rows, on the extractor, or on the key of DICOM pseudonyms.
    """
    keys = list(zip(samples.hashes.tolist(), samples.paths.tolist(), strict=True))
    file_ranks = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
    patient_sources = [source for source in PATIENT_SOURCES if source is not GroupIdSource.DICOM]
    sort_keys = [
        _rank_ids(samples.get_preferred_ids(patient_sources)),
        _rank_ids(samples.get_preferred_ids((GroupIdSource.SLIDE, GroupIdSource.VOLUME))),
        *samples.coords.T,
        file_ranks,
    ]
    return np.argsort(np.lexsort(sort_keys[::-1]))


def _rank_ids(ids: StringArray) -> IndexArray:
    keys = {group_id: normalize_id(group_id) for group_id in set(ids)}
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    ranks_by_id = {group_id: ranks[key] for group_id, key in keys.items()}
    return np.fromiter(map(ranks_by_id.__getitem__, ids.tolist()), np.intp, len(ids))


def record_links(samples: Samples) -> Samples:
    """Record the current groups as ids, so that they survive the exclusion of linking rows."""
    ranks = compute_sample_ranks(samples)
    groups = _group_ranked_rows(samples, ranks)
    order = np.argsort(ranks)
    names = samples.hashes[order[np.unique(groups[order], return_index=True)[1]]]
    # Blank images of different groups can have equal hashes.
    is_ambiguous = (names == "") | (_map_to_first_rows(names) != np.arange(len(names)))
    names = np.where(is_ambiguous, np.arange(len(names)).astype(str), names)
    seen = np.isin(groups, groups[samples.seen])
    return replace(samples, seen=seen).assign_ids(GroupIdSource.RECORDED_LINKS, names[groups])


def merge_links(samples: Samples, other: Samples) -> Samples:
    """Add the links of `other`, a table of the same rows to which `record_links` was applied."""
    searched = samples if samples.is_searched else other
    samples = replace(
        samples, duplicate_groups=searched.duplicate_groups, seen=samples.seen | other.seen
    )
    links = [
        _map_to_first_rows(table.ids[GroupIdSource.RECORDED_LINKS])
        for table in (samples, other)
        if GroupIdSource.RECORDED_LINKS in table.ids
    ]
    for source in other.ids.keys() - samples.ids.keys():
        samples = samples.assign_ids(source, other.ids[source])
    return samples.assign_ids(
        GroupIdSource.RECORDED_LINKS, map(str, _find_linked_components(len(samples), links))
    )


def compute_group_names(samples: Samples) -> StringArray:
    """Return a name for each row's leakage group: a patient's id, a slide's, or picture-N."""
    groups = compute_leakage_groups(samples)
    ids = samples.get_preferred_ids((*PATIENT_SOURCES, GroupIdSource.SLIDE, GroupIdSource.VOLUME))
    names = {
        group: name for name, group in sorted(zip(ids, groups.tolist(), strict=True))[::-1] if name
    }
    return make_string_array(
        names.get(group) or format_duplicate_group(group + 1) for group in groups.tolist()
    )


def _compute_id_links(samples: Samples, sources: Iterable[GroupIdSource]) -> list[IndexArray]:
    columns = [(source, samples.ids[source]) for source in sources if source in samples.ids]
    if sum(source in PATIENT_SOURCES for source, _ in columns) > 1:
        # A patient can be named in a table for some images, and by a directory for the others.
        columns.append((PATIENT_SOURCES[0], samples.patients))
    links = []
    for source, ids in columns:
        if source is GroupIdSource.RECORDED_LINKS:  # Generated, so they have one spelling.
            links.append(_map_to_first_rows(ids))
            continue
        # Merging two patients by mistake is safe, but the slides a_1 and a-01 are different files.
        is_patient_id = source in (*PATIENT_SOURCES, GroupIdSource.PATIENT_COLUMN)
        normalize = cache(normalize_id if is_patient_id else normalize_spelling)
        links.append(_map_to_first_rows(make_string_array(map(normalize, ids))))
    return links


def _map_to_first_rows(column: StringArray | GroupIdArray, blank: str | int = "") -> IndexArray:
    """Return the index of the first row with each row's value. A `blank` row maps to itself."""
    first_rows: dict[object, int] = {}
    pairs = enumerate(column.tolist())
    return np.array(
        [row if value == blank else first_rows.setdefault(value, row) for row, value in pairs], int
    )


def find_connected_components(count: int, sources: IndexArray, targets: IndexArray) -> GroupIdArray:
    """Return the component of each of `count` nodes, given the edges `sources[i]`–`targets[i]`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _find_linked_components(count: int, links: list[IndexArray]) -> GroupIdArray:
    rows = np.arange(count)
    return find_connected_components(
        count, np.tile(rows, len(links) + 1), np.concatenate([rows, *links])
    )
