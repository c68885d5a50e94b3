"""Read one per-slide feature file of CLAM, TRIDENT, STAMP or another tool, without running code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError
from featboost.store.card import Features
from featboost.store.hdf5_io import open_hdf5
from featboost.store.torch_files import load_torch_arrays

HDF5_SUFFIXES = (".h5", ".hdf5")
FEATURE_SUFFIXES = (*HDF5_SUFFIXES, ".npz", ".pt", ".pth", ".npy")

# Marks `coords` that only enumerate the tiles.
NO_COORDS_ATTRIBUTE = "featboost_no_coords"

# By convention, a scan at 20× has 0.5 µm per pixel.
MICRONS_AT_1X = 10

_FEATURE_KEYS = ("features", "feats", "patch_embeddings", "embeddings", "arr_0")
_TRIDENT_TILING_DIRECTORY = re.compile(r"[\d.]+x_\d+px_\d+px_overlap")
_TRIDENT_FEATURE_DIRECTORY = re.compile(r"(?:slide_|patch_)?features_(.+)")


class UnreadableFeatureFileError(FeatboostError):
    """One feature file is corrupt or holds no feature matrix."""


@dataclass(frozen=True, eq=False)
class FeatureFile:
    """The content of one file.

    Attributes
    ----------
    features : ndarray of shape (row_count, feature_count), or None
        None in a file that holds only the tiles' coordinates.
    coords : ndarray of shape (row_count, 2), or None
    attributes : mapping
        The HDF5 attributes of the file and of both datasets.
    feature_key : str
        The name of the dataset that holds `features`.
    extractor : str
        The name of the network, or "" if the file does not state it.
    is_slide_embedding : bool
        Whether the file shows that its single row aggregates several tiles.
    """

    features: Features | None
    coords: NDArray[np.float64] | None
    attributes: Mapping[str, object] = field(default_factory=dict)
    feature_key: str = ""
    extractor: str = ""
    is_slide_embedding: bool = False


def read_feature_file(path: Path) -> FeatureFile:
    """Read and validate `path`. Raise UnreadableFeatureFileError if it is corrupt."""
    suffix = path.suffix.lower()
    try:
        if suffix in HDF5_SUFFIXES:
            with open_hdf5(path) as file:
                return _parse_arrays(path, file, file.attrs)
        if suffix in (".pt", ".pth"):
            return _parse_arrays(path, load_torch_arrays(path, (*_FEATURE_KEYS, "coords")), {})
        with path.open("rb") as stream:
            return _parse_arrays(path, np.load(stream, allow_pickle=False), {})
    except FeatboostError:
        raise
    except Exception as error:  # Each library raises its own exception types.
        detail = "" if suffix in HDF5_SUFFIXES else " Pickled Python objects are never loaded."
        raise UnreadableFeatureFileError(
            f"{path} is corrupt, or has no `features` or `feats` array.{detail}"
        ) from error


def decode_attribute(value: object) -> str:
    """Return an HDF5 attribute as text, or "" if it is absent."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")


def _parse_arrays(path: Path, content: Any, file_attributes: Mapping[str, object]) -> FeatureFile:
    arrays = content if isinstance(content, Mapping) else {"features": content}
    feature_key = next((key for key in _FEATURE_KEYS if key in arrays), None)
    attributes = dict(getattr(arrays.get("coords"), "attrs", {}))
    if feature_key is None and list(arrays) == ["coords"]:
        return FeatureFile(None, None, attributes)
    array = arrays[feature_key]
    attributes |= {**getattr(array, "attrs", {}), **file_attributes}
    if not np.prod(array.shape):
        return FeatureFile(np.empty((0, 0), np.float32), None)
    features = _to_feature_matrix(array, path)

    coords = None
    if "coords" in arrays and not attributes.get(NO_COORDS_ATTRIBUTE):
        coords = np.asarray(arrays["coords"], np.float64)
    is_slide_embedding = decode_attribute(attributes.get("feat_type")) in ("slide", "patient")
    if len(array.shape) == 1 and coords is not None:
        # TRIDENT stores a slide's embedding beside the coords of all its tiles.
        is_slide_embedding = is_slide_embedding or coords.size > 2
        coords = None
    if coords is not None:
        if coords.size != 2 * len(features) or not np.isfinite(coords).all():
            raise UnreadableFeatureFileError(
                f"{path} has {len(features):,} tiles, but `coords` of shape {coords.shape} that "
                "do not give one finite x and y for each."
            )
        coords = coords.reshape(-1, 2)
    extractor = _find_extractor_name(path, attributes)
    return FeatureFile(
        features, coords, attributes, str(feature_key), extractor, is_slide_embedding
    )


def _to_feature_matrix(array: Any, path: Path) -> Features:
    if np.prod(array.shape[:-2]) != 1 or array.dtype.kind not in "fiu":
        raise UnreadableFeatureFileError(
            f"{path} holds an array of shape {array.shape} and type {array.dtype}; "
            "expected numbers of shape (tiles, features)."
        )
    features = np.asarray(array, np.float32).reshape(-1, array.shape[-1])
    if not np.isfinite(features).all():
        raise UnreadableFeatureFileError(f"{path} holds NaN or infinite features.")
    return features


def _find_extractor_name(path: Path, attributes: Mapping[str, object]) -> str:
    if name := decode_attribute(attributes.get("extractor") or attributes.get("encoder")):
        # STAMP appends a hash of its own source code.
        return re.sub(r"-[0-9a-f]{8}$", "", name).casefold()
    # TRIDENT names the encoder of .pt files and of slide embeddings only in their directory.
    directory = path.absolute().parent
    match = _TRIDENT_FEATURE_DIRECTORY.fullmatch(directory.name)
    if match and _TRIDENT_TILING_DIRECTORY.fullmatch(directory.parent.name):
        return match[1].casefold()
    return ""
