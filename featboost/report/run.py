"""Writes a run's report.html and figures."""

from pathlib import Path

from featboost.config import Recipe
from featboost.evaluation.error_analysis import Gallery
from featboost.evaluation.run_result import RunResult
from featboost.report import advice, formatting
from featboost.report.bag_panels import BagSection
from featboost.report.legend import abbreviate_class_names
from featboost.report.methods import build_methods
from featboost.report.methods.data import count_patients, get_source_name
from featboost.report.templates import write_page
from featboost.samples.schema import describe_schema


def write_report(
    result: RunResult,
    gallery: Gallery,
    recipe: Recipe,
    output_directory: Path,
    bags: BagSection | None = None,
) -> None:
    """Write report.html, which needs no other file, and its figures as PNG and SVG in figures/."""
    metrics = result.metrics
    path = output_directory / "report.html"
    title = recipe.title or get_source_name(result.dataset.samples) or "Report"
    if not metrics.n_test:
        write_page(path, "report/unscored.html", title=title, metrics=metrics)
        return
    from featboost.report import plots
    from featboost.report.figures import write_figures
    from featboost.report.gallery import build_gallery_page, describe_rows

    bags = bags or BagSection()
    is_grouped_by_patient = count_patients(result.dataset.samples) == metrics.n_groups
    titles = formatting.get_metric_titles(metrics)
    write_page(
        path,
        "report/report.html",
        title=title,
        metrics=metrics,
        target=result.dataset.target,
        group_noun="patient" if is_grouped_by_patient else "group",
        titles=titles,
        definitions=[formatting.get_metric_format(key).definition for key in titles],
        summary_metrics=formatting.get_summary_metrics(metrics),
        outcome_name=formatting.get_outcome_name(metrics.outcome_name),
        is_positive_unclear=formatting.has_unclear_positive_class(metrics),
        is_numbered=abbreviate_class_names(metrics.classes) != list(metrics.classes),
        backbones=[formatting.format_backbone_name(extractor) for extractor in metrics.extractors],
        null_score=_compute_null_score(result),
        warnings=advice.collect_warnings(metrics),
        next_steps=advice.suggest_next_steps(metrics),
        survival_tables=formatting.list_survival_tables(metrics),
        schema_rows=describe_schema(result.dataset.samples.schema),
        figures=write_figures(result, output_directory / "figures"),
        plots=plots,
        gallery=build_gallery_page(result, gallery, recipe.report.pictures),
        bags=bags,
        bag_texts=describe_rows(result, sorted(bags.top_instances)),
        has_thumbnails=bool(gallery.images) or bags.has_thumbnails,
        lists_files=recipe.report.pictures,
        methods=build_methods(result, recipe),
    )


def _compute_null_score(result: RunResult) -> float | None:
    if result.metrics[result.metrics.headline] is None:
        return None
    return result.dataset.target.compute_null_score(result.predictions.y_true)
