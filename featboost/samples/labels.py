"""Applying a run's label and id options, or a model's schema, to the whole table of samples."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from featboost.config import DataOptions, LabelOptions
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.images.synthetic import CLASSES as SYNTHETIC_CLASSES
from featboost.samples.class_severity import infer_positive_class
from featboost.samples.clinical_tables import join_tables
from featboost.samples.column_names import (
    RECORD_NUMBER_COLUMNS,
    is_same_column,
    match_headers,
    split_label_column,
)
from featboost.samples.column_request import DEFAULT_LABEL_COLUMN, coalesce_columns
from featboost.samples.directory_ids import assign_cohort_directories, assign_path_ids
from featboost.samples.file_inspection import split_mixed_label_series
from featboost.samples.filename_ids import assign_filename_ids
from featboost.samples.label_map import apply_label_map, check_classes_exist
from featboost.samples.manifest_join import FEATURE_SUFFIXES
from featboost.samples.manifests import assign_group_column
from featboost.samples.normalization import (
    check_id_spellings,
    fill_training_split,
    normalize_key,
    normalize_label,
    parse_labels,
)
from featboost.samples.schema import StudySchema
from featboost.samples.stored_columns import (
    describe_available_columns,
    find_column,
    get_column,
    reload_columns,
)
from featboost.samples.table import STATED_SOURCES, GroupIdSource, Samples, make_string_array
from featboost.samples.table_reader import TABLE_SUFFIXES, open_table

__all__ = [
    "apply_label_options",
    "apply_training_schema",
    "describe_unlabelled",
    "get_column",
    "is_synthetic",
    "resolve_positive_class",
    "select_labelled_rows",
]


def apply_label_options(
    samples: Samples, options: LabelOptions, data: DataOptions, source: str
) -> Samples:
    """Return every row with its final label, ids and columns, and with the run's schema.

    What the options leave open is taken from `samples.training_schema`, if there is one.

    Parameters
    ----------
    samples : Samples
    options : LabelOptions
    data : DataOptions
    source : str
        The name of the data in error messages.

    Returns
    -------
    Samples
    """
    training_schema = samples.training_schema or StudySchema()
    options = _inherit_event_coding(options, training_schema)
    is_label_inherited = data.label_column is None and training_schema.label_column not in (
        None,
        DEFAULT_LABEL_COLUMN,
    )
    if is_label_inherited:
        data = structs.replace(data, label_column=training_schema.label_column)
    samples = replace(
        samples,
        labels=make_string_array(parse_labels(samples.labels.tolist(), source)),
        splits=make_string_array(fill_training_split(samples.splits.tolist())),
    )
    # Directories that were classes are no patients, and old stores do not record which were.
    can_infer_directories = samples.schema.label_source in ("none", "column")
    if options.tables:
        # A patient table may be keyed by the ids in file names.
        samples = assign_filename_ids(samples, data.group_pattern)
        samples = join_tables(
            samples, options.tables, data, options.columns, is_label_optional=is_label_inherited
        )
        source = " with ".join(options.tables)
    samples = _select_group_column(samples, data.group_column, source)
    samples = _select_label_column(samples, data.label_column, is_label_inherited, source)
    samples = reload_columns(samples, options.columns)
    for name in options.columns:
        get_column(samples, name, source)
    _check_covariates(samples, options)
    samples = apply_label_map(samples, options.map, training_schema, source)
    samples = assign_path_ids(
        split_mixed_label_series(samples), data.group_pattern, can_infer_directories
    )
    check_id_spellings(samples.get_preferred_ids(STATED_SOURCES), samples.labels, source)
    return _record_options(samples, options)


def apply_training_schema(samples: Samples, schema: StudySchema | None) -> Samples:
    """Return a store's `samples` as a cohort for the model whose schema is `schema`.

    They get the model's covariates and patient column from their own tables, and the ids that its
    file name patterns and directory layout give.
    """
    if schema is None:
        return samples
    start_indices = samples.file_starts
    files = _apply_training_schema_to_files(samples.subset(start_indices), schema)
    row_counts = np.diff(start_indices, append=len(samples))
    return replace(
        samples,
        labels=np.repeat(files.labels, row_counts),
        ids={source: np.repeat(ids, row_counts) for source, ids in files.ids.items()},
        columns={name: np.repeat(cells, row_counts) for name, cells in files.columns.items()},
        schema=files.schema,
        training_schema=schema,
    )


def _apply_training_schema_to_files(samples: Samples, schema: StudySchema) -> Samples:
    samples = reload_columns(replace(samples, training_schema=schema), schema.covariates)
    name = schema.group_column
    if name and not is_same_column(name, samples.schema.group_column):
        column = find_column(reload_columns(samples, [name]), name)
        if column is not None:
            samples = assign_group_column(samples, column.tolist(), GroupIdSource.LABELS)
            samples = samples.update_schema(group_column=name)
    if schema.bags == "group":
        samples = assign_cohort_directories(assign_path_ids(samples, None))
    return samples


def select_labelled_rows(
    samples: Samples, options: LabelOptions, source: str, min_class_count: int = 2
) -> list[int]:
    """Return the rows of the classes that a run uses, in the order of their names."""
    requested_classes = list(map(normalize_label, options.classes))
    check_classes_exist(requested_classes, samples.classes, "classes", source)
    classes = set(requested_classes or samples.classes)
    if not classes:
        raise FeatboostError(
            f"{source} has no labels.\nPut the images into one directory for each class, name a "
            f"manifest's label column with {Option('label_column')}, or give a table with "
            f"{Option('labels')}."
        )
    if len(classes) < min_class_count and options.target_name in ("number", "survival"):
        raise FeatboostError(
            f"{source} has only the value {format_list(classes)}. Check {Option('label_column')}."
        )
    if len(classes) < min_class_count:
        raise FeatboostError(f"{source} has only the class {format_list(classes)}. Two are needed.")
    rows = [row for row, label in enumerate(samples.labels) if label in classes]
    return sorted(rows, key=samples.names.tolist().__getitem__)


def describe_unlabelled(samples: Samples) -> tuple[str, ...]:
    """Return a note that counts the files with no label, if there are any."""
    count = int((samples.labels[samples.file_starts] == "").sum())
    return (f"Excluded, with no label: {format_count(count, 'image')}.",) if count else ()


def resolve_positive_class(
    classes: Sequence[str], positive: str | None, source: str
) -> tuple[str | None, bool]:
    """Return `positive`, or the inferred one of two classes, and whether that is only a guess."""
    if positive is None:
        return infer_positive_class(classes) if len(classes) == 2 else (None, False)
    check_classes_exist([normalize_label(positive)], classes, "positive", source)
    if len(classes) != 2:
        raise FeatboostError(
            f"{Option('positive')} needs two classes, and {source} has {len(classes)}. Select two "
            f"with {Option('classes')}, or merge some with {Option('label_map')}."
        )
    return normalize_label(positive), False


def is_synthetic(samples: Samples) -> bool:
    """Return whether the samples are featboost's synthetic tiles, whatever their labels."""
    return str(samples.paths[0]).rpartition("/")[2].startswith(SYNTHETIC_CLASSES)


