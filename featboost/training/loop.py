"""Epochs, validation, early stopping and checkpoints. Importing this imports Keras."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keras
import numpy as np
from tensorboardX import SummaryWriter

from featboost.config import Recipe, TrainOptions
from featboost.engines import Pixels
from featboost.errors import FeatboostError, Option
from featboost.execution import ExecutionContext
from featboost.heads.scoring import softmax
from featboost.system import OnEpoch
from featboost.training.batches import EpochDataset, count_epoch_steps, predict_in_batches
from featboost.training.checkpoint import Checkpoint
from featboost.training.data_split import TrainingSplit
from featboost.training.network_spec import NetworkParts, NetworkSpec
from featboost.training.normalization import fit_statistics, repair_statistics
from featboost.training.objectives import LABEL_OUTPUT, Objectives, select_targets
from featboost.training.student import Student

_MIN_IMPROVEMENT = 1e-4
# The sample from which batch normalization statistics are estimated.
_STATISTICS_IMAGE_COUNT = 256
_STATISTICS_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class TrainingLoop:
    """A network with its training data and settings."""

    network_spec: NetworkSpec
    student: Student
    pixels: Pixels
    data_split: TrainingSplit
    objectives: Objectives
    options: TrainOptions
    seed: int
    context: ExecutionContext

    @classmethod
    def from_parts(
        cls,
        network_spec: NetworkSpec,
        parts: NetworkParts,
        pixels: Pixels,
        data_split: TrainingSplit,
        objectives: Objectives,
        recipe: Recipe,
        context: ExecutionContext,
    ) -> Self:
        options = recipe.train or TrainOptions()
        step_count = options.epochs * count_epoch_steps(len(data_split.train_rows), options)
        student = Student.from_parts(network_spec, parts, objectives, options, step_count)
        return cls(
            network_spec, student, pixels, data_split, objectives, options, recipe.seed, context
        )

    def run(self, checkpoint_path: Path, checkpoint: Checkpoint, on_epoch: OnEpoch | None) -> None:
        """Resume from `checkpoint`, update it after each epoch, and restore the best weights."""
        model = self.student.model
        if checkpoint.epoch_count:
            for variable, value in zip(self.student.state, checkpoint.state, strict=True):
                variable.assign(value)
        elif self.student.inherits_statistics:
            self._fit_statistics()
        log_directory = checkpoint_path.parent / "tensorboard"
        writer = SummaryWriter(str(log_directory), purge_step=checkpoint.epoch_count + 1)
        with closing(writer):
            while not self._should_stop(checkpoint):
                start_time = time.perf_counter()
                epoch = checkpoint.epoch_count + 1
                scores = self.train_epoch(epoch) | self._validate()
                if not math.isfinite(scores["loss"] + scores["val_loss"]):
                    checkpoint_path.unlink(missing_ok=True)
                    raise FeatboostError(
                        f"Training diverged in epoch {epoch}: the loss is not finite.\n"
                        f"Set {Option('learning_rate')} below {self.student.learning_rate:g}."
                    )
                for name, score in scores.items():
                    checkpoint.history.setdefault(name, []).append(score)
                    writer.add_scalar(name, score, epoch)
                if self._has_improved(checkpoint):
                    checkpoint.best_epoch = epoch
                    checkpoint.best_weights = model.get_weights()
                checkpoint.state = list(map(keras.ops.convert_to_numpy, self.student.state))
                checkpoint.seconds += time.perf_counter() - start_time
                writer.flush()
                checkpoint.write(checkpoint_path)
                if on_epoch:
                    on_epoch(epoch, scores)
        model.set_weights(checkpoint.best_weights)

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """Train for one epoch. Return its loss and, for classes, its accuracy."""
        dataset = EpochDataset(
            self.pixels,
            self.data_split.train_rows,
            self.objectives,
            self.options,
            (self.seed, epoch),
            self.context.thread_count,
        )
        callback = _ProgressCallback(
            lambda step_count: self.context.progress(f"Epoch {epoch}", step_count, len(dataset))
        )
        logs = self.student.model.fit(
            dataset, shuffle=False, verbose=0, callbacks=[callback]
        ).history
        scores = {"loss": float(logs["loss"][0])}
        # Keras prefixes a metric with its output's name only if there are several outputs.
        if accuracies := logs.get("accuracy") or logs.get(f"{LABEL_OUTPUT}_accuracy"):
            scores["accuracy"] = float(accuracies[0])
        return scores

    def _fit_statistics(self) -> None:
        rows = np.random.default_rng(self.seed).permutation(self.data_split.train_rows)
        rows = rows[:_STATISTICS_IMAGE_COUNT]
        batch_size = min(_STATISTICS_BATCH_SIZE, len(rows))
        batch_rows = rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size)
        update_statistics = repair_statistics if self.options.freeze else fit_statistics
        update_statistics(self.student.parts.base, list(self.pixels[batch_rows]))

    def _validate(self) -> dict[str, float]:
        rows = self.data_split.validation_rows
        forward = self.student.model.predict_on_batch
        outputs = predict_in_batches(forward, self.pixels, rows, self.options.batch_size)
        targets, weights = select_targets(self.objectives, rows)
        loss = sum(
            float(objective.loss(targets[name], outputs[name], weights[name]))
            for name, objective in self.objectives.items()
        )
        scores = {"val_loss": loss}
        objective = self.objectives.get(LABEL_OUTPUT)
        if objective and objective.is_classification and np.isfinite(loss):
            probabilities = softmax(outputs[LABEL_OUTPUT])
            y_true = targets[LABEL_OUTPUT].astype(np.intp)
            class_scores = self.data_split.target.build_metric(
                y_true, probabilities
            ).compute_scores()
            scores |= {f"val_{name}": class_scores[name] for name in ("accuracy", "macro_f1")}
        return scores

    def _has_improved(self, checkpoint: Checkpoint) -> bool:
        if not checkpoint.best_epoch:
            return True
        values = checkpoint.history[f"val_{self.options.monitor}"]
        change = values[-1] - values[checkpoint.best_epoch - 1]
        improvement = -change if self.options.monitor == "loss" else change
        return improvement > _MIN_IMPROVEMENT

    def _should_stop(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.epoch_count >= self.options.epochs:
            return True
        epochs_since_best = checkpoint.epoch_count - checkpoint.best_epoch
        return epochs_since_best >= (self.options.patience or math.inf)


class _ProgressCallback(keras.callbacks.Callback):
    # Otherwise Keras synchronizes with the device after each step, to pass `logs` that are unused.
    async_safe = True

    def __init__(self, report_steps: Callable[[int], None]) -> None:
        super().__init__()
        self.report_steps = report_steps

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.report_steps(batch + 1)
