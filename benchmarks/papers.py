"""The companion papers' experiments, at full size or reduced to fit a CPU. training.py runs them."""

import csv
import random
from dataclasses import dataclass
from pathlib import Path

from common import list_jpegs

from featboost.backbones.trainable import architectures

PIPELINES = Path(__file__).parents[1] / "pipelines"
SAMPLE_SIZE = 1000  # Per class.
LITE = ("lite-v0", "lite-v1", "lite-v2", "lite-v4")
RIVALS = ("mobilenet-v3-large", "vgg16", "efficientnet-b5")
BASELINES = (
    *("mobilenet-v3-small", "efficientnet-v2-b0", "resnet50"),
    *("vgg16", "vgg19", "inception-v3", "convnext-tiny"),
)
# keras_weights.py has no weights for these two. A weights file in its directory takes precedence.
STAND_INS = {"efficientnet-b5": "efficientnet-v2-b0", "efficientnet-b7": "efficientnet-v2-b0"}


@dataclass(frozen=True)
class Experiment:
    """`reduction` holds the flags of the reduced run, which also subsamples the images if `sampled`.

    Without `reduction` there is no reduced run, and with `has_full_run=False` no full-size one.
    """

    recipe: str
    network: str
    reduction: str = ""
    flags: str = ""
    sampled: bool = False
    splits: tuple[str, ...] = ("random", "grouped")
    has_full_run: bool = True


def _iter_experiments():
    hybrid, random_only = "mobilenet-bilstm", {"splits": ("random",)}
    yield hybrid, Experiment("cnn-bilstm", hybrid, "--epochs 2")
    for name in (hybrid, *RIVALS):
        small = f"--size 64 --epochs {1 if name == 'vgg16' else 2}"
        rival = {"recipe": "cnn-bilstm", "network": name, "reduction": small, "sampled": True}
        yield name + "-small" * (name == hybrid), Experiment(**rival, has_full_run=name != hybrid)
        yield f"{name}-plain", Experiment(**rival, flags="--no-augment", **random_only)

    b7 = ("efficientnet-b7", "efficientnet-b7", "--size 96 --epochs 5")
    yield "efficientnet-b7", Experiment(*b7, sampled=True)
    yield "efficientnet-b7-dense64", Experiment(*b7, "--dense 64", sampled=True, **random_only)

    for name in LITE:
        yield name, Experiment("lite-cnns", name, "--size 64 --epochs 8", sampled=True)
    yield "lite-v2-plain", Experiment("lite-cnns", "lite-v2", flags="--no-augment")

    small, mini = "--size 80 --epochs 5", ("miniconvnet-ct", "miniconvnet")
    for name in BASELINES:
        # The recipe's rate suits a frozen base or a new one, and is too high to fine-tune.
        reduction = f"{small} --learning-rate 0.001 --freeze"
        yield f"{name}-ct", Experiment(mini[0], name, reduction, "--learning-rate 0.0001")
    yield "miniconvnet-lung", Experiment("miniconvnet-lung", "miniconvnet")
    yield "miniconvnet-ct", Experiment(*mini, small)
    yield "miniconvnet-ct-dropout", Experiment(*mini, flags="--dropout 0.5")
    yield "miniconvnet-ct-plain", Experiment(*mini, flags="--no-augment")


def build_training_command(recipe, data, *flags):
    return ["train", PIPELINES / f"{recipe}.toml", "--data", data, "--no-pictures", *flags]


def build_paper_commands(lung, ct, output_directory, weights, reduced):
    """Return each experiment's command by name, with the papers' own splits first."""
    sample = reduced and _write_sample_manifest(lung, output_directory / "sample.csv")
    commands = {}
    for split in ("random", "grouped"):
        for name, experiment in _iter_experiments():
            if split in experiment.splits and (
                experiment.reduction if reduced else experiment.has_full_run
            ):
                data = (
                    ct
                    if experiment.recipe.endswith("-ct")
                    else sample
                    if reduced and experiment.sampled
                    else lung
                )
                flags = [
                    *experiment.flags.split(),
                    *(experiment.reduction.split() if reduced else ()),
                ]
                commands[f"{name}.{split}"] = build_training_command(
                    experiment.recipe,
                    data,
                    *_build_network_flags(experiment.network, weights),
                    "--split",
                    split,
                    *flags,
                )
    return commands


def _build_network_flags(name, weights):
    """Return the flags of a network. With a directory of `weights`, nothing is downloaded."""
    if not weights or not architectures[name].is_pretrained:
        return ["--backbone", name]
    architecture = architectures[name]
    file = weights / f"{architecture.base}.weights.h5"
    if file.exists() or name not in STAND_INS:
        return ["--backbone", name, "--weights", file]
    top = ["--dense", ",".join(map(str, architecture.dense)), "--dropout", architecture.dropout]
    return [*_build_network_flags(STAND_INS[name], weights), *top]


def _write_sample_manifest(lung, manifest):
    """Write a manifest of a seeded random sample of the images."""
    rows, generator = [("path", "label")], random.Random(0)
    for directory in sorted(path for path in Path(lung).absolute().iterdir() if path.is_dir()):
        files = list_jpegs(directory)
        rows += [
            (file, directory.name) for file in generator.sample(files, min(SAMPLE_SIZE, len(files)))
        ]
    with manifest.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return manifest
