"""The checks for duplicates, and for samples that overlap across splits or labels."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from featboost.auditing.finding import Finding
from featboost.errors import Option, format_count, format_list
from featboost.samples import Samples, compute_leakage_groups
from featboost.samples.leakage_groups import compute_patient_indices
from featboost.samples.table import GroupIdArray, IndexArray, StringArray

NO_SPLIT_SUMMARY = "There is no predefined split to compare."
_SPLIT_PAIRS = (("test", "train"), ("test", "valid"), ("valid", "train"))


def has_predefined_split(samples: Samples) -> bool:
    return len(set(samples.splits) - {""}) > 1


def find_repeated_keys(keys: Iterable[Hashable]) -> list[IndexArray]:
    """Return the row indices of each key that occurs more than once, largest set first."""
    rows_by_key = defaultdict(list)
    for row, key in enumerate(keys):
        rows_by_key[key].append(row)
    row_sets = (np.array(rows) for rows in rows_by_key.values() if len(rows) > 1)
    return sorted(row_sets, key=len, reverse=True)


def mark_leaked_rows(samples: Samples, groups: GroupIdArray) -> NDArray[np.bool_]:
    """Return a mask of the held-out rows whose group also occurs in another split."""
    is_held_out = samples.splits == _get_held_out_split(samples)
    is_training = ~is_held_out & (samples.splits != "")
    return is_held_out & np.isin(groups, groups[is_training])


def check_duplicates_across_splits(
    samples: Samples, labels: StringArray, duplicate_sets: list[IndexArray]
) -> Finding:
    heading = "copies_across_splits", "Duplicates across splits"
    if not has_predefined_split(samples):
        return Finding(*heading, "skipped", NO_SPLIT_SUMMARY)
    row_sets, _ = _find_mixed_sets(duplicate_sets, samples.splits, samples.hashes)
    if not row_sets:
        return Finding(*heading, "ok", "No image or near-duplicate occurs in two splits.")
    total_line, total = _count_leaked_rows(samples, samples.duplicate_groups, "a duplicate")
    lines = [total_line]
    details: dict[str, object] = {"total": total}
    for split, other_split in _SPLIT_PAIRS:
        is_in_split = samples.splits == split
        is_in_other = samples.splits == other_split
        other_hashes = set(samples.hashes[is_in_other])
        is_identical = is_in_split & [digest in other_hashes for digest in samples.hashes]
        is_related = np.isin(samples.duplicate_groups, samples.duplicate_groups[is_in_other])
        is_near_duplicate = is_in_split & is_related & ~is_identical
        if not (is_identical.any() or is_near_duplicate.any()):
            continue
        details[f"{split}_in_{other_split}"] = {
            "identical": dict(Counter(labels[is_identical])),
            "near_duplicates": dict(Counter(labels[is_near_duplicate])),
        }
        identical_text = format_count(is_identical.sum(), "identical file")
        if labels[is_identical].any():
            identical_text += f" ({_format_label_counts(labels[is_identical])})"
        lines.append(
            f"Of {is_in_split.sum():,} {split} images, also in {other_split}: {identical_text} and "
            f"{format_count(is_near_duplicate.sum(), 'near-duplicate')}."
        )
    advice = (
        "These bias the test score upwards. `featboost run` excludes the overlapping training "
        f"images, and {Option('split', 'grouped')} makes new folds with no overlap."
    )
    return Finding(*heading, "problem", "\n".join(lines), advice, row_sets, details)


def check_groups_across_splits(samples: Samples) -> Finding:
    heading = "groups_across_splits", "Patients across splits"
    if not has_predefined_split(samples) or not samples.groups.any():
        return Finding(*heading, "skipped", "This needs a predefined split and group ids.")
    patient_indices = compute_patient_indices(samples)
    # A row with no patient gets a negative id of its own.
    groups = np.where(patient_indices >= 0, patient_indices, ~np.arange(len(samples)))
    group_sets = find_repeated_keys(groups.tolist())
    row_sets, _ = _find_mixed_sets(group_sets, samples.splits, samples.hashes)
    if not row_sets:
        return Finding(*heading, "ok", "Each given group is in one split.")
    names = format_list((samples.groups[rows[0]] for rows in row_sets), 5)
    total_line, total = _count_leaked_rows(
        samples, compute_leakage_groups(samples), "their group or a duplicate"
    )
    summary = (
        f"{total_line}\n"
        f"{format_count(len(row_sets), 'given group')} in more than one split: {names}."
    )
    advice = f"Move each group to one split, or use {Option('split', 'grouped')}."
    return Finding(*heading, "problem", summary, advice, row_sets, {"total": total})


def check_label_conflicts(
    labels: StringArray, duplicate_sets: list[IndexArray], hashes: StringArray
) -> Finding:
    heading = "conflicts", "Conflicting labels"
    if not labels.any():
        return Finding(*heading, "skipped", "The images have no labels.")
    row_sets, identical_count = _find_mixed_sets(duplicate_sets, labels, hashes)
    if not row_sets:
        return Finding(*heading, "ok", "No image or near-duplicate has two labels.")
    summary = (
        f"With more than one label: {format_count(identical_count, 'identical file')}, and "
        f"{format_count(len(row_sets) - identical_count, 'set')} of near-duplicates."
    )
    advice = "Correct the labels, or remove the files. Inspect the near-duplicates first."
    details = {"identical_files": identical_count}
    return Finding(*heading, "problem", summary, advice, row_sets, details)


def check_duplicates(samples: Samples, duplicate_sets: list[IndexArray]) -> Finding:
    heading = "duplicates", "Duplicates"
    image_count = len(samples)
    distinct_count = image_count - sum(len(rows) - 1 for rows in duplicate_sets)
    identical_count = image_count - len(set(samples.hashes))
    details = {"n_distinct": distinct_count, "identical_files": identical_count}
    if not duplicate_sets:
        return Finding(*heading, "ok", "No duplicates were found.", figures=details)
    near_duplicate_count = image_count - distinct_count - identical_count
    summary = (
        f"The {image_count:,} files contain {format_count(distinct_count, 'distinct image')}. The "
        f"rest: {format_count(identical_count, 'identical file')} and "
        f"{format_count(near_duplicate_count, 'near-duplicate')} (rotated, flipped, cropped, "
        "resized, recompressed, or as similar as adjacent slices)."
    )
    advice = (
        "featboost's default split never tests on a duplicate of a training image. For other "
        "tools, split by the group column of groups.csv."
    )
    return Finding(*heading, "note", summary, advice, duplicate_sets, details)


def _get_held_out_split(samples: Samples) -> str:
    return "test" if (samples.splits == "test").any() else "valid"


def _count_leaked_rows(
    samples: Samples, groups: GroupIdArray, relation: str
) -> tuple[str, dict[str, int]]:
    """Return the total leak as a sentence, and as fields of audit.json."""
    split = _get_held_out_split(samples)
    leaked_count = int(mark_leaked_rows(samples, groups).sum())
    held_out_count = int((samples.splits == split).sum())
    sentence = (
        f"In all, {leaked_count:,} of the {held_out_count:,} {split} images "
        f"({leaked_count / held_out_count:.1%}) have {relation} in another split."
    )
    return sentence, {"n_leaked": leaked_count, "n_test": held_out_count}


def _format_label_counts(labels: Iterable[str]) -> str:
    counts = Counter(labels).most_common()
    return format_list(f"{label or 'unlabelled'} {count:,}" for label, count in counts)


def _find_mixed_sets(
    row_sets: Iterable[IndexArray], column: StringArray, hashes: StringArray
) -> tuple[list[IndexArray], int]:
    """Return the sets with several values in `column`, and how many have them on identical files.

    Sets with identical files come first. Each set starts with two rows whose values differ.
    """
    identical_sets: list[IndexArray] = []
    near_duplicate_sets: list[IndexArray] = []
    for rows in row_sets:
        filled_rows = rows[column[rows] != ""]
        if len(set(column[filled_rows])) < 2:
            continue
        example_rows, destination = filled_rows, near_duplicate_sets
        for indices in find_repeated_keys(hashes[filled_rows]):
            if len(set(column[filled_rows[indices]])) > 1:
                example_rows, destination = filled_rows[indices], identical_sets
                break
        pair = example_rows[np.unique(column[example_rows], return_index=True)[1][:2]]
        destination.append(np.append(pair, np.setdiff1d(rows, pair)))
    return identical_sets + near_duplicate_sets, len(identical_sets)
