"""The network under training, with its outputs and optimizer. Importing this imports Keras."""

import math
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from featboost.config import TrainOptions
from featboost.engines import Pixels
from featboost.training.network_spec import NetworkParts, NetworkSpec
from featboost.training.normalization import MOMENTUM, list_batch_norm_layers
from featboost.training.objectives import LABEL_OUTPUT, TEACHER_OUTPUT, Objectives


@dataclass(frozen=True, eq=False)
class Student:
    """A compiled network.

    Attributes
    ----------
    model : keras.Model
        It has one output per objective.
    classifier : keras.layers.Dense or None
        The layer from features to class logits, if it becomes the saved model's head.
    inherits_statistics : bool
        Whether the base's batch normalization statistics come from other images.
    """

    parts: NetworkParts
    model: keras.Model
    classifier: layers.Dense | None
    learning_rate: float
    inherits_statistics: bool

    @classmethod
    def from_parts(
        cls,
        network_spec: NetworkSpec,
        parts: NetworkParts,
        objectives: Objectives,
        options: TrainOptions,
        step_count: int,
    ) -> Self:
        is_fine_tuned = network_spec.is_pretrained and not options.freeze
        if options.freeze and parts.base:
            parts.base.trainable = False
        if is_fine_tuned:
            # These layers train too: fixed statistics stop matching as the earlier kernels change.
            for layer in list_batch_norm_layers(parts.features):
                layer.momentum = MOMENTUM
        features = parts.features.outputs[0]
        if network_spec.architecture is None:
            # The compact network's pooled features differ in scale by a factor of 100.
            features = layers.BatchNormalization(momentum=MOMENTUM, epsilon=1e-5)(features)
            features = layers.Dropout(options.dropout or 0.0)(features)

        output_layers = {
            name: layers.Dense(
                objective.width,
                kernel_initializer="zeros" if name == TEACHER_OUTPUT else "glorot_uniform",
                name=name,
            )
            for name, objective in objectives.items()
        }
        outputs = {name: layer(features) for name, layer in output_layers.items()}
        model = keras.Model(parts.features.inputs[0], outputs)
        is_classifier = LABEL_OUTPUT in objectives and objectives[LABEL_OUTPUT].is_classification
        accuracy = {LABEL_OUTPUT: [keras.metrics.SparseCategoricalAccuracy("accuracy")]}
        learning_rate = options.learning_rate or (1e-4 if is_fine_tuned else 1e-3)
        model.compile(
            _build_optimizer(learning_rate, options, step_count),
            {name: objective.loss for name, objective in objectives.items()},
            metrics=accuracy if is_classifier else None,
        )
        model.optimizer.build(model.trainable_variables)

        has_own_classifier = is_classifier and network_spec.architecture is not None
        classifier = output_layers[LABEL_OUTPUT] if has_own_classifier else None
        has_batch_norm = bool(parts.base and list_batch_norm_layers(parts.base))
        inherits_statistics = has_batch_norm and (is_fine_tuned or options.freeze)
        return cls(parts, model, classifier, learning_rate, inherits_statistics)

    @property
    def state(self) -> list[keras.Variable]:
        """Every variable that the next step depends on, including the dropout seeds."""
        return [
            *self.model.trainable_variables,
            *self.model.non_trainable_variables,
            *self.model.optimizer.variables,
        ]

    def compute_grad_cam(self, pixels: Pixels, class_index: int) -> NDArray[np.float32]:
        """Weight the last feature map's channels by their mean gradient (Selvaraju et al. 2017)."""
        base, top, classifier = self.parts.base, self.parts.top, self.classifier
        assert base and top and classifier
        feature_map = base(pixels[None])

        def compute_logit(feature_map: keras.KerasTensor) -> keras.KerasTensor:
            return ops.sum(classifier(top(feature_map))[:, class_index])

        channel_weights = ops.mean(ops.grad(compute_logit)(feature_map), axis=(1, 2), keepdims=True)
        heat_map = ops.sum(feature_map * channel_weights, axis=3)
        return np.maximum(ops.convert_to_numpy(heat_map)[0], 0)


def _build_optimizer(
    learning_rate: float, options: TrainOptions, step_count: int
) -> keras.optimizers.Optimizer:
    if options.schedule == "constant":
        return keras.optimizers.Adam(learning_rate)
    warmup_steps = math.ceil(step_count / 30)
    schedule = keras.optimizers.schedules.CosineDecay(
        learning_rate / 100,
        max(step_count - warmup_steps, 1),
        warmup_target=learning_rate,
        warmup_steps=warmup_steps,
    )
    return keras.optimizers.Adam(schedule)
