"""The Methods' paragraph on the data: the flow of exclusions, and the scored set."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from featboost.config import Recipe
from featboost.errors import format_count, format_list
from featboost.evaluation.run_result import RunResult
from featboost.report.formatting import (
    format_quantity,
    get_outcome_name,
    has_unclear_positive_class,
)
from featboost.samples import Samples
from featboost.samples.leakage_groups import compute_patient_indices
from featboost.samples.table import PATIENT_SOURCES, GroupIdSource

_MAX_LISTED_NAMES = 40
_EXCLUSION_REASONS = {
    "unreadable": "that could not be read",
    "unlabelled": "with no label",
    "other_classes": "of other classes",
    "no_split": "in no part of the predefined split",
    "overlaps_test": "of the training set that shared a patient or a near-duplicate with the test set",
    "in_training_set": "that were in the model's training set, or shared a patient or a "
    "near-duplicate with it",
    "unknown_class": "of classes that the model was not trained on",
}
_PATIENT_ID_ORIGINS = {
    GroupIdSource.PATTERN: "a pattern in the file names",
    GroupIdSource.LABELS: "the label table",
    GroupIdSource.MANIFEST: "the manifest",
    GroupIdSource.DICOM: "the DICOM headers",
    GroupIdSource.NAME: "the file names",
    GroupIdSource.DIRECTORY: "the directory names",
}


def get_source_name(samples: Samples) -> str:
    source = Path(samples.source or samples.root)
    return source.stem if samples.source != samples.root else source.name


def join_phrases(phrases: Sequence[str]) -> str:
    """Join `phrases` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def count_patients(samples: Samples) -> int | None:
    """Return the number of patients, or None unless every row has a patient id."""
    if not samples.get_preferred_ids(_PATIENT_ID_ORIGINS).all():
        return None
    return len(np.unique(compute_patient_indices(samples)))


def describe_data(result: RunResult, recipe: Recipe) -> Iterator[str]:
    yield from _describe_flow(result)
    yield from _describe_scored_set(result)
    samples = result.dataset.samples
    if tables := recipe.labels.tables:
        yield f"Labels were read from {join_phrases([Path(table).name for table in tables])}."
    if label_map := samples.schema.label_map:
        pairs = (f"{old} to {new}" for old, new in label_map.items())
        yield f"Labels were renamed: {format_list(pairs, _MAX_LISTED_NAMES)}."
    sources = [source for source in PATIENT_SOURCES if source in samples.ids]
    if origins := [_PATIENT_ID_ORIGINS[key] for key in sources if key in _PATIENT_ID_ORIGINS]:
        yield f"Patient identifiers were taken from {join_phrases(origins)}."
    elif result.metrics.unit != "patients":
        yield "No patient identifiers were available."


def _describe_flow(result: RunResult) -> Iterator[str]:
    """Account for every file that was given: each is excluded, trained on or scored."""
    dataset, metrics = result.dataset, result.metrics
    files = dataset.get_files(np.arange(len(dataset)))
    file_count = len(files.file_starts)
    file_noun = "image"
    if files.is_tile.any():
        file_noun = "volume" if files.is_slice.any() else "slide"
    row_noun = metrics.unit.removesuffix("s")
    given_count = file_count + sum(dataset.excluded_file_counts.values())
    name = get_source_name(dataset.samples)
    subject = f"The data set '{name}'" if name else "The data set"
    given_noun = (
        f"synthetic {file_noun}" if metrics.synthetic and not metrics.left_out else file_noun
    )
    yield f"{subject} had {format_count(given_count, given_noun)}."
    if row_noun == file_noun:
        counts = {**dataset.excluded_file_counts, **result.excluded_row_counts}
        yield from _describe_exclusions(counts, given_count, file_noun)
    else:
        yield from _describe_exclusions(dataset.excluded_file_counts, given_count, file_noun)
        verb = "belonged to" if row_noun == "patient" else "gave"
        yield f"They {verb} {format_count(len(dataset), row_noun)}."
        yield from _describe_exclusions(result.excluded_row_counts, len(dataset), row_noun)
    if metrics.folds == 1 and len(result.train_indices):
        training = f"{len(result.train_indices):,} formed the training set"
        if metrics.classes:
            labels = Counter(dataset.samples.labels[result.train_indices])
            training += f" ({_format_label_counts(labels, metrics.classes)})"
        parts = [training, f"{metrics.n_test:,} the test set"]
        used_count = len(dataset) - sum(result.excluded_row_counts.values())
        if other_count := used_count - len(result.train_indices) - metrics.n_test:
            parts.append(f"{other_count:,} the validation set")
        yield f"Of these, {join_phrases(parts)}."


def _describe_exclusions(counts: Mapping[str, int], total: int, noun: str) -> Iterator[str]:
    phrases = [
        f"{count:,} {_EXCLUSION_REASONS.get(reason, f'({reason})')}"
        for reason, count in counts.items()
        if count
    ]
    if phrases:
        remaining = format_count(total - sum(counts.values()), noun)
        yield f"We excluded {join_phrases(phrases)}, which left {remaining}."


def _describe_scored_set(result: RunResult) -> Iterator[str]:
    metrics, predictions = result.metrics, result.predictions
    rows = format_count(metrics.n_test, metrics.unit.removesuffix("s"))
    if metrics.unit != "patients" and (patient_count := count_patients(predictions.samples)):
        rows += f" of {format_count(patient_count, 'patient')}"
    name = get_outcome_name(metrics.outcome_name)
    unit = metrics.outcome_unit
    if metrics.classes:
        counts = _format_label_counts(Counter(predictions.samples.labels), metrics.classes)
        kind = "classes" if result.dataset.target.is_nominal else "ordered classes"
        task = f"{kind} of {name}" if name else kind
        yield f"We scored {rows}, in {len(metrics.classes)} {task} ({counts})."
        if metrics.positive_class is not None and not has_unclear_positive_class(metrics):
            yield f"The positive class was {metrics.positive_class}."
    elif metrics.log_rank:
        max_time = format_quantity(predictions.y_true[:, 0].max(), unit)
        yield f"We scored {rows}, with {format_count(metrics.log_rank.n_events, 'event')}."
        column = f" ({name})" if name else ""
        yield f"The outcome was the time to the event{column}, with follow-up of up to {max_time}."
    else:
        low = format_quantity(predictions.y_true.min())
        high = format_quantity(predictions.y_true.max(), unit)
        yield f"We scored {rows}."
        yield f"The outcome was {name or 'a number'}, which ranged from {low} to {high}."


def _format_label_counts(counts: Mapping[str, int], classes: Sequence[str]) -> str:
    return format_list((f"{name}: {counts[name]:,}" for name in classes), _MAX_LISTED_NAMES)
