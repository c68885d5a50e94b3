"""Distribute embedding over a Dask cluster. Workers read the images; the client writes the store."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec import structs

from featboost.config import ExtractorOptions
from featboost.engines import find_graph
from featboost.errors import FeatboostError, import_extra
from featboost.extraction.extractor import EmbeddingBatch, Extractor
from featboost.samples import Samples

_ROWS_PER_TASK = 128
_MAX_PENDING_TASKS = 2048
_CONNECT_TIMEOUT_SECONDS = 10


def iter_cluster_batches(
    address: str, samples: Samples, extractor: Extractor, options: ExtractorOptions
) -> Iterator[EmbeddingBatch]:
    """Yield batches in order of completion. Dask reruns the tasks of a worker that dies."""
    distributed = import_extra("distributed", "cluster")
    from featboost.extraction.cluster_worker import ExtractorPlugin, embed_on_worker

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FeatboostError(
            f"Cannot connect to a Dask scheduler at {address}.\n"
            "Start one with `dask scheduler`, and pass the address that it prints."
        ) from error
    options = structs.replace(extractor.card.to_options(), device=options.device)
    plugin_name = f"featboost-{uuid.uuid4().hex}"
    with client:
        graph = extractor.engine.graph
        if graph is None and options.device != "gpu":
            graph = find_graph(options)
        client.register_plugin(ExtractorPlugin(extractor.card, options, graph), plugin_name)
        tasks = (
            client.submit(
                embed_on_worker,
                plugin_name,
                samples.subset(slice(start, start + _ROWS_PER_TASK)),
                start,
                pure=False,
            )
            for start in range(0, len(samples), _ROWS_PER_TASK)
        )
        try:
            first_tasks = list(islice(tasks, _MAX_PENDING_TASKS))
            completed_tasks = distributed.as_completed(first_tasks, loop=client.loop)
            for task in completed_tasks:
                yield task.result()
                completed_tasks.update(list(islice(tasks, 1)))
        except distributed.KilledWorker as error:
            raise FeatboostError(
                "Dask workers died repeatedly on the same images.\n"
                "Give them more memory and rerun the command: finished work is kept."
            ) from error
        finally:
            # A worker or scheduler that is gone has released the graph already.
            with suppress(OSError, KeyError, ValueError):
                client.unregister_worker_plugin(plugin_name)
