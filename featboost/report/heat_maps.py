"""Writes an image's explanation for `predict`."""

from pathlib import Path

from featboost.images.arrays import import_opencv
from featboost.model import Explanation, Model, Predictions
from featboost.report.formatting import describe_prediction
from featboost.report.legend import abbreviate_class_names
from featboost.report.thumbnails import (
    NEGATIVE_COLOUR,
    POSITIVE_COLOUR,
    CaptionLine,
    overlay_heatmap,
    write_panel_figure,
)

_IMAGE_SIZE = 448


def write_explanation(
    model: Model, predictions: Predictions, row: int, explanation: Explanation, path: Path
) -> None:
    """Write a PNG of an image beside the evidence for its prediction."""
    cv2 = import_opencv()
    name = explanation.prediction
    if model.classes:
        name = abbreviate_class_names(model.classes)[predictions.called[row]]
    pixels = cv2.resize(explanation.pixels, (_IMAGE_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)
    lines: list[CaptionLine] = [
        *((None, text) for text in describe_prediction(model, predictions, row)),
        (POSITIVE_COLOUR, f"Evidence for {name}: occluding it lowers the score most"),
        (NEGATIVE_COLOUR, "Evidence against: occluding it lowers the score least, or raises it"),
    ]
    write_panel_figure(path, [pixels, overlay_heatmap(pixels, explanation.heat)], lines)
