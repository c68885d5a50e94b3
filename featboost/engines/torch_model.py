"""Running and converting a torch network."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from featboost.config import Precision
from featboost.engines.network import Forward
from featboost.images import Pixels
from featboost.store import Features

if TYPE_CHECKING:
    import openvino
    import torch

HALF_DTYPES = {"f16": "float16", "bf16": "bfloat16"}
# The rest is left for fragmentation, cuDNN's workspace and other processes.
_USABLE_MEMORY_FRACTION = 0.5
# TF32 is a process-wide setting. The lock covers queuing the kernels, not running them.
_launch_lock = threading.Lock()


class TorchModel:
    """A torch network from uint8 pixels to features.

    Parameters
    ----------
    module : torch.nn.Module
        The network, with the edge length of its input in `size`. It is moved to `device`.
    device : str
        A torch device, such as "cpu" or "cuda:1".
    """

    def __init__(self, module: torch.nn.Module, device: str = "cpu") -> None:
        import torch

        self.device = torch.device(device)
        self.module = module.eval().to(self.device)
        self.size: int = module.size
        for tensor in chain(module.parameters(), module.buffers()):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
        self._is_cuda = self.device.type == "cuda"
        self._transfer_stream = torch.cuda.Stream(self.device) if self._is_cuda else None

    def iter_weights(self) -> Iterator[NDArray[np.generic]]:
        return (weight.detach().float().cpu().numpy() for weight in self.module.parameters())

    def estimate_batch_size(self) -> int:
        """Return how many images fit in the free memory, from one image's peak usage in f32."""
        import torch

        if not self._is_cuda:
            return sys.maxsize
        # The first pass also allocates cuBLAS's workspace, which does not grow with the batch.
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats(self.device)
            resident_bytes = torch.cuda.memory_allocated(self.device)
            self._run_on_cuda("f32", self.allocate_pixels(1))
        image_bytes = torch.cuda.max_memory_allocated(self.device) - resident_bytes
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return max(1, int(_USABLE_MEMORY_FRACTION * free_bytes / image_bytes))

    def allocate_pixels(self, image_count: int) -> Pixels:
        """Return an array in pinned memory, which torch reuses once the array is released."""
        import torch

        shape = (image_count, self.size, self.size, 3)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._is_cuda).numpy()

    def make_forward(self, precision: Precision) -> Forward:
        return partial(self._run_on_cuda if self._is_cuda else self._run_on_cpu, precision)

    def to_openvino(self) -> openvino.Model:
        return convert_torch_module(self.module, (1, self.size, self.size, 3))

    def _run_on_cpu(self, precision: Precision, pixels: Pixels) -> Features:
        import torch

        with _launch_lock:
            return self._call_module(precision, torch.from_numpy(pixels)).numpy()

    def _run_on_cuda(self, precision: Precision, pixels: Pixels) -> Features:
        """Transfer on a stream of its own, so that another thread's batch computes meanwhile."""
        import torch

        with torch.cuda.device(self.device):
            with torch.cuda.stream(self._transfer_stream):
                device_pixels = torch.from_numpy(pixels).to(self.device, non_blocking=True)
                _record_event().synchronize()
            with _launch_lock, disable_torch_tf32():
                features = self._call_module(precision, device_pixels).to("cpu", non_blocking=True)
                completed = _record_event()
            completed.synchronize()
        return features.numpy()

    def _call_module(self, precision: Precision, pixels: torch.Tensor) -> torch.Tensor:
        import torch

        dtype = getattr(torch, HALF_DTYPES.get(precision, "bfloat16"))
        autocast = torch.autocast(self.device.type, dtype, precision != "f32", cache_enabled=False)
        with torch.no_grad(), autocast:
            return self.module(pixels).float()


def _record_event() -> torch.cuda.Event:
    import torch

    # A blocking event sleeps; the default one busy-waits on a core that could be decoding.
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event


@contextmanager
def disable_torch_tf32() -> Iterator[None]:
    """Keep torch from rounding f32 operands to 11 bits on recent NVIDIA GPUs."""
    import torch

    backends = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)
    original_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, original_precision in zip(backends, original_precisions, strict=True):
            backend.fp32_precision = original_precision


def convert_torch_module(module: torch.nn.Module, shape: tuple[int, ...]) -> openvino.Model:
    """Convert `module` through torch.export, for uint8 input of the static `shape`."""
    import openvino
    import torch

    example = torch.zeros(shape, dtype=torch.uint8)
    with torch.no_grad(), warnings.catch_warnings():
        # torch.export and OpenVINO warn about each other's internals.
        warnings.simplefilter("ignore")
        # Lazily computed attributes must exist before the export, which forbids mutation.
        module(example)
        program = torch.export.export(module, (example,))
        # Keras calls `subtract`, an alias of `sub` that OpenVINO has no conversion rule for.
        aten = torch.ops.aten
        for node in program.graph.find_nodes(op="call_function", target=aten.subtract.Tensor):
            node.target = aten.sub.Tensor
        return openvino.convert_model(program, input=shape)
