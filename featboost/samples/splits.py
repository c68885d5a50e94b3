"""The one splitter. It rejects a split that cannot give an unbiased score."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from featboost.config import SplitOptions
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.samples.design_columns import read_levels, read_sites
from featboost.samples.folds import Fold, count_groups_per_class, make_holdout, make_k_folds
from featboost.samples.group_messages import (
    describe_group_sources,
    describe_grouping,
    list_group_notes,
)
from featboost.samples.leakage_groups import compute_leakage_groups, compute_sample_ranks
from featboost.samples.normalization import normalize_key
from featboost.samples.table import GroupIdArray, GroupIdSource, IndexArray, Samples

# A predefined split is retained without its overlap if this much is left to train on.
_MIN_RETAINED_FRACTION = 0.2
_MIN_RETAINED_GROUPS = 6
_MIN_RETAINED_GROUPS_PER_CLASS = 2
_RANDOM_SPLIT = (
    f"{Option('split', 'random')}, whose score is inflated by near-duplicates and repeated patients"
)


@dataclass(frozen=True, eq=False)
class Split:
    """The training and test rows of each fold.

    Attributes
    ----------
    kind : {"grouped", "given", "random", "unseen", "site", "column"}
    folds : list of (train_indices, test_indices)
    groups : array of int
        The leakage group of each row, also where the folds ignore it.
    description : str
    notes : list of str
    excluded_counts : mapping of str to int
        The rows that are in no fold, by reason.
    published_fold : (train_indices, test_indices), optional
        A predefined split that `folds` replace, because groups are in both of its sets.
    fold_numbers : tuple of int
        The user's number for each fold. Without them, folds are numbered from 0.
    """

    kind: str
    folds: list[Fold]
    groups: GroupIdArray
    description: str
    notes: list[str] = field(default_factory=list)
    excluded_counts: Mapping[str, int] = field(default_factory=dict)
    published_fold: Fold | None = None
    fold_numbers: tuple[int, ...] = ()

    @property
    def test_indices(self) -> IndexArray:
        """The test rows of each fold in turn."""
        return np.concatenate([test for _, test in self.folds])

    @property
    def test_fold_indices(self) -> IndexArray:
        """The fold of each of `test_indices`."""
        return np.repeat(np.arange(len(self.folds)), [len(test) for _, test in self.folds])

    @property
    def train_indices(self) -> IndexArray:
        """The rows that any fold trains on. The final model is fitted on them."""
        return np.unique(np.concatenate([train for train, _ in self.folds]))

    def has_group_in_training(self) -> NDArray[np.bool_]:
        """Return, for each of `test_indices`, whether its fold trains on a row of its group."""
        return np.concatenate(
            [np.isin(self.groups[test], self.groups[train]) for train, test in self.folds]
        )


def make_split(
    samples: Samples,
    options: SplitOptions,
    seed: int,
    strata: IndexArray | None = None,
    groups: GroupIdArray | None = None,
    files: Samples | None = None,
) -> Split:
    """Split labelled samples into folds.

    Parameters
    ----------
    samples : Samples
    options : SplitOptions
    seed : int
    strata : array, optional
        What folds are balanced over, if the labels are not classes.
    groups : array, optional
        The result of `compute_leakage_groups(samples)`, if it is known.
    files : Samples, optional
        The files behind `samples`, whose ids the description counts.

    Returns
    -------
    Split
    """
    check_split_options(samples, options)
    if strata is None:
        strata = samples.class_indices
    else:
        # A training fold must hold every class, but need not hold every stratum.
        samples = replace(samples, labels=np.full(len(samples), "any label", object))
    if groups is None:
        groups = compute_leakage_groups(samples)

    def make_grouped_split() -> Split:
        folds = _assign_folds(samples, strata, groups, options, seed, True)
        return Split("grouped", folds, groups, describe_grouping(files or samples))

    kind: str = options.kind
    if samples.schema.fold_column:
        kind = "column"
    elif kind == "auto":
        kind = "given" if _get_test_partition(samples) and options.test_size is None else "grouped"
    check_class_names(samples, strict=kind == "given")
    if kind == "given":
        split = _make_predefined_split(samples, groups)
        if options.kind == "auto" and split.has_group_in_training().any():
            split = _remove_overlap(samples, split) or _replace_predefined_split(
                split, make_grouped_split()
            )
    elif kind == "column":
        split = _make_column_split(samples, groups)
    elif kind == "site":
        split = _make_site_split(samples, strata, groups, options, seed)
    elif kind == "unseen":
        split = _make_unseen_split(samples, groups)
    elif kind == "random":
        folds = _assign_folds(samples, strata, compute_sample_ranks(samples), options, seed, False)
        description = (
            "Groups were ignored: near-duplicates, and images of one patient, can be in both the "
            "training and the test set."
        )
        split = Split(kind, folds, groups, description)
    else:
        _check_has_groups(samples)
        split = make_grouped_split()
    _check_folds(samples, split)
    if options.repeats > 1 and _is_independent_of_seed(samples, split):
        raise FeatboostError(
            f"{Option('repeats', options.repeats)} needs folds that vary with the seed, and these "
            f"do not. {split.description}\nOmit it, or use {Option('split', 'grouped')}."
        )
    notes = [*list_group_notes(samples), *split.notes]
    if untested := set(samples.classes) - set(samples.labels[split.test_indices]):
        notes.append(f"No test image is of {format_list(sorted(untested))}, so no score covers it.")
    return replace(split, notes=notes)


def check_split_options(samples: Samples, options: SplitOptions) -> None:
    """Reject site and fold columns that are unusable, or that conflict with `options`."""
    schema = samples.schema
    sites = read_sites(samples)
    if sites is None and options.kind == "site":
        raise FeatboostError(f"{Option('split', 'site')} needs {Option('site_column')}.")
    if sites and len(sites.names) < 2:
        raise FeatboostError(
            f"{Option('site_column')}: the column '{schema.site_column}' holds only one site, "
            f"'{sites.names[0]}'.\nOmit the option, or name another column."
        )
    if schema.fold_column is None:
        return
    read_levels(samples, schema.fold_column, "fold_column")
    conflicts = {
        Option("split", options.kind): options.kind not in ("auto", "given"),
        Option("folds"): options.folds != SplitOptions().folds,
        Option("test_size"): options.test_size is not None,
        Option("repeats"): options.repeats > 1,
    }
    for option, is_given in conflicts.items():
        if is_given:
            raise FeatboostError(f"{Option('fold_column')} fixes the folds. Omit it, or {option}.")


def check_class_names(samples: Samples, strict: bool) -> None:
    """Reject a class that is only in the test set: always if `strict`, else if it looks misnamed."""
    partition = _get_test_partition(samples)
    if not partition:
        return
    test_only, _ = _list_unshared_classes(samples)
    label_map = dict(
        sorted(pair, key=len, reverse=True) for pair in find_misnamed_classes(samples).items()
    )
    if label_map:
        hint = (
            "If they are the same classes under other names, run with:\n"
            f"  {Option('label_map', label_map)}"
        )
    elif test_only and strict:
        hint = (
            f"Rename them with {Option('label_map', {'OLD': 'NEW'})}, exclude them with "
            f"{Option('classes')}, or pool all images with {Option('split', 'grouped')}."
        )
    else:
        return
    raise FeatboostError(
        f"These classes are in the {partition} set only, so no model can learn them: "
        f"{format_list(test_only)}.\n{hint}"
    )


def find_misnamed_classes(samples: Samples) -> dict[str, str]:
    """Map each test-only class to the training-only class that appears to be the same."""
    test_only, train_only = _list_unshared_classes(samples)
    matches = {}
    for name in test_only:
        candidates = [other for other in train_only if _has_common_prefix(name, other)]
        if len(candidates) != 1:
            candidates = difflib.get_close_matches(name, train_only, n=1, cutoff=0.8)
        if candidates:
            matches[name] = candidates[0]
    return matches


def check_no_backbone_overlap(samples: Samples, split: Split) -> None:
    """Reject test rows that the backbone's weights were trained on."""
    if overlap_count := samples.seen[split.test_indices].sum():
        raise FeatboostError(
            f"{overlap_count:,} test images, or their near-duplicates or patients, trained the "
            "weights that made this store, so their score would be biased.\n"
            f"Pass {Option('split', 'unseen')} to test on the other images only, or extract images "
            "that the network was not trained on."
        )