def _inherit_event_coding(options: LabelOptions, training_schema: StudySchema) -> LabelOptions:
    if options.event_column and options.censor_column:
        raise FeatboostError(
            f"Give {Option('event_column')} or {Option('censor_column')}, not both."
        )
    if options.event_column or options.censor_column:
        return options
    return structs.replace(
        options,
        event_column=training_schema.event_column,
        censor_column=training_schema.censor_column,
    )


def _select_group_column(samples: Samples, name: str, source: str) -> Samples:
    """Take patient ids from the column `name`, unless a table has already supplied them."""
    if name == DataOptions().group_column:
        return _select_record_number_column(samples)
    if is_same_column(name, samples.schema.group_column):
        return samples
    with_column = reload_columns(samples, [name])
    if samples.patients.any() and _is_unrecorded_column(with_column, name):
        return samples
    cells = get_column(with_column, name, source, "group_column")
    samples = assign_group_column(samples, cells.tolist(), GroupIdSource.LABELS)
    return samples.update_schema(group_column=name)


def _select_record_number_column(samples: Samples) -> Samples:
    """Take patient ids from a column such as "mrn", if there are no others.

    It is read only now, since a store must not keep record numbers that no option names.
    """
    if samples.get_preferred_ids((*STATED_SOURCES, GroupIdSource.DICOM)).any():
        return samples
    with_columns = reload_columns(samples, RECORD_NUMBER_COLUMNS)
    for name in RECORD_NUMBER_COLUMNS:
        if (cells := find_column(with_columns, name)) is not None:
            samples = assign_group_column(samples, cells.tolist(), GroupIdSource.LABELS)
            return samples.update_schema(group_column=name)
    return samples


