"""OpenSlide in child processes, so that a slide that crashes it is one bad file.

The children are plain subprocesses, because a daemonic Dask worker cannot use multiprocessing.
"""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from featboost.errors import FeatboostError, import_extra
from featboost.images.arrays import Pixels
from featboost.images.formats import UnsupportedImageError, get_file_stamp

_WORKER_SCRIPT = Path(__file__).with_name("openslide_worker.py")


class _WorkerExitError(Exception):
    """The worker exited before it completed a response. The argument is its exit status."""


class _Worker:
    """One OpenSlide process, which serves one thread at a time."""

    def __init__(self) -> None:
        if find_spec("openslide") is None:
            import_extra("openslide", "slides")
        self._process = subprocess.Popen(
            [sys.executable, "-P", _WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._responses = cast(IO[bytes], self._process.stdout)
        if b"ready\n" not in self._responses:
            status = self.close()
            import_extra("openslide", "slides")
            raise FeatboostError(f"The OpenSlide process failed to start: exit status {status}.")

    def send_request(self, request: dict[str, object]) -> tuple[dict[str, Any], bytes]:
        with suppress(OSError, ValueError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
            response = json.loads(self._responses.readline())
            payload = self._responses.read(response["length"])
            if len(payload) == response["length"]:
                return response, payload
        raise _WorkerExitError(self.close())

    def close(self) -> int:
        self._process.kill()
        with suppress(OSError):
            self._requests.close()
        self._responses.close()
        return self._process.wait()


# By process id, since a forked process must not use its parent's pipes.
_idle_workers: dict[int, list[_Worker]] = {}
# The message for each file and stamp that crashed a worker, so that its other tiles fail at once.
_crashes: dict[tuple[str, tuple[int, ...]], str] = {}


@atexit.register
def _close_idle_workers() -> None:
    for worker in _idle_workers.pop(os.getpid(), ()):
        worker.close()


class RemoteSlide:
    """A thread-safe slide. Each concurrent request has its own worker process."""

    def __init__(self, file: str) -> None:
        self._key = os.path.abspath(file), get_file_stamp(file)
        metadata, _ = self._send_request(None)
        self.level_sizes: list[tuple[int, int]] = list(map(tuple, metadata["level_sizes"]))
        self.level_downsamples: list[float] = metadata["level_downsamples"]
        self.properties: dict[str, str] = metadata["properties"]

    def read_region(self, x: int, y: int, level: int, width: int, height: int) -> Pixels:
        """Return width×height RGBA pixels of `level`, from the level-0 position `x`, `y`."""
        _, payload = self._send_request([x, y, level, width, height])
        return np.frombuffer(payload, np.uint8).reshape(height, width, 4)

    def _send_request(self, region: list[int] | None) -> tuple[dict[str, Any], bytes]:
        if self._key in _crashes:
            raise UnsupportedImageError(_crashes[self._key])
        file, stamp = self._key
        request: dict[str, object] = {"file": file, "stamp": stamp, "region": region}
        idle_workers = _idle_workers.setdefault(os.getpid(), [])
        # A used worker may have been damaged by another slide, so only a new one is conclusive.
        with suppress(IndexError, _WorkerExitError):
            return _run_request(idle_workers.pop(), request, idle_workers)
        try:
            return _run_request(_Worker(), request, idle_workers)
        except _WorkerExitError as error:
            message = f"crashes OpenSlide (exit status {error}), so it is probably corrupt"
            raise UnsupportedImageError(_crashes.setdefault(self._key, message)) from error


def _run_request(
    worker: _Worker, request: dict[str, object], idle_workers: list[_Worker]
) -> tuple[dict[str, Any], bytes]:
    try:
        response, payload = worker.send_request(request)
    except BaseException:
        worker.close()
        raise
    idle_workers.append(worker)
    if "error" in response:
        raise UnsupportedImageError(response["error"])
    return response, payload
