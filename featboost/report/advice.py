"""What a run's scores do not show, and what to try next."""

from collections.abc import Iterator

from featboost.config import PRESET_BACKBONES
from featboost.errors import Option
from featboost.evaluation.results import Evaluation
from featboost.report.formatting import format_score, is_untrained
from featboost.store.card import IMPORTED
from featboost.targets import TARGETS

_WEAK_SCORE = 0.9
_WEAK_SENSITIVITY = 0.8
_WIDE_INTERVAL = 0.1
_HIGH_CALIBRATION_ERROR = 0.1


def collect_warnings(metrics: Evaluation) -> list[str]:
    """Return what is shown beside the primary score: the run's warnings and its split's limits."""
    warnings = [warning.text for warning in metrics.warnings]
    if metrics.split == "random":
        warnings.append(f"A random split can bias the score upwards. {metrics.kept_apart}")
    elif metrics.split == "given" and not metrics.duplicates_searched and metrics.unit == "images":
        warnings.append("Near-duplicates were not searched for, so some may be in both sets.")
    return warnings


def describe_training_overlap(metrics: Evaluation) -> str:
    """Describe what a test image's classifier was trained on, as far as the run has checked."""
    if metrics.left_out:
        return (
            "The model was fitted earlier; images recognised from its training set were excluded."
        )
    if metrics.without_relatives:
        return "Its training set may hold a near-duplicate of the image, or others of its group."
    if metrics.split == "unseen":
        return "It was not fitted on the image, and the network is not known to have trained on it."
    if not metrics.duplicates_searched:
        return "It was not fitted on this file, but near-duplicates were not searched for."
    return "Neither the image nor any detected near-duplicate was in its training set."


def suggest_next_steps(metrics: Evaluation) -> list[str]:
    """Return a suggestion for each weak result. Backticks mark a command."""
    steps = [*_suggest_split(metrics), *_suggest_model(metrics)]
    if metrics.classes:
        steps += _suggest_data(metrics)
    return steps


def _suggest_split(metrics: Evaluation) -> Iterator[str]:
    grouped = Option("split", "grouped")
    if metrics.split == "random":
        yield f"Run again with {grouped}: a random split can test on near-duplicates of training images."
    elif metrics.split == "given" and metrics.without_relatives:
        yield (
            "The predefined test set overlaps its training set. `featboost audit` shows where, and "
            f"{grouped} makes folds with no group overlap."
        )


def _suggest_model(metrics: Evaluation) -> Iterator[str]:
    # An error has no upper bound to compare with, so its R² is used.
    score = metrics[metrics.headline] if TARGETS[metrics.target].greater_is_better else metrics.r2
    if score is None or score >= _WEAK_SCORE or metrics.left_out:
        return
    if metrics.training or any(map(is_untrained, metrics.extractors)):
        yield (
            "Try `featboost run` with the default backbone. Pretrained features usually gain most "
            "on hard or small data."
        )
    elif metrics.extractors[0].backbone == PRESET_BACKBONES["accurate"]:
        yield f"Try a {Option('backbone')} that was pretrained on images like yours."
    elif metrics.extractors[0].backbone != IMPORTED:
        yield (
            f"Try {Option('preset', 'accurate')}, which uses ResNet50 and DINOv2 (it needs the "
            "extra 'timm'), or a backbone pretrained on images like yours."
        )
    if len(metrics.heads) == 1 and metrics.head != "auto" and not metrics.training:
        yield f"Try {Option('head', 'auto')}, which selects a head within the training folds."


def _suggest_data(metrics: Evaluation) -> Iterator[str]:
    if metrics.threshold is None:
        yield from _describe_weakest_class(metrics)
    low, high = metrics.intervals["balanced_accuracy"]
    if low is not None and high is not None and high - low > _WIDE_INTERVAL:
        yield (
            f"The confidence interval is {100 * (high - low):.0f} points wide, from "
            f"{metrics.n_test_groups:,} test groups. More patients or distinct images narrow it; "
            "more near-duplicates do not."
        )
    if metrics.ece is not None and metrics.ece > _HIGH_CALIBRATION_ERROR:
        yield (
            f"Probabilities are off by {100 * metrics.ece:.0f} points on average. Do not rely on "
            "them until they are calibrated on more images like the test images."
        )


def _describe_weakest_class(metrics: Evaluation) -> Iterator[str]:
    sensitivity, class_index = min(
        (scores.sensitivity or 0, index)
        for index, scores in enumerate(metrics.per_class.values())
        if scores.n
    )
    if sensitivity >= _WEAK_SENSITIVITY:
        return
    _, confused_index = max(
        (count, index)
        for index, count in enumerate(metrics.confusion_matrix[class_index])
        if index != class_index
    )
    yield (
        f"The sensitivity for {metrics.classes[class_index]} is only {format_score(sensitivity)}; it "
        f"is most often misclassified as {metrics.classes[confused_index]}. Check the labels of "
        "those two classes, and add examples of the first."
    )
