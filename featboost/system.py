"""System resources: CPU cores, the cache directory and atomic file writes."""

import functools
import os
import platform
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from featboost import __version__
from featboost.errors import FeatboostError, Option

_LIBRARIES = (
    *("numpy", "h5py", "opencv-python-headless", "simplejpeg", "openvino", "keras", "tensorflow"),
    *("torch", "timm", "transformers", "scikit-learn", "lightgbm", "xgboost", "xgboost-cpu"),
)

StrPath = str | os.PathLike[str]

# Called with a stage's name, its completed item count and its total item count.
type Progress = Callable[[str, int, int], None]
# Called with each epoch's number and scores, after its checkpoint is written.
type OnEpoch = Callable[[int, dict[str, float]], None]


def discard_progress(stage: str, done: int, total: int) -> None:
    """Ignore a progress update. This is the default callback."""


def resolve_thread_count(requested: int | None = None) -> int:
    """Return the thread count. `requested` is an upper bound, and None means every usable core."""
    import joblib

    # OpenMP workers busy-wait, so more threads than cores halves the throughput.
    core_count: int = joblib.cpu_count()
    return core_count if requested is None or requested < 1 else min(requested, core_count)


@contextmanager
def open_thread_pool(threads: int, **options: Any) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that cancels its queued tasks on exit, so that an error or Ctrl-C is prompt."""
    pool = ThreadPoolExecutor(threads, **options)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def get_cache_directory(kind: str) -> Path:
    """Return the directory for reproducible files of `kind`. FEATBOOST_CACHE overrides its parent."""
    directory = Path(
        os.environ.get("FEATBOOST_CACHE") or platformdirs.user_cache_dir("featboost"), kind
    )
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_home_directory() -> Path:
    """Return the directory for files that cannot be reproduced. FEATBOOST_HOME overrides it."""
    directory = Path(os.environ.get("FEATBOOST_HOME") or platformdirs.user_data_dir("featboost"))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(path: StrPath, scratch: StrPath | None = None) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` once it is complete and flushed.

    The temporary file is next to `path`, or in `scratch`, which must be on the same file system.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = Path(scratch or target.parent, f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial_path
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        partial_path.replace(target)
    finally:
        partial_path.unlink(missing_ok=True)


def has_prefix(path: StrPath, text: str) -> bool:
    """Return whether `path` is a file that starts with `text`."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(text.encode())) == text.encode()


def require_new_path(path: Path) -> Path:
    """Return `path`, or raise if it exists."""
    if path.exists():
        raise FeatboostError(
            f"{path} exists. Choose another name with {Option('output')}, or delete it."
        )
    return path


@contextmanager
def disable_stderr() -> Iterator[None]:
    """Discard the frameworks' C++ logs. Their errors still arrive as exceptions."""
    original_descriptor = os.dup(2)
    with open(os.devnull, "w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Return the installed versions of featboost and of the libraries that decide its results."""
    from importlib import metadata

    versions = {"featboost": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
