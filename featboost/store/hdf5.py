"""The store's file format. A store is written atomically and never modified in place."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from featboost.errors import FeatboostError
from featboost.samples.schema import StudySchema
from featboost.samples.table import (
    ARRAY_FIELDS,
    GroupIdSource,
    HashArray,
    Samples,
    Tiling,
    make_string_array,
)
from featboost.store.card import ExtractorCard, Features
from featboost.store.hdf5_io import (
    create_hdf5,
    open_hdf5,
    read_strings,
    read_text_attribute,
    write_column,
    write_text_attribute,
)
from featboost.store.migrations import migrate_samples
from featboost.system import StrPath, get_library_versions, write_atomically

FORMAT = "featboost-store"
FORMAT_VERSION = 3
UNSHARDED = (1, 1)

# Small enough that reading rows in random order costs little more than reading them sequentially.
CHUNK_ROWS = 16

# h5py and msgspec report a corrupt file as any of these.
_CORRUPTION_ERRORS = (
    OSError,
    KeyError,
    ValueError,
    TypeError,
    RuntimeError,
    IndexError,
    OverflowError,
)


@dataclass(frozen=True)
class StoreHeader:
    """The attributes of a store, which can be read without its rows.

    `file_id` is new for every write. `shard` is (I, N) for the I-th of N parts of a data set.
    """

    file_id: str
    root: str
    card: ExtractorCard
    shard: tuple[int, ...]
    versions: dict[str, str]


class _SamplesMetadata(msgspec.Struct):
    """The attribute `samples`. The dataset `columns/N` holds the column whose header is `columns[N]`."""

    source: str = ""
    schema: StudySchema = msgspec.field(default_factory=StudySchema)
    notes: tuple[str, ...] = ()
    ids: list[GroupIdSource] = []
    columns: list[str] = []
    tilings: dict[str, Tiling] = {}


def is_store_path(path: StrPath) -> bool:
    """Return whether `path` has a store's extension."""
    return Path(path).suffix.lower() in (".h5", ".hdf5")


@contextmanager
def open_store_file(path: Path) -> Iterator[h5py.File]:
    """Open `path`, and raise FeatboostError for any sign of corruption while it is read."""
    if not path.is_file():
        cause = "is a directory" if path.is_dir() else "does not exist"
        raise FeatboostError(
            f"{path} {cause}.\nPass a store that `featboost extract` wrote. "
            "To start from images, use `featboost run`."
        )
    try:
        with open_hdf5(path) as file:
            yield file
    except FeatboostError, PermissionError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise FeatboostError(
            f"{path} is not a featboost store, or is corrupt.\n"
            "Copy it again from its source, or extract into a new file."
        ) from error


def read_store_header(path: Path) -> StoreHeader:
    """Read the header of the store at `path`, in a time that does not depend on its row count."""
    with open_store_file(path) as file:
        return parse_header(file, path)


def parse_header(file: h5py.File, path: Path) -> StoreHeader:
    """Validate the format of the open store `file`, and return its header."""
    if file.attrs.get("format") != FORMAT.encode():
        raise FeatboostError(f"{path} is an HDF5 file, but not a featboost store.")
    if (version := file.attrs["format_version"]) > FORMAT_VERSION:
        raise FeatboostError(
            f"{path} has format version {version}, which needs a newer featboost.\n"
            "Upgrade featboost to read it."
        )
    if "checksum" in file.attrs and file.attrs["checksum"] != _hash_long_attributes(file):
        raise ValueError("The attributes do not match their checksum.")
    return StoreHeader(
        file_id=read_text_attribute(file, "id"),
        root=read_text_attribute(file, "root"),
        card=msgspec.json.decode(bytes(file.attrs["extractor"]), type=ExtractorCard),
        shard=tuple(file.attrs["shard"].tolist()),
        versions=json.loads(file.attrs["versions"]),
    )


def _hash_long_attributes(file: h5py.File) -> np.uint64:
    """HDF5's own checksums do not cover an attribute of more than 4 KiB."""
    text = b"".join(bytes(file.attrs[name]) for name in ("extractor", "samples"))
    return np.uint64(xxhash.xxh3_64_intdigest(text))


