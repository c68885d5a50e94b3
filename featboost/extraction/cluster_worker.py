"""The part of a Dask run that executes on the workers. Importing it imports `distributed`."""

import os
import threading
from dataclasses import replace

from distributed import Worker, WorkerPlugin, get_worker
from distributed.utils import sync

from featboost.config import ExtractorOptions
from featboost.engines import Graph, open_engine
from featboost.engines.cuda import WorkerRank
from featboost.errors import FeatboostError
from featboost.extraction.extractor import EmbeddingBatch, Extractor
from featboost.samples import Samples
from featboost.store import ExtractorCard


class ExtractorPlugin(WorkerPlugin):
    """Deliver the converted `graph` to every current and future worker.

    Workers are daemonic, so they cannot start the child process that converts a network. `graph`
    is None if every worker runs the network on a GPU.
    """

    def __init__(self, card: ExtractorCard, options: ExtractorOptions, graph: Graph | None) -> None:
        self.card = card
        self.options = options
        self.graph = graph

    def setup(self, worker: Worker) -> None:
        self._thread_count = worker.state.nthreads
        self._lock = threading.Lock()
        self._extractor: Extractor | None = None

    def get_extractor(self) -> Extractor:
        """Return the extractor that the worker's threads share.

        It is opened in the first task, since `setup` would block the worker's event loop.
        """
        with self._lock:
            if self._extractor is None:
                rank = get_worker_rank()
                engine = open_engine(self.options, self._thread_count, graph=self.graph, rank=rank)
                self._extractor = Extractor(engine, self.card.pixels, self.card.views)
        if differences := self._extractor.card.describe_differences(self.card):
            raise FeatboostError(
                f"A Dask worker has a different extractor: {'; '.join(differences)}.\n"
                "Install the same featboost version and weights on every worker."
            )
        return self._extractor


def get_worker_rank() -> WorkerRank:
    """Return this worker's position among the workers of its host, which share its GPUs."""
    worker = get_worker()
    workers = sync(worker.loop, worker.scheduler.identity, n_workers=-1)["workers"]
    host = workers[worker.address]["host"]
    host_addresses = sorted(peer for peer, info in workers.items() if info["host"] == host)
    return WorkerRank(host_addresses.index(worker.address), len(host_addresses))


def embed_on_worker(plugin_name: str, samples: Samples, start_index: int) -> EmbeddingBatch:
    """Embed `samples`, which are the run's rows from `start_index` on."""
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, ExtractorPlugin)
    extractor = plugin.get_extractor()
    if not os.path.isdir(samples.root):
        raise FeatboostError(
            f"A Dask worker cannot access {samples.root}.\nMount it at the same path."
        )
    batch = extractor.embed_all(len(samples), extractor.make_loader(samples))
    return replace(
        batch,
        indices=[start_index + index for index in batch.indices],
        failures={start_index + index: reason for index, reason in batch.failures.items()},
    )
