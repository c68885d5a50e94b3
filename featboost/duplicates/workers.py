"""A thread pool that maps over batches, with one progress measure for all stages of the search."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import cv2
import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from featboost.duplicates.thumbnails import IndexArray
from featboost.system import Progress, open_thread_pool

T = TypeVar("T")

# Fixed, so that no sum depends on the thread count. At 64, a batch's stacked blur levels would
# exceed the maximum image height of cv2.remap.
_BATCH = 32


class Workers:
    """Maps a function over batches. Progress is a fraction of all work, scaled to `count` images."""

    def __init__(self, pool: ThreadPoolExecutor, progress: Progress, count: int) -> None:
        self.done = 0.0
        self._pool = pool
        self._progress = progress
        self._count = count

    def map(
        self, work: Callable[[IndexArray], T], total: int, until: float, size: int = _BATCH
    ) -> list[T]:
        """Run `work` on batches of the indices below `total`, advancing progress to `until`."""
        batches = [np.arange(start, min(start + size, total)) for start in range(0, total, size)]
        fractions = np.linspace(self.done, until, len(batches) + 1)[1:]
        results = []
        for fraction, result in zip(fractions, self._pool.map(work, batches), strict=True):
            results.append(result)
            self.report_progress(fraction)
        return results

    def report_progress(self, done: float) -> None:
        """Report that the fraction `done` of all work is complete."""
        self.done = done
        self._progress("Finding duplicates", int(done * self._count), self._count)


@contextmanager
def start_workers(threads: int, progress: Progress, count: int) -> Iterator[Workers]:
    """Yield workers, with the competing thread pools of BLAS, faiss and OpenCV disabled."""
    # Freeing one large block raises glibc's trim threshold. Otherwise it returns every batch's
    # arrays to the kernel, and page faults take a third of the time.
    np.empty(30 << 20, np.uint8)
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(0)
        with open_thread_pool(
            threads, initializer=faiss.omp_set_num_threads, initargs=(1,)
        ) as pool:
            yield Workers(pool, progress, count)