def read_samples(file: h5py.File, header: StoreHeader) -> Samples:
    """Read every column of the open store `file`, except `features` and `pixel_hashes`."""
    metadata = msgspec.json.decode(bytes(file.attrs.get("samples", b"{}")), type=_SamplesMetadata)
    samples = Samples(
        root=header.root,
        paths=read_strings(file["paths"]),
        labels=read_strings(file["labels"]),
        splits=read_strings(file["splits"]),
        coords=file["coords"][()],
        hashes=read_strings(file["hashes"]),
        stamps=file["stamps"][()],
        duplicate_groups=file["duplicate_groups"][()],
        seen=file["seen"][()],
        identities=read_hash_column(file, "identities"),
        ids={source: read_strings(file["ids"][source.value]) for source in metadata.ids},
        columns={
            name: read_strings(file["columns"][str(index)])
            for index, name in enumerate(metadata.columns)
        },
        source=metadata.source,
        schema=metadata.schema,
        notes=metadata.notes,
        tilings=metadata.tilings,
    )
    columns = [getattr(samples, name) for name in ARRAY_FIELDS]
    columns += [*samples.ids.values(), *samples.columns.values()]
    if {len(column) for column in columns} != {len(file["features"])}:
        raise ValueError("The columns differ in length.")
    return migrate_samples(samples, file, header.card)


def read_hash_column(file: h5py.File, name: str) -> HashArray:
    """Read the optional dataset `name`. Without it every hash is 0, which means unknown."""
    if name not in file:
        return np.zeros(len(file["features"]), np.uint64)
    hashes: HashArray = file[name][()]
    return hashes


def read_skipped_files(file: h5py.File) -> dict[str, str]:
    """Read the reason for each path that `skip_bad` excluded."""
    paths = read_strings(file["skipped_paths"])
    return dict(zip(paths, read_strings(file["skipped_reasons"]), strict=True))


def write_store(
    path: StrPath,
    samples: Samples,
    card: ExtractorCard,
    blocks: Iterable[Features],
    *,
    skipped: Mapping[str, str] | None = None,
    pixel_hashes: HashArray | None = None,
    shard: tuple[int, ...] = UNSHARDED,
    temporary_directory: StrPath | None = None,
) -> None:
    """Write a store atomically.

    Parameters
    ----------
    path : path
    samples : Samples
    card : ExtractorCard
    blocks : iterable of ndarray
        The features of consecutive rows.
    skipped : mapping, optional
        The reason for each path that could not be read.
    pixel_hashes : ndarray of uint64, optional
        The hash of each row's pixels, from which an update recomputes `samples.identities`.
    shard : tuple of int
        (I, N) for the I-th of N parts of a data set.
    temporary_directory : path, optional
        Where the incomplete file is written. The default is the directory of `path`.
    """
    skipped = skipped or {}
    metadata = _SamplesMetadata(
        source=samples.source,
        schema=samples.schema,
        notes=samples.notes,
        ids=list(samples.ids),
        columns=list(samples.columns),
        tilings=dict(samples.tilings),
    )
    attributes = {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "root": samples.root,
        "samples": msgspec.json.encode(metadata).decode(),
        "fingerprint": card.fingerprint,
        "extractor": msgspec.json.encode(card).decode(),
        "versions": json.dumps(get_library_versions()),
    }
    columns: dict[str, NDArray[np.generic]] = {
        **{name: getattr(samples, name) for name in (*ARRAY_FIELDS, "groups")},
        **{f"ids/{source}": ids for source, ids in samples.ids.items()},
        **{f"columns/{index}": column for index, column in enumerate(samples.columns.values())},
        "skipped_paths": make_string_array(skipped),
        "skipped_reasons": make_string_array(skipped.values()),
    }
    if pixel_hashes is not None:
        columns["pixel_hashes"] = pixel_hashes
    with (
        write_atomically(path, temporary_directory) as temporary_path,
        create_hdf5(temporary_path) as file,
    ):
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["shard"] = shard
        for name, text in attributes.items():
            write_text_attribute(file, name, text)
        file.attrs["checksum"] = _hash_long_attributes(file)
        for name, column in columns.items():
            write_column(file, name, column)
        _write_features(file, (len(samples), card.network.n_features), blocks)


def _write_features(file: h5py.File, shape: tuple[int, int], blocks: Iterable[Features]) -> None:
    chunk_shape = (min(CHUNK_ROWS, shape[0]), shape[1])
    dataset = file.create_dataset(
        "features", shape, np.float32, chunks=chunk_shape, fletcher32=True
    )
    start = 0
    for block in blocks:
        dataset[start : start + len(block)] = block
        start += len(block)
