"""The Methods' paragraphs on the evaluation and its statistics."""

from collections.abc import Iterator

from featboost.config import Recipe
from featboost.errors import format_count
from featboost.evaluation.results import Evaluation, EvaluationWarning, Scores, WarningKind
from featboost.evaluation.run_result import RunResult
from featboost.report.formatting import (
    describe_covariate_ablation,
    describe_operating_point,
    describe_outcome,
    format_hazard_ratio,
    format_interval,
    format_metric_name,
    format_score,
    get_metric_format,
    get_summary_metrics,
)
from featboost.report.methods.data import count_patients, join_phrases
from featboost.samples.table import GroupIdSource

_NEAR_DUPLICATE_METHOD = (
    "Near-duplicates (rotated, flipped, cropped or rescaled versions of one image) were detected "
    "from the pixels, by matching keypoints, aligning each candidate pair and correlating its fine "
    "detail."
)
# An empty text means that another sentence covers the warning. Other kinds are quoted.
_WARNING_SENTENCES = {
    WarningKind.CHANCE: "",
    WarningKind.LEAK: "",
    WarningKind.TRAINED_ON: "",
    WarningKind.NEW_CLASSES: "",
    WarningKind.UNFAMILIAR: "",
    WarningKind.OVERLAP_UNCHECKED: "",
    WarningKind.POSITIVE_GUESSED: "The class names did not identify the positive class.",
    WarningKind.FEW_GROUPS: "There were too few independent test groups for a precise estimate.",
}


def describe_evaluation(result: RunResult, recipe: Recipe) -> Iterator[str]:
    metrics = result.metrics
    yield from _describe_split(result, recipe)
    if metrics.duplicates_searched:
        yield _NEAR_DUPLICATE_METHOD
    elif metrics.unit in ("images", "patients") or result.dataset.samples.is_slice.any():
        yield "Near-duplicates were not searched for."
    if metrics.threshold is not None:
        yield describe_operating_point(metrics)
    yield from filter(None, map(_describe_warning, metrics.warnings))


def describe_statistics(result: RunResult) -> Iterator[str]:
    metrics = result.metrics
    if metrics.chance and not metrics.chance.is_better:
        verdict = "was worse than" if metrics.chance.is_worse else "did not differ from"
        yield f"The result {verdict} chance."
    scores = [
        _format_estimate(metrics, key, metrics.outcome_unit)
        for key in get_summary_metrics(metrics)
        if metrics[key] is not None
    ]
    if scores:
        sentence = join_phrases(scores)
        yield f"{sentence[0].upper()}{sentence[1:]}."
    if metrics.patients and result.dataset.target.is_scored_by_patient:
        yield "Each patient was scored once, at the mean of their predictions."
    yield from _describe_comparisons(metrics)
    if outcome := describe_outcome(metrics):
        yield outcome
    if metrics.agreement:
        yield "The limits were the bias ± 1.96 standard deviations (Bland and Altman 1986)."
    yield from _describe_survival_statistics(metrics)
    if metrics.covariates:
        yield describe_covariate_ablation(metrics)
    if metrics.covariates and metrics.covariates.auc_gain is not None:
        yield "AUCs were compared by DeLong's test, with its variance summed over groups."
    if "decision-curve" in metrics.plot_names:
        yield "We assessed net benefit by decision curve analysis (Vickers and Elkin 2006)."
    yield from _describe_intervals(result)


def _describe_survival_statistics(metrics: Evaluation) -> Iterator[str]:
    if metrics.hazard_ratios and metrics.hazard_ratios[0].ratio:
        yield (
            "The hazard ratio of high against low risk, with its 95% CI, was "
            f"{format_hazard_ratio(metrics.hazard_ratios[0])}, from a Cox model with Efron's "
            "correction for ties."
        )
    if metrics.time_dependent_auc:
        yield "Time-dependent AUC was weighted by the inverse probability of censoring (Uno et al. 2007)."


