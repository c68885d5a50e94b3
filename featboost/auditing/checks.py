"""The checks of an audit."""

from collections import Counter

from featboost.auditing import overlap
from featboost.auditing.finding import Finding
from featboost.auditing.inventory import Inventory
from featboost.auditing.shortcuts import (
    SHORTCUT_ADVICE,
    extract_file_features,
    score_shortcuts,
    split_at_median,
)
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.samples import Samples, compute_leakage_groups, make_string_array
from featboost.samples.numeric_labels import find_numeric_labels
from featboost.samples.splits import check_class_names, find_misnamed_classes
from featboost.samples.table import GroupIdSource, StringArray

_IMBALANCE_RATIO = 3
_NUMERIC_LABELS_SUMMARY = "The labels are numbers, not classes."


def run_checks(inventory: Inventory, seed: int) -> list[Finding]:
    """Return the result of every check, in the order of the audit's page."""
    samples = inventory.samples
    duplicate_sets = overlap.find_repeated_keys(samples.duplicate_groups)
    is_numeric = bool(find_numeric_labels(samples))
    labels = merge_class_aliases(samples)
    return [
        _check_unreadable_files(inventory.unreadable),
        _check_missing_values(samples),
        _check_class_names(samples, is_numeric),
        overlap.check_duplicates_across_splits(samples, labels, duplicate_sets),
        overlap.check_groups_across_splits(samples),
        overlap.check_label_conflicts(labels, duplicate_sets, samples.hashes),
        _check_shortcuts(inventory, split_at_median(labels) if is_numeric else labels, seed),
        overlap.check_duplicates(samples, duplicate_sets),
        _check_class_balance(labels, is_numeric),
    ]


def merge_class_aliases(samples: Samples) -> StringArray:
    """Return the labels with one name for each class that has another name in the test set.

    A misnamed class is one problem, and must not also count as a conflict or an imbalance.
    """
    if find_numeric_labels(samples):
        return samples.labels
    aliases = find_misnamed_classes(samples)
    # The suggested label map retains the shorter name.
    names = {max(pair, key=len): min(pair[::-1], key=len) for pair in aliases.items()}
    return make_string_array(names.get(label, label) for label in samples.labels)


def _check_unreadable_files(reasons: dict[str, str]) -> Finding:
    heading = "unreadable", "Unreadable files"
    if not reasons:
        return Finding(*heading, "ok", "Every file can be read.")
    summary = f"{format_count(len(reasons), 'file')} cannot be read."
    advice = f"Replace them, or skip them with {Option('skip_bad', True)}. groups.csv omits them."
    return Finding(*heading, "problem", summary, advice, figures={"files": reasons})


def _check_missing_values(samples: Samples) -> Finding:
    heading = "blanks", "Missing labels and groups"
    columns = {"label": samples.labels, "group": samples.groups, "split": samples.splits}
    # These ids are inferred, so a row without one is not a missing value.
    if samples.ids.keys() <= {GroupIdSource.NAME_PART, GroupIdSource.SLIDE, GroupIdSource.VOLUME}:
        del columns["group"]
    columns = {name: column for name, column in columns.items() if column.any()}
    if not columns:
        return Finding(*heading, "skipped", "No labels or groups are given.")
    missing_paths = {
        name: samples.paths[column == ""].tolist()
        for name, column in columns.items()
        if (column == "").any()
    }
    if not missing_paths:
        return Finding(*heading, "ok", f"Every image has a {' and a '.join(columns)}.")
    summary = "\n".join(
        f"No {name} for {format_count(len(paths), 'image')}: {format_list(paths, 3)}."
        for name, paths in missing_paths.items()
    )
    advice = (
        "Fill them in. An image with no label or split is excluded, and one with no group can be "
        "in another fold than its patient. audit.json lists them all."
    )
    return Finding(*heading, "problem", summary, advice, figures={"without": missing_paths})


def _check_class_names(samples: Samples, is_numeric: bool) -> Finding:
    heading = "class_names", "Class names"
    if is_numeric:
        return Finding(*heading, "skipped", _NUMERIC_LABELS_SUMMARY)
    if not overlap.has_predefined_split(samples):
        return Finding(*heading, "skipped", overlap.NO_SPLIT_SUMMARY)
    try:
        check_class_names(samples, strict=True)
    except FeatboostError as error:
        summary, *hint_lines = str(error).splitlines()
        return Finding(*heading, "problem", summary, " ".join(map(str.strip, hint_lines)))
    return Finding(*heading, "ok", "Every class of the test set is in the training set.")


def _check_class_balance(labels: StringArray, is_numeric: bool) -> Finding:
    heading = "imbalance", "Class balance"
    if is_numeric:
        return Finding(*heading, "skipped", _NUMERIC_LABELS_SUMMARY)
    counts = Counter(labels[labels != ""]).most_common()
    if len(counts) < 2:
        return Finding(*heading, "skipped", "There are fewer than two classes.")
    majority_class, max_count = counts[0]
    minority_class, min_count = counts[-1]
    ratio = max_count / min_count
    if ratio < _IMBALANCE_RATIO:
        summary = f"Classes have from {min_count:,} to {max_count:,} images."
        return Finding(*heading, "ok", summary, figures={"ratio": ratio})
    summary = (
        f"{majority_class} has {ratio:.1f} times the images of {minority_class} "
        f"({max_count:,} to {min_count:,})."
    )
    advice = "Use balanced accuracy: accuracy rewards predicting the majority class."
    return Finding(*heading, "note", summary, advice, figures={"ratio": ratio})


def _check_shortcuts(inventory: Inventory, labels: StringArray, seed: int) -> Finding:
    heading = "shortcuts", "Shortcuts"
    groups = compute_leakage_groups(inventory.samples)
    shortcuts = score_shortcuts(labels, extract_file_features(inventory.infos), groups, seed)
    if not shortcuts:
        return Finding(*heading, "skipped", "This needs two classes with two groups or more each.")
    details = {"cues": shortcuts}
    if summaries := [shortcut.summary for shortcut in shortcuts if shortcut.found]:
        return Finding(*heading, "problem", " ".join(summaries), SHORTCUT_ADVICE, figures=details)
    summary = "Neither image size, file format nor header predicts the label clearly above chance."
    return Finding(*heading, "ok", summary, figures=details)
