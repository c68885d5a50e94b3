"""Scoring a fitted model on an external cohort."""

from collections import Counter
from dataclasses import replace

import numpy as np
from msgspec import structs

from featboost.config import Recipe
from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.evaluation.covariate_ablation import score_covariate_baseline
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.results import (
    Evaluation,
    EvaluationWarning,
    Exclusions,
    Scores,
    WarningKind,
)
from featboost.evaluation.run_result import (
    RunResult,
    build_positive_class_warning,
    build_result_columns,
    describe_model,
)
from featboost.evaluation.scoring import build_evaluation, compute_scores
from featboost.execution import ExecutionContext
from featboost.model import Model, Predictions
from featboost.samples import Samples, make_string_array
from featboost.samples.labels import is_synthetic
from featboost.samples.leakage_groups import compute_patient_indices
from featboost.samples.normalization import normalize_key
from featboost.system import get_library_versions
from featboost.targets import TARGETS

# At most 2% of in-distribution images are marked.
_MAX_OUT_OF_DISTRIBUTION_FRACTION = 0.1
_LABEL_MAP = Option("label_map", {"OLD": "NEW"})


def match_model_classes(samples: Samples, model: Model, source: str) -> Samples:
    """Spell the labels as the model does. Reject a cohort that has none of its classes."""
    if not model.classes:
        return samples
    spellings = {normalize_key(name): name for name in model.classes}
    labels = {label: spellings.get(normalize_key(label), label) for label in set(samples.labels)}
    if not set(labels.values()) & set(model.classes):
        raise FeatboostError(
            f"{source} has the classes {format_list(samples.classes)}, and the model "
            f"{format_list(model.classes)}.\nRename them with {_LABEL_MAP}."
        )
    return replace(samples, labels=make_string_array(labels[label] for label in samples.labels))


def apply_model_options(recipe: Recipe, model: Model) -> Recipe:
    """Return `recipe` with the model's extractor, target, prediction unit and covariates."""
    card = model.card
    extractor = card.extractors[0]
    labels = structs.replace(
        recipe.labels,
        # Grades are read as unordered classes, since the model holds their order.
        target="class" if card.classes else card.target,
        bags="group" if card.trained_on == "patients" else "slide",
        slides="tiles" if card.trained_on == "tiles" else "pooled",
        covariates=model.pipeline.covariate_encoder.names,
    )
    return structs.replace(
        recipe, labels=labels, extractor=extractor.to_options(), pixels=extractor.pixels
    )


def score_external_cohort(
    model: Model,
    dataset: Dataset,
    recipe: Recipe,
    context: ExecutionContext,
    overlap_obstacle: str | None,
) -> tuple[RunResult, Predictions]:
    """Score `model` on the rows that it was not trained on and whose class it knows.

    `dataset.samples.seen` must mark the rows that overlap the training set. `overlap_obstacle` is the
    result of `check_overlap_is_detectable`.

    Returns
    -------
    result : RunResult
    excluded : Predictions
        The other rows, with a column that gives the reason.
    """
    card = model.card
    samples = dataset.samples
    positive_class, is_guess = _resolve_positive_class(model, recipe)
    encoder = model.pipeline.covariate_encoder
    columns = build_result_columns(dataset, recipe.labels.subgroups)
    batches = list(dataset.map_batches(model.predict_batch, "Predicting", context))
    all_predictions = replace(
        Predictions.concatenate(batches), samples=samples, extra_columns=columns
    )
    is_known_class = np.array(
        [not card.classes or label in card.classes for label in samples.labels]
    )
    is_scored = is_known_class & ~samples.seen
    indices = np.flatnonzero(is_scored)
    predictions = all_predictions.take(indices)

    metrics = Evaluation(
        target=card.target,
        classes=card.classes,
        positive_class=positive_class,
        versions=get_library_versions(),
    )
    scores_with_overlap = None
    if len(indices):
        metrics = build_evaluation(
            predictions,
            dataset.groups[indices],
            positive_class,
            recipe.seed,
            None if card.threshold is None else np.full(len(indices), card.threshold),
            recipe.labels.subgroups,
        )
    if len(indices) and (samples.seen & is_known_class).any():
        scores_with_overlap = compute_scores(
            Scores,
            all_predictions.take(is_known_class),
            None if positive_class is None else card.classes.index(positive_class),
            dataset.groups[is_known_class],
            recipe.seed,
        )
    has_patients = bool(model.provenance and model.provenance.has_patients)
    exclusions = Exclusions(
        n_trained_on=int(samples.seen.sum()),
        n_trained_patients=len(set(compute_patient_indices(samples)[samples.seen]) - {-1}),
        new_classes=dict(Counter(samples.labels[~is_known_class])),
        with_them=scores_with_overlap,
        is_overlap_checked=has_patients and overlap_obstacle is None,
    )
    warnings = _build_warnings(exclusions, all_predictions, predictions, dataset.unit)
    if is_guess:
        warnings.append(build_positive_class_warning(positive_class))
    description = (
        "The model was fitted beforehand. Its training samples are excluded from the scores."
    )
    if overlap_obstacle:
        description = "The model was fitted beforehand. Patient overlap was not checked."
        text = (
            f"Overlap with the training patients was NOT CHECKED, so the scores may be inflated. "
            f"{overlap_obstacle}"
        )
        warnings.insert(0, EvaluationWarning(kind=WarningKind.OVERLAP_UNCHECKED, text=text))
    elif not has_patients:
        description += " It had no patient ids, so new images of its patients are not recognised."
    reasons = np.where(samples.seen, "in_training_set", "unknown_class")[~is_scored]
    result = RunResult(
        dataset, indices, predictions, metrics, model, excluded_row_counts=Counter(reasons.tolist())
    ).update_metrics(
        warnings,
        [*samples.notes, *encoder.describe_issues(dataset.covariates, samples.paths)],
        **describe_model(model, dataset, recipe.seed),
        split="external",
        kept_apart=description,
        left_out=exclusions,
        head=card.head,
        temperature=card.temperature,
        synthetic=card.synthetic or is_synthetic(samples),
    )
    result = score_covariate_baseline(result, recipe.seed)
    columns = columns | {"reason": np.where(samples.seen, "trained on", "new class")}
    return result, replace(all_predictions, extra_columns=columns).take(~is_scored)


