"""Selecting the engine and the graph for a set of options."""

import os
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from featboost.config import ExtractorOptions, Precision
from featboost.engines import cuda
from featboost.engines.archive import is_model_file, open_model_archive, read_graphs
from featboost.engines.cache import load_graph, load_quantized_graph
from featboost.engines.concatenation import concatenate_graphs
from featboost.engines.cpu import OpenVinoEngine, select_model_precision
from featboost.engines.cuda import GpuUnavailableError, WorkerRank
from featboost.engines.engine import Device, Engine
from featboost.engines.gpu_factory import (
    DeferredGpuEngine,
    open_graph_on_gpu,
    open_network_on_gpu,
    warn_cpu_fallback,
)
from featboost.engines.graph import Graph
from featboost.engines.network import Network
from featboost.errors import FeatboostError, Option
from featboost.images import compute_content_hash
from featboost.system import Progress, discard_progress

_ONLY_WORKER = WorkerRank()


def open_engine(
    options: ExtractorOptions,
    threads: int,
    progress: Progress = discard_progress,
    graph: Graph | None = None,
    rank: WorkerRank = _ONLY_WORKER,
) -> Engine:
    """Open the engine that `options` describe.

    Parameters
    ----------
    options : ExtractorOptions
        The network, device and precision. Device "auto" warns if a GPU is present but unusable.
    threads : int
        The number of CPU threads.
    progress : Progress
        Called while a network is converted.
    graph : Graph, optional
        The converted network. With it, the CPU engine needs neither weights nor a cache.
    rank : WorkerRank
        This process's position among those that share the host's GPUs.

    Returns
    -------
    Engine

    Raises
    ------
    FeatboostError
        If `options.device` is "gpu" and no GPU can run the network.
    """
    precision = None if options.precision == "auto" else options.precision

    def get_graph() -> Graph:
        return graph or find_graph(options, progress)

    def get_float_graph() -> Graph:
        return graph or find_graph(structs.replace(options, precision="f32"), progress)

    def open_on_gpu() -> Engine:
        if is_model_file(options.weights) or precision == "int8":
            return open_graph_on_gpu(get_graph, precision, threads, rank)
        network = Network.from_options(options)
        return open_network_on_gpu(network, get_float_graph, precision, threads, rank)

    if options.device == "gpu":
        return _require_gpu(open_on_gpu)
    if options.device == "auto" and cuda.has_cuda_driver():
        if precision == "int8" or _has_ready_graph(options):
            return DeferredGpuEngine(get_graph(), precision, threads, rank)
        try:
            return open_on_gpu()
        except GpuUnavailableError as error:
            warn_cpu_fallback(error)
    return OpenVinoEngine(get_graph(), precision, threads)


def open_model_engine(
    graph: Graph, precision: Precision, threads: int, device: Device = "auto"
) -> Engine:
    """Open the engine of a fitted model.

    Parameters
    ----------
    graph : Graph
        The model's network.
    precision : Precision
        The precision of the features that the model was fitted on.
    threads : int
        The number of CPU threads.
    device : {"auto", "cpu", "gpu"}
        "auto" uses a GPU for the jobs that are long enough to repay its startup.

    Returns
    -------
    Engine
    """
    if device == "gpu":
        return _require_gpu(
            lambda: open_graph_on_gpu(lambda: graph, precision, threads, _ONLY_WORKER)
        )
    cpu_precision = select_model_precision(precision)
    if device == "cpu":
        return OpenVinoEngine(graph, cpu_precision, threads)
    return DeferredGpuEngine(graph, cpu_precision, threads, _ONLY_WORKER, precision)


def _require_gpu(open_on_gpu: Callable[[], Engine]) -> Engine:
    try:
        if not cuda.has_cuda_driver():
            raise GpuUnavailableError(
                "The NVIDIA driver is not installed, or finds no GPU.\n"
                "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
            )
        return open_on_gpu()
    except GpuUnavailableError as error:
        raise FeatboostError(
            f"{Option('device', 'gpu')}: there is no GPU that can run the network. {error}\n"
            f"Or use {Option('device', 'cpu')}."
        ) from error


def _has_ready_graph(options: ExtractorOptions) -> bool:
    """Return whether the CPU can run the network without importing a framework."""
    if is_model_file(options.weights):
        return True
    network = Network.from_options(options)
    return bool(network.shipped_graph) or network.backbone.name.startswith("onnx:")


def compute_source_key(options: ExtractorOptions) -> object:
    """Return a hashable value that changes when the files or the builder of `options` change."""
    if is_model_file(options.weights):
        return compute_content_hash(str(options.weights))
    return Network.from_options(options)


def find_graph(
    options: ExtractorOptions, progress: Progress = discard_progress, download: bool = True
) -> Graph:
    """Return the graph of a backbone, or the one in a model file.

    Parameters
    ----------
    options : ExtractorOptions
        The backbone, weights, pooling and precision.
    progress : Progress
        Called while a network is converted.
    download : bool
        If false, weights that are not on this machine are an error.

    Returns
    -------
    Graph
    """
    if is_model_file(options.weights):
        graph = _read_model_graph(options)
        return load_quantized_graph(graph, progress) if options.precision == "int8" else graph
    network = Network.from_options(options)
    is_quantized = options.precision == "int8" or (
        options.precision == "auto" and network.is_default and network.backbone.quantise
    )
    graphs = [load_graph(member, progress, download) for member in network.members]
    if is_quantized:
        graphs = [load_quantized_graph(graph, progress) for graph in graphs]
    return concatenate_graphs(network, graphs) if len(graphs) > 1 else graphs[0]


def _read_model_graph(options: ExtractorOptions) -> Graph:
    path = os.path.abspath(str(options.weights))
    with open_model_archive(path) as archive:
        graph, *other_graphs = read_graphs(archive)
    if other_graphs:
        raise FeatboostError(
            f"{path} concatenates several extractors. Select one with {Option('backbone')}."
        )
    if options.pooling not in (None, graph.card.pooling):
        raise FeatboostError(
            f"{path} has {graph.card.pooling} pooling built in. Omit {Option('pooling')}."
        )
    return replace(graph, card=structs.replace(graph.card, weights=path))
