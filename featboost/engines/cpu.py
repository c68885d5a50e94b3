"""The CPU engine: OpenVINO, with one image at a time on each thread."""

import platform
import threading
import warnings
from typing import TYPE_CHECKING

import numpy as np

from featboost.backbones import make_probe_images
from featboost.config import Precision
from featboost.engines.engine import (
    AUTO_PRECISION_TOLERANCE,
    F16_TOLERANCE,
    Engine,
    check_tolerance,
)
from featboost.engines.graph import Graph
from featboost.engines.int8 import lower_integer_convolutions, widen_3x3_kernels
from featboost.errors import FeatboostError, FeatboostWarning, Option
from featboost.images import Pixels
from featboost.store import Features
from featboost.store.card import compute_relative_error

if TYPE_CHECKING:
    import openvino

_FAST_PRECISIONS: tuple[Precision, ...] = ("int8", "bf16")
_SMALL_NETWORK_PARAMETERS = 5_000_000


class OpenVinoEngine:
    """Run a graph on the CPU. It compiles on first use, so a run with no new images is fast.

    Images run one at a time. That is as fast as batching, and makes an image's features
    independent of the other images and of the thread count.

    Parameters
    ----------
    graph : Graph
        The network.
    precision : Precision or None
        None selects the fastest precision within `AUTO_PRECISION_TOLERANCE`.
    threads : int
        The maximum number of simultaneous inferences.
    """

    device = "cpu"

    def __init__(self, graph: Graph, precision: Precision | None, threads: int) -> None:
        self.graph = graph
        self.card = graph.card
        self.threads = threads
        self.concurrency = threads
        # With fewer images per task, scheduling would dominate a small network's time.
        self.batch_size = 16 if self.card.parameters < _SMALL_NETWORK_PARAMETERS else 2
        self._precision = precision or ("int8" if graph.is_quantized else None)
        self._compiled_model: openvino.CompiledModel | None = None
        self._compile_lock = threading.Lock()
        self._idle_requests: list[openvino.InferRequest] = []

    @property
    def precision(self) -> Precision:
        if self._precision is None:
            self._get_compiled_model()
        assert self._precision is not None
        return self._precision

    def select_engine(self, image_count: int) -> Engine:
        return self

    def allocate_pixels(self, image_count: int) -> Pixels:
        return np.empty((image_count, self.card.size, self.card.size, 3), np.uint8)

    def __call__(self, pixels: Pixels) -> Features:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._get_compiled_model().create_infer_request()
        features = _run_request(request, pixels)
        self._idle_requests.append(request)
        return features

    def _get_compiled_model(self) -> openvino.CompiledModel:
        with self._compile_lock:
            if self._compiled_model is None:
                self._precision, self._compiled_model = self._select_precision()
            return self._compiled_model

    def _select_precision(self) -> tuple[Precision, openvino.CompiledModel]:
        """Return the precision of the features, and a model that reproduces the probes in it."""
        requested = self._precision
        if requested is None:
            for precision in _FAST_PRECISIONS:
                if compiled_model := self._compile_if_accurate(precision, AUTO_PRECISION_TOLERANCE):
                    return precision, compiled_model
            return "f32", self._compile_checked("f32")
        if requested != "f16":
            return requested, self._compile_checked(requested)
        # An integer network's sums overflow f16, so a GPU that recorded f16 computed them exactly.
        if not self.graph.is_integer_network:
            if compiled_model := self._compile_if_accurate("f16", F16_TOLERANCE):
                return "f16", compiled_model
            warnings.warn(
                f"This CPU cannot run {self.card.backbone} accurately in f16, so it computes the "
                "same features in f32.",
                FeatboostWarning,
                stacklevel=2,
            )
        return "f16", self._compile_checked("f32")

    def _compile_if_accurate(
        self, precision: Precision, tolerance: float
    ) -> openvino.CompiledModel | None:
        compiled_model = self._compile_model(precision)
        if compiled_model is None:
            return None
        error = self._compute_probe_error(compiled_model, len(self.graph.probes))
        return compiled_model if error <= tolerance else None

    def _compile_checked(self, precision: Precision) -> openvino.CompiledModel:
        compiled_model = self._compile_model(precision)
        if compiled_model is None:
            raise FeatboostError(
                f"{self.card.backbone} cannot run in {precision} on this CPU. Use "
                f"{Option('precision', 'auto')} with a new {Option('output')}, since a store keeps "
                "its precision."
            )
        # One probe image is enough to detect a corrupt graph.
        check_tolerance(self.card, precision, self._compute_probe_error(compiled_model, 1))
        return compiled_model

    def _compute_probe_error(
        self, compiled_model: openvino.CompiledModel, probe_count: int
    ) -> float:
        probe_images = make_probe_images(self.card.size)[:probe_count]
        features = _run_request(compiled_model.create_infer_request(), probe_images)
        return compute_relative_error(
            features[:, : self.card.n_features], self.graph.probes[:probe_count]
        )

    def _load_model(self) -> openvino.Model:
        return self.graph.load_model()

    def _compile_model(self, precision: Precision) -> openvino.CompiledModel | None:
        """Return None if this CPU or this graph does not support `precision`."""
        import openvino

        if precision in ("bf16", "f16") and not has_cpu_support(precision):
            return None
        model = self._load_model()
        if self.graph.is_integer_network and is_arm():
            # OpenVINO runs no convolution in int8 on ARM, and f32 computes the same integers.
            widen_3x3_kernels(model)
        elif precision == "int8" and not (
            self.graph.is_quantized or lower_integer_convolutions(model)
        ):
            return None
        properties = {
            "INFERENCE_PRECISION_HINT": "f32" if precision == "int8" else precision,
            "NUM_STREAMS": self.threads,
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        return openvino.Core().compile_model(model, "CPU", properties)


def _run_request(request: openvino.InferRequest, pixels: Pixels) -> Features:
    # The Python wrapper's `infer` holds the GIL while it inspects its arguments.
    infer = super(type(request), request).infer  # type: ignore[misc]
    input_tensor = request.get_input_tensor()
    input_buffer = input_tensor.data
    output_buffer = request.get_output_tensor().data
    features = np.empty((len(pixels), output_buffer.shape[1]), np.float32)
    for row, image in enumerate(pixels):
        input_buffer[0] = image
        infer(input_tensor, True, False)
        features[row] = output_buffer[0]
    return features


def is_arm() -> bool:
    """Return whether this is a 64-bit ARM CPU."""
    return platform.machine().lower() in ("aarch64", "arm64")


def select_model_precision(precision: Precision) -> Precision:
    """Return the precision in which this CPU runs a model that was fitted on `precision` features.

    Half precision was checked against f32, so f32 can replace it. A GPU's f16 is mixed precision,
    whereas an ARM CPU runs every operation in f16 and overflows.
    """
    if precision == "f16" or (precision == "bf16" and not has_cpu_support(precision)):
        return "f32"
    return precision


def has_cpu_support(precision: Precision) -> bool:
    """Return whether this CPU computes in `precision` natively."""
    import openvino

    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"bf16": "BF16", "f16": "FP16"}.get(precision, "FP32") in capabilities