def _list_unshared_classes(samples: Samples) -> tuple[list[str], list[str]]:
    """Return the classes that occur only in the test set, and those that occur only outside it."""
    is_test = samples.splits == _get_test_partition(samples)
    test_classes = set(samples.labels[is_test]) - {""}
    train_classes = set(samples.labels[~is_test]) - {""}
    return sorted(test_classes - train_classes), sorted(train_classes - test_classes)


def _has_common_prefix(first: str, second: str) -> bool:
    shorter, longer = sorted((normalize_key(first), normalize_key(second)), key=len)
    return longer.startswith(shorter)


def _get_test_partition(samples: Samples) -> str | None:
    """Return "test", or else "valid", if the samples have it and a partition to train on."""
    partitions = set(samples.splits) - {""}
    name = "test" if "test" in partitions else "valid"
    return name if name in partitions and len(partitions) > 1 else None


def _make_predefined_split(samples: Samples, groups: GroupIdArray) -> Split:
    partition = _get_test_partition(samples)
    if not partition:
        raise FeatboostError(
            f"{Option('split', 'given')} needs labelled train and test (or valid) directories, or "
            f"a split column. These images have none; use {Option('split', 'grouped')}."
        )
    is_test = samples.splits == partition
    is_unassigned = samples.splits == ""
    fold = np.flatnonzero(~is_test & ~is_unassigned), np.flatnonzero(is_test)
    description = f"The predefined split: its {partition} set is the test set."
    split = Split("given", [fold], groups, description)
    if count := int(is_unassigned.sum()):
        note = f"Excluded, in no part of the predefined split: {format_count(count, 'image')}."
        split = replace(split, notes=[note], excluded_counts={"no_split": count})
    return split


