"""Repeating a cross-validation with other seeds, and averaging its scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from msgspec import structs

from featboost.config import Recipe
from featboost.evaluation.chance import apply_chance_test
from featboost.evaluation.cross_validation import cross_validate_specs
from featboost.evaluation.fitting import CrossValidationResult
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.evaluation.results import SCORE_NAMES, Evaluation, Interval, RepeatScores, Scores
from featboost.evaluation.run_result import RunResult, build_head_scores
from featboost.evaluation.scoring import compute_scores
from featboost.execution import ExecutionContext
from featboost.samples.splits import Split


def add_repeats(
    result: RunResult,
    specs: Sequence[PipelineSpec],
    recipe: Recipe,
    context: ExecutionContext,
    run_repeat: Callable[[int], tuple[Split, list[CrossValidationResult]]] | None = None,
) -> RunResult:
    """Cross-validate with each further seed, and replace the primary scores by their means.

    Repeat `i` has the scores of a run with the seed `recipe.seed + i`. All repeats share the loaded
    features, and only the first has a final model, baselines and predictions.

    `run_repeat(seed)` replaces the splitting and cross-validation, where labels share their folds.
    """
    if recipe.split.repeats == 1:
        return result
    dataset = result.dataset
    metrics = result.metrics
    positive_index = specs[0].positive_index
    first = {name: metrics[name] for name in (*SCORE_NAMES, "intervals", "n_test")}
    repeats = [RepeatScores(seed=recipe.seed, **first)]
    head_scores = [metrics.heads]
    quiet_context = context.disable_progress()
    for seed in range(recipe.seed + 1, recipe.seed + recipe.split.repeats):
        context.progress("Repeating", len(repeats), recipe.split.repeats)
        if run_repeat:
            split, results = run_repeat(seed)
        else:
            split = dataset.make_split(recipe.split, seed)
            seeded_specs = [replace(spec, seed=seed) for spec in specs]
            results = cross_validate_specs(dataset, split, seeded_specs, quiet_context)
        indices = split.test_indices
        predictions = dataset.build_predictions(
            indices, results[0].outputs, positive_index, results[0].thresholds
        )
        scores = compute_scores(Scores, predictions, positive_index, dataset.groups[indices], seed)
        repeats.append(RepeatScores(seed=seed, **structs.asdict(scores)))
        head_scores.append(build_head_scores(dataset, split, results, positive_index))
        # Its aggregators are never used again, and memory must not grow with the repeats.
        dataset.aggregation_cache.clear()
    context.progress("Repeating", len(repeats), len(repeats))
    metrics = structs.replace(
        _average_scores(metrics, repeats),
        repeats=tuple(repeats),
        repeat_std=compute_standard_deviations(repeats),
        heads=tuple(
            _average_scores(scores[0], scores) for scores in zip(*head_scores, strict=True)
        ),
    )
    metrics = apply_chance_test(metrics, result.predictions, dataset.groups[result.test_indices])
    return replace(result, metrics=metrics).update_metrics(notes=[_describe_repeats(metrics)])


def _average_scores[ScoresType: Scores](base: ScoresType, repeats: Sequence[Scores]) -> ScoresType:
    """Return `base` with the mean of each score, and of each bound, over `repeats`."""
    intervals: dict[str, Interval] = {
        name: (
            average_if_complete([scores.intervals[name][0] for scores in repeats]),
            average_if_complete([scores.intervals[name][1] for scores in repeats]),
        )
        for name in base.intervals
    }
    means = {
        name: average_if_complete([scores[name] for scores in repeats]) for name in SCORE_NAMES
    }
    return structs.replace(base, intervals=intervals, **means)


def average_if_complete(values: Sequence[float | None]) -> float | None:
    """Return the mean of `values`, or None if any of them is None."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if len(defined) == len(values) else None


def compute_standard_deviations(repeats: Sequence[Scores]) -> dict[str, float]:
    """Return the sample standard deviation of each score that every repeat defines."""
    columns = {name: [scores[name] for scores in repeats] for name in SCORE_NAMES}
    return {name: stdev(values) for name, values in columns.items() if None not in values}


def _describe_repeats(metrics: Evaluation) -> str:
    return (
        f"The primary scores and the heads' scores are means of {len(metrics.repeats)} repeats. The "
        f"other tables, the figures and predictions.csv are of the first, with seed {metrics.seed}."
    )
