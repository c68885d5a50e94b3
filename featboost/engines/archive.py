"""Reading and writing the graphs in a model file.

The `model` package owns the rest of the file. The graphs are read here, since a trained model
also serves as a backbone's weights.
"""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile

from featboost.engines.graph import Graph
from featboost.errors import FeatboostError
from featboost.system import StrPath

MODEL_FILE = "model.featboost"
# featboost writes uncompressed members, so only a recompressed file approaches this limit.
_MAX_EXPANSION_RATIO = 5
_SIZE_MARGIN_BYTES = 50_000_000


def is_model_file(weights: str | None) -> bool:
    """Return whether `weights` has the suffix of a model file."""
    return weights is not None and weights.lower().endswith(".featboost")


def read_graphs(archive: zipfile.ZipFile) -> tuple[Graph, ...]:
    """Return the graph of each extractor in `archive`."""
    names = set(archive.namelist())
    candidates = (f"extractor{index}" for index in count())
    directories = takewhile(lambda directory: f"{directory}/network.json" in names, candidates)
    return tuple(Graph.read(archive, directory) for directory in directories)


def write_graphs(graphs: Sequence[Graph], archive: zipfile.ZipFile) -> None:
    """Write the graph of each extractor to `archive`."""
    for index, graph in enumerate(graphs):
        graph.write(archive, f"extractor{index}")


@contextmanager
def open_model_archive(path: StrPath) -> Iterator[zipfile.ZipFile]:
    """Open a model file, or the one in a run directory. Read errors become a FeatboostError."""
    if os.path.isfile(model_path := os.path.join(path, MODEL_FILE)):
        path = model_path
    if not os.path.exists(path):
        raise FeatboostError(f"There is no file {path}.\nPass the model.featboost of a run.")
    if not (zipfile.is_zipfile(path) or is_model_file(os.fspath(path))):
        raise FeatboostError(
            f"{path} is not a featboost model.\nPass the model.featboost of a run, before any images."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            max_bytes = _MAX_EXPANSION_RATIO * os.path.getsize(path) + _SIZE_MARGIN_BYTES
            _check_size(archive, path, max_bytes)
            yield archive
    except FeatboostError, PermissionError:
        raise
    except Exception as error:  # zipfile, JSON and NumPy raise many types for corrupt data.
        raise FeatboostError(
            f"{path} is not a featboost model, or is corrupt.\n"
            "Copy it again from its run directory, or fit it again with `featboost classify`."
        ) from error


def _check_size(archive: zipfile.ZipFile, path: StrPath, max_bytes: int) -> None:
    if (total_bytes := sum(member.file_size for member in archive.infolist())) > max_bytes:
        raise FeatboostError(
            f"{path} would unpack to {total_bytes / 1e6:,.0f} MB, above the limit of "
            f"{max_bytes / 1e6:,.0f} MB for a model of its size: it is corrupt, or was modified.\n"
            "Copy it again from its run directory."
        )
    for member in archive.infolist():
        # Arrays and estimators are nested archives.
        if member.filename.endswith((".npz", "head.bin")):
            with zipfile.ZipFile(io.BytesIO(archive.read(member))) as nested_archive:
                _check_size(nested_archive, path, max_bytes)