def _remove_overlap(samples: Samples, split: Split) -> Split | None:
    """Drop the training rows whose group is tested, or return None if too few would be left."""
    ((train, test),) = split.folds
    groups = split.groups
    retained = train[~np.isin(groups[train], groups[test])]
    if len(retained) < _MIN_RETAINED_FRACTION * len(train):
        return None

    def has_enough_groups(is_counted: NDArray[np.bool_], min_count: int) -> bool:
        before, after = (len(set(groups[rows[is_counted[rows]]])) for rows in (train, retained))
        return after >= min(before, min_count)

    if not has_enough_groups(np.ones(len(samples), bool), _MIN_RETAINED_GROUPS) or not all(
        has_enough_groups(samples.class_indices == index, _MIN_RETAINED_GROUPS_PER_CLASS)
        for index in range(len(samples.classes))
    ):
        return None
    dropped_count = len(train) - len(retained)
    description = (
        f"{split.description} Dropped from training, as near-duplicates or patients of the test "
        f"set: {dropped_count:,} of {format_count(len(train), 'sample')}. "
        f"{Option('split', 'given')} keeps them."
    )
    return replace(
        split,
        folds=[(retained, test)],
        description=description,
        excluded_counts={**split.excluded_counts, "overlaps_test": dropped_count},
        published_fold=(train, test),
    )


def _replace_predefined_split(predefined: Split, grouped: Split) -> Split:
    description = (
        "Grouped folds replace the predefined split: it has patients or near-duplicates in both "
        "sets, and too few training samples are left without them. "
        f"{Option('split', 'given')} keeps it. {grouped.description}"
    )
    return replace(grouped, description=description, published_fold=predefined.folds[0])


def _make_unseen_split(samples: Samples, groups: GroupIdArray) -> Split:
    if samples.seen.all() or not samples.seen.any():
        raise FeatboostError(
            f"{Option('split', 'unseen')} needs a store made with trained weights, which holds both "
            "their training images and others. Extract both into one store, or use "
            f"{Option('split', 'grouped')}."
        )
    is_training = np.isin(groups, groups[samples.seen])
    fold = np.flatnonzero(is_training), np.flatnonzero(~is_training)
    description = "The images that trained the network, with their groups, train the head too."
    return Split("unseen", [fold], groups, description)


def _make_column_split(samples: Samples, groups: GroupIdArray) -> Split:
    """Return the user's folds. As in scikit-learn, rows of fold -1 are never tested."""
    column = samples.schema.fold_column
    assert column
    names, indices = read_levels(samples, column, "fold_column")
    prefix = f"{Option('fold_column')}: the column '{column}'"
    if len(names) < 2:
        raise FeatboostError(f"{prefix} holds only one fold, '{names[0]}'. Two are needed.")
    fold_counts = np.bincount(np.unique([groups, indices], axis=1)[0])
    if (is_split := fold_counts[groups] > 1).any():
        ids = np.where(samples.patients == "", samples.paths, samples.patients)[is_split]
        raise FeatboostError(
            f"{prefix} puts samples of one patient, or near-duplicates, into different folds, in "
            f"{format_count(int((fold_counts > 1).sum()), 'group')}: "
            f"{format_list(sorted(set(ids)), 5)}.\nGive each group one fold, or omit the option."
        )
    tested = {name: indices == index for index, name in enumerate(names) if name != "-1"}
    for name, is_test in tested.items():
        if len(samples.classes) > 1 and len(classes := set(samples.labels[is_test])) == 1:
            raise FeatboostError(
                f"{prefix} has a fold with only one class: fold '{name}' is all {classes.pop()}.\n"
                "Stratify the folds by class, or omit the option."
            )
    folds = [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in tested.values()]
    numbers = tuple(int(name) for name in tested if name.isdecimal())
    return Split(
        "column",
        folds,
        groups,
        f"The folds are those of the column '{column}'. No group is in two of them.",
        fold_numbers=numbers if len(set(numbers)) == len(folds) else (),
    )


