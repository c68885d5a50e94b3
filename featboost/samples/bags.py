"""Bags: the tiles of a slide, the slices of a volume, or all of a patient's images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.images import WHOLE
from featboost.samples.class_severity import find_negative_class
from featboost.samples.leakage_groups import compute_sample_ranks, find_connected_components
from featboost.samples.normalization import (
    check_id_spellings,
    normalize_column,
    normalize_id,
    normalize_key,
)
from featboost.samples.stored_columns import get_column
from featboost.samples.survival import EVENT_COLUMN
from featboost.samples.table import (
    GroupIdSource,
    IndexArray,
    Samples,
    StringArray,
    make_string_array,
)


@dataclass(frozen=True, eq=False)
class FileIndex:
    """One row for each file of a table that may have millions of tiles.

    File `i` has the table's rows `starts[i] : starts[i] + sizes[i]`.
    """

    samples: Samples
    starts: IndexArray
    sizes: IndexArray

    @classmethod
    def from_samples(cls, tiles: Samples) -> Self:
        """Index `tiles`. Files with near-duplicate tiles or slices are near-duplicates themselves."""
        is_continuation = tiles.is_tile[1:] & (tiles.paths[1:] == tiles.paths[:-1])
        if tiles.schema.label_source == "regions":
            is_continuation &= tiles.labels[1:] == tiles.labels[:-1]
        if tiles.is_slice.any():
            # Each time point of a file is an entry of its own.
            names = tiles.names
            is_continuation &= names[1:] == names[:-1]
        starts = np.flatnonzero(np.r_[True, ~is_continuation])
        sizes = np.diff(starts, append=len(tiles))
        if not is_continuation.any():
            return cls(tiles, starts, sizes)
        files = replace(tiles.subset(starts), seen=np.logical_or.reduceat(tiles.seen, starts))
        if tiles.is_searched:
            file_indices = np.repeat(np.arange(len(starts)), sizes)
            _, first_rows, group_indices = np.unique(
                tiles.duplicate_groups, return_index=True, return_inverse=True
            )
            linked_files = file_indices[first_rows[group_indices]]
            is_link = linked_files != file_indices
            groups = find_connected_components(
                len(starts), file_indices[is_link], linked_files[is_link]
            )
            files = replace(files, duplicate_groups=groups)
        return cls(files, starts, sizes)

    def subset(self, rows: IndexArray) -> Self:
        """Return the files at the indices `rows`."""
        return type(self)(self.samples.subset(rows), self.starts[rows], self.sizes[rows])

    @property
    def rows(self) -> IndexArray:
        """The table's row indices, file by file."""
        return concatenate_ranges(self.starts, self.sizes)

    def expand(self, tiles: Samples) -> Samples:
        """Return these files' rows of `tiles`, with the files' labels, ids and columns."""
        if (self.sizes == 1).all():
            return self.samples
        expanded = self.samples.subset(np.repeat(np.arange(len(self.sizes)), self.sizes))
        rows = self.rows
        return replace(expanded, coords=tiles.coords[rows], hashes=tiles.hashes[rows])


