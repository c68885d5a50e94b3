"""The graph cache: a network is converted once, and later runs need no framework."""

import os
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from featboost.engines.frameworks import build_on_cpu
from featboost.engines.graph import Graph
from featboost.engines.network import Network
from featboost.engines.quantization import quantize_graph, select_scheme
from featboost.errors import FeatboostError, Option
from featboost.system import (
    Progress,
    disable_stderr,
    discard_progress,
    get_cache_directory,
    write_atomically,
)

_ARCHIVE_DIRECTORY = "network"
# zipfile, JSON and NumPy raise many types for corrupt data.
_MISSING_OR_CORRUPT = Exception
# A user's builder can change between runs, so its graph is cached in this process only.
_user_graphs: dict[Network, Graph] = {}


def load_graph(
    network: Network, progress: Progress = discard_progress, download: bool = True
) -> Graph:
    """Return the graph of `network`, converting it if the cached file is missing or corrupt."""
    if network.shipped_graph:
        return _read_graph(network.shipped_graph)
    if network.backbone.is_built_in:
        build = partial(export_network if download else _export_offline, network)
        return _load_or_build(network.cache_key, network.backbone.name, build, progress)
    if network not in _user_graphs:
        _user_graphs[network] = export_network(network)
    return _user_graphs[network]


def load_quantized_graph(graph: Graph, progress: Progress = discard_progress) -> Graph:
    """Return `graph` if it already runs in int8, else its quantized copy."""
    if graph.is_integer_network or graph.is_quantized:
        return graph
    key = f"{xxhash.xxh3_128_hexdigest(graph.xml + graph.weights)}-{select_scheme(graph)}"
    build = partial(quantize_graph, graph)
    quantized_graph = _load_or_build(key, graph.card.backbone, build, progress)
    return replace(graph, xml=quantized_graph.xml, weights=quantized_graph.weights)


def _load_or_build(key: str, name: str, build: Callable[[], Graph], progress: Progress) -> Graph:
    path = get_cache_directory("graphs") / f"{key}.zip"
    with suppress(_MISSING_OR_CORRUPT):
        return _read_graph(path)
    from filelock import FileLock

    stage = f"Preparing {name} (first use only)"
    progress(stage, 0, 1)
    with FileLock(path.with_suffix(".lock")):
        # Another process may have written it while this one waited for the lock.
        with suppress(_MISSING_OR_CORRUPT):
            return _read_graph(path)
        run_in_subprocess(name, partial(write_graph, build, path))
    progress(stage, 1, 1)
    return _read_graph(path)


def _read_graph(path: Path) -> Graph:
    with zipfile.ZipFile(path) as archive:
        return Graph.read(archive, _ARCHIVE_DIRECTORY)


def write_graph(
    build: Callable[[], Graph], path: Path, compression: int = zipfile.ZIP_STORED
) -> None:
    """Write the graph that `build` returns to `path`, atomically."""
    graph = build()
    with (
        write_atomically(path) as partial_path,
        zipfile.ZipFile(partial_path, "w", compression) as archive,
    ):
        graph.write(archive, _ARCHIVE_DIRECTORY)


def export_network(network: Network) -> Graph:
    """Build `network` in this process, and convert it to a graph."""
    return Graph.export(network, build_on_cpu(network))


def _export_offline(network: Network) -> Graph:
    """Export without downloading. For a subprocess only: an audit hook cannot be removed."""

    def reject_requests(event: str, _: object) -> None:
        # Keras and torch have no offline setting, and both download through urllib.
        if event == "urllib.Request":
            raise ConnectionError("its weights are not on this machine")

    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.addaudithook(reject_requests)
    return export_network(network)


def run_in_subprocess[Result](name: str, convert: Callable[[], Result]) -> Result:
    """Run the conversion of network `name` in a process with no GPU, and Keras on TensorFlow.

    The subprocess also releases the framework's memory, and isolates TensorFlow from torch.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    environment = {"CUDA_VISIBLE_DEVICES": "", "KERAS_BACKEND": "tensorflow"}
    with ProcessPoolExecutor(1, env=environment) as executor:
        try:
            result: Result = executor.submit(_run_without_stderr, convert).result()
        except FeatboostError, OSError:
            raise
        except Exception as error:  # Converters raise any type, and can crash their process.
            cause = " ".join(str(error).split())[:300]
            raise FeatboostError(
                f"{name} could not be converted to an OpenVINO graph: {cause}\n"
                f"Try {Option('pooling', 'last')}, {Option('device', 'gpu')} or another "
                f"{Option('backbone')}."
            ) from error
    return result


def _run_without_stderr[Result](function: Callable[[], Result]) -> Result:
    with disable_stderr():
        return function()
