"""The GPU engine: concurrent batches on one replica of the network per GPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from featboost.backbones import make_probe_images
from featboost.config import Precision
from featboost.engines.cuda import is_out_of_memory, make_out_of_memory_error
from featboost.engines.engine import F16_TOLERANCE, Engine, check_tolerance
from featboost.engines.frameworks import GpuModel
from featboost.engines.graph import Graph
from featboost.engines.network import Forward, Network
from featboost.images import Pixels
from featboost.store import Features
from featboost.store.card import compute_relative_error

_MAX_BATCH_SIZE = 256
_MAX_BATCH_BYTES = 48_000_000
# One batch transfers while the other computes.
_BATCHES_PER_REPLICA = 2


class GpuEngine:
    """Run a network on one or more GPUs. Each call takes the first replica that is idle.

    Parameters
    ----------
    replicas : sequence of GpuModel
        The network, loaded once per device.
    source : Graph or Network
        What the replicas were loaded from. A graph supplies the reference features.
    precision : Precision or None
        None selects int8 for an integer network, else f16 if it is accurate enough, else f32.
    threads : int
        The number of threads that decode images.
    """

    device = "gpu"

    def __init__(
        self,
        replicas: Sequence[GpuModel],
        source: Graph | Network,
        precision: Precision | None,
        threads: int,
    ) -> None:
        self.graph = source if isinstance(source, Graph) else None
        self.threads = threads
        self.concurrency = _BATCHES_PER_REPLICA * len(replicas)
        self._replicas = replicas
        size = replicas[0].size
        self.batch_size = min(
            _MAX_BATCH_SIZE,
            max(1, _MAX_BATCH_BYTES // (3 * size**2)),
            *(replica.estimate_batch_size() for replica in replicas),
        )
        probe_images = make_probe_images(size)
        if isinstance(source, Graph):
            self._backbone = source.card.backbone
            self.card = source.card
            reference = source.probes
        else:
            self._backbone = source.backbone.name
            self._set_precision("f32")
            reference = self(probe_images)
            self.card = source.build_card(size, replicas[0].iter_weights(), reference)

        self._set_precision(precision or ("int8" if self._is_int8_graph else "f16"))
        error = compute_relative_error(self(probe_images), reference)
        if precision is None and self.precision == "f16" and error > F16_TOLERANCE:
            self._set_precision("f32")
            error = compute_relative_error(self(probe_images), reference)
        check_tolerance(self.card, self.precision, error)

    def select_engine(self, image_count: int) -> Engine:
        return self

    def allocate_pixels(self, image_count: int) -> Pixels:
        return self._replicas[0].allocate_pixels(image_count)

    def __call__(self, pixels: Pixels) -> Features:
        batches = []
        start = 0
        while start < len(pixels):
            batch = pixels[start : start + self.batch_size]
            forward = self._idle_forwards.get()
            try:
                batches.append(forward(batch))
                start += len(batch)
            except Exception as error:  # Each framework has its own exception type.
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise make_out_of_memory_error(self._backbone) from error
                self.batch_size = min(self.batch_size, len(batch) // 2)
            finally:
                self._idle_forwards.put(forward)
        return np.concatenate(batches)

    @property
    def _is_int8_graph(self) -> bool:
        return bool(self.graph and (self.graph.is_integer_network or self.graph.is_quantized))

    def _set_precision(self, precision: Precision) -> None:
        self.precision = precision
        # An int8 graph rounds its own activations, and f32 holds its sums exactly.
        arithmetic: Precision = "f32" if self._is_int8_graph else precision
        forwards = [replica.make_forward(arithmetic) for replica in self._replicas]
        self._idle_forwards: SimpleQueue[Forward] = SimpleQueue()
        for forward in forwards * _BATCHES_PER_REPLICA:
            self._idle_forwards.put(forward)


@contextmanager
def hide_gpu() -> Iterator[None]:
    """Hide the GPUs from CUDA. It enumerates them once per process, so enter this before first use."""
    name = "CUDA_VISIBLE_DEVICES"
    original_value = os.environ.get(name)
    os.environ[name] = "-1"  # Windows treats an empty value as unset.
    try:
        yield
    finally:
        if original_value is None:
            del os.environ[name]
        else:
            os.environ[name] = original_value
