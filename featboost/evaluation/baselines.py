"""Reference scores that show how much of a result a leak or a shortcut could explain."""

from dataclasses import replace

import numpy as np

from featboost.evaluation.cross_validation import cross_validate
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import predict_folds
from featboost.evaluation.pipeline_spec import PipelineSpec, is_aggregator_name
from featboost.evaluation.results import PublishedSplitScores, RandomSplitScores, Scores
from featboost.evaluation.scoring import compute_scores
from featboost.execution import ExecutionContext
from featboost.model.postprocessor import Postprocessor
from featboost.samples.folds import Fold, make_holdout, make_k_folds
from featboost.samples.leakage_groups import compute_sample_ranks
from featboost.samples.splits import Split
from featboost.samples.table import IndexArray
from featboost.store import Features

# One random fold with this many test rows is precise enough for the comparison.
_MIN_SINGLE_FOLD_ROWS = 2000


def score_random_split(
    dataset: Dataset,
    split: Split,
    spec: PipelineSpec,
    postprocessor: Postprocessor,
    context: ExecutionContext,
) -> RandomSplitScores | None:
    """Score `spec` on folds that ignore groups, or return None if they would add no information."""
    has_shared_groups = len(np.unique(dataset.groups)) < len(dataset)
    is_informative = split.kind in ("given", "site", "column") or (
        split.kind == "grouped" and has_shared_groups
    )
    # Training a second network for each fold would double the run time.
    if not is_informative or is_aggregator_name(spec.name):
        return None
    singleton_groups = compute_sample_ranks(dataset.samples)
    folds = _make_random_folds(dataset.strata, singleton_groups, split, spec.seed)
    if not folds:
        return None
    # The head's penalty is selected without groups too, as by someone who knew of none.
    outputs = predict_folds(replace(dataset, groups=singleton_groups), folds, spec, context).outputs
    predictions = dataset.build_predictions(
        np.concatenate([test for _, test in folds]),
        postprocessor.transform(outputs),
        spec.positive_index,
        postprocessor.threshold,
    )
    return compute_scores(RandomSplitScores, predictions, spec.positive_index, None, head=spec.name)


def score_published_split(
    dataset: Dataset, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> PublishedSplitScores | None:
    """Score `spec` on the overlapping predefined split that `split` replaces, if there is one."""
    if split.published_fold is None:
        return None
    train, test = split.published_fold
    if dataset.target.has_classes and set(dataset.strata[train]) != set(dataset.strata):
        return None
    published = replace(split, kind="given", folds=[split.published_fold])
    # Calibration changes no score, so it is fitted only where a threshold needs it.
    if spec.threshold_rule:
        result = cross_validate(dataset, published, spec, context)
    else:
        result = predict_folds(dataset, published.folds, spec, context)
    return compute_scores(
        PublishedSplitScores,
        dataset.build_predictions(test, result.outputs, spec.positive_index, result.thresholds),
        spec.positive_index,
        dataset.groups[test],
        spec.seed,
        n_overlapping=int(published.has_group_in_training().sum()),
    )


def score_instance_count(
    dataset: Dataset, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> Scores | None:
    """Score a linear head that sees only each bag's instance count, unless all counts are equal."""
    sizes = dataset.bag_statistics.sizes
    if sizes.min() == sizes.max():
        return None
    features = np.log(sizes[:, None], dtype=np.float32)
    return score_linear_baseline(dataset, features, split, spec, context)


def score_linear_baseline(
    dataset: Dataset,
    features: Features,
    split: Split,
    spec: PipelineSpec,
    context: ExecutionContext,
) -> Scores:
    """Score a linear head that sees only `features`, with the seed and positive class of `spec`."""
    result = predict_folds(
        dataset.replace_features(features, {}),
        split.folds,
        PipelineSpec("linear", seed=spec.seed),
        context.disable_progress(),
    )
    indices = split.test_indices
    predictions = dataset.build_predictions(indices, result.outputs, spec.positive_index, None)
    return compute_scores(
        Scores, predictions, spec.positive_index, dataset.groups[indices], spec.seed
    )


def _make_random_folds(
    strata: IndexArray, groups: IndexArray, split: Split, seed: int
) -> list[Fold]:
    if len(split.folds) == 1:
        folds = [make_holdout(strata, groups, len(split.test_indices) / len(strata), seed)]
    else:
        folds = make_k_folds(strata, groups, len(split.folds), seed)
        if len(folds[0][1]) >= _MIN_SINGLE_FOLD_ROWS:
            folds = folds[:1]
    are_usable = all(
        len(np.unique(strata[train])) == strata.max() + 1 and len(test) for train, test in folds
    )
    return folds if are_usable else []
