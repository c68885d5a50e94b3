"""Command-line flags. Each is passed on as the keyword of its own name."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from featboost.config import PRESET_BACKBONES, Recipe, TrainOptions
from featboost.flags import RECIPE_KEYS, split_names

Command = TypeVar("Command", bound=Callable[..., None])
PATH = click.Path(path_type=Path)
_ACCURATE_PRESET_SUMMARY = (
    "ResNet50 and DINOv2-small. Its first use downloads timm/resnet50.a1_in1k (102 MB) and "
    "facebook/dinov2-small (88 MB) from the Hugging Face hub."
)


def make_flag(name: str, help: str, **details: Any) -> Callable[[Command], Command]:
    """Return the flag of a recipe key. Its default is None, so that a recipe's value applies."""
    key = RECIPE_KEYS[name.partition("/")[0].removeprefix("--").replace("-", "_")]
    default = reduce(getattr, key.split("."), Recipe(train=TrainOptions()))
    if default and not isinstance(default, bool):
        help += f"  [default: {default}]"
    return click.option(name, help=help, default=None, **details)


def combine_flags[Command: Callable[..., None]](
    *flags: Callable[[Command], Command],
) -> Callable[[Command], Command]:
    return lambda command: reduce(
        lambda inner, decorator: decorator(inner), reversed(flags), command
    )


def make_choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def make_output_flag(metavar: str, help: str, **details: Any) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=PATH, metavar=metavar, help=help, **details)


