"""The Methods' paragraph on what was fitted to the features."""

from collections.abc import Iterator, Sequence

from featboost.evaluation.fitting import FittedPipeline
from featboost.evaluation.pipeline_spec import is_aggregator_name
from featboost.evaluation.results import Evaluation
from featboost.evaluation.run_result import RunResult
from featboost.heads import heads
from featboost.report.formatting import format_metric_name
from featboost.report.methods.data import join_phrases
from featboost.report.methods.settings import get_library_estimator, get_package_name

# By an estimator's package: its name, with the work that its authors ask to be cited.
_LIBRARIES = {
    "lightgbm": "LightGBM (Ke et al. 2017)",
    "xgboost": "XGBoost (Chen and Guestrin 2016)",
    "sklearn": "scikit-learn (Pedregosa et al. 2011)",
}
_PENALTY = (
    "on standardised features, with its penalty chosen on held-out groups of the training data"
)
_AGGREGATIONS = {
    "pooled": "Its features were the mean of those of its {instances}.",
    "predictions": "Its prediction was the mean of those of its {instances}.",
    "attention": "A gated attention network (Ilse et al. 2018) with 128 hidden and 64 gate units "
    "aggregated each bag; it was trained with AdamW, and a fifth of the training groups selected "
    "the epoch.",
    "summary": "Each bag was aggregated by ridge regressions on the mean of its {instances}, the "
    "tails of their features and their similarity to a codebook, and by a linear score of its top "
    "{instances}; these were fitted on the training data and weighted by their held-out scores.",
}


def describe_model(result: RunResult) -> Iterator[str]:
    metrics, card = result.metrics, result.model.card
    if metrics.left_out:
        yield (
            f"The model, with a {card.head} head, had been fitted earlier on {card.n_images:,} "
            f"{card.trained_on}; the report of that run describes it."
        )
    yield from _describe_bags(metrics)
    if metrics.is_site_adjusted:
        yield from _describe_site_adjustment(result)
    if card.covariates:
        names = join_phrases([covariate.name for covariate in card.covariates])
        yield f"The model also received {names}; categories were one-hot encoded."
        if metrics.covariates and any(metrics.covariates.n_missing.values()):
            yield "Missing values had an indicator, and numbers were imputed with the training median."
    if metrics.training:
        yield "The network's last layer was the classifier."
    else:
        yield from _describe_heads(result)
    if metrics.classes:
        yield _describe_calibration(metrics)


def _describe_site_adjustment(result: RunResult) -> Iterator[str]:
    pipelines = [fitted.pipeline for fitted in result.fitted_pipelines]
    adjusted = [pipeline for pipeline in pipelines if pipeline.is_site_adjusted]
    if not adjusted:
        yield "Given the label, the training features did not show the site, and were not adjusted."
        return
    yield (
        f"Site offsets of the features were estimated from the training data, given the label, and "
        f"removed {_format_fold_count(len(adjusted), result.metrics)}; a test sample's offset was "
        "estimated from its own features."
    )
    if any(step.site_adjuster and step.site_adjuster.score_layer.size for step in adjusted):
        yield "Where the site predicted the label, the head received a ridge regression's scores of them."


def _describe_bags(metrics: Evaluation) -> Iterator[str]:
    bags = metrics.bags
    if not bags:
        return
    yield f"Each {metrics.unit.removesuffix('s')} was a bag of its {bags.parts}."
    if metrics.left_out:
        return
    fallback = f"Bags were aggregated by '{bags.pooling}'."
    template = _AGGREGATIONS.get(bags.pooling)
    yield template.format(instances=bags.parts) if template else fallback
    if bags.folds_of_means:
        yield (
            f"That was no better than the mean {_format_fold_count(bags.folds_of_means, metrics)}, "
            "where the mean was used."
        )


def _describe_heads(result: RunResult) -> Iterator[str]:
    metrics, pipelines = result.metrics, result.fitted_pipelines
    if not pipelines:
        return
    if selected_names := metrics.heads[0].chosen:
        yield (
            f"The head was selected by {format_metric_name(metrics.headline)} within the training "
            f"data ({', '.join(selected_names)})."
        )
    is_nominal = result.dataset.target.is_nominal
    for name in dict.fromkeys(fitted.head_name for fitted in pipelines):
        own_pipelines = [fitted for fitted in pipelines if fitted.head_name == name]
        if is_nominal:
            yield from _describe_classifier(name, own_pipelines)
        else:
            yield from _describe_regressor(name, own_pipelines, metrics)
    if is_nominal and getattr(pipelines[0].estimator, "balanced", False):
        yield "Each class had the same total weight."
    if metrics.classes and not is_nominal:
        yield "Its output was cut into grades so that each had its true frequency in held-out training data."


def _describe_library_head(name: str, fitted: FittedPipeline) -> str:
    package = get_package_name(get_library_estimator(fitted))
    library = _LIBRARIES.get(package, package)
    if name == "linear" or is_aggregator_name(name):
        return (
            f"We fitted a penalised logistic regression on standardised features, with {library}."
        )
    summary = heads[name].summary.rstrip(".")
    description = f" ({summary})" if summary else ""
    return f"We fitted the head '{name}'{description}, with {library}."


def _describe_classifier(name: str, pipelines: Sequence[FittedPipeline]) -> Iterator[str]:
    if not getattr(pipelines[0].estimator, "ridge_", None):
        yield _describe_library_head(name, pipelines[0])
        return
    yield (
        f"We fitted a ridge classifier {_PENALTY}, and then gradient-boosted trees with "
        f"{_LIBRARIES['lightgbm']} that started from its held-out scores."
    )
    if any(getattr(fitted.estimator, "is_subsampled_", False) for fitted in pipelines):
        yield (
            "The trees were fitted on a weighted subsample of the rows that the ridge classifier "
            "predicted with high confidence, and on all others."
        )


def _describe_regressor(
    name: str, pipelines: Sequence[FittedPipeline], metrics: Evaluation
) -> Iterator[str]:
    if pipelines[0].estimator.estimator_ is not None:
        yield _describe_library_head(name, pipelines[0])
        return
    if metrics.log_rank:
        yield f"We fitted a ridge-penalised proportional hazards model (Cox 1972) {_PENALTY}."
    else:
        yield f"We fitted a ridge regression {_PENALTY}."
    if count := sum(get_library_estimator(fitted) is not None for fitted in pipelines):
        yield (
            f"Gradient-boosted trees, fitted with {_LIBRARIES['lightgbm']}, were added where they "
            f"improved held-out training groups: {_format_fold_count(count, metrics)}."
        )


def _format_fold_count(count: int, metrics: Evaluation) -> str:
    return f"in {count} of {metrics.folds} folds" if metrics.folds > 1 else "on the training set"


def _describe_calibration(metrics: Evaluation) -> str:
    if metrics.temperature is None:
        return "Probabilities were not calibrated."
    if metrics.left_out:
        source = "with the model"
    elif metrics.training:
        source = "on the validation images"
    elif metrics.folds > 1:
        source = "for each fold on the other folds' test predictions"
    elif metrics.split == "unseen":
        source = "for each half of the test groups on the other half"
    else:
        source = "on held-out groups of the training data"
    return (
        f"Probabilities were calibrated by temperature scaling (Guo et al. 2017), fitted {source}."
    )
