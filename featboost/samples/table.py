"""The table of samples: one row for each image, tile of a slide, or slice of a volume."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from featboost.images import WHOLE, Location
from featboost.samples.normalization import normalize_key
from featboost.samples.schema import StudySchema, merge_schemas

StringArray = NDArray[np.object_]
IndexArray = NDArray[np.intp]
GroupIdArray = NDArray[np.int64]
HashArray = NDArray[np.uint64]

NOT_SEARCHED = -1
# The absolute paths of an image's masks, one per line.
MASK_COLUMN = "(mask)"
ARRAY_FIELDS = (
    "paths",
    "labels",
    "splits",
    "coords",
    "hashes",
    "stamps",
    "duplicate_groups",
    "seen",
    "identities",
)


class GroupIdSource(StrEnum):
    """The source of an id, in order of precedence. Rows that share an id of any source are linked."""

    PATTERN = "pattern"  # The option `group_pattern`.
    LABELS = "labels"  # A table of the option `labels`.
    MANIFEST = "manifest"
    DICOM = "dicom"
    NAME = "name"  # An explicit patient id in a file name.
    DIRECTORY = "folder"
    NAME_PART = "name-part"  # A part that several file names share.
    SLIDE = "slide"
    VOLUME = "volume"
    NEAR_DUPLICATES = "copies"  # Found by an audit or before an export.
    # The remaining sources only link rows, and are never displayed.
    PATIENT_COLUMN = (
        "patient-column"  # A table's patient ids, where its `group` column outranks them.
    )
    DICOM_FILES = "dicom-files"
    DICOM_NORMALIZED = "dicom-normalized"  # The pseudonym of a PatientID's `normalize_id` key.
    RECORDED_LINKS = "earlier"  # The links before rows were excluded or exported.


STATED_SOURCES = tuple(GroupIdSource)[:3]
PATIENT_SOURCES = tuple(GroupIdSource)[:7]
_DISPLAYED_SOURCES = tuple(GroupIdSource)[:10]


class Tiling(Struct, frozen=True):
    """How a slide was tiled. An unknown number is 0.

    `side` is a tile's edge length in the `unit` of its coordinates, which is "none" if they only
    index the tiles. `pixels` is the edge length as read. `mpp` is the microns per level-0 pixel,
    and `is_given` is true if the user supplied it.
    """

    side: float
    pixels: int
    mpp: float
    unit: Literal["px", "um", "none"] = "px"
    is_given: bool = False


def make_string_array(values: Iterable[str]) -> StringArray:
    """Return `values` as an array of Python strings."""
    return np.array(list(values), dtype=object)


def make_blank_array(count: int) -> StringArray:
    """Return an array of `count` empty strings."""
    return np.full(count, "", object)


@dataclass(frozen=True, eq=False)
class Samples:
    """Columns of equal length, in which an empty string is a missing value.

    Attributes
    ----------
    root, paths
        Paths use forward slashes, and are relative to `root` unless they are absolute.
    labels, splits
        A split is "train", "valid" or "test".
    coords
        A tile's level-0 x and y, or a slice's index and a y below −1.
    hashes, stamps
        The hash of each file that has been read; and its size and two change times, which let a
        second run skip the hashing.
    duplicate_groups
        The near-duplicate group, or `NOT_SEARCHED`.
    seen
        Whether the extractor's weights were trained on the image or on a near-duplicate of it.
    identities
        The content hash of each image, slide or volume, from `identity.assign_identities`.
    ids, columns
        The group ids of each source, and the other columns of the samples' tables.
    source, notes
        The directory or manifest that was named, and messages about what was excluded from it.
    tilings, previews
        For each slide, its tiling and a JPEG of its retained tiles. No store holds the previews.
    grades
        The order of ordinal classes.
    schema, training_schema
        What has been inferred about these samples, and the schema of a model that they are a cohort
        for. No store holds the latter.
    """

    root: str
    paths: StringArray
    labels: StringArray
    splits: StringArray
    coords: NDArray[np.int64]
    hashes: StringArray
    stamps: NDArray[np.int64]
    duplicate_groups: GroupIdArray
    seen: NDArray[np.bool_]
    identities: HashArray
    ids: Mapping[GroupIdSource, StringArray] = field(default_factory=dict)
    columns: Mapping[str, StringArray] = field(default_factory=dict)
    source: str = ""
    notes: tuple[str, ...] = ()
    tilings: Mapping[str, Tiling] = field(default_factory=dict)
    previews: Mapping[str, bytes] = field(default_factory=dict)
    grades: tuple[str, ...] = ()
    schema: StudySchema = field(default_factory=StudySchema)
    training_schema: StudySchema | None = None

    @classmethod
    def from_paths(
        cls,
        root: str,
        paths: Iterable[str],
        *,
        labels: Iterable[str] | None = None,
        splits: Iterable[str] | None = None,
        hashes: Iterable[str] | None = None,
    ) -> Self:
        """Return a row for each whole image in `paths`."""
        path_array = make_string_array(paths)
        count = len(path_array)

        def make_column(values: Iterable[str] | None) -> StringArray:
            return make_blank_array(count) if values is None else make_string_array(values)

        return cls(
            root=root,
            paths=path_array,
            labels=make_column(labels),
            splits=make_column(splits),
            coords=np.full((count, 2), WHOLE),
            hashes=make_column(hashes),
            stamps=np.zeros((count, 3), np.int64),
            duplicate_groups=np.full(count, NOT_SEARCHED),
            seen=np.zeros(count, bool),
            identities=np.zeros(count, np.uint64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts` under the first's root, without near-duplicate groups."""

        def concatenate_columns[K](mappings: list[Mapping[K, StringArray]]) -> dict[K, StringArray]:
            pairs = list(zip(mappings, map(len, parts), strict=True))
            return {
                key: np.concatenate(
                    [mapping.get(key, make_blank_array(count)) for mapping, count in pairs]
                )
                for key in dict.fromkeys(key for mapping in mappings for key in mapping)
            }

        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAY_FIELDS
        }
        arrays["duplicate_groups"][:] = NOT_SEARCHED
        return replace(
            parts[0],
            **arrays,
            ids=concatenate_columns([part.ids for part in parts]),
            columns=concatenate_columns([part.columns for part in parts]),
            tilings={path: tiling for part in parts for path, tiling in part.tilings.items()},
            schema=merge_schemas([part.schema for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, rows: IndexArray | NDArray[np.bool_] | list[int] | slice) -> Self:
        """Return the rows that the NumPy index `rows` selects."""
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in ARRAY_FIELDS},
            ids={source: ids[rows] for source, ids in self.ids.items()},
            columns={name: column[rows] for name, column in self.columns.items()},
        )

    def assign_ids(self, source: GroupIdSource, ids: Iterable[str]) -> Self:
        """Return a copy with `ids` for `source`. If all are blank, the source is removed."""
        all_ids = {**self.ids, source: make_string_array(ids)}
        return replace(
            self, ids={key: all_ids[key] for key in GroupIdSource if any(all_ids.get(key, ()))}
        )

    def assign_columns(self, columns: Mapping[str, StringArray]) -> Self:
        """Return a copy with `columns`, which replace those of the same header in any case."""
        new_keys = set(map(normalize_key, columns))
        retained_columns = {
            name: column
            for name, column in self.columns.items()
            if normalize_key(name) not in new_keys
        }
        return replace(self, columns={**retained_columns, **columns})

    def update_schema(self, **fields: object) -> Self:
        """Return a copy whose schema has these `fields`."""
        return replace(self, schema=structs.replace(self.schema, **fields))

    def add_note(self, note: str) -> Self:
        """Return a copy with `note` among its notes."""
        return self if note in self.notes else replace(self, notes=(*self.notes, note))

    def is_equal(self, other: Self) -> bool:
        """Return whether a store of `other` would hold the same samples."""

        def get_metadata(samples: Samples) -> tuple[object, ...]:
            fields = (samples.root, samples.source, samples.schema, samples.notes, samples.tilings)
            return (*fields, *samples.ids, *samples.columns)

        def list_arrays(samples: Samples) -> list[NDArray[np.generic]]:
            arrays = [getattr(samples, name) for name in ARRAY_FIELDS]
            return [*arrays, *samples.ids.values(), *samples.columns.values()]

        return get_metadata(self) == get_metadata(other) and all(
            map(np.array_equal, list_arrays(self), list_arrays(other), strict=True)
        )

    def get_file_path(self, row: int) -> str:
        """Return the path of a row's file on this machine."""
        return os.path.join(self.root, self.paths[row])

    def merge_root_into_paths(self) -> Self:
        """Return a copy with `root` in each path, so that it can be joined with other roots' rows."""
        join_root = partial(os.path.join, self.root)
        merged = replace(
            self,
            root="",
            paths=make_string_array(map(join_root, self.paths)),
            tilings={join_root(path): tiling for path, tiling in self.tilings.items()},
        )
        names = (name and join_root(name) for name in self.ids.get(GroupIdSource.VOLUME, ()))
        return merged.assign_ids(GroupIdSource.VOLUME, names)

    def get_locations(self) -> list[Location]:
        """Return the location of each row's image in its file, for `read_pixels`."""
        given_mpps = {path: tiling.mpp for path, tiling in self.tilings.items() if tiling.is_given}
        locations = [
            [*coordinates, given_mpps[path]] if path in given_mpps else coordinates
            for path, coordinates in zip(self.paths.tolist(), self.coords.tolist(), strict=True)
        ]
        for location, masks in zip(locations, self.columns.get(MASK_COLUMN, ()), strict=False):
            if location[1] == WHOLE:
                location += masks.splitlines()
        return locations

    def get_row_keys(self) -> list[tuple[str, int, int]]:
        """Return the path and coordinates that identify each row across stores."""
        return list(zip(self.paths.tolist(), *self.coords.T.tolist(), strict=True))

    def get_preferred_ids(self, sources: Iterable[GroupIdSource]) -> StringArray:
        """Return each row's id from the first of `sources` that has one."""
        preferred_ids = make_blank_array(len(self))
        for source in sources:
            if source in self.ids:
                preferred_ids = np.where(preferred_ids == "", self.ids[source], preferred_ids)
        return preferred_ids

    @cached_property
    def groups(self) -> StringArray:
        """Each row's patient, slide or near-duplicate set. Splits use `compute_leakage_groups`."""
        return self.get_preferred_ids(_DISPLAYED_SOURCES)

    @cached_property
    def patients(self) -> StringArray:
        """Each row's patient id."""
        return self.get_preferred_ids(PATIENT_SOURCES)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The distinct labels, in the order of `grades` or else sorted."""
        labels = set(self.labels) - {""}
        return tuple(name for name in self.grades or sorted(labels) if name in labels)

    @cached_property
    def class_indices(self) -> IndexArray:
        """Each row's index in `classes`, or -1 if it has no label."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([indices.get(label, -1) for label in self.labels], np.intp)

    @property
    def is_searched(self) -> bool:
        """Whether near-duplicates were searched for."""
        return bool((self.duplicate_groups != NOT_SEARCHED).all())

    @property
    def is_tile(self) -> NDArray[np.bool_]:
        """Whether each row is a part of a slide or a volume."""
        return self.coords[:, 0] != WHOLE

    @property
    def is_slice(self) -> NDArray[np.bool_]:
        """Whether each row is a slice of a volume."""
        return self.coords[:, 1] < WHOLE

    @property
    def names(self) -> StringArray:
        """Each row's path or, for a DICOM series, the name that its files share."""
        volumes = self.ids.get(GroupIdSource.VOLUME)
        return self.paths if volumes is None else np.where(volumes == "", self.paths, volumes)

    @property
    def file_starts(self) -> IndexArray:
        """The first row of each image, slide or volume, whose rows are contiguous."""
        names = self.names
        is_continuation = self.is_tile[1:] & (names[1:] == names[:-1])
        return np.flatnonzero(np.concatenate([[True], ~is_continuation]))