def _resolve_positive_class(model: Model, recipe: Recipe) -> tuple[str | None, bool]:
    card = model.card
    positive_class, is_guess = TARGETS[card.target].resolve_positive_class(
        card.classes, recipe.labels.positive or card.positive, "The model"
    )
    if card.threshold is not None and positive_class != card.positive:
        raise FeatboostError(
            f"The model's threshold is for '{card.positive}'. Omit {Option('positive')}."
        )
    return positive_class, is_guess or (card.is_positive_guessed and not recipe.labels.positive)


def _build_warnings(
    exclusions: Exclusions, all_predictions: Predictions, scored: Predictions, unit: str
) -> list[EvaluationWarning]:
    texts = {}
    if exclusions.n_trained_on:
        texts[WarningKind.TRAINED_ON] = _describe_overlap(exclusions, len(all_predictions), unit)
        if not len(scored):
            texts[WarningKind.TRAINED_ON] += " Nothing is left to score."
    if exclusions.new_classes:
        items = []
        for name, count in exclusions.new_classes.items():
            predicted = Counter(all_predictions.prediction[all_predictions.samples.labels == name])
            items.append(
                f"{name} {count:,} (most often predicted as {predicted.most_common(1)[0][0]})"
            )
        texts[WarningKind.NEW_CLASSES] = (
            f"Excluded from the scores, as classes that the model lacks: {format_list(items)}. "
            f"{_LABEL_MAP} renames them."
        )
    if len(scored) and (fraction := scored.unfamiliar.mean()) > _MAX_OUT_OF_DISTRIBUTION_FRACTION:
        texts[WarningKind.UNFAMILIAR] = (
            f"{fraction:.0%} of the {unit} are out-of-distribution: unlike the model's training set."
        )
    if len(scored) and (absent := set(scored.classes) - set(scored.samples.labels)):
        texts[WarningKind.MISSING_CLASSES] = (
            f"No test image is of {format_list(sorted(absent))}, so no score covers it."
        )
    return [EvaluationWarning(kind=kind, text=text) for kind, text in texts.items()]


def _describe_overlap(exclusions: Exclusions, row_count: int, unit: str) -> str:
    patient_count = exclusions.n_trained_patients
    patients = f" ({format_count(patient_count, 'patient')})" if patient_count else ""
    text = (
        f"The model was trained on {exclusions.n_trained_on:,} of these {row_count:,} {unit}"
        f"{patients}, or on their near-duplicates or patients. They are excluded from the scores."
    )
    if patient_count:
        text += " If another study merely uses the same ids, give these a prefix."
    return text