@dataclass(frozen=True, eq=False)
class BagIndex:
    """`files` ordered by bag, with the index of each bag's first file and the bags' names."""

    files: FileIndex
    start_indices: IndexArray
    names: StringArray

    @classmethod
    def from_files(cls, files: FileIndex, by_patient: bool) -> Self:
        """Make a bag of each slide, volume or image, or with `by_patient`, of each patient."""
        samples = files.samples
        if not by_patient:
            return cls(files, samples.file_starts, samples.names[samples.file_starts])
        has_patient = samples.patients != ""
        names = np.where(has_patient, samples.patients, samples.names)
        keys = np.where(has_patient, _compute_patient_keys(samples), names)
        _, first_rows, bag_indices = np.unique(keys, return_index=True, return_inverse=True)
        # Bags are ordered by their first files, so files that are already grouped keep their order.
        first_row_by_file = first_rows[bag_indices]
        first_rows, file_counts = np.unique(first_row_by_file, return_counts=True)
        ordered_files = files.subset(np.argsort(first_row_by_file, kind="stable"))
        return cls(ordered_files, file_counts.cumsum() - file_counts, names[first_rows])

    def __len__(self) -> int:
        return len(self.start_indices)

    @cached_property
    def sizes(self) -> IndexArray:
        """The instance count of each bag."""
        return np.add.reduceat(self.files.sizes, self.start_indices)

    @cached_property
    def file_counts(self) -> IndexArray:
        """The file count of each bag."""
        return np.diff(self.start_indices, append=len(self.files.sizes))

    @cached_property
    def bag_of_file(self) -> IndexArray:
        """The bag index of each file."""
        return np.repeat(np.arange(len(self)), self.file_counts)

    def get_files(self, bags: IndexArray) -> FileIndex:
        """Return the files of the bags at the indices `bags`."""
        return self.files.subset(
            concatenate_ranges(self.start_indices[bags], self.file_counts[bags])
        )

    def build_table(
        self, by_patient: bool, consistent_columns: Sequence[str], source: str
    ) -> Samples:
        """Return one row per bag. A patient's files must agree in `consistent_columns` and split."""
        files = self.files.samples
        rows = self.start_indices
        if by_patient:
            rows = np.lexsort((compute_sample_ranks(files), self.bag_of_file))[self.start_indices]
        bags = replace(files.subset(rows), paths=self.names, coords=np.full((len(self), 2), WHOLE))
        if not by_patient:
            return bags
        for name in consistent_columns:
            column = get_column(files, name, source)
            description = "events" if name == EVENT_COLUMN else f"values of '{name}'"
            values = self._get_consistent_values(column, f"{description} in {source}")
            bags = bags.assign_columns({name: values})
        if unassigned_count := int((bags.patients == "").sum()):
            bags = bags.add_note(
                f"Each a bag of its own, having no patient id: {format_count(unassigned_count, 'file')}."
            )
        return replace(
            bags, splits=self._get_consistent_values(files.splits, f"splits in {source}")
        )

    def assign_labels(self, bags: Samples, allow_negative_class: bool, source: str) -> Samples:
        """Give each patient the label of its files.

        With `allow_negative_class`, a class whose whole name means healthy yields to one other.
        Any other conflict is an error.
        """
        files = self.files.samples
        check_id_spellings(files.patients, files.labels, source)
        negative_class = find_negative_class(files.classes) if allow_negative_class else None
        is_negative = files.labels == negative_class
        positive_labels = self._get_consistent_values(
            np.where(is_negative, "", files.labels), f"labels in {source}"
        )
        if negative_class is None:
            return replace(bags, labels=positive_labels)
        has_negative = np.bincount(self.bag_of_file, is_negative) > 0
        if mixed_count := int((has_negative & (positive_labels != "")).sum()):
            bags = bags.add_note(
                f"Given their positive label, though some images are {negative_class}: "
                f"{format_count(mixed_count, 'patient')}."
            )
        return replace(
            bags, labels=np.where(positive_labels == "", negative_class, positive_labels)
        )

    def _get_consistent_values(self, column: StringArray, description: str) -> StringArray:
        """Return each bag's cell in `column`: the first that is not missing. The others must agree."""
        cells = column.tolist()
        keys = {cell: normalize_key(value) for cell, value in normalize_column(cells).items()}
        bag_cells = [cells[start] for start in self.start_indices.tolist()]
        for bag, cell in zip(self.bag_of_file.tolist(), cells, strict=True):
            bag_key = keys[bag_cells[bag]]
            if not bag_key:
                bag_cells[bag] = cell or bag_cells[bag]
            elif keys[cell] and keys[cell] != bag_key:
                raise FeatboostError(
                    f"The images of {self.names[bag]} have different {description}: "
                    f"{format_list((bag_cells[bag], cell))}.\n"
                    f"Give each patient one value, or omit {Option('bags', 'group')}."
                )
        return make_string_array(bag_cells)


def _compute_patient_keys(samples: Samples) -> StringArray:
    """Return each row's normalized patient id. That of a DICOM id was hashed at extraction."""
    dicom_ids = samples.get_preferred_ids([GroupIdSource.DICOM])
    normalized_ids = samples.get_preferred_ids([GroupIdSource.DICOM_NORMALIZED])
    pairs = zip(dicom_ids, normalized_ids, strict=True)
    aliases = {dicom_id: normalized_id for dicom_id, normalized_id in pairs if normalized_id}
    return make_string_array(normalize_id(aliases.get(name, name)) for name in samples.patients)


def check_has_patients(files: Samples) -> None:
    """Reject several files without patient ids, where each bag must be a patient."""
    if not files.patients.any() and len(files.file_starts) > 1:
        raise FeatboostError(
            f"With {Option('bags', 'group')} a bag is a patient, and {files.source or 'this input'} "
            "names none.\nGive a directory for each patient, a manifest with a patient column, or "
            f"{Option('group_pattern')}."
        )


def concatenate_ranges(starts: IndexArray, sizes: IndexArray) -> IndexArray:
    """Return the concatenation of `range(start, start + size)` for each start and size."""
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
