"""Detecting labels that are measurements rather than class names."""

from featboost.samples.normalization import normalize_label
from featboost.samples.number_parsing import MAX_NUMERIC_LEVELS, find_numbers
from featboost.samples.table import Samples


def find_numeric_labels(samples: Samples) -> dict[str, float]:
    """Return each label's value if there are too many to be classes, and otherwise nothing.

    Numbers that name the samples' directories are classes, however many there are.
    """
    numbers = find_numbers(samples.classes)
    if len(numbers) <= MAX_NUMERIC_LEVELS:
        return {}
    are_directory_names = all(
        label in map(normalize_label, path.split("/")[:-1])
        for label, path in zip(samples.labels, samples.paths, strict=True)
        if label
    )
    return {} if are_directory_names else numbers
