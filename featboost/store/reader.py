"""The public interface of a store."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from featboost.config import SplitOptions
from featboost.errors import FeatboostError, import_extra
from featboost.lazy_types import DataFrame
from featboost.samples import StringArray
from featboost.samples.folds import Fold
from featboost.samples.table import HashArray, IndexArray
from featboost.store.card import Features
from featboost.store.hdf5 import (
    CHUNK_ROWS,
    open_store_file,
    parse_header,
    read_hash_column,
    read_samples,
    read_skipped_files,
)
from featboost.store.hdf5_io import read_text_attribute
from featboost.system import StrPath, write_atomically

_BLOCK_ROWS = 4096


class FeatureStore:
    """The features of a set of images, with their paths, labels and groups.

    Parameters
    ----------
    path : path
        A file that `extract`, `merge` or `import_features` wrote.

    Attributes
    ----------
    features : ndarray of shape (n_rows, n_features)
        float32, read on first access.
    paths, labels, groups, splits : ndarray of str
        One value per row; "" means not given.

    Examples
    --------
    >>> store = featboost.FeatureStore(featboost.extract("tiles").path)
    >>> store.features.shape
    (90, 1216)
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        with open_store_file(self.path) as file:
            self.header = parse_header(file, self.path)
            self.samples = read_samples(file, self.header)
            self.skipped = read_skipped_files(file)
        self.card = self.header.card
        self.shard = self.header.shard
        self.versions = self.header.versions

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"FeatureStore({str(self.path)!r})"

    @cached_property
    def features(self) -> Features:
        """The features of all rows, read on first access."""
        return self.read(np.arange(len(self)))

    @property
    def paths(self) -> StringArray:
        return self.samples.paths

    @property
    def labels(self) -> StringArray:
        return self.samples.labels

    @property
    def groups(self) -> StringArray:
        """Each row's patient or slide id, if known. `folds` also joins near-duplicates."""
        return self.samples.groups

    @property
    def splits(self) -> StringArray:
        return self.samples.splits

    @property
    def coords(self) -> NDArray[np.int64]:
        return self.samples.coords

    @property
    def duplicate_groups(self) -> NDArray[np.int64]:
        """Each row's near-duplicate group, or -1 if the search was disabled."""
        return self.samples.duplicate_groups

    def read(self, rows: IndexArray) -> Features:
        """Read the features of `rows` without loading the other rows.

        Parameters
        ----------
        rows : ndarray of int
            Row indices in any order.

        Returns
        -------
        ndarray of shape (len(rows), n_features)

        Examples
        --------
        >>> import numpy as np
        >>> featboost.extract("tiles").read(np.array([7, 0])).shape
        (2, 1216)
        """
        features = np.empty((len(rows), self.card.network.n_features), np.float32)
        if not len(rows):
            return features
        order = np.argsort(rows, kind="stable")
        sorted_rows = rows[order]
        # Nearby rows are read as one slice, which never crosses a multiple of `_BLOCK_ROWS`.
        is_gap = (np.diff(sorted_rows) > 4 * CHUNK_ROWS) | (np.diff(sorted_rows // _BLOCK_ROWS) > 0)
        with self._open_file() as file:
            dataset = file["features"]
            for output_rows in np.split(order, np.flatnonzero(is_gap) + 1):
                stored_rows = rows[output_rows]
                source = np.s_[stored_rows[0] : stored_rows[-1] + 1]
                if (np.diff(output_rows) == 1).all() and (np.diff(stored_rows) == 1).all():
                    destination = np.s_[output_rows[0] : output_rows[-1] + 1]
                    dataset.read_direct(features, source, destination)
                else:
                    features[output_rows] = dataset[source][stored_rows - stored_rows[0]]
        return features

    @cached_property
    def pixel_hashes(self) -> HashArray:
        """The hash of each row's network input, or 0 if it is not recorded."""
        with self._open_file() as file:
            return read_hash_column(file, "pixel_hashes")

    def folds(self, folds: int = SplitOptions().folds, seed: int = 0) -> list[Fold]:
        """Return grouped, stratified folds for scikit-learn's `cv=`.

        They equal the folds of a grouped run with the same `seed`. No patient or near-duplicate
        group is in both sets of a fold, and unlabelled rows are in neither. A store that
        `classify` cannot split without bias raises the same error here.

        Parameters
        ----------
        folds : int
        seed : int

        Returns
        -------
        list of (train_indices, test_indices)

        Examples
        --------
        >>> from sklearn.model_selection import cross_val_score
        >>> store = featboost.extract("tiles")
        >>> len(cross_val_score(featboost.make_head(), store.features, store.labels, cv=store.folds()))
        5
        """
        from featboost.samples.table_folds import make_table_folds

        return make_table_folds(self.samples, folds, seed, str(self.path))

    def check(self) -> None:
        """Verify the checksums of all features. Raise FeatboostError if the store is corrupt.

        Examples
        --------
        >>> featboost.extract("tiles").check()
        """
        with self._open_file() as file:
            for start in range(0, len(self), _BLOCK_ROWS):
                file["features"][start : start + _BLOCK_ROWS]

    def to_dataframe(self) -> DataFrame:
        """Return one row per image, tile or slice.

        Returns
        -------
        pandas.DataFrame
            With columns path, label, group, duplicate_group, split, x and y (for tiles), f0, f1, ...

        Examples
        --------
        >>> featboost.extract("tiles").to_dataframe().shape
        (90, 1221)
        """
        import pandas

        metadata = {
            "path": self.paths,
            "label": self.labels,
            "group": self.groups,
            "duplicate_group": self.duplicate_groups,
            "split": self.splits,
        }
        if self.samples.is_tile.any():
            metadata |= {"x": self.coords[:, 0], "y": self.coords[:, 1]}
        names = [f"f{index}" for index in range(self.features.shape[1])]
        features = pandas.DataFrame(self.features, columns=names)
        return pandas.concat([pandas.DataFrame(metadata), features], axis=1)

    def to_parquet(self, path: StrPath) -> None:
        """Write the columns of `to_dataframe` as a Parquet file.

        Parameters
        ----------
        path : path

        Examples
        --------
        >>> featboost.extract("tiles").to_parquet("tiles.parquet")
        """
        import_extra("pyarrow", "tables")
        with write_atomically(path) as temporary_path:
            self.to_dataframe().to_parquet(temporary_path, index=False)

    @contextmanager
    def _open_file(self) -> Iterator[h5py.File]:
        with open_store_file(self.path) as file:
            if read_text_attribute(file, "id") != self.header.file_id:
                raise FeatboostError(f"{self.path} was replaced while in use.\nRerun the command.")
            yield file
