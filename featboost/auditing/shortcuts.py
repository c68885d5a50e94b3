"""Tests whether a property of the files, and not the tissue, predicts the label."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featboost.errors import BadImageError
from featboost.evaluation.results import EvaluationWarning, WarningKind
from featboost.evaluation.subgroups import split_by_level
from featboost.images import ImageInfo, describe_image
from featboost.metrics.bootstrap import compute_bootstrap_intervals
from featboost.metrics.classification import ClassificationMetrics
from featboost.samples import Samples, make_string_array
from featboost.samples.folds import make_k_folds
from featboost.samples.number_parsing import find_numbers
from featboost.samples.table import GroupIdArray, IndexArray, StringArray, make_blank_array

SHORTCUT_ADVICE = (
    "The classes may come from different sources, and a model can learn the source instead of "
    "the disease. Resizing does not remove its traces: acquire every class in the same way."
)

# With many images a trivial gain is significant, so the lower bound must exceed chance by this.
_MARGIN = 0.05
_FOLD_COUNT = 5
# This many headers give a run enough power to detect any gain above `_MARGIN`.
_MAX_HEADERS_READ = 1500
_MIN_HEADERS_PER_CLASS = 20
_MAX_LISTED_CLASSES = 4


class ShortcutFeature(NamedTuple):
    """Each row's value as text and, if the values are ordered, as numbers."""

    labels: StringArray
    numbers: NDArray[np.floating] | None = None


@dataclass(frozen=True)
class Shortcut:
    """How well one feature predicts the label on held-out groups.

    The field names are keys of audit.json. `cue` is the feature's name, and `commonest` maps each
    class to its most common value and that value's fraction.
    """

    cue: str
    balanced_accuracy: float
    interval: tuple[float, float]
    chance: float
    found: bool
    commonest: dict[str, tuple[str, float]]

    @property
    def summary(self) -> str:
        return (
            f"{self.cue[0].upper()}{self.cue[1:]} alone predicts the label: balanced accuracy "
            f"{self.balanced_accuracy:.0%} on held-out groups, where chance is {self.chance:.0%}."
        )


def extract_file_features(infos: Sequence[ImageInfo]) -> dict[str, ShortcutFeature]:
    """Return the image size, file format and header of each file."""
    widths, heights = np.array([(info.width, info.height) for info in infos], float).T
    sizes = make_string_array(f"{info.width} × {info.height}" for info in infos)
    dimensions = np.column_stack([widths, heights, widths / np.maximum(heights, 1)])
    formats = make_string_array(info.format for info in infos)
    headers = make_string_array(info.header for info in infos)
    # If each format has one header, the header only repeats the format.
    if len(set(zip(formats, headers, strict=True))) == len(set(formats)):
        headers = make_blank_array(len(infos))
    return {
        "image size": ShortcutFeature(sizes, dimensions),
        "file format": ShortcutFeature(formats),
        "header": ShortcutFeature(headers),
    }


def split_at_median(labels: StringArray) -> StringArray:
    """Convert numeric labels to two classes, which a shortcut to the numbers also predicts."""
    numbers = find_numbers(labels)
    median = np.median([numbers[label] for label in labels if label in numbers])
    classes = {
        label: f"{'over' if value > median else 'up to'} {median:g}"
        for label, value in numbers.items()
    }
    return make_string_array(classes.get(label, "") for label in labels)


def score_shortcuts(
    labels: StringArray, features: Mapping[str, ShortcutFeature], groups: GroupIdArray, seed: int
) -> list[Shortcut]:
    """Cross-validate each feature on the classes that have two groups or more.

    Returns an empty list if there are fewer than two such classes.
    """
    group_counts = Counter(label for label, _ in set(zip(labels, groups.tolist(), strict=True)))
    rows = np.flatnonzero([label != "" and group_counts[label] > 1 for label in labels])
    classes, class_indices = np.unique(labels[rows], return_inverse=True)
    if len(classes) < 2:
        return []
    baseline = 1 / len(classes)
    shortcuts = []
    for name, feature in features.items():
        values = feature.labels[rows]
        score, bounds = baseline, (baseline, baseline)
        if len(set(values)) > 1:
            if feature.numbers is None:
                categories = _encode_categories(values, groups[rows])
                predict = partial(_predict_by_category, categories, class_indices)
            else:
                predict = partial(_predict_by_tree, feature.numbers[rows], class_indices, seed)
            score, bounds = _score_held_out(predict, class_indices, groups[rows], seed)
        modes = {
            label: _find_mode(values[class_indices == class_index])
            for class_index, label in enumerate(classes)
        }
        is_significant = bounds[0] > baseline + _MARGIN
        shortcuts.append(Shortcut(name, score, bounds, baseline, is_significant, modes))
    return shortcuts


