"""From a directory, a manifest, a DataFrame or one image to the table of samples."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from featboost.config import DataOptions, PixelOptions
from featboost.errors import FeatboostError, format_list
from featboost.samples.column_request import check_names_no_columns
from featboost.samples.directory_ids import assign_cohort_directories, assign_path_ids
from featboost.samples.directory_layout import read_directory
from featboost.samples.file_inspection import inspect_files
from featboost.samples.manifests import read_manifest
from featboost.samples.regions_of_interest import apply_annotations, apply_masks
from featboost.samples.schema import StudySchema
from featboost.samples.table import Samples
from featboost.samples.table_reader import DATAFRAME_NAME, TABLE_SUFFIXES
from featboost.system import StrPath

if TYPE_CHECKING:
    from pandas import DataFrame

_DEFAULT_OPTIONS = DataOptions()
_DEFAULT_PIXELS = PixelOptions()
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_WRONG_INPUT_MESSAGES = {
    ".h5": "a store, and images are needed here.\nTo fit a classifier on it, use `featboost classify`.",
    ".featboost": "a model, and images are needed here.\nUse it as: featboost predict MODEL IMAGES",
}
# Python decodes the bytes of a name that are not valid UTF-8 as surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")


def find_samples(
    source: StrPath | DataFrame,
    options: DataOptions = _DEFAULT_OPTIONS,
    pixels: PixelOptions = _DEFAULT_PIXELS,
    *,
    ids: bool = True,
    needs_labels: bool = True,
    columns: Collection[str] | None = None,
    training_schema: StudySchema | None = None,
) -> Samples:
    """Return the samples of a directory, a manifest or one image, with their inferred schema.

    A slide or a volume gives many rows. A file that cannot be opened keeps its row, so that
    `read_pixels` reports it with the other unreadable files.

    Parameters
    ----------
    source : path or DataFrame
    options : DataOptions
    pixels : PixelOptions
    ids : bool
        Whether to look for patient ids in DICOM headers and in paths.
    needs_labels : bool
        If false, a manifest may lack the label column and the group column that `options` name.
    columns : collection of str, optional
        The other columns to read, where a manifest has them. The default is all.
    training_schema : StudySchema, optional
        The schema of a model that the samples are a cohort for.

    Returns
    -------
    Samples

    Examples
    --------
    >>> from featboost.samples import find_samples
    >>> samples = find_samples("tiles")
    >>> len(samples), samples.schema.label_source
    (90, 'directories')
    """
    path = _resolve_source(source) if isinstance(source, str | os.PathLike) else source
    if columns is not None and pixels.mask_column:
        columns = (*columns, pixels.mask_column)
    if not isinstance(path, str) or (
        path.lower().endswith(TABLE_SUFFIXES) and not os.path.isdir(path)
    ):
        samples = read_manifest(
            path,
            options,
            needs_labels=needs_labels,
            columns=columns,
            training_schema=training_schema,
        )
    elif os.path.isdir(path):
        samples = read_directory(path)
    else:
        samples = Samples.from_paths(os.path.dirname(path), [os.path.basename(path)])
        samples = samples.update_schema(label_source="none")
    name = path if isinstance(path, str) else DATAFRAME_NAME
    if needs_labels and not samples.schema.path_column:
        check_names_no_columns(options, name)
    samples = replace(samples, source=name, training_schema=training_schema)
    _check_names(samples)
    samples = inspect_files(samples, options, pixels, ids)
    samples = apply_annotations(apply_masks(samples, options, pixels), options, needs_labels)
    if not ids:
        return samples
    return assign_cohort_directories(assign_path_ids(samples, options.group_pattern), needs_labels)


def _resolve_source(source: StrPath) -> str:
    """Return the absolute path of `source`, which must exist and may hold images."""
    name = os.fspath(source)
    path = os.path.abspath(os.path.expanduser(name))
    if not name or not os.path.exists(path):
        raise FeatboostError(
            f"{name or 'An empty path'} does not exist.\n"
            "Give a directory of images, a manifest or one image."
        )
    if os.path.isdir(path):
        return path
    if path.lower().endswith(_ARCHIVE_SUFFIXES):
        raise FeatboostError(f"{name} is an archive.\nUnpack it, and give the directory.")
    if message := _WRONG_INPUT_MESSAGES.get(os.path.splitext(path)[1].lower()):
        raise FeatboostError(f"{name} is {message}")
    return path


def _check_names(samples: Samples) -> None:
    """Reject names that are not UTF-8, which stores and reports cannot hold."""
    paths = (samples.root, *samples.paths)
    if invalid_paths := [path for path in paths if not path.isascii() and _SURROGATE.search(path)]:
        raise FeatboostError(
            f"These names are not valid UTF-8: {format_list(map(ascii, invalid_paths))}.\n"
            "Rename them."
        )
