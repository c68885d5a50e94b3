"""The assignment of images to training, validation and test."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from featboost.config import LabelOptions, Recipe, TrainOptions
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.evaluation.pipeline_spec import resolve_positive_index
from featboost.evaluation.selection import apply_labels
from featboost.samples import Samples, compute_leakage_groups
from featboost.samples.folds import make_holdout
from featboost.samples.labels import describe_unlabelled
from featboost.samples.leakage_groups import compute_sample_ranks, record_links
from featboost.samples.splits import Split, check_class_names, make_split
from featboost.samples.table import IndexArray
from featboost.targets import TARGETS, Target
from featboost.targets.protocol import LabelArray


@dataclass(frozen=True, eq=False)
class TrainingSplit:
    """The rows of one training.

    Attributes
    ----------
    train_rows, validation_rows, labelled_rows : array
        Indices into `samples`. In distillation, `train_rows` may include unlabelled rows.
    split : Split or None
        One fold, whose indices are into `labelled_rows`. None if no row has a label.
    """

    samples: Samples
    target: Target
    train_rows: IndexArray
    validation_rows: IndexArray
    labelled_rows: IndexArray
    split: Split | None

    @cached_property
    def labels(self) -> LabelArray:
        """The encoded labels of `labelled_rows`."""
        return self.target.encode_labels(self.samples.subset(self.labelled_rows))

    @property
    def development_rows(self) -> IndexArray:
        """The rows that influence the weights. Validation rows do, since they select the epoch."""
        return np.union1d(self.train_rows, self.validation_rows)


def select_training_samples(
    samples: Samples, recipe: Recipe, options: TrainOptions
) -> tuple[Samples, IndexArray]:
    """Return all `samples` with only the run's labels, and the rows that training may use.

    Label errors are raised here, before any image is decoded.
    """
    labels = recipe.labels
    has_label_options = labels != LabelOptions(slides=labels.slides, target=labels.target)
    if options.teacher and not has_label_options and not samples.classes:
        return samples, np.arange(len(samples))
    all_samples, rows = apply_labels(samples, recipe, recipe.data.source)
    selected = all_samples.subset(rows)
    if TARGETS[labels.target_name].has_classes:
        check_class_names(selected, strict=False)
    resolve_positive_index(selected, recipe)

    is_selected = np.isin(np.arange(len(all_samples)), rows)
    is_teacher_only = ~is_selected & bool(options.teacher and not labels.classes)
    notes = () if is_teacher_only.any() else describe_unlabelled(all_samples)
    lacks_patient = is_teacher_only & (all_samples.patients == "")
    if selected.patients.any() and lacks_patient.any():
        is_teacher_only &= ~lacks_patient
        notes = (
            f"Excluded from training: {format_count(lacks_patient.sum(), 'unlabelled image')} "
            "without a patient id, which could belong to a test patient.",
        )
    all_samples = replace(
        all_samples,
        labels=np.where(is_selected, all_samples.labels, ""),
        notes=all_samples.notes + notes,
    )
    return all_samples, np.flatnonzero(is_selected | is_teacher_only)


def make_training_split(
    all_samples: Samples,
    rows: IndexArray,
    label_values: tuple[str, ...],
    recipe: Recipe,
    options: TrainOptions,
) -> TrainingSplit:
    """Split the decoded `rows` of `all_samples`, which holds every readable image.

    `label_values` are the distinct labels before unreadable images were excluded.
    """
    target = TARGETS[recipe.labels.target_name]
    samples = record_links(all_samples).subset(rows)
    groups = compute_leakage_groups(samples)
    labelled_rows = np.flatnonzero(samples.labels != "")
    lost_labels = set(label_values) - set(samples.classes)
    if lost_labels and (target.has_classes or not len(labelled_rows)):
        raise FeatboostError(
            f"No image of {format_list(sorted(lost_labels))} can be read. Replace them."
        )
    if not label_values:
        strata = np.zeros(len(samples), np.intp)
        train, validation = make_holdout(strata, groups, options.validation_size, recipe.seed)
        if not len(validation):
            raise FeatboostError(
                f"All images of {recipe.data.source} are in one group, so none is left for "
                "validation. Add images."
            )
        return TrainingSplit(samples, target, train, validation, labelled_rows, None)

    labelled = samples.subset(labelled_rows)
    strata = target.compute_strata(labelled)
    split = make_split(labelled, recipe.split, recipe.seed, None if target.has_classes else strata)
    split = _select_fold(split, options.fold)
    train, validation = _split_validation(labelled, strata, split, recipe.seed, options)
    _check_partitions(labelled, target, train, validation)
    held_out_groups = groups[labelled_rows[np.concatenate([validation, split.test_indices])]]
    is_teacher_only = (
        (samples.labels == "") & ~np.isin(groups, held_out_groups) & (samples.splits != "test")
    )
    train_rows = np.union1d(labelled_rows[train], np.flatnonzero(is_teacher_only))
    return TrainingSplit(
        samples, target, train_rows, labelled_rows[validation], labelled_rows, split
    )


def _select_fold(split: Split, fold_number: int) -> Split:
    if fold_number > len(split.folds):
        raise FeatboostError(
            f"{Option('fold', fold_number)}: this split has only "
            f"{format_count(len(split.folds), 'fold')}. Use a lower number, or "
            f"{Option('split', 'grouped')} with more {Option('folds')}."
        )
    return replace(split, folds=[split.folds[fold_number - 1]])


def _split_validation(
    samples: Samples, strata: IndexArray, split: Split, seed: int, options: TrainOptions
) -> tuple[IndexArray, IndexArray]:
    """Divide `split.train_indices` into training and validation rows."""
    rows = split.train_indices
    is_validation = samples.splits[rows] == "valid"
    if split.kind == "given" and is_validation.any() and not is_validation.all():
        return rows[~is_validation], rows[is_validation]
    fraction = options.validation_size * len(samples) / len(rows)
    if fraction >= 1:
        raise FeatboostError(
            "The test and validation images leave none for training. "
            f"Lower {Option('validation_size')} or {Option('test_size')}."
        )
    groups = compute_sample_ranks(samples) if split.kind == "random" else split.groups
    train, validation = make_holdout(strata[rows], groups[rows], fraction, seed)
    return rows[train], rows[validation]


def _check_partitions(
    samples: Samples, target: Target, train: IndexArray, validation: IndexArray
) -> None:
    missing_classes = set(samples.classes) - set(samples.labels[train])
    if target.has_classes and missing_classes:
        problem = f"no training image of {format_list(sorted(missing_classes))}"
    elif len(train) < 2:
        problem = "fewer than 2 training images"
    elif not len(validation):
        problem = "no validation image"
    elif target.estimator_kind == "survival" and not all(
        target.encode_labels(samples)[rows, 1].any() for rows in (train, validation)
    ):
        problem = "no event among the training images or among the validation images"
    else:
        return
    raise FeatboostError(
        f"There are too few groups for training, validation and test: the split leaves {problem}.\n"
        f"Add images, change {Option('validation_size')}, or use `run`, which needs no validation set."
    )
