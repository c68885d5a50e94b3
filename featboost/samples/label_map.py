"""Renaming classes by the option `label_map`, and by the map that a model was trained with."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.samples.normalization import normalize_key, normalize_label
from featboost.samples.schema import StudySchema
from featboost.samples.table import Samples, make_string_array


def apply_label_map(
    samples: Samples, label_map: dict[str, str], training_schema: StudySchema, source: str
) -> Samples:
    """Rename classes by `label_map`, and the others by the map of `training_schema`."""
    if missing_markers := [old for old in label_map if not normalize_label(old)]:
        raise FeatboostError(
            f"{Option('label_map')}: '{missing_markers[0]}' is a missing value, not a class.\n"
            "To use it as a class, rename it in the data."
        )
    new_names = {normalize_label(old): normalize_label(new) for old, new in label_map.items()}
    check_classes_exist(new_names, samples.classes, "label_map", source)
    if not label_map:
        _check_cohort_coding(samples.classes, training_schema, source)
    training_names = {normalize_key(old): new for old, new in training_schema.label_map.items()}
    for name in samples.classes:
        if normalize_key(name) in training_names:
            new_names.setdefault(name, training_names[normalize_key(name)])
    if not new_names:
        return samples
    labels = make_string_array(new_names.get(label, label) for label in samples.labels)
    mapped = replace(samples, labels=labels)
    return mapped.update_schema(label_map=new_names, unmapped_classes=samples.classes)


def _check_cohort_coding(classes: Sequence[str], training_schema: StudySchema, source: str) -> None:
    """Reject a cohort whose classes seem to be mapped already, if the map would change them again."""
    keys = set(map(normalize_key, classes))
    is_mapped = keys <= set(map(normalize_key, training_schema.classes)) and not keys <= set(
        map(normalize_key, training_schema.unmapped_classes)
    )
    changes = {
        old: new
        for old, new in training_schema.label_map.items()
        if normalize_key(old) in keys and old != new
    }
    if is_mapped and changes:
        identity = Option("label_map", {old: old for old in changes})
        raise FeatboostError(
            f"{source} has the classes {format_list(classes)}, and the training data had "
            f"{format_list(training_schema.unmapped_classes)}, so the model's label map may not "
            f"apply.\nUse {identity} to keep the classes, or {Option('label_map', changes)} to map them."
        )


def check_classes_exist(
    names: Iterable[str], classes: Collection[str], option: str, source: str
) -> None:
    """Reject any of `names`, which `option` gives, that is not among `classes`."""
    for name in names:
        if name not in classes:
            raise FeatboostError(
                f"{Option(option)}: {source} has no class '{name}'. {suggest_name(name, classes)}"
            )
