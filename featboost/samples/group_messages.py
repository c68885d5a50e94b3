"""Messages about a study's groups: where they came from, and what may be wrong with them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from featboost.errors import Option, format_count, format_list
from featboost.samples.filename_ids import list_filename_patterns
from featboost.samples.normalization import normalize_id
from featboost.samples.table import PATIENT_SOURCES, GroupIdSource, Samples


class _SourceDescription(NamedTuple):
    """What one id of a source is called, and how the user can correct the ids."""

    noun: str
    hint: str = ""


_NO_PATTERN = Option("group_pattern", "none")
_FILENAME_ID = _SourceDescription(
    "file-name id", f"pass another {Option('group_pattern')}, or {_NO_PATTERN}"
)
_SOURCES = {
    GroupIdSource.PATTERN: _SourceDescription("given group", f"change {Option('group_pattern')}"),
    GroupIdSource.LABELS: _SourceDescription(
        "given group",
        f"correct the groups in {Option('labels')}, or name another {Option('group_column')}",
    ),
    GroupIdSource.MANIFEST: _SourceDescription(
        "given group", f"correct the manifest's groups, or name another {Option('group_column')}"
    ),
    GroupIdSource.DICOM: _SourceDescription(
        "DICOM patient id", "give the patients in a manifest's group column"
    ),
    GroupIdSource.NAME: _FILENAME_ID,
    GroupIdSource.DIRECTORY: _SourceDescription(
        "directory id", "list the images in a manifest, with or without a group column"
    ),
    GroupIdSource.NAME_PART: _FILENAME_ID,
    GroupIdSource.SLIDE: _SourceDescription("slide"),
    GroupIdSource.VOLUME: _SourceDescription("volume"),
    GroupIdSource.NEAR_DUPLICATES: _SourceDescription("listed duplicate set"),
}
_INFERRED_SOURCES = {GroupIdSource.DIRECTORY, GroupIdSource.NAME_PART}


def describe_grouping(samples: Samples) -> str:
    """Describe what a grouped split keeps within one fold."""
    if samples.ids.keys() & (set(PATIENT_SOURCES) - _INFERRED_SOURCES):
        caveat = ""
    elif samples.patients.any():
        caveat = f" Check that names such as '{max(samples.patients)}' are the patients."
    else:
        caveat = " No patients were given, so one patient can be in both training and test sets."
    counts = [f"the {count}" for count in _count_groups_by_source(samples)]
    if not counts:
        return f"No near-duplicates were found.{caveat}"
    return f"Each of {' and '.join(counts)} stayed within one fold.{caveat}"


def describe_group_sources(samples: Samples) -> str:
    """Explain a low group count."""
    hints = dict.fromkeys(
        description.hint
        for source, description in _SOURCES.items()
        if description.hint and source in samples.ids
    )
    sentence = (
        f"Images are grouped by {' and '.join(_count_groups_by_source(samples)) or 'nothing'}."
    )
    if hints:
        sentence += f" If those are not the patients, {'; or '.join(hints)}."
    return sentence


def list_group_notes(samples: Samples) -> list[str]:
    """Return notes on ids that were inferred, merged or missing."""
    notes = [
        f"Ids were taken from file names, such as '{example_id}' in {name}, by the pattern "
        f'"{pattern}". {_NO_PATTERN} turns this off.'
        for pattern, name, example_id in list_filename_patterns(samples)
    ]
    spellings = defaultdict(list)
    for group in sorted(set(samples.groups) - {""}):
        spellings[normalize_id(group)].append(group)
    if merged := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        notes.append(
            f"Different spellings of one group id count as one group: {format_list(merged, 5)}."
        )
    if spellings and (ungrouped_count := (samples.groups == "").sum()):
        notes.append(
            "Grouped with their near-duplicates only, since they have no group id: "
            f"{format_count(ungrouped_count, 'image')}."
        )
    if set(samples.splits) == {"train", ""}:
        notes.append("The split column marks no test image, so it was not used.")
    return notes


def _count_groups_by_source(samples: Samples) -> list[str]:
    ids_by_noun: dict[str, set[str]] = defaultdict(set)
    for source, description in _SOURCES.items():
        ids = set(map(normalize_id, set(samples.ids.get(source, ()))))
        ids_by_noun[description.noun] |= ids - {""}
    counts = [format_count(len(ids), noun) for noun, ids in ids_by_noun.items() if ids]
    if samples.is_searched and GroupIdSource.SLIDE not in samples.ids:
        sizes = np.unique(samples.duplicate_groups, return_counts=True)[1]
        if set_count := int((sizes > 1).sum()):
            counts.append(f"{format_count(set_count, 'set')} of near-duplicates")
    return counts