def parse_names(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[str] | None:
    return None if text is None else split_names(text)


def parse_repeated(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> tuple[str, ...] | None:
    return given or None


def _announce_preset(
    context: click.Context, option: click.Parameter, preset: str | None
) -> str | None:
    if preset == "accurate":
        click.echo(f"Preset accurate: {_ACCURATE_PRESET_SUMMARY}", err=True)
    return preset


def _parse_pairs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str] | None:
    pairs = [text.rpartition("=")[::2] for text in texts]
    if not all(old.strip() and new.strip() for old, new in pairs):
        raise click.BadParameter("write each as OLD=NEW.")
    return {old.strip(): new.strip() for old, new in pairs} or None


class LabelMapCommand(click.Command):
    """Let one --label-map take several OLD=NEW in a row."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            continues = expanded_args[-2:-1] == ["--label-map"] and "=" in argument
            if continues and not argument.startswith("-") and not Path(argument).exists():
                expanded_args.append("--label-map")
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


# fmt: off
THREADS = make_flag("--threads", "Use at most this many threads.  [default: all cores]", type=int)
SEED = make_flag("--seed", "Seed of the folds and the head.  [default: 0]", type=int)
SKIP_BAD = make_flag("--skip-bad", "Continue without unreadable files.", flag_value=True)
NO_GROUPING = make_flag("--no-grouping", "Do not search for near-duplicates.",
                   flag_value=True)
NO_PICTURES = make_flag("--no-pictures", "Exclude thumbnails from the page.",
                   flag_value=True)
MANIFEST = make_flag("--labels", "Take labels, splits and groups from this table. Give it twice "
                "for a table of slides and one of patients.", metavar="MANIFEST", multiple=True,
                callback=parse_repeated)
COLUMNS = combine_flags(
    make_flag("--path-column", "A manifest's column of files.", metavar="NAME"),
    make_flag("--label-column", "Its column of classes, numbers or times; A,B for several labels.",
         metavar="NAME"),
    make_flag("--group-column", "Its column of patients or slides.", metavar="NAME"),
    make_flag("--keep-columns", "Columns to store besides those that an option names.", metavar="A,B",
         callback=parse_names),
    make_flag("--sheet", "The sheet of a workbook.", metavar="NAME"),
    make_flag("--root", "The directory that its paths are relative to.", metavar="DIR"),
    make_flag("--group-pattern",
         "Each file name's group is the first capture group. none ignores ids in names.", metavar="REGEX"),
    make_flag("--slide-mpp", "Microns per pixel of the slides that do not state theirs.", type=float),
    make_flag("--roi-directory", "Keep the tiles inside each slide's GeoJSON.", metavar="DIR"),
    make_flag("--roi-labels", "Label tiles by their GeoJSON region's class.", is_flag=True),
)
PIXELS = combine_flags(
    make_flag("--window", "CT window: lung, soft-tissue or CENTRE,WIDTH.", metavar="W"),
    make_flag("--bit-depth", "Bits that 16-bit images use. Inferred by default.", type=int),
    make_flag(
        "--modality",
        "Whether NIfTI and similar volumes are CT. Inferred by default.",
        type=make_choice("ct", "other"),
    ),
    make_flag("--stain", "Normalise H&E stain.", type=make_choice("macenko", "reinhard")),
    make_flag("--mpp", "Microns per pixel of a slide's tiles.", type=float),
    make_flag("--tile-size", "Side of a slide's tiles, in pixels.", type=int),
    make_flag("--keep-artifacts", "Keep pen-marked and blurred tiles.", is_flag=True),
    make_flag(
        "--mask-column",
        "Embed masked regions: a manifest's column of masks, or auto for those beside the images.",
        metavar="NAME",
    ),
)
PRESET = click.option("--preset", type=make_choice(*PRESET_BACKBONES), callback=_announce_preset,
                      help=f"accurate is {_ACCURATE_PRESET_SUMMARY}  [default: fast]")
IMAGE_SCALE = combine_flags(
    make_flag("--mpp", "For slides: the training images' microns per pixel.", type=float),
    make_flag("--tile-size", "For slides: the training images' side, in pixels.", type=int),
)
BACKBONE = make_flag("--backbone", "See `featboost list`.", metavar="NAME")
WEIGHTS = make_flag("--weights",
               "imagenet, random, a weights file, or a trained model.featboost.", metavar="W")
DEVICE = make_flag("--device", "Where the network runs.",
              type=make_choice("auto", "cpu", "gpu"))
ENGINE = combine_flags(
    make_flag("--pooling", "Pool every stage, all but the last, or the last alone.",
         type=make_choice("multiscale", "cut", "last")),
    make_flag("--views", "Average over flips (2, 4) and quarter turns (8).",
         type=make_choice("1", "2", "4", "8")),
    DEVICE,
    make_flag("--precision", "auto is the fastest that agrees with f32.",
         type=make_choice("auto", "f32", "bf16", "f16", "int8")),
)
DROP_MISSING = make_flag("--drop-missing", "Update the store even if many of its files are missing.",
                         flag_value=True)
EXTRACTOR = combine_flags(PRESET, BACKBONE, WEIGHTS, ENGINE, PIXELS, NO_GROUPING, SKIP_BAD, DROP_MISSING)
HEAD = make_flag("--head", "A head, several with commas between, all, auto, or for bags attention.",
            metavar="NAME")
LABELS = combine_flags(
    make_flag("--classes", "Use only these classes; for grades, from the lowest.", metavar="A,B",
              callback=parse_names),
    make_flag("--positive", "The positive one of two classes.", metavar="CLASS"),
    MANIFEST,
    make_flag("--label-map", "Rename or join classes.", metavar="OLD=NEW ...",
         multiple=True, callback=_parse_pairs),
)
SITE = make_flag("--site-column", "The column that names each sample's hospital or scanner.",
                 metavar="NAME")
SPLIT = combine_flags(
    make_flag("--split", "auto is the predefined split if there is one, else grouped.",
         type=make_choice("auto", "grouped", "random", "given", "unseen", "site")),
    make_flag("--fold-column", "Use the folds in this column.", metavar="NAME"),
    SITE,
    make_flag("--folds", "Cross-validation folds.", type=int, metavar="K"),
    make_flag("--test-size", "One test set of this fraction, instead of folds.",
         type=float, metavar="F"),
    SEED,
)
EVENT = combine_flags(
    make_flag("--event-column", "For survival: 1 where the event was observed, 0 where censored.  "
         "[default: event]", metavar="NAME"),
    make_flag("--censor-column", "For survival: 1 where censored, 0 where the event was observed.",
         metavar="NAME"),
)
TARGET_TYPE = make_flag("--target", "What the label is.  [default: class]",
            type=make_choice("class", "ordinal", "number", "survival"))
TARGET = combine_flags(
    TARGET_TYPE,
    make_flag("--unit", "Of a number or a time, such as mm or months, for reports.", metavar="UNIT"),
    EVENT,
    make_flag("--covariates", "Give the head these columns too.", metavar="A,B", callback=parse_names),
)
SLIDES = combine_flags(
    make_flag("--bags", "Predict for each slide or volume, or for each patient.",
         type=make_choice("slide", "group")),
    make_flag("--slides", "Use a learned aggregation of a bag's tiles, their mean, or each tile.",
         type=make_choice("summary", "pooled", "tiles")),
)
THRESHOLD = make_flag("--threshold", "The operating point of two classes: sensitivity=0.95, "
                 "specificity=0.95, youden or a probability.", metavar="RULE")
SUBGROUPS = make_flag("--subgroups", "Also score each level of these columns of the manifest.",
                 metavar="A,B", callback=parse_names)
REPEATS = make_flag("--repeats", "Repeat the split with this many seeds, and give the mean and spread.",
                    type=int, metavar="N")
NO_SITE_ADJUSTMENT = make_flag("--no-site-adjustment", "Do not remove the effect of --site-column.",
                               flag_value=True)
EVALUATION = combine_flags(HEAD, THRESHOLD, SPLIT, REPEATS, NO_SITE_ADJUSTMENT,
                           LABELS, TARGET, SUBGROUPS, SLIDES, NO_PICTURES)
RUN_OUTPUT = make_output_flag("RUN", "The run directory.  [default: a new one in runs/]")
RECIPE_DATA = click.option("--data", metavar="DATA", help="The images for a recipe.")
# fmt: on
