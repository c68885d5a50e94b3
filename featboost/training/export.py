"""Conversion of a trained Keras network to the graph that a model file holds."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from featboost.engines import Graph
from featboost.engines.cache import run_in_subprocess
from featboost.engines.frameworks import KerasModel
from featboost.training.checkpoint import WeightArrays
from featboost.training.network_spec import NetworkSpec

if TYPE_CHECKING:
    import keras


def export_graph(network_spec: NetworkSpec, model: keras.Model, model_file: str) -> Graph:
    """Convert `model`. The converter needs TensorFlow or torch on a CPU, so others are rebuilt."""
    import keras

    if keras.backend.backend() != "jax" and not KerasModel.has_gpu():
        return Graph.export(network_spec.to_network(model_file), KerasModel(model))
    untrained_spec = replace(network_spec, weights="random")
    export = partial(_rebuild_and_export, untrained_spec, model.get_weights(), model_file)
    return run_in_subprocess(network_spec.name, export)


def _rebuild_and_export(network_spec: NetworkSpec, weights: WeightArrays, model_file: str) -> Graph:
    model = network_spec.build().features
    model.set_weights(weights)
    return Graph.export(network_spec.to_network(model_file), KerasModel(model))
