"""`featboost train`."""

from typing import Any

import click

import featboost
from featboost.cli import options
from featboost.cli.options import LabelMapCommand, make_choice, make_flag, parse_names

# fmt: off
TRAINING = options.combine_flags(
    make_flag("--teacher", "Distil this backbone, model.featboost or STORE.h5.", metavar="TEACHER"),
    make_flag("--no-labels", "Learn from the teacher alone.", flag_value=True),
    make_flag("--epochs", "The maximum number of passes over the images.", type=int),
    make_flag("--batch-size", "Images per step.", type=int),
    make_flag("--learning-rate", "Adam's.  [default: 0.001, or 0.0001 to fine-tune]", type=float),
    make_flag("--monitor", "The validation score that picks the epoch to keep.",
          type=make_choice("loss", "macro_f1")),
    make_flag("--patience", "Stop after this many epochs without a better one.", type=int),
    make_flag("--freeze/--no-freeze", "Train only the top of a pretrained base."),
    make_flag("--augment/--no-augment", "Augment the training images."),
    make_flag("--flips", "all adds quarter turns, and suits tissue.",
          type=make_choice("none", "horizontal", "both", "all")),
    make_flag("--size", "Edge length of the network's input.  [default: 224]", type=int),
    make_flag("--dense", "Widths of the top's layers.", metavar="N,M", callback=parse_names),
    make_flag("--dropout", "The top's dropout rate.", type=float),
    make_flag("--validation-size", "Fraction of all images used for validation.", type=float, metavar="F"),
    make_flag("--fold", "The index of the test fold, from 1.", type=int, metavar="I"),
)
# fmt: on


@click.command(cls=LabelMapCommand)
@click.argument("source", metavar="[DATA | RECIPE.toml]", required=False)
@options.RUN_OUTPUT
@options.RECIPE_DATA
@options.BACKBONE
@options.WEIGHTS
@TRAINING
@options.SPLIT
@options.NO_SITE_ADJUSTMENT
@options.LABELS
@options.TARGET_TYPE
@options.EVENT
@options.THRESHOLD
@options.SUBGROUPS
@options.PIXELS
@options.COLUMNS
@options.NO_GROUPING
@options.SKIP_BAD
@options.NO_PICTURES
@options.DEVICE
@options.THREADS
def train(**flags: Any) -> None:
    """Train a network end to end, or distil a large one into a small one.

    It writes the same run directory as `run`. If it is killed, the same command resumes it.
    """
    from featboost.cli.results import run_and_show, show_epoch

    run_and_show(featboost.train, on_epoch=show_epoch, **flags)
