"""Atomic replacement of a directory of results, which preserves the user's own files in it."""

import ctypes
import glob
import json
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock

from featboost.api.output_paths import find_unused_path, iter_numbered_paths
from featboost.api.staging import ID_PATTERN, create_staging_directory, remove_stale_directories
from featboost.config import RECIPE_HEADER
from featboost.errors import FeatboostError, Option
from featboost.images import compute_content_hash
from featboost.system import has_prefix

# Lists each file that featboost wrote into the directory, with its content hash.
RECORD_FILE = ".featboost.json"

RUN_FILES = (
    *("recipe.toml", "metrics.json", "predictions.csv", "model.featboost", "report.html"),
    *("backbone.featboost", "weights.npz", "training.json"),
)
_FIGURES = ("confusion", "roc", "precision-recall", "calibration", "feature-map", "learning")
_VERSION_1_FILES = (
    *RUN_FILES,
    *(f"figures/{name}.{kind}" for name in _FIGURES for kind in ("png", "svg")),
)
_MAX_HARD_LINKS = 5000


@dataclass
class OutputDirectory:
    """The directory at `path`. If `is_new`, `stage` sets `path` to the first unused numbered name."""

    path: Path
    is_new: bool

    @contextmanager
    def stage(self, keep: Collection[str] = ()) -> Iterator[Path]:
        """Yield an empty directory whose files replace the earlier results, except those in `keep`."""
        parent_directory = self.path if self.path.is_dir() and not self.is_new else self.path.parent
        for directory in {parent_directory, self.path.parent}:
            remove_stale_directories(directory)
        with create_staging_directory(parent_directory) as staging_directory:
            yield staging_directory
            names = sorted(
                path.relative_to(staging_directory).as_posix()
                for path in staging_directory.rglob("*")
                if path.is_file()
            )
            hashes = {name: compute_content_hash(str(staging_directory / name)) for name in names}
            (staging_directory / RECORD_FILE).write_text(json.dumps(hashes, indent=1))
            self._publish(staging_directory, hashes, keep)

    def _publish(
        self, staging_directory: Path, hashes: dict[str, str], keep: Collection[str]
    ) -> None:
        # The rename fails if another run was first, so two runs never take one name.
        for directory in iter_numbered_paths(self.path) if self.is_new else [self.path]:
            if not os.path.lexists(directory):
                try:
                    staging_directory.rename(directory)
                except OSError:
                    if not directory.exists():
                        raise
                else:
                    self.path = directory
                    return
        directory, staging_directory = self.path.resolve(), staging_directory.resolve()
        with FileLock(directory / ".featboost.lock"), _pause_interrupts():
            mirror_pattern = f".{glob.escape(directory.name)}[-.]{ID_PATTERN}.partial"
            remove_stale_directories(directory.parent, mirror_pattern)
            _replace_files(directory, staging_directory, hashes, keep)


def check_can_overwrite(directory: Path, names: Collection[str]) -> None:
    """Raise if `directory` has files of these `names` that are not from an earlier run."""
    if directory.is_file():
        raise FeatboostError(f"{directory} is a file. Name a directory with {Option('output')}.")
    existing_names = [name for name in names if (directory / name).exists()]
    if existing_names and not set(existing_names) & set(read_written_files(directory)):
        raise FeatboostError(
            f"{directory / existing_names[0]} is not from an earlier result of this command, and would be "
            f"overwritten. Choose another directory with {Option('output')}."
        )


def read_written_files(directory: Path) -> dict[str, str | None]:
    """Return the files that featboost wrote into `directory`, with their recorded hashes."""
    with suppress(OSError, ValueError, AttributeError):
        recorded = json.loads((directory / RECORD_FILE).read_text()).items()
        return {
            name: content for name, content in recorded if not {"", ".."} & set(name.split("/"))
        }
    return (
        dict.fromkeys(_VERSION_1_FILES)
        if has_prefix(directory / "recipe.toml", RECIPE_HEADER)
        else {}
    )


def _replace_files(
    directory: Path, staging_directory: Path, hashes: dict[str, str], keep: Collection[str]
) -> None:
    written = {
        name: content
        for name, content in read_written_files(directory).items()
        if (directory / name).is_file()
    }
    # A file that was edited since is the user's.
    unedited_names = {
        name
        for name, content in written.items()
        if content in (None, compute_content_hash(str(directory / name)))
    }
    retained_hashes = {
        name: compute_content_hash(str(directory / name))
        for name in unedited_names & set(keep) - set(hashes)
    }
    (staging_directory / RECORD_FILE).write_text(json.dumps(hashes | retained_hashes, indent=1))
    backup_paths = {
        name: find_unused_path(
            Path(directory, name).with_stem(f"{Path(name).stem}-kept")
        ).relative_to(directory)
        for name in hashes.keys() - unedited_names
        if os.path.lexists(directory / name)
    }

    def replace_in(target: Path, source: Path) -> None:
        for name, new_name in backup_paths.items():
            (target / name).rename(target / new_name)
        for name in unedited_names - set(hashes) - set(retained_hashes):
            (target / name).unlink(missing_ok=True)
        for name in (*hashes, RECORD_FILE):
            (target / name).parent.mkdir(exist_ok=True)
            (source / name).replace(target / name)

    with ExitStack() as undo:
        # Files are replaced one by one. Meanwhile a complete mirror of hard links is swapped in,
        # so that even SIGKILL leaves one complete run at the path.
        mirror = directory.with_name(f".{directory.name}.{uuid.uuid4().hex[:8]}.partial")
        undo.callback(shutil.rmtree, mirror, ignore_errors=True)
        relative_staging_path = (
            staging_directory.relative_to(directory)
            if staging_directory.is_relative_to(directory)
            else None
        )
        if relative_staging_path and _try_link_tree(directory, mirror):
            replace_in(mirror, mirror / relative_staging_path)
            shutil.rmtree(mirror / relative_staging_path)
            if _swap_directories(directory, mirror):
                # The mirror's path now holds the real directory, which must not be removed.
                undo.pop_all()
                replace_in(mirror, mirror / relative_staging_path)
                if _swap_directories(directory, mirror):
                    shutil.rmtree(mirror, ignore_errors=True)
                return
        replace_in(directory, staging_directory)


def _try_link_tree(directory: Path, mirror: Path) -> bool:
    """Copy `directory` as hard links, if it is small and its file system supports them."""
    if len(list(islice(directory.rglob("*"), _MAX_HARD_LINKS + 1))) > _MAX_HARD_LINKS:
        return False
    try:
        shutil.copytree(directory, mirror, symlinks=True, copy_function=os.link)
    except OSError:
        return False
    return True


def _swap_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically, where the system can. Python has no wrapper for it."""
    names, at_fdcwd, exchange_flag = (os.fsencode(first), os.fsencode(second)), -100, 2
    if sys.platform == "darwin":
        return bool(ctypes.CDLL(None).renamex_np(*names, exchange_flag) == 0)
    call = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return call is not None and call(at_fdcwd, names[0], at_fdcwd, names[1], exchange_flag) == 0


@contextmanager
def _pause_interrupts() -> Iterator[None]:
    """Defer SIGINT until the block exits. Only the main thread receives it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received_signals: list[int] = []
    original_handler = signal.signal(
        signal.SIGINT, lambda number, frame: received_signals.append(number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, original_handler)
    if received_signals:
        signal.raise_signal(signal.SIGINT)
