"""Finding the samples of an external cohort that a model was trained on."""

from dataclasses import replace

import numpy as np

from featboost.config import DataOptions, Recipe
from featboost.duplicates.thumbnail_cache import ThumbnailCache
from featboost.errors import BadImageError, FeatboostError, Option, format_count, format_list
from featboost.execution import ExecutionContext
from featboost.extraction.training_overlap import assign_duplicate_groups, mark_training_overlap
from featboost.model import Model
from featboost.samples import Samples
from featboost.samples.bags import FileIndex
from featboost.samples.column_names import PATIENT_HEADERS, is_same_column, match_header_patterns
from featboost.samples.identity import is_known_content
from featboost.samples.labels import apply_label_options
from featboost.samples.pseudonyms import compute_key_fingerprint
from featboost.samples.table import PATIENT_SOURCES, GroupIdSource
from featboost.store.card import IMPORTED


def mark_known_samples(model: Model, samples: Samples, recipe: Recipe, source: str) -> Samples:
    """Set `seen` for exact copies of training samples, and for training patients. No image is read."""
    is_seen = samples.seen.copy()
    for hashes in _get_training_hashes(model).values():
        is_seen |= is_known_content(samples, hashes)
    if model.provenance:
        files = FileIndex.from_samples(samples)
        labelled = apply_label_options(files.samples, recipe.labels, recipe.data, source)
        is_seen |= np.repeat(model.provenance.is_training_patient(labelled), files.sizes)
    return replace(samples, seen=is_seen)


def mark_near_duplicates(
    model: Model,
    samples: Samples,
    recipe: Recipe,
    context: ExecutionContext,
    thumbnails: ThumbnailCache | None = None,
) -> Samples:
    """Set `seen` for near-duplicates of training images, and group those within the cohort."""
    is_imported = model.card.extractors[0].network.backbone == IMPORTED
    if is_imported or not recipe.data.grouping or samples.seen.all():
        return samples
    notes = []
    try:
        for name, hashes in _get_training_hashes(model).items():
            samples, search_notes = mark_training_overlap(
                samples, hashes, name, recipe.pixels, context, thumbnails
            )
            notes += search_notes
        if not samples.is_searched:
            samples = assign_duplicate_groups(samples, recipe.pixels, context, thumbnails)
    except BadImageError:
        notes.append(
            "The store's images are not available, so only exact copies of training images are "
            "recognised."
        )
    return replace(samples, notes=(*samples.notes, *notes))


def check_overlap_is_detectable(
    model: Model, files: Samples, recipe: Recipe, source: str
) -> str | None:
    """Raise an error if any of `files` could be a training patient's without being marked `seen`.

    If the recipe allows that, return the cause instead.
    """
    obstacle = _find_obstacle(model, files.subset(~files.seen), source)
    if obstacle is None and recipe.data.group_column == DataOptions().group_column:
        obstacle = _find_id_column_mismatch(model, files, source)
    if obstacle is None:
        return None
    cause, hint = obstacle
    if recipe.split.allow_unchecked_overlap:
        return cause
    raise FeatboostError(
        f"Overlap with the model's training patients cannot be checked. {cause}\n{hint} If you know "
        f"that the cohort is independent, pass {Option('allow_unchecked_overlap', True)}."
    )


def _find_obstacle(model: Model, files: Samples, source: str) -> tuple[str, str] | None:
    """Return why the patients of `files` cannot be compared with the model's, and the fix."""
    provenance = model.provenance
    if provenance is None:
        return (
            "The model is of format version 1, which does not record its training samples.",
            "Fit it again with `featboost classify`.",
        )
    if not provenance.has_patients or not len(files):
        return None
    if len(paths := files.paths[files.patients == ""]):
        return (
            f"The model was trained with patient ids, and {source} has none for "
            f"{format_count(len(paths), 'file')}: {format_list(paths, 3)}.",
            f"Provide them with {Option('group_column')}, {Option('labels')} or "
            f"{Option('group_pattern')}.",
        )
    # DICOM ids are hashed when a store is extracted, and other ids when they are used.
    schema = model.card.training_schema
    fingerprints = {schema.key_fingerprint, files.schema.key_fingerprint}
    cohort_sources = files.ids.keys() & set(PATIENT_SOURCES)
    is_dicom_only = {*schema.id_sources, *cohort_sources} == {GroupIdSource.DICOM}
    if not (is_dicom_only and all(fingerprints)):
        fingerprints |= {provenance.key, compute_key_fingerprint()}
    if len(fingerprints - {""}) > 1:
        return (
            f"The patient ids of the model and of {source} are hashed under different keys.",
            "Set FEATBOOST_KEY to the key that the model was made with, and extract any DICOM "
            "store under that key.",
        )
    return None


def _find_id_column_mismatch(model: Model, files: Samples, source: str) -> tuple[str, str] | None:
    """Detect a cohort that lacks the model's own id column, and shows no sign of the same ids."""
    column = model.card.training_schema.group_column
    if column is None or model.provenance is None or files.seen.all():
        return None
    is_generic = bool(match_header_patterns(("group", *PATIENT_HEADERS), [column]))
    if is_generic or is_same_column(column, files.schema.group_column):
        return None
    if model.provenance.is_training_patient(files).any():
        return None
    return (
        f"The model's patient ids came from the column '{column}'. {source} has no such column, "
        "and its other ids may be of another kind.",
        f"If a column holds the same kind of id, name it with {Option('group_column')}.",
    )


def _get_training_hashes(model: Model) -> dict[str, set[str]]:
    """Return the content hashes that trained each network and the head, by their index's name."""
    hashes = {
        graph.card.weights_id: set(graph.training_hashes)
        for graph in model.graphs
        if graph.training_hashes
    }
    if model.provenance:
        hashes[model.provenance.name] = set(model.provenance.hashes.astype(str))
    return hashes
