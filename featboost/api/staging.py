"""Temporary directories for unfinished results, and the removal of those of killed runs."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

ID_PATTERN = "[0-9a-f]" * 8


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`, which is removed on exit.

    Its lock tells other runs that it is in use. The operating system releases the lock of a killed
    process.
    """
    parent.mkdir(parents=True, exist_ok=True)
    directory = parent / f".featboost-{uuid.uuid4().hex[:8]}.partial"
    with _lock_and_remove(directory):
        directory.mkdir()
        yield directory


def remove_stale_directories(
    parent: Path, pattern: str = f".featboost-{ID_PATTERN}.partial"
) -> None:
    """Remove the directories in `parent` that match the glob `pattern` and that no run has locked."""
    for directory in parent.glob(f"{pattern}/"):
        # The directory of a live run raises Timeout, and another user's raises PermissionError.
        with suppress(OSError), _lock_and_remove(directory):
            pass


@contextmanager
def _lock_and_remove(directory: Path) -> Iterator[None]:
    lock_path = directory.with_suffix(".lock")
    lock = FileLock(lock_path, timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        lock_path.unlink(missing_ok=True)