def _select_label_column(
    samples: Samples, label_column: str | None, is_inherited: bool, source: str
) -> Samples:
    """Take the labels from `label_column`, unless they already come from it."""
    schema = samples.schema
    if label_column is None or is_same_column(label_column, schema.label_column):
        return samples
    is_default_name = label_column == DEFAULT_LABEL_COLUMN
    if is_default_name and schema.label_source != "column":
        return samples  # Recipes of format version 2 state this name for all data.
    names = split_label_column(label_column, samples.columns)
    with_columns = reload_columns(samples, names)
    columns = {n: c for n in names if (c := find_column(with_columns, n)) is not None}
    if absent_names := [name for name in names if name not in columns]:
        if samples.classes and _is_unrecorded_column(samples, absent_names[0]):
            return samples.add_note(
                f"{source} does not record the name of its label column, so its labels were taken "
                f"to be '{label_column}'."
            )
        if not is_inherited:
            get_column(samples, absent_names[0], source, "label_column")
        return _check_directory_labels(samples, label_column, absent_names[0], source)
    labels = parse_labels(coalesce_columns(columns, names), source)
    samples = replace(samples, labels=make_string_array(labels))
    return samples.update_schema(label_source="column", label_column=label_column)


def _is_unrecorded_column(samples: Samples, name: str) -> bool:
    """Return whether a store without a schema may have taken its labels or ids from `name`."""
    if samples.schema.label_source != "unrecorded" or samples.schema.table_sets:
        return False
    if samples.source.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(samples.source):
        return open_table(samples.source, [name]).find_header(name) is not None
    pairs = zip(samples.labels, samples.paths, strict=True)
    is_extracted = bool(samples.source) and not samples.paths[0].lower().endswith(FEATURE_SUFFIXES)
    if is_extracted and all(label in path.split("/") for label, path in pairs if label):
        return False  # Its labels are directory names, so it had no table.
    keys = list(map(normalize_key, samples.columns))
    return not difflib.get_close_matches(normalize_key(name), keys, cutoff=0.75)


def _check_directory_labels(
    samples: Samples, label_column: str, absent_name: str, source: str
) -> Samples:
    """Accept class directories in place of a model's label column, and no other substitute."""
    schema = samples.schema
    has_classes = bool(samples.training_schema and samples.training_schema.classes)
    is_flat_directory = schema.label_source == "none" and not schema.table_sets
    if has_classes and (schema.label_source == "directories" or is_flat_directory):
        return samples
    if schema.label_column:
        advice = (
            f"\nIf its column '{schema.label_column}' is the same outcome, name it with "
            f"{Option('label_column', schema.label_column)}."
        )
    else:
        hint = describe_available_columns(samples, absent_name)
        advice = (
            f" {hint}\nName the cohort's column for this outcome with {Option('label_column')}."
        )
    raise FeatboostError(
        f"The model predicts '{label_column}', and {source} has no column '{absent_name}'.{advice}"
    )


def _check_covariates(samples: Samples, options: LabelOptions) -> None:
    label_column = samples.schema.label_column or DEFAULT_LABEL_COLUMN
    outcome_names = [*split_label_column(label_column), *options.events]
    for name in options.covariates:
        if match_headers(name, outcome_names):
            raise FeatboostError(
                f"{Option('covariates')}: '{name}' is the outcome to be predicted. Remove it."
            )


def _record_options(samples: Samples, options: LabelOptions) -> Samples:
    is_survival = options.target_name == "survival"
    has_classes = options.target_name in ("class", "ordinal")
    training_schema = samples.training_schema or StudySchema()
    return samples.update_schema(
        target=options.target_name,
        bags=options.bags,
        classes=samples.classes if has_classes else (),
        unit=getattr(options, "unit", None) or training_schema.unit,
        event_column=options.events[0] if is_survival and not options.censor_column else None,
        censor_column=options.censor_column,
        covariates=options.covariates,
        subgroups=options.subgroups,
        site_column=options.site_column,
        fold_column=options.fold_column,
    )