def _make_site_split(
    samples: Samples, strata: IndexArray, groups: GroupIdArray, options: SplitOptions, seed: int
) -> Split:
    sites = read_sites(samples)
    assert sites
    if options.test_size:
        folds = [make_holdout(strata, sites.indices, options.test_size, seed)]
    elif len(sites.names) > options.folds:
        folds = make_k_folds(strata, sites.indices, options.folds, seed)
    else:
        masks = [sites.indices == index for index in range(len(sites.names))]
        folds = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
    retained = [(train[~np.isin(groups[train], groups[test])], test) for train, test in folds]
    for train, test in retained:
        if missing := set(samples.classes) - set(samples.labels[train]):
            held_out = format_list(sites.names[index] for index in np.unique(sites.indices[test]))
            what = format_list(sorted(missing)) if len(samples.classes) > 1 else "any label"
            raise FeatboostError(
                f"Site and label cannot be separated: without {held_out} of the column "
                f"'{samples.schema.site_column}', no training sample of {what} is left.\n"
                f"Add samples from other sites, or use {Option('split', 'grouped')}."
            )
    notes = []
    if sum(len(train) for train, _ in retained) < sum(len(train) for train, _ in folds):
        notes.append(
            "Some patients or near-duplicates occur at several sites. Where one of their samples is "
            "tested, the others are dropped from training."
        )
    description = (
        f"Whole sites were held out, of the {len(sites.names)} in the column "
        f"'{samples.schema.site_column}'. No group is in both sets of a fold."
    )
    return Split("site", retained, groups, description, notes)


def _is_independent_of_seed(samples: Samples, split: Split) -> bool:
    sites = read_sites(samples)
    if split.kind == "site" and sites:
        return len(split.folds) == len(sites.names)
    return split.kind in ("given", "unseen", "column")


def _check_has_groups(samples: Samples) -> None:
    if not (samples.is_searched or set(samples.ids) - {GroupIdSource.RECORDED_LINKS}):
        raise FeatboostError(
            "No groups are known, so near-duplicates could inflate the score.\n"
            f"Run `extract` without {Option('no_grouping', True)}, or provide groups (a group column "
            f"in {Option('labels')}, or {Option('group_pattern')}), or accept {_RANDOM_SPLIT}."
        )


def _assign_folds(
    samples: Samples,
    strata: IndexArray,
    groups: GroupIdArray,
    options: SplitOptions,
    seed: int,
    is_grouped: bool,
) -> list[Fold]:
    def make_error(problem: str, hint: str) -> FeatboostError:
        if not is_grouped:
            return FeatboostError(f"{problem}\n{hint}")
        return FeatboostError(
            f"{problem} {describe_group_sources(samples)}\n"
            f"{hint} As a last resort, use {_RANDOM_SPLIT}."
        )

    unit = "groups" if is_grouped else "images"
    group_count = len(np.unique(groups))
    if len(samples.classes) == 1 and group_count < 2:
        raise make_error("There is only one group, so nothing can be tested.", "Add images.")
    counts = count_groups_per_class(samples.class_indices, groups)
    if rare_classes := [samples.classes[index] for index in np.flatnonzero(counts < 2)]:
        raise make_error(
            f"These classes have fewer than two {unit}, so they cannot be both learned and tested: "
            f"{format_list(rare_classes)}.",
            f"Add images, exclude them with {Option('classes')}, or merge them into another class "
            f"with {Option('label_map')}.",
        )
    if options.test_size:
        return [make_holdout(strata, groups, options.test_size, seed)]
    if group_count < options.folds:
        raise make_error(
            f"There are only {group_count} {unit}, too few for {options.folds} folds.",
            f"If that is right, pass {Option('folds', group_count)}, or add images.",
        )
    return make_k_folds(strata, groups, options.folds, seed)


def _check_folds(samples: Samples, split: Split) -> None:
    check_no_backbone_overlap(samples, split)
    for train, test in split.folds:
        if missing := set(samples.classes) - set(samples.labels[train]):
            problem = f"no training image of {format_list(sorted(missing))}"
        elif not len(test):
            problem = "no test image"
        else:
            continue
        raise FeatboostError(
            f"The split leaves a fold with {problem}.\nChange {Option('folds')} or "
            f"{Option('test_size')}, add groups, or exclude classes with {Option('classes')}."
        )
