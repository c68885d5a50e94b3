"""Selecting a run's labelled rows and prediction unit, before any features are read."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featboost.bags.batch import Covariates
from featboost.config import Recipe
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.evaluation.results import Unit
from featboost.extraction.concatenation import join_samples
from featboost.model.covariates import count_missing, read_covariates
from featboost.samples import Samples
from featboost.samples.bags import BagIndex, FileIndex, check_has_patients
from featboost.samples.labels import apply_label_options, describe_unlabelled, select_labelled_rows
from featboost.samples.leakage_groups import record_links
from featboost.samples.survival import EVENT_COLUMN
from featboost.samples.table import IndexArray
from featboost.store import FeatureStore
from featboost.targets import TARGETS, Target


@dataclass(frozen=True, eq=False)
class SampleSelection:
    """The rows of a `Dataset` without their features, which can take gigabytes.

    `samples` has one row per prediction unit, and `bags` maps those to the rows of `table`.
    """

    samples: Samples
    unit: Unit
    target: Target
    table: Samples
    bags: BagIndex
    covariates: Covariates
    excluded_file_counts: Mapping[str, int]

    @property
    def has_bags(self) -> bool:
        return self.unit in ("slides", "patients")


def read_sample_table(stores: Sequence[FeatureStore]) -> Samples:
    """Return the samples of `stores`, with a note on the files that extraction skipped."""
    samples = join_samples(stores)
    return replace(samples, notes=(*samples.notes, *describe_skipped_files(stores[0].skipped)))


def describe_skipped_files(paths: Collection[str]) -> tuple[str, ...]:
    if not paths:
        return ()
    return (f"Skipped {format_count(len(paths), 'unreadable file')}: {format_list(paths, 3)}.",)


def apply_labels(
    samples: Samples, recipe: Recipe, source: str, min_class_count: int = 2
) -> tuple[Samples, IndexArray]:
    """Return all `samples` with the recipe's labels, and the indices of the rows that it selects.

    Links between rows are recorded first, since an excluded row may be all that joins two patients.
    """
    options = recipe.labels
    target = TARGETS[options.target_name]
    _check_options(recipe)
    samples = record_links(apply_label_options(samples, options, recipe.data, source))
    source = " with ".join(options.tables) or source
    samples = target.read_labels(samples, options, source)
    indices = np.array(select_labelled_rows(samples, options, source, min_class_count))
    if min_class_count > 1:
        present = set(samples.labels[indices])
        classes = [name for name in samples.classes if name in present]
        target.resolve_positive_class(classes, options.positive, source)
    return samples, indices


def select_samples(
    table: Samples,
    recipe: Recipe,
    source: str,
    is_training: bool = True,
    unreadable_count: int = 0,
    has_ordered_classes: bool = False,
) -> SampleSelection:
    """Select the labelled images, tiles, slides or patients of `table`.

    Parameters
    ----------
    table : Samples
        One row per image, tile or slice.
    recipe : Recipe
    source : str
        The name of `table` in error messages.
    is_training : bool
        If false, one class is enough, and covariates are left for the model's encoder to parse.
    unreadable_count : int
        The number of files that are missing from `table` because they could not be read.
    has_ordered_classes : bool
        The labels are a fitted model's grades, so a patient's files must agree on theirs.
    """
    options = recipe.labels
    target = TARGETS[options.target_name]
    min_class_count = 2 if is_training else 1
    files = FileIndex.from_samples(table)
    all_files, indices = apply_labels(files.samples, recipe, source, min_class_count)
    source = " with ".join(options.tables) or source
    notes = (*all_files.notes, *describe_unlabelled(all_files), *_describe_other_grades(all_files))
    files = replace(files, samples=replace(all_files, notes=notes)).subset(indices)
    bags = BagIndex.from_files(files, by_patient=options.bags == "group")
    has_tiles = files.samples.is_tile.any()
    unit: Unit
    if options.bags == "group":
        unit = "patients"
        allow_negative_class = target.is_nominal and not has_ordered_classes
        samples = _build_patient_table(bags, recipe, source, min_class_count, allow_negative_class)
    elif has_tiles and options.slides != "tiles" and all_files.schema.label_source != "regions":
        unit = "slides"
        samples = bags.build_table(False, (), source)
    else:
        unit = "tiles" if has_tiles else "images"
        samples = files.expand(table)
    covariates = (
        _read_training_covariates(samples, options.covariates, source) if is_training else {}
    )
    excluded_counts = _count_excluded_files(all_files, files.samples, unreadable_count)
    return SampleSelection(samples, unit, target, table, bags, covariates, excluded_counts)


def _build_patient_table(
    bags: BagIndex, recipe: Recipe, source: str, min_class_count: int, allow_negative_class: bool
) -> Samples:
    options = recipe.labels
    target = TARGETS[options.target_name]
    check_has_patients(bags.files.samples)
    event_columns = (EVENT_COLUMN,) if options.events else ()
    patients = bags.build_table(
        True,
        (*options.covariates, *options.subgroups, *event_columns, *options.design_columns),
        source,
    )
    patients = bags.assign_labels(patients, allow_negative_class, source)
    # The target derives values from the columns, which now have one row per patient.
    patients = target.read_labels(patients, options, source)
    if len(patients.classes) < min_class_count:
        raise FeatboostError(
            f"Every patient of {source} has an image of {format_list(patients.classes)}, so all "
            "bags have that label.\n"
            f"Pass a table of patient-level labels, or omit {Option('bags', 'group')}."
        )
    return patients


def _read_training_covariates(samples: Samples, names: Sequence[str], source: str) -> Covariates:
    covariates = read_covariates(replace(samples, source=source), names)
    for name, column in covariates.items():
        if count_missing(column) == len(samples):
            raise FeatboostError(
                f"{Option('covariates')}: the column '{name}' of {source} is empty. Omit it."
            )
    return covariates


def _describe_other_grades(samples: Samples) -> list[str]:
    counts = Counter(label for label in samples.labels if label and label not in samples.grades)
    if not (samples.grades and counts):
        return []
    items = format_list(f"{name} {count:,}" for name, count in counts.items())
    return [f"Excluded, as no grade of {Option('classes')}: {items}."]


def _count_excluded_files(
    all_files: Samples, selected_files: Samples, unreadable_count: int
) -> dict[str, int]:
    labels = all_files.labels[all_files.file_starts]
    unlabelled_count = int((labels == "").sum())
    counts = {
        "unreadable": unreadable_count,
        "unlabelled": unlabelled_count,
        "other_classes": len(labels) - unlabelled_count - len(selected_files.file_starts),
    }
    return {reason: count for reason, count in counts.items() if count > 0}


def _check_options(recipe: Recipe) -> None:
    options = recipe.labels
    for name in ("event_column", "censor_column"):
        if getattr(options, name) and not options.events:
            raise FeatboostError(
                f"{Option(name)} applies to survival, not to {Option('target', options.target)}."
            )
    if not (options.site_adjustment or options.site_column):
        raise FeatboostError(f"{Option('no_site_adjustment', True)} needs {Option('site_column')}.")
    if options.bags == "group" and options.slides == "tiles":
        raise FeatboostError(
            f"{Option('bags', 'group')} scores patients, and {Option('slides', 'tiles')} scores "
            "single tiles. Pass only one of them."
        )
