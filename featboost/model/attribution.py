"""Signed scores that attribute a bag's prediction to its instances and covariates."""

import numpy as np
from numpy.typing import NDArray

from featboost.bags.batch import Batch, Covariates, select_covariates
from featboost.model.model import Model
from featboost.model.predictions import Predictions
from featboost.samples.table import IndexArray
from featboost.targets import TARGETS

_MIN_PROBABILITY = 1e-12


def compute_margins(
    model: Model, outputs: NDArray[np.float64], class_indices: IndexArray | int
) -> NDArray[np.float64]:
    """Return one signed value per row of `outputs`, on a scale where effects add up.

    For unordered classes it is the log-odds of `class_indices`, which is 0 at chance. For grades it
    is the expected grade's index, and otherwise the output itself.
    """
    class_count = outputs.shape[1]
    if class_count == 1:
        return outputs[:, 0]
    if not TARGETS[model.card.target].is_nominal:
        return outputs @ np.arange(class_count)
    probabilities = outputs[np.arange(len(outputs)), class_indices]
    probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(probabilities * (class_count - 1) / (1 - probabilities))


def compute_instance_scores(
    model: Model, instances: Predictions, class_indices: IndexArray, batch: Batch
) -> NDArray[np.float64]:
    """Return each instance's evidence, without the effect of its bag's covariates.

    A positive score supports the bag's entry of `class_indices`, or else a higher value.
    `instances` are the result of `model.predict_instances` on `batch`.
    """
    repeat_rows = batch.segments.repeat_rows
    scores = compute_margins(model, instances.outputs, repeat_rows(class_indices))
    if instances.is_evidence:
        return scores
    # The reference is the mean training instance, with the same covariates.
    mean_features = np.tile(model.distribution.detector.mean.astype(np.float32), (len(batch), 1))
    outputs = model.pipeline.predict(Batch.from_instances(mean_features, batch.covariates))
    return scores - repeat_rows(compute_margins(model, outputs, class_indices))


def compute_covariate_effects(
    model: Model, bag: Batch, class_index: int, background: Covariates
) -> dict[str, float]:
    """Return the change in one bag's margin as each covariate in turn takes the bag's value.

    The others start from the rows of `background`, so the effects sum to the covariates' part.
    """
    pipeline = model.pipeline
    if pipeline.takes_instances:
        features = bag.segments.compute_means(bag.features)
    else:
        features = pipeline.aggregator.transform(bag)
    repeated = np.zeros(len(next(iter(background.values()))), np.intp)
    own_covariates = select_covariates(bag.covariates, repeated)
    covariates = dict(background)

    def compute_mean_margin() -> float:
        outputs = pipeline.predict_aggregated(features[repeated], covariates)
        return float(compute_margins(model, outputs, class_index).mean())

    effects = {}
    previous_margin = compute_mean_margin()
    for name in background:
        covariates[name] = own_covariates[name]
        margin = compute_mean_margin()
        effects[name] = margin - previous_margin
        previous_margin = margin
    return effects
