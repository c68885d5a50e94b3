"""The lock that gives a store one writer."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from featboost.system import Progress, discard_progress


@contextmanager
def lock_store(path: Path, progress: Progress = discard_progress) -> Iterator[None]:
    """Become the only writer of the store at `path`, and remove killed writers' temporary files.

    The operating system releases the lock of a killed process.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        stage = f"Waiting for another run on {path.name}"
        progress(stage, 0, 1)
        lock.acquire()
        progress(stage, 1, 1)
    try:
        name = glob.escape(path.name)
        for pattern in (f".{name}.????????.partial", f"{name}.*/.*.partial"):
            for temporary_path in path.parent.glob(pattern):
                temporary_path.unlink()
        yield
    finally:
        lock.release()
