"""Finding the NVIDIA GPUs that a process can use."""

import ctypes
import sys
import warnings
from dataclasses import dataclass
from importlib.util import find_spec

from featboost.errors import FeatboostError, FeatboostWarning, Option

_OUT_OF_MEMORY_MARKERS = (
    "outofmemory",  # torch, CUDA and JAX
    "resourceexhausted",  # TensorFlow and XLA
    "allocfailed",  # cuBLAS, cuDNN and cuFFT
    "allocationfailed",  # cuDNN 9
)


class GpuUnavailableError(FeatboostError):
    """No GPU can run the network. The first line of the message is the cause."""


@dataclass(frozen=True)
class WorkerRank:
    """The `index` of a process among the `worker_count` that share a host's GPUs."""

    index: int = 0
    worker_count: int = 1

    def select_devices(self, devices: list[str]) -> list[str]:
        """Return this worker's devices. Workers share a device only if they outnumber them."""
        return devices[self.index % len(devices) :: self.worker_count]


def has_cuda_driver() -> bool:
    """Return whether the NVIDIA driver finds a GPU, without a framework's slow import."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


def find_torch_devices(rank: WorkerRank) -> list[str]:
    """Return the GPUs of worker `rank` on which torch can run a kernel.

    Raises
    ------
    GpuUnavailableError
        If there are none.
    """
    if not find_spec("torch"):
        raise GpuUnavailableError(
            "torch is not installed.\nIn featboost's directory, run `make install EXTRAS=gpu`, "
            "or in its environment: pip install torch"
        )
    import torch

    if not torch.cuda.is_available():
        raise GpuUnavailableError(
            f"torch {torch.__version__} finds no CUDA device.\n"
            "Install a CUDA build of torch that supports the installed NVIDIA driver."
        )
    devices = rank.select_devices([f"cuda:{index}" for index in range(torch.cuda.device_count())])
    failures = {device: cause for device in devices if (cause := _run_test_kernel(device))}
    summary = "; ".join(f"{device}: {cause}" for device, cause in failures.items())
    if len(failures) == len(devices):
        raise GpuUnavailableError(
            f"torch {torch.__version__} cannot run a kernel on {summary}.\n"
            "Free the GPU's memory, or install a build of torch that supports this GPU."
        )
    if failures:
        warnings.warn(f"Skipping GPU {summary}.", FeatboostWarning, stacklevel=2)
    return [device for device in devices if device not in failures]


def _run_test_kernel(device: str) -> str | None:
    """Return the error message, if any: `is_available` is true for GPUs without kernels too."""
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is any framework's out-of-memory error."""
    text = f"{type(error).__name__} {error}".lower().replace("_", "").replace(" ", "")
    return any(marker in text for marker in _OUT_OF_MEMORY_MARKERS)


def make_out_of_memory_error(backbone: str) -> GpuUnavailableError:
    """Return the error for a GPU that cannot hold the network and one image."""
    return GpuUnavailableError(
        f"The GPU has too little free memory to run {backbone} on one image.\n"
        f"Free its memory, or use {Option('device', 'cpu')}."
    )
