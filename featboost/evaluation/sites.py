"""How much of a result the site explains."""

import numpy as np

from featboost.config import SplitOptions
from featboost.errors import FeatboostError, format_list
from featboost.evaluation.baselines import score_linear_baseline
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.evaluation.results import EvaluationWarning, Scores, WarningKind
from featboost.evaluation.run_result import RunResult
from featboost.execution import ExecutionContext
from featboost.samples.design_columns import Levels, group_classes_by_site, has_separable_sites
from featboost.samples.splits import Split

# With many rows a trivial gain is significant, so the interval must clear the null score by this.
_RELATIVE_MARGIN = 0.1


def add_site_baseline(
    result: RunResult, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> RunResult:
    """Add what the site alone scores, and a warning if it is confounded with the label."""
    dataset = result.dataset
    if dataset.sites is None:
        return result
    baseline = _score_site_alone(dataset, dataset.sites, split, spec, context)
    warning = _check_separable(dataset, dataset.sites) or _check_confounded(dataset, baseline, spec)
    return result.update_metrics(
        [warning] if warning else [], site_baseline=baseline, is_site_adjusted=spec.adjusts_sites
    )


def _score_site_alone(
    dataset: Dataset, sites: Levels, split: Split, spec: PipelineSpec, context: ExecutionContext
) -> Scores | None:
    if split.kind == "site":
        # A held-out site has no coefficient, so these folds would always score at chance.
        options = SplitOptions(kind="grouped")
        try:
            split = dataset.make_split(options, spec.seed)
        except FeatboostError:
            return None
    indicators = np.eye(len(sites.names), dtype=np.float32)[sites.indices]
    return score_linear_baseline(dataset, indicators, split, spec, context)


def _check_separable(dataset: Dataset, sites: Levels) -> EvaluationWarning | None:
    samples = dataset.samples
    column = samples.schema.site_column
    if not has_separable_sites(samples):
        cause = f"each site of the column '{column}' has only one label, so no adjustment was made"
    elif dataset.classes and len(class_sets := group_classes_by_site(samples, sites)) > 1:
        cause = f"no site of the column '{column}' has both {format_list(class_sets[0])} and another class"
    else:
        return None
    text = (
        f"Site and label cannot be separated: {cause}. The scores may measure the site and not the "
        "disease. Collect each label at more than one site."
    )
    return EvaluationWarning(kind=WarningKind.SITE_INSEPARABLE, text=text)


def _check_confounded(
    dataset: Dataset, baseline: Scores | None, spec: PipelineSpec
) -> EvaluationWarning | None:
    target = dataset.target
    name = target.metric_names[0]
    low, high = baseline.intervals[name] if baseline else (None, None)
    if baseline is None or low is None or high is None:
        return None
    null_score = target.compute_null_score(dataset.labels)
    if target.greater_is_better:
        is_predictive = low > null_score + _RELATIVE_MARGIN * (1 - null_score)
    else:
        is_predictive = high < null_score * (1 - _RELATIVE_MARGIN)
    if not is_predictive:
        return None
    consequence = (
        "Its effect was removed in training, but the pooled scores can still benefit from it"
        if spec.adjusts_sites
        else "The model may have learned it instead of the disease"
    )
    text = (
        f"The site alone predicts the label: {name.replace('_', ' ')} {baseline[name]:.3g}, where "
        f"chance is {null_score:.3g}. {consequence}: see the scores by site."
    )
    return EvaluationWarning(kind=WarningKind.CONFOUNDER, text=text)