def find_shortcut_warnings(
    samples: Samples, groups: GroupIdArray, columns: Sequence[str], seed: int
) -> list[EvaluationWarning]:
    """Return a run's warnings, from a sample of its files' headers and from `columns`."""
    groups = groups[samples.file_starts]
    samples = samples.subset(samples.file_starts)
    return [
        *_iter_file_warnings(samples, groups, seed),
        *_iter_column_warnings(samples, columns, groups, seed),
    ]


def _iter_file_warnings(
    samples: Samples, groups: GroupIdArray, seed: int
) -> Iterator[EvaluationWarning]:
    infos = _sample_headers(samples, seed)
    if not infos:
        return
    rows = list(infos)
    features = extract_file_features(list(infos.values()))
    for shortcut in score_shortcuts(samples.labels[rows], features, groups[rows], seed):
        if shortcut.found:
            modes = list(shortcut.commonest.items())[:_MAX_LISTED_CLASSES]
            examples = "; ".join(f"{name}: {value}" for name, (value, _) in modes)
            text = f"A shortcut: {shortcut.summary} Most common are {examples}. {SHORTCUT_ADVICE}"
            yield EvaluationWarning(kind=WarningKind.SHORTCUT, text=text)


def _iter_column_warnings(
    samples: Samples, columns: Sequence[str], groups: GroupIdArray, seed: int
) -> Iterator[EvaluationWarning]:
    features = {}
    for name in columns:
        levels = make_blank_array(len(samples))
        for level, rows in split_by_level(samples, name).items():
            levels[rows] = level
        features[f"the column '{name}'"] = ShortcutFeature(levels)
    if not features:
        return
    for shortcut in score_shortcuts(samples.labels, features, groups, seed):
        if shortcut.found:
            text = (
                f"{shortcut.summary} The model may have learned it instead of the disease: see the "
                "scores of its levels."
            )
            yield EvaluationWarning(kind=WarningKind.CONFOUNDER, text=text)


def _sample_headers(samples: Samples, seed: int) -> dict[int, ImageInfo]:
    """Return the headers of a class-balanced sample of the unchanged files, by row index."""
    order = np.random.RandomState(seed).permutation(len(samples))
    class_indices = samples.class_indices[order]
    max_per_class = max(_MAX_HEADERS_READ // len(samples.classes), _MIN_HEADERS_PER_CLASS)
    infos = {}
    for class_index in np.unique(class_indices):
        for row in order[class_indices == class_index][:max_per_class].tolist():
            path = samples.get_file_path(row)
            with suppress(OSError, BadImageError):
                if os.path.getsize(path) == samples.stamps[row, 0]:
                    infos[row] = describe_image(path)
    return infos


def _encode_categories(values: StringArray, groups: GroupIdArray) -> IndexArray:
    """Return each row's category index. Values that occur in only one group share index 0."""
    group_counts = Counter(value for value, _ in set(zip(values, groups.tolist(), strict=True)))
    shared_values = sorted(value for value, count in group_counts.items() if count > 1)
    indices = {value: index for index, value in enumerate(shared_values, 1)}
    return np.array([indices.get(value, 0) for value in values], np.intp)


def _predict_by_category(
    categories: IndexArray, y_true: IndexArray, train: IndexArray, test: IndexArray
) -> IndexArray:
    """Predict the class in which a row's category is most frequent."""
    counts = np.zeros((categories.max() + 1, y_true.max() + 1))
    np.add.at(counts, (categories[train], y_true[train]), 1)
    return (counts / np.maximum(counts.sum(axis=0), 1)).argmax(axis=1)[categories[test]]


def _predict_by_tree(
    numbers: NDArray[np.floating],
    y_true: IndexArray,
    seed: int,
    train: IndexArray,
    test: IndexArray,
) -> IndexArray:
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(
        max_leaf_nodes=8 * (y_true.max() + 1), class_weight="balanced", random_state=seed
    )
    return np.asarray(tree.fit(numbers[train], y_true[train]).predict(numbers[test]), np.intp)


def _score_held_out(
    predict: Callable[[IndexArray, IndexArray], IndexArray],
    y_true: IndexArray,
    groups: GroupIdArray,
    seed: int,
) -> tuple[float, tuple[float, float]]:
    """Return the cross-validated balanced accuracy of `predict`, and its confidence interval."""
    class_count = y_true.max() + 1
    y_pred = np.empty_like(y_true)
    for train, test in make_k_folds(y_true, groups, _FOLD_COUNT, seed):
        y_pred[test] = predict(train, test)
    metrics = ClassificationMetrics(y_true, np.eye(class_count)[y_pred], y_pred)
    intervals = compute_bootstrap_intervals(metrics, groups, seed)
    return metrics.compute_scores()["balanced_accuracy"], intervals["balanced_accuracy"]


def _find_mode(values: StringArray) -> tuple[str, float]:
    """Return the most common value and its fraction."""
    ((value, count),) = Counter(values.tolist()).most_common(1)
    return value, count / len(values)
