"""A run's errors as its report shows them: by true and predicted class, as thumbnails or by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from featboost.evaluation.error_analysis import Gallery
from featboost.evaluation.run_result import RunResult
from featboost.report.advice import describe_training_overlap
from featboost.report.formatting import (
    describe_probability,
    describe_value,
    format_instance_names,
    format_quantity,
)
from featboost.report.plots import MAX_CLASS_NAMES
from featboost.report.thumbnails import encode_heatmap_layer, encode_jpeg_uri

_JPEG_QUALITY = 82


@dataclass(frozen=True)
class RowText:
    """A row of predictions.csv in words. `detail` is the probability behind a predicted class."""

    row_index: int
    name: str
    label: str
    prediction: str
    detail: str


@dataclass(frozen=True)
class GalleryCard:
    """An error with a thumbnail of this size."""

    text: RowText
    height: int
    width: int
    has_heatmap: bool


@dataclass(frozen=True)
class GallerySection:
    """The errors of one cell of the confusion matrix or, with no `prediction`, of one row."""

    key: str
    label: str
    prediction: str | None
    row_indices: list[int]
    cards: list[GalleryCard]
    lines: list[str]


@dataclass(frozen=True)
class GalleryPage:
    """`sources` are the thumbnails and heat maps, by the names of their CSS classes."""

    error_indices: list[int]
    thumbnail_count: int
    heatmap_count: int
    top_errors: list[GalleryCard]
    sections: list[GallerySection]
    lines: list[str]
    sources: dict[str, str]
    method: str
    has_negative_evidence: bool
    training_overlap: str
    notes: list[str]


def describe_rows(result: RunResult, row_indices: Sequence[int]) -> dict[int, RowText]:
    """Return the text of the test predictions at `row_indices`."""
    predictions, metrics = result.predictions, result.metrics
    samples = predictions.samples
    names = format_instance_names(samples) if result.dataset.unit == "tiles" else samples.paths
    values = predictions.prediction
    fold_thresholds = [
        fitted.pipeline.postprocessor.threshold for fitted in result.fitted_pipelines
    ]
    texts = {}
    for row in row_indices:
        if predictions.classes:
            fold_index = result.get_fold_index(row)
            threshold = fold_thresholds[fold_index] if fold_thresholds else metrics.threshold
            detail = describe_probability(predictions, row, metrics.positive_class, threshold)
            texts[row] = RowText(row, names[row], samples.labels[row], values[row], detail)
            continue
        label = format_quantity(float(samples.labels[row]), metrics.outcome_unit)
        if predictions.y_true.ndim == 2:
            label = f"{'event' if predictions.y_true[row, 1] else 'censored'} at {label}"
        texts[row] = RowText(row, names[row], label, describe_value(result.model, values[row]), "")
    return texts


def build_gallery_page(result: RunResult, gallery: Gallery, lists_files: bool) -> GalleryPage:
    """File names can identify a patient, so none is shown unless `lists_files`."""
    error_indices = gallery.error_indices.tolist()
    texts = describe_rows(result, error_indices) if lists_files else {}
    cards = {
        row: GalleryCard(texts[row], len(pixels), pixels.shape[1], row in gallery.heat_maps)
        for row, pixels in gallery.images.items()
    }
    sources = {
        f"p{row}": encode_jpeg_uri(pixels, _JPEG_QUALITY) for row, pixels in gallery.images.items()
    }
    for row, heatmap in gallery.heat_maps.items():
        sources[f"h{row}"] = encode_heatmap_layer(heatmap)
    has_classes = bool(result.predictions.classes)
    return GalleryPage(
        error_indices=error_indices,
        thumbnail_count=len(cards),
        heatmap_count=len(gallery.heat_maps),
        top_errors=[cards[row] for row in gallery.top_error_indices],
        sections=_build_sections(result, texts, cards) if has_classes else [],
        lines=[
            f"{text.name}: labelled {text.label}, predicted {text.prediction}"
            for row, text in texts.items()
            if not has_classes and row not in cards
        ],
        sources=sources,
        method=gallery.method,
        has_negative_evidence=any((heatmap < 0).any() for heatmap in gallery.heat_maps.values()),
        training_overlap=describe_training_overlap(result.metrics),
        notes=gallery.notes,
    )


def _build_sections(
    result: RunResult, texts: Mapping[int, RowText], cards: Mapping[int, GalleryCard]
) -> list[GallerySection]:
    classes = result.predictions.classes
    y_true, y_pred = result.predictions.y_true.tolist(), result.predictions.y_pred.tolist()
    # With very many classes, nearly every error would have a cell of its own.
    is_by_cell = len(classes) <= MAX_CLASS_NAMES
    rows_by_cell: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row in texts:
        rows_by_cell[(y_true[row], y_pred[row]) if is_by_cell else (y_true[row],)].append(row)

    def format_line(text: RowText) -> str:
        prediction = "" if is_by_cell else f"predicted {text.prediction}, "
        return f"{text.name}  ({prediction}{text.detail})"

    return [
        GallerySection(
            key="-".join(map(str, ("errors", *cell))),
            label=classes[cell[0]],
            prediction=classes[cell[1]] if is_by_cell else None,
            row_indices=rows,
            cards=[cards[row] for row in rows if row in cards],
            lines=[format_line(texts[row]) for row in rows if row not in cards],
        )
        for cell, rows in sorted(rows_by_cell.items())
    ]
