"""Loading a network onto the GPUs, and deciding which jobs repay that."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from featboost.config import Precision
from featboost.engines import cuda
from featboost.engines.cpu import OpenVinoEngine
from featboost.engines.cuda import GpuUnavailableError, WorkerRank
from featboost.engines.engine import Engine
from featboost.engines.gpu import GpuEngine
from featboost.engines.graph import Graph
from featboost.engines.keras_model import KerasModel
from featboost.engines.network import Network
from featboost.engines.torch_model import TorchModel
from featboost.errors import FeatboostWarning, Option

if TYPE_CHECKING:
    import torch

# Importing torch and starting CUDA take about half of this.
_MIN_CPU_SECONDS = 15
# Typical of both convolutional networks and transformers; these only estimate a job's duration.
_PIXELS_PER_PARAMETER_USE = 250
_MULTIPLY_ADDS_PER_THREAD_SECOND = 50e9


class DeferredGpuEngine(OpenVinoEngine):
    """A CPU engine that hands long jobs to a GPU, which runs in `gpu_precision` if that is given."""

    def __init__(
        self,
        graph: Graph,
        precision: Precision | None,
        threads: int,
        rank: WorkerRank,
        gpu_precision: Precision | None = None,
    ) -> None:
        super().__init__(graph, precision, threads)
        self._rank = rank
        self._gpu_precision = gpu_precision
        self._long_job_engine: Engine | None = None
        self._open_lock = threading.Lock()

    def select_engine(self, image_count: int) -> Engine:
        # A GPU only approximates the CPU's rounding of a quantized graph.
        if self.graph.is_quantized or self._estimate_seconds(image_count) < _MIN_CPU_SECONDS:
            return self
        with self._open_lock:
            if self._long_job_engine is None:
                self._long_job_engine = self._open_on_gpu() if cuda.has_cuda_driver() else self
            return self._long_job_engine

    def _estimate_seconds(self, image_count: int) -> float:
        multiply_adds = self.card.parameters * self.card.size**2 / _PIXELS_PER_PARAMETER_USE
        return image_count * multiply_adds / (_MULTIPLY_ADDS_PER_THREAD_SECOND * self.threads)

    def _open_on_gpu(self) -> Engine:
        precision = self._gpu_precision or self.precision
        try:
            return open_graph_on_gpu(lambda: self.graph, precision, self.threads, self._rank)
        except GpuUnavailableError as error:
            warn_cpu_fallback(error)
            return self


def open_network_on_gpu(
    network: Network,
    get_graph: Callable[[], Graph],
    precision: Precision | None,
    threads: int,
    rank: WorkerRank,
) -> GpuEngine:
    """Run a torch network directly, and any other as a graph in torch, or else in Keras."""
    name = network.backbone.name
    if network.backbone.framework == "torch":
        devices = cuda.find_torch_devices(rank)
        with _translate_out_of_memory(name):
            return GpuEngine(_replicate(network.build(), devices), network, precision, threads)
    try:
        return open_graph_on_gpu(get_graph, precision, threads, rank)
    except GpuUnavailableError:
        if network.backbone.framework != "keras" or not KerasModel.has_gpu():
            raise
    with _translate_out_of_memory(name):
        return GpuEngine([KerasModel.build(network, gpu=True)], network, precision, threads)


def open_graph_on_gpu(
    get_graph: Callable[[], Graph], precision: Precision | None, threads: int, rank: WorkerRank
) -> GpuEngine:
    """Run a graph in torch. `get_graph` can be slow, so it is called only if a GPU is usable."""
    devices = cuda.find_torch_devices(rank)
    from featboost.engines.onnx_converter import UnsupportedOperationError
    from featboost.engines.torch_graph import GraphModule

    graph = get_graph()
    try:
        module = GraphModule(graph)
    except UnsupportedOperationError as error:
        raise GpuUnavailableError(
            f"{graph.card.backbone} uses the operation {error.op_type}, which runs on a CPU only."
        ) from error
    with _translate_out_of_memory(graph.card.backbone):
        return GpuEngine(_replicate(module, devices), graph, precision, threads)


def warn_cpu_fallback(error: GpuUnavailableError) -> None:
    """State that device "auto" uses the CPU although a GPU is present."""
    warnings.warn(
        f"Running on the CPU, since the GPU is unusable: {error}\n"
        f"{Option('device', 'cpu')} skips this check.",
        FeatboostWarning,
        stacklevel=2,
    )


def _replicate(module: torch.nn.Module, devices: list[str]) -> list[TorchModel]:
    replicas = [TorchModel(copy.deepcopy(module), device) for device in devices[1:]]
    return [TorchModel(module, devices[0]), *replicas]


@contextmanager
def _translate_out_of_memory(backbone: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each framework has its own exception type.
        if cuda.is_out_of_memory(error):
            raise cuda.make_out_of_memory_error(backbone) from error
        raise