def _describe_split(result: RunResult, recipe: Recipe) -> Iterator[str]:
    metrics = result.metrics
    if exclusions := metrics.left_out:
        yield "We tested the model on this cohort with nothing refitted."
        if not exclusions.is_overlap_checked:
            yield "Patient overlap with its training set was not checked."
        return
    if metrics.split == "given":
        yield "We used the data set's predefined split."
        return
    if metrics.split == "unseen":
        yield f"We tested on the {metrics.unit} that were not in the network's training set."
        return
    if metrics.as_published:
        yield "We did not use the predefined split: too little of its training set was free of overlap."
    folds = format_count(metrics.folds, "fold")
    if metrics.split == "site":
        yield f"We held out whole sites, in {folds}, and pooled the test predictions."
    elif metrics.split == "column":
        yield f"We used the {folds} defined in advance, and pooled the test predictions."
    elif metrics.folds > 1:
        yield f"We used stratified {metrics.folds}-fold cross-validation, and pooled the test predictions."
    elif recipe.train and not recipe.split.test_size:
        yield f"We held out fold {recipe.train.fold} of {recipe.split.folds} stratified folds."
    else:
        yield "We held out a stratified test set."
    if metrics.repeats:
        yield (
            f"We repeated this with {len(metrics.repeats)} seeds, and report the mean of each score "
            "and of its confidence bounds."
        )
    if metrics.split == "random":
        yield "The split was random, so one patient or image could be in both sets."
        return
    ids = result.dataset.samples.ids
    links = ["patient"] if result.dataset.samples.patients.any() else []
    links += [
        source.value for source in (GroupIdSource.SLIDE, GroupIdSource.VOLUME) if source in ids
    ]
    if metrics.duplicates_searched:
        links.append("set of near-duplicates")
    if links:
        yield f"No {' or '.join(links)} was in both a training and a test set."


def _describe_warning(warning: EvaluationWarning) -> str:
    first_sentence = warning.text.partition(". ")[0].removesuffix(".")
    if warning.kind in (WarningKind.SHORTCUT, WarningKind.CONFOUNDER):
        finding = first_sentence.removeprefix("A shortcut: ")
        finding = finding.replace(" predicts ", " predicted ").replace("chance is", "chance was")
        return f"{finding}; the model may have learned this shortcut instead of the disease."
    return _WARNING_SENTENCES.get(warning.kind, f"The run warned: “{first_sentence}.”")


def _format_estimate(scores: Scores, key: str, unit: str) -> str:
    text = f"{format_metric_name(key)} was {format_score(scores[key], key)}"
    if unit and get_metric_format(key).has_unit:
        text += f" {unit}"
    bounds = scores.intervals.get(key)
    return (
        f"{text} (95% CI {format_interval(bounds, key)})" if bounds and None not in bounds else text
    )


def _describe_comparisons(metrics: Evaluation) -> Iterator[str]:
    def format_primary(scores: Scores) -> str:
        return _format_estimate(scores, metrics.headline, metrics.outcome_unit)

    if metrics.as_published:
        yield f"As published, with its overlap, {format_primary(metrics.as_published)}."
    if leakage_free := metrics.without_relatives:
        sentence = (
            f"Of the scored {metrics.unit}, {leakage_free.n_left_out:,} shared a patient or a "
            "near-duplicate with the training set"
        )
        if leakage_free.n_test:
            sentence += f"; without them, {format_primary(leakage_free)}"
        yield f"{sentence}."
    if metrics.site_baseline:
        yield f"From the site alone, {format_primary(metrics.site_baseline)}."
    if metrics.bags and (baseline := metrics.instance_count_baseline):
        yield f"From the number of {metrics.bags.parts} alone, {format_primary(baseline)}."
    if metrics.left_out and metrics.unfamiliar:
        yield f"Of the scored {metrics.unit}, {format_score(metrics.unfamiliar)} were out-of-distribution."


def _describe_intervals(result: RunResult) -> Iterator[str]:
    metrics = result.metrics
    group_count = metrics.n_test_groups
    if group_count == metrics.n_test:
        groups = f"the {group_count:,} scored {metrics.unit}"
    elif group_count == count_patients(result.predictions.samples):
        groups = f"the {format_count(group_count, 'patient')}"
    else:
        groups = f"the {group_count:,} independent groups of related {metrics.unit}"
    jackknife = f"from a jackknife over {groups}, on a logarithmic or logit scale"
    if not metrics.classes:
        yield f"Confidence intervals were {jackknife}."
        return
    yield (
        f"Confidence intervals were from a Bayesian bootstrap (Rubin 1981) over {groups}, with one "
        "pseudo-observation added for each bound."
    )
    if metrics.positive_class is None:
        yield "Those of single classes were Clopper-Pearson intervals at the effective sample size."
    if metrics.kappa is not None:
        yield f"That of kappa was {jackknife}."
