"""The forward pass from features to predictions. It exists here only."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from featboost.bags.aggregator import (
    Aggregator,
    AggregatorWrapper,
    IdentityAggregator,
    SiteShiftedAggregator,
)
from featboost.bags.batch import Batch, Covariates
from featboost.bags.site_adjustment import SiteAdjuster
from featboost.model.covariates import CovariateEncoder
from featboost.model.postprocessor import Postprocessor
from featboost.model.predictors import Predictor
from featboost.store import Features


class InstanceScores(NamedTuple):
    """One row per instance: the aggregator's evidence, or else the instance's own prediction."""

    outputs: NDArray[np.float64]
    is_evidence: bool


@dataclass(frozen=True, eq=False)
class Pipeline:
    """All that is fitted on a set of training rows. Each fold has one, and so has a model file.

    Its steps are `aggregator`, `site_adjuster`, `covariate_encoder`, `predictor` and `postprocessor`.
    Its outputs have one row per bag: the classes' probabilities, or one number or risk.
    """

    aggregator: Aggregator
    covariate_encoder: CovariateEncoder
    predictor: Predictor
    postprocessor: Postprocessor = field(default_factory=Postprocessor)
    site_adjuster: SiteAdjuster | None = None
    # Not a step: only a final pipeline with covariates has one, for `evaluate` to compare with.
    covariate_baseline: CovariateBaseline | None = None

    @classmethod
    def from_predictor(
        cls, predictor: Predictor, postprocessor: Postprocessor | None = None
    ) -> Self:
        """Build a pipeline for single instances without covariates."""
        postprocessor = postprocessor or Postprocessor()
        return cls(IdentityAggregator(), CovariateEncoder(), predictor, postprocessor)

    @property
    def takes_instances(self) -> bool:
        """Whether the predictor was fitted on single instances."""
        return isinstance(self.aggregator, IdentityAggregator)

    @property
    def is_site_adjusted(self) -> bool:
        aggregator = self.aggregator
        while isinstance(aggregator, AggregatorWrapper):
            if isinstance(aggregator, SiteShiftedAggregator):
                return True
            aggregator = aggregator.aggregator
        return self.site_adjuster is not None

    def predict(self, batch: Batch) -> NDArray[np.float64]:
        """Return each bag's outputs. A pipeline that `takes_instances` averages theirs."""
        if self.takes_instances and not batch.has_single_instances:
            return batch.segments.compute_means(self.predict(batch.split_instances()))
        return self.predict_aggregated(self.aggregator.transform(batch), batch.covariates)

    def predict_aggregated(self, features: Features, covariates: Covariates) -> NDArray[np.float64]:
        """As `predict`, for bags that `aggregator` has already transformed into `features`."""
        if self.site_adjuster:
            features = self.site_adjuster.transform(features)
        inputs = self.covariate_encoder.append_to(features, covariates)
        return self.postprocessor.transform(self.predictor.predict(inputs))

    def score_instances(self, batch: Batch) -> InstanceScores:
        evidence = self.aggregator.score_instances(batch)
        if evidence is None:
            return InstanceScores(self.predict(batch.split_instances()), is_evidence=False)
        return InstanceScores(evidence.astype(float), is_evidence=True)


class CovariateBaseline(NamedTuple):
    """A pipeline of the covariates alone, with its head's name."""

    head: str
    pipeline: Pipeline
