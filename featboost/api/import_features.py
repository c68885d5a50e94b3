"""`featboost import`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from featboost.api.options import build_recipe
from featboost.api.output_paths import STORE_DIRECTORY, make_slug
from featboost.config import Recipe
from featboost.keywords import ImportKeywords
from featboost.samples.bags import FileIndex
from featboost.samples.clinical_tables import join_tables
from featboost.samples.directory_ids import assign_path_ids
from featboost.samples.filename_ids import assign_filename_ids
from featboost.samples.label_columns import defer_label_columns, resolve_label_columns
from featboost.samples.stored_columns import prepare_for_store
from featboost.samples.table import GroupIdSource, Samples, make_string_array
from featboost.store import FeatureStore, write_store
from featboost.store.lock import lock_store
from featboost.store.slide_import import read_slide_files
from featboost.system import StrPath, require_new_path


def import_features(
    folder: StrPath, *, output: StrPath | None = None, **options: Unpack[ImportKeywords]
) -> FeatureStore:
    """Build a store from per-slide feature files: CLAM's, TRIDENT's, STAMP's, .pt, .npy or .npz.

    Parameters
    ----------
    folder : path
        The directory of feature files, which is searched recursively.
    output : path, optional
        The default is features/FOLDER-imported.h5.
    **options
        The flags of `featboost import`, such as `labels` and `group_pattern`.

    Returns
    -------
    FeatureStore

    Examples
    --------
    >>> directory = featboost.export(featboost.extract("tiles"), output="per-slide")
    >>> len(featboost.import_features(directory, labels=directory / "labels.csv"))
    90
    """
    recipe = build_recipe(options, ImportKeywords)
    recipe = defer_label_columns(recipe, resolve_label_columns(recipe))
    directory = Path(folder)
    path = Path(output or STORE_DIRECTORY / f"{make_slug(directory.resolve().name)}-imported.h5")
    require_new_path(path)
    imported = read_slide_files(
        directory, recipe.data.slide_mpp, recipe.data.skip_bad, recipe.labels.tables
    )
    files = FileIndex.from_samples(replace(imported.samples, source=imported.samples.root))
    slides = _assign_labels_and_ids(files.samples, imported.exported_groups, recipe)
    slides = prepare_for_store(slides, recipe, None)
    samples = replace(files, samples=slides).expand(imported.samples)
    with lock_store(path):
        write_store(require_new_path(path), samples, imported.card, imported.blocks)
    return FeatureStore(path)


def _assign_labels_and_ids(slides: Samples, exported_groups: list[str], recipe: Recipe) -> Samples:
    slides = slides.update_schema(label_source="none")
    slides = assign_filename_ids(slides, recipe.data.group_pattern)
    if recipe.labels.tables:
        slides = join_tables(slides, recipe.labels.tables, recipe.data, ())
        table_ids = slides.get_preferred_ids([GroupIdSource.LABELS])
        # An exported table names groups, which must not replace the patient ids in the files.
        is_patient_id = (table_ids != "") & (table_ids != make_string_array(exported_groups))
        file_ids = slides.get_preferred_ids([GroupIdSource.MANIFEST])
        # They become the store's own ids, to which a later `labels` adds.
        patient_ids = np.where(is_patient_id, table_ids, file_ids)
        slides = slides.assign_ids(GroupIdSource.MANIFEST, patient_ids)
        slides = slides.assign_ids(GroupIdSource.LABELS, ())
    return assign_path_ids(slides, recipe.data.group_pattern)
