"""One training, from decoded images to a graph and its scores. Importing this imports Keras."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

from featboost.backbones.weights import quantize_kernels
from featboost.config import Recipe
from featboost.engines import Graph, OpenVinoEngine, Pixels
from featboost.engines.engine import check_tolerance
from featboost.engines.frameworks import KerasModel
from featboost.engines.gpu import hide_gpu, is_out_of_memory
from featboost.errors import FeatboostError, Option
from featboost.evaluation.error_analysis import GradCam
from featboost.evaluation.results import TrainingRecord
from featboost.evaluation.run_result import RunResult
from featboost.extraction import Extractor
from featboost.model.predictors import LinearPredictor
from featboost.samples.design_columns import has_separable_sites
from featboost.store import ExtractorCard, Features
from featboost.store.card import compute_relative_error
from featboost.system import OnEpoch
from featboost.training.batches import predict_in_batches
from featboost.training.checkpoint import Checkpoint, WeightArrays, read_weights
from featboost.training.evaluation import evaluate_network
from featboost.training.export import export_graph
from featboost.training.loop import TrainingLoop
from featboost.training.network_spec import NetworkParts, NetworkSpec
from featboost.training.record import build_training_record

_PARITY_IMAGE_COUNT = 4


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """`run_result` is None without labels, and `grad_cam` is None without a classifier layer."""

    graph: Graph
    weights: WeightArrays
    record: TrainingRecord
    run_result: RunResult | None
    grad_cam: GradCam | None


@contextlib.contextmanager
def use_device(recipe: Recipe, thread_count: int) -> Iterator[str]:
    """Seed Keras, limit its threads and place it on the recipe's device. Yield "gpu" or "cpu"."""
    requested_device = recipe.extractor.device
    if recipe.threads and keras.backend.backend() == "torch":
        import torch

        torch.set_num_threads(thread_count)
    elif recipe.threads:
        # TensorFlow reads the first, and XLA the second, on first use.
        for name in ("TF_NUM_INTRAOP_THREADS", "NPROC"):
            os.environ[name] = str(thread_count)
    use_gpu = requested_device != "cpu" and KerasModel.has_gpu()
    if requested_device == "gpu" and not use_gpu:
        raise FeatboostError(
            f"{Option('device', 'gpu')}: Keras sees no GPU here. It needs an NVIDIA driver and "
            f"pip install '.[cuda]'. Or use {Option('device', 'cpu')}.\n"
            "In Python, a training on the CPU hides the GPU until the process ends."
        )
    try:
        with contextlib.ExitStack() as stack:
            if requested_device == "cpu":
                # Device placement is not enough: a framework initializes every visible GPU.
                stack.enter_context(hide_gpu())
                stack.enter_context(keras.device("cpu"))
            keras.utils.set_random_seed(recipe.seed)
            yield "gpu" if use_gpu else "cpu"
    except Exception as error:  # Each backend has its own exception type for this.
        if is_out_of_memory(error):
            raise FeatboostError(
                f"Training ran out of memory. Lower {Option('batch_size')} or {Option('size')}, "
                f"or use {Option('freeze', True)}."
            ) from error
        raise


def build_initial_network(network_spec: NetworkSpec, initial_graph: Graph | None) -> NetworkParts:
    """Build the network, with the weights of the training that made `initial_graph`, if any."""
    parts = network_spec.build()
    if initial_graph is None:
        return parts
    card = initial_graph.card
    weights = read_weights(card.weights, card.weights_id)
    expected_shapes = [tuple(weight.shape) for weight in parts.features.weights]
    if card.backbone != network_spec.name or expected_shapes != [array.shape for array in weights]:
        raise FeatboostError(
            f"{card.weights} holds {card.backbone} at {card.size} px, whose layers differ from this "
            f"network's.\nPass {Option('backbone', card.backbone)}, with the {Option('size')} and "
            f"{Option('dense')} of its recipe.toml; or pass it as {Option('teacher')}."
        )
    parts.features.set_weights(weights)
    return parts


