"""The description of a training, for training.json and the report."""

from pathlib import Path

import keras
import msgspec
import numpy as np

from featboost.backbones.spec import BUILT_IN
from featboost.config import TrainOptions
from featboost.evaluation.results import TrainingRecord
from featboost.training.checkpoint import Checkpoint
from featboost.training.loop import TrainingLoop
from featboost.training.normalization import MOMENTUM

_WEIGHT_DESCRIPTIONS = {
    "imagenet": "ImageNet weights",
    "random": "random weights",
    BUILT_IN: "built-in weights",
}
_MONITOR_DESCRIPTIONS = {
    "loss": "lowest validation loss",
    "macro_f1": "highest validation macro-F1",
}
_FLIP_DESCRIPTIONS = {
    "horizontal": "horizontal flips",
    "both": "horizontal and vertical flips",
    "all": "flips and 90° rotations",
}
_HEAD_DESCRIPTIONS = {
    "class": "A logistic regression",
    "ordinal": "A ridge regression, cut into grades at their training frequencies,",
    "number": "A ridge regression",
    "survival": "A ridge-penalized Cox model",
}


def build_training_record(
    loop: TrainingLoop,
    checkpoint: Checkpoint,
    initial_weights: str,
    device: str,
    resumed_after: int,
) -> TrainingRecord:
    """Describe a finished training. `initial_weights` is a value of the `weights` option."""
    data_split, options, network_spec = loop.data_split, loop.options, loop.network_spec
    network = loop.student.parts.features
    output_count = 0
    if data_split.split:
        output_count = len(data_split.samples.classes) if data_split.target.is_nominal else 1
    parameter_count = network.count_params() + (network.output_shape[1] + 1) * output_count
    train_count = len(data_split.train_rows)
    validation_count = len(data_split.validation_rows)
    origin = _WEIGHT_DESCRIPTIONS.get(
        initial_weights, f"the weights in {Path(initial_weights).name}"
    )

    summary = {
        "Network": f"{network_spec.name} at {network_spec.size} px, {parameter_count:,} parameters",
        "Started from": origin + (", with the base frozen" if options.freeze else ""),
    }
    if options.teacher:
        summary["Teacher"] = options.teacher
    summary["Images"] = f"{train_count:,} for training, {validation_count:,} for validation"
    summary["Epochs"] = (
        f"{checkpoint.epoch_count} of at most {options.epochs}; "
        f"epoch {checkpoint.best_epoch} was selected"
    )
    summary["Training time"] = f"{checkpoint.seconds:,.0f} s on the {device.upper()}"
    return TrainingRecord(
        history=checkpoint.history,
        best_epoch=checkpoint.best_epoch,
        summary=list(summary.items()),
        methods=_describe_methods(loop, checkpoint, origin),
        network=network_spec.name,
        parameters=parameter_count,
        n_train=train_count,
        n_unlabelled=len(np.setdiff1d(data_split.train_rows, data_split.labelled_rows)),
        n_valid=validation_count,
        seconds=checkpoint.seconds,
        device=device,
        backend=keras.backend.backend(),
        seed=loop.seed,
        options=msgspec.to_builtins(options) | {"learning_rate": loop.student.learning_rate},
        resumed_after=resumed_after,
        notes=data_split.samples.notes,
    )


def _describe_methods(loop: TrainingLoop, checkpoint: Checkpoint, origin: str) -> str:
    options, data_split = loop.options, loop.data_split
    subject = f"The top of {loop.network_spec.name}" if options.freeze else loop.network_spec.name
    losses = " plus ".join(objective.description for objective in loop.objectives.values())
    sentences = [
        f"{subject} was trained from {origin} on {len(data_split.train_rows):,} images for "
        f"{checkpoint.epoch_count} epochs, to minimize {losses} (Adam, {options.schedule} schedule, "
        f"learning rate {loop.student.learning_rate:g}, batch size {options.batch_size}, "
        f"seed {loop.seed}).",
        _describe_augmentation(options),
        f"The weights of epoch {checkpoint.best_epoch} were selected, for the "
        f"{_MONITOR_DESCRIPTIONS[options.monitor]} on {len(data_split.validation_rows):,} "
        "further images.",
    ]
    if loop.student.inherits_statistics and options.freeze:
        sentences.append(
            "Batch normalization statistics were retained, unless re-estimating them on training "
            "images changed the standard deviation of the base's output more than tenfold."
        )
    elif loop.student.inherits_statistics:
        sentences.append(
            "Batch normalization statistics were estimated on training images, and those layers "
            f"were then trained with momentum {MOMENTUM}."
        )
    if data_split.split and loop.student.classifier is None:
        head = _HEAD_DESCRIPTIONS[data_split.target.estimator_kind]
        sentences.append(f"{head} was then fitted on the training images' features.")
    if data_split.split and data_split.target.has_classes:
        sentences.append("Probabilities were calibrated on the validation images.")
    return " ".join(sentences)


def _describe_augmentation(options: TrainOptions) -> str:
    transforms = []
    if options.flips != "none":
        transforms.append(_FLIP_DESCRIPTIONS[options.flips])
    for name in ("rotation", "shear"):
        if angle := getattr(options, name):
            transforms.append(f"{name} up to {angle:g}°")
    for name in ("zoom", "shift", "brightness"):
        if fraction := getattr(options, name):
            transforms.append(f"{name} by up to {fraction:.0%}")
    if options.augment and transforms:
        return f"Training images were augmented with {', '.join(transforms)}."
    return "Training images were not augmented."
