"""The command that uses a model."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

import featboost
from featboost.cli import options
from featboost.cli.options import PATH

if TYPE_CHECKING:
    from featboost.model import ModelCard, Predictions
    from featboost.model.multi_label import MultiLabelPredictions

_MAX_PRINTED_ROWS = 20


@click.command()
@click.argument("model", metavar="MODEL.featboost", type=PATH)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.make_output_flag("FILE.csv", "Or a folder.  [default: a new predictions.csv]")
@click.option("--explain", is_flag=True, help="Draw what drove each image's prediction.")
@click.option("--times", metavar="T,T", help="For survival: add its probability at these times.")
@options.IMAGE_SCALE
@options.SKIP_BAD
@options.make_flag(
    "--labels", "Take covariates and patients from this table.", metavar="TABLE", multiple=True
)
@options.COLUMNS
@options.DEVICE
@options.THREADS
def predict(**flags: Any) -> None:
    """Predict for files, folders, manifests or stores with a model.

    A slide also gets a heat map of its tiles, as PNG and as GeoJSON for QuPath.
    """
    from featboost.cli.terminal import open_progress_bar, print_message, print_notes, print_table

    with open_progress_bar() as progress:
        result = featboost.predict(progress=progress, **flags)
    predictions, card = result.predictions, result.model.card
    if card.synthetic:
        # That module imports all of the evaluation, which a prediction does not need.
        from featboost.cli.extraction_summary import SYNTHETIC_NOTICE

        print_message(f"The model was fitted on {SYNTHETIC_NOTICE}", "yellow")
    if result.model.classes and card.threshold is not None:
        print_message(f"{card.positive} is predicted from a probability of {card.threshold:.3g}.")
    header, *rows = _build_table(predictions, card)
    print_table(header, rows, text_columns=2)
    if len(predictions) > _MAX_PRINTED_ROWS and predictions.classes:
        counts = Counter(predictions.prediction[~predictions.unfamiliar]).most_common()
        if predictions.unfamiliar.any():
            counts.append(("out-of-distribution", int(predictions.unfamiliar.sum())))
        summary = ", ".join(f"{name} {count:,}" for name, count in counts)
        print_message(f"All {len(predictions):,}: {summary}")
    if count := predictions.unfamiliar.sum():
        print_notes(
            [f"Do not trust the {count:,} marked out-of-distribution: unlike the training data."]
        )
    print_notes(f"Skipped: {reason}" for reason in predictions.skipped)
    print_notes(result.notes)
    heat_maps = f", and heat maps in {result.heat_maps}" if result.heat_maps else ""
    print_message(f"Wrote {result.table}{heat_maps}. For research, not diagnosis.", "bold")


def _build_table(predictions: Predictions, card: ModelCard) -> list[list[str]]:
    """Return a header and the first rows. Under a threshold, the probability is the one it cuts."""
    from featboost.model.multi_label import MultiLabelPredictions
    from featboost.report.formatting import (
        append_unit,
        format_quantity,
        format_score,
        get_outcome_name,
    )

    if isinstance(predictions, MultiLabelPredictions):
        return _build_label_table(predictions, card)
    schema = card.training_schema
    if card.classes:
        probability_header = "Confidence" if card.threshold is None else f"P({card.positive})"
        headers = ["Prediction", probability_header]
    elif card.target == "survival":
        headers = ["Log relative hazard", "Risk"]
        headers += [f"S({time})" for time in predictions.get_survival(0)]
    else:
        name = get_outcome_name(schema.label_column) or "Prediction"
        headers = [append_unit(name, schema.unit or ""), ""]
    probability_column = "confidence" if card.threshold is None else f"p_{card.positive}"
    table = [["Patient" if card.takes_patients else "Image", *headers, ""]]
    for index, row in enumerate(islice(predictions, _MAX_PRINTED_ROWS)):
        if card.classes:
            cells = [str(row["prediction"]), format_score(float(row[probability_column]))]
        else:
            cells = [format_quantity(float(row["prediction"])), str(row.get("risk_group", ""))]
            cells += map(format_score, predictions.get_survival(index).values())
        table.append([str(row["path"]), *cells, "out-of-distribution" if row["unfamiliar"] else ""])
    return table


def _build_label_table(predictions: MultiLabelPredictions, card: ModelCard) -> list[list[str]]:
    """Return a header and the first rows, with one column per label."""
    from featboost.report.formatting import format_quantity

    table = [["Patient" if card.takes_patients else "Image", *predictions.labels, ""]]
    values = predictions.prediction[:_MAX_PRINTED_ROWS]
    for path, row, is_marked in zip(
        predictions.paths, values, predictions.unfamiliar, strict=False
    ):
        cells = [value if card.classes else format_quantity(value) for value in row]
        table.append([path, *cells, "out-of-distribution" if is_marked else ""])
    return table
