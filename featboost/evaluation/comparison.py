"""Paired differences between runs, on the samples that they share."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featboost.errors import FeatboostError, Option, format_list
from featboost.evaluation.scoring import compute_differences
from featboost.images.formats import strip_suffix
from featboost.model import Predictions
from featboost.samples.leakage_groups import find_connected_components
from featboost.samples.table import GroupIdArray, IndexArray
from featboost.targets import TARGETS


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """A run's test predictions.

    Two runs with an equal `hash_scheme` give equal samples equal hashes. It is None if the hashes
    are absent, or depend on the features.
    """

    name: str
    predictions: Predictions
    positive_class: str | None
    hash_scheme: Hashable | None


@dataclass(frozen=True)
class Difference:
    """The score of `run` minus that of `against`.

    `p_value` is corrected for the number of runs; `low` and `high` are not.
    """

    run: str
    against: str
    metric: str
    difference: float
    low: float
    high: float
    p_value: float
    score: float
    against_score: float
    n: int
    n_groups: int


def compare_runs(runs: Sequence[ComparedRun]) -> tuple[list[Difference], list[str]]:
    """Compare each later run with the first. Also return notes on differences in their design."""
    notes: list[str] = []
    differences = [item for run in runs[1:] for item in _compare_pair(runs[0], run, notes)]
    if not differences:
        raise FeatboostError("These runs share too few groups to be compared. Three are needed.")
    return _apply_holm_correction(differences), notes


def _apply_holm_correction(differences: list[Difference]) -> list[Difference]:
    """Correct each metric's p-values for the number of runs."""
    corrected = list(differences)
    for metric in {item.metric for item in differences}:
        indices = [index for index, item in enumerate(differences) if item.metric == metric]
        indices.sort(key=lambda index: differences[index].p_value)
        p_value = 0.0
        for rank, index in enumerate(indices):
            p_value = max(p_value, min(1.0, differences[index].p_value * (len(indices) - rank)))
            corrected[index] = replace(differences[index], p_value=p_value)
    return corrected


def _compare_pair(
    baseline_run: ComparedRun, run: ComparedRun, notes: list[str]
) -> list[Difference]:
    pair_name = f"{run.name} and {baseline_run.name}"
    by_content = run.hash_scheme is not None and run.hash_scheme == baseline_run.hash_scheme
    baseline_indices, candidate_indices = _match_rows(
        baseline_run.predictions, run.predictions, by_content
    )
    if not len(baseline_indices):
        raise FeatboostError(
            f"{pair_name} share no test samples, so they cannot be compared in pairs.\n"
            "Run both on the same images, or `featboost evaluate` both models on one cohort."
        )
    baseline, candidate = _align_class_order(
        baseline_run.predictions.take(baseline_indices), run.predictions.take(candidate_indices)
    )
    _check_same_task(baseline, candidate, pair_name)
    if not by_content and (baseline.samples.hashes != candidate.samples.hashes).any():
        notes.append(f"{pair_name} are paired by name, since their contents cannot be compared.")
    # Both are then aggregated by the same patient ids.
    candidate = replace(candidate, samples=baseline.samples)
    if len(baseline) < max(len(baseline_run.predictions), len(run.predictions)):
        notes.append(
            f"{pair_name} are compared on the {len(baseline):,} samples that they share, of "
            f"{len(run.predictions):,} and {len(baseline_run.predictions):,}."
        )
    folds = [predictions.extra_columns["fold"].tolist() for predictions in (baseline, candidate)]
    if len(set(zip(*folds, strict=True))) > min(len(set(column)) for column in folds):
        notes.append(f"The folds of {pair_name} differ, which accounts for part of the difference.")
    groups = _merge_groups(baseline, candidate)
    positive_class = baseline_run.positive_class
    positive_index = None if positive_class is None else baseline.classes.index(positive_class)
    return [
        Difference(run.name, baseline_run.name, name, *test, len(baseline), int(groups.max()) + 1)
        for name, test in compute_differences(baseline, candidate, positive_index, groups).items()
    ]


def _check_same_task(baseline: Predictions, candidate: Predictions, pair_name: str) -> None:
    if baseline.target != candidate.target:
        subject = "their targets"
    elif baseline.classes != candidate.classes:
        subject = "their classes"
    elif (baseline.y_true != candidate.y_true).any():
        subject = "their events"
    else:
        return
    if len(paths := baseline.paths[baseline.samples.labels != candidate.samples.labels]):
        subject = f"the labels of {format_list(paths, 3)}"
    raise FeatboostError(
        f"{pair_name} differ in {subject}, so their scores do not measure one task.\n"
        f"Run both with the same labels, {Option('target')}, {Option('classes')} and "
        f"{Option('label_map')}."
    )


def _merge_groups(baseline: Predictions, candidate: Predictions) -> GroupIdArray:
    """Return groups that join the rows which either run grouped."""
    first, second = (
        np.unique(predictions.extra_columns["leakage_group"], return_inverse=True)[1]
        for predictions in (baseline, candidate)
    )
    offset = int(first.max()) + 1
    if len(np.unique(second * offset + first)) == second.max() + 1:
        # The usual case: `second` adds no link. This avoids importing scipy.sparse.
        return first
    return find_connected_components(offset + int(second.max()) + 1, first, offset + second)[first]


def _align_class_order(*runs: Predictions) -> list[Predictions]:
    """If one run ordered the classes and another did not, give both that run's order and target."""
    orders = {
        (run.classes, run.target)
        for run in runs
        if run.classes and not TARGETS[run.target].is_nominal
    }
    if len(orders) != 1 or set(runs[0].classes) != set(runs[1].classes):
        return list(runs)
    ((grades, target),) = orders
    aligned = []
    for run in runs:
        order = np.array([run.classes.index(grade) for grade in grades])
        y_pred = order.argsort()[run.called]
        aligned.append(
            replace(
                run, classes=grades, outputs=run.outputs[:, order], called=y_pred, target=target
            )
        )
    return aligned


def _match_rows(
    first: Predictions, second: Predictions, by_content: bool
) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the shared samples, paired by content hash or by name."""
    first_indices = _index_rows(first, by_content)
    second_indices = _index_rows(second, by_content)
    keys = [key for key in first_indices if key in second_indices]
    return (
        np.array([first_indices[key] for key in keys], np.intp),
        np.array([second_indices[key] for key in keys], np.intp),
    )


def _index_rows(predictions: Predictions, by_content: bool) -> dict[tuple[Hashable, int], int]:
    """Map (key, occurrence) to the row's index. Identical files are paired in name order."""
    samples = predictions.samples
    keys: list[Hashable] = samples.hashes.tolist()
    if not by_content:
        keys = [(strip_suffix(path), x, y) for path, x, y in samples.get_row_keys()]
    occurrences: Counter[Hashable] = Counter()
    indices = {}
    for index in sorted(range(len(keys)), key=samples.paths.tolist().__getitem__):
        occurrences[keys[index]] += 1
        indices[keys[index], occurrences[keys[index]]] = index
    return indices