def run_training(
    loop: TrainingLoop,
    checkpoint_path: Path,
    model_path: Path,
    source_graphs: Sequence[Graph],
    recipe: Recipe,
    device: str,
    on_epoch: OnEpoch | None,
) -> TrainingResult:
    """Train or resume, export the graph and score it.

    The training images of `source_graphs`, an initial network or a teacher, count as this one's.
    """
    checkpoint = Checkpoint.read(checkpoint_path) if checkpoint_path.exists() else Checkpoint()
    resumed_after = checkpoint.epoch_count
    loop.run(checkpoint_path, checkpoint, on_epoch)

    stage = "Exporting and testing"
    loop.context.progress(stage, 0, 1)
    graph = _export_trained_graph(loop, model_path, source_graphs)
    features, card = _embed_labelled_rows(loop, graph, recipe, device)
    initial_weights = recipe.extractor.weights or loop.network_spec.weights
    record = build_training_record(loop, checkpoint, initial_weights, device, resumed_after)
    # A site adjustment is fitted with the linear head, which then replaces the last layer.
    adjusts_sites = recipe.labels.site_adjustment and has_separable_sites(
        loop.data_split.samples.subset(loop.data_split.labelled_rows)
    )
    classifier = None if adjusts_sites else loop.student.classifier
    run_result = None
    if loop.data_split.split:
        predictor = LinearPredictor(*classifier.get_weights()) if classifier else None
        run_result = evaluate_network(
            loop.data_split,
            features,
            predictor,
            graph,
            card,
            recipe,
            loop.context,
            checkpoint.seconds,
        )
        notes = []
        if initial_weights == "random" and loop.network_spec.is_pretrained:
            notes.append(
                "The base started from random weights: this says nothing of its pretrained form."
            )
        run_result = run_result.update_metrics(notes=notes, training=record)
    loop.context.progress(stage, 1, 1)
    grad_cam = partial(_compute_grad_cam, loop) if classifier else None
    weights = loop.student.parts.features.get_weights()
    return TrainingResult(graph, weights, record, run_result, grad_cam)


def _export_trained_graph(
    loop: TrainingLoop, model_path: Path, source_graphs: Sequence[Graph]
) -> Graph:
    network = loop.student.parts.features
    if loop.network_spec.architecture is None:
        # On this grid int8 is exact. The head and the scores come from the quantized network.
        quantize_kernels(network)
    training_hashes = set(loop.data_split.samples.hashes[loop.data_split.development_rows])
    training_hashes.update(*(graph.training_hashes for graph in source_graphs))
    graph = export_graph(loop.network_spec, network, str(model_path))
    return replace(graph, training_hashes=tuple(sorted(training_hashes)))


def _embed_labelled_rows(
    loop: TrainingLoop, graph: Graph, recipe: Recipe, device: str
) -> tuple[Features, ExtractorCard]:
    """Check that `graph` matches the Keras network, and embed `data_split.labelled_rows`."""
    precision = None if recipe.extractor.precision == "auto" else recipe.extractor.precision
    engine = OpenVinoEngine(graph, precision, loop.context.thread_count)
    forward = KerasModel(loop.student.parts.features, gpu=device == "gpu").make_forward("f32")
    batch_size = loop.options.batch_size
    parity_rows = loop.data_split.validation_rows[:_PARITY_IMAGE_COUNT]
    expected = predict_in_batches(forward, loop.pixels, parity_rows, batch_size)
    error = compute_relative_error(engine(loop.pixels[parity_rows]), expected)
    check_tolerance(graph.card, engine.precision, error)

    extractor = Extractor(engine, recipe.pixels, views=1)
    rows = loop.data_split.labelled_rows
    if not len(rows):
        return expected[:0], extractor.card
    if device == "gpu":
        return predict_in_batches(forward, loop.pixels, rows, batch_size), extractor.card
    # On a CPU the graph is about twice as fast as Keras.
    batch = extractor.embed_all(
        len(rows), lambda index: (loop.pixels[rows[index]], ""), loop.context.progress
    )
    return batch.features, extractor.card


def _compute_grad_cam(loop: TrainingLoop, pixels: Pixels, class_name: str) -> NDArray[np.float32]:
    return loop.student.compute_grad_cam(pixels, loop.data_split.samples.classes.index(class_name))
