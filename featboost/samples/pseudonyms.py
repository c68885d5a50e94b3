"""Keyed hashes of patient ids, which can be stored and shared but not reversed by enumeration."""

import hashlib
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from featboost.errors import FeatboostError
from featboost.samples.filename_ids import has_running_number_ids
from featboost.samples.normalization import is_placeholder, normalize_id, normalize_spelling
from featboost.samples.table import (
    PATIENT_SOURCES,
    GroupIdSource,
    Samples,
    StringArray,
    make_blank_array,
    make_string_array,
)
from featboost.system import get_home_directory, write_atomically

_DICOM_ID = re.compile("patient-([0-9a-f]{16})")


def compute_pseudonym(patient_id: str) -> str:
    """Return the hash of `patient_id` under the user's key, ignoring only case and whitespace."""
    return _hash_with_key(patient_id, _get_key())


def compute_key_fingerprint() -> str:
    """Return a value that identifies the user's key without revealing it."""
    return compute_pseudonym("")


def make_dicom_ids(patient_id: str) -> tuple[str, str]:
    """Return the stored forms of a DICOM PatientID: of its spelling, and of its normalized id."""
    exact, normalized = map(compute_pseudonym, (patient_id, normalize_id(patient_id)))
    return f"patient-{exact}", f"patient-{normalized}"


def compute_patient_pseudonyms(samples: Samples, is_training: bool = False) -> list[StringArray]:
    """Return every pseudonym of each row's patient, as columns with "" where there is none.

    A model keeps the union of these for its training samples. A cohort's row belongs to a training
    patient if any of its pseudonyms is in that union, whichever source each side's ids came from.

    Parameters
    ----------
    samples : Samples
    is_training : bool
        If true, running numbers in file names are omitted, since they identify nobody elsewhere.

    Returns
    -------
    list of StringArray
    """
    sources = {*PATIENT_SOURCES, GroupIdSource.DICOM_NORMALIZED, GroupIdSource.PATIENT_COLUMN}
    if is_training and has_running_number_ids(samples):
        sources.remove(GroupIdSource.NAME_PART)
    columns = []
    for ids in (ids for source, ids in samples.ids.items() if source in sources):
        key = _get_key()
        forms = {
            patient_id: _list_pseudonyms(patient_id, key, not is_training)
            for patient_id in set(ids)
        }
        for index in range(2 if is_training else 3):
            columns.append(make_string_array(forms[patient_id][index] for patient_id in ids))
    return columns


def assign_dicom_patients(samples: Samples, headers: Mapping[int, tuple[str, str, str]]) -> Samples:
    """Assign pseudonyms from `headers`, which hold some rows' patient, study and instance ids.

    A study stands in for a patient whose id is a placeholder.
    """
    rows_by_id = defaultdict(list)
    for row, (patient_id, study_id, _) in headers.items():
        if not is_placeholder(patient_id):
            rows_by_id[True, patient_id].append(row)
        elif study_id:
            rows_by_id[False, study_id].append(row)
    exact_ids, normalized_ids, file_ids = (make_blank_array(len(samples)) for _ in range(3))
    for (is_patient, dicom_id), rows in rows_by_id.items():
        if is_patient:
            exact_ids[rows], normalized_ids[rows] = make_dicom_ids(dicom_id)
        else:
            exact_ids[rows] = f"study-{compute_pseudonym(dicom_id)}"
        # Machines with different keys agree on this id, whose key only the files contain.
        if instance_id := min(headers[row][2] for row in rows):
            file_ids[rows] = _hash_with_key(dicom_id, instance_id)
    samples = samples.assign_ids(GroupIdSource.DICOM, exact_ids)
    samples = samples.assign_ids(GroupIdSource.DICOM_NORMALIZED, normalized_ids)
    samples = samples.assign_ids(GroupIdSource.DICOM_FILES, file_ids)
    return samples.update_schema(key_fingerprint=compute_key_fingerprint() if rows_by_id else "")


def unify_pseudonyms(samples: Samples) -> Samples:
    """Give each patient one pseudonym, where shards were extracted under different keys."""
    if GroupIdSource.DICOM_FILES not in samples.ids:
        return samples
    for source in samples.ids.keys() & {GroupIdSource.DICOM, GroupIdSource.DICOM_NORMALIZED}:
        pairs = list(zip(samples.ids[GroupIdSource.DICOM_FILES], samples.ids[source], strict=True))
        first_ids = {file_id: dicom_id for file_id, dicom_id in reversed(pairs) if dicom_id}
        new_ids = {
            dicom_id: first_ids[file_id] for file_id, dicom_id in pairs if file_id and dicom_id
        }
        samples = samples.assign_ids(
            source, (new_ids.get(dicom_id, dicom_id) for _, dicom_id in pairs)
        )
    return samples


def _list_pseudonyms(patient_id: str, key: str, has_legacy_form: bool) -> tuple[str, str, str]:
    """Return the exact and normalized pseudonyms, and the form that version 2 models hold of DICOM."""
    if not patient_id:
        return "", "", ""
    exact = _hash_with_key(patient_id, key)
    if match := _DICOM_ID.fullmatch(patient_id):
        return exact, match[1], ""
    legacy = _hash_with_key(f"patient-{exact}", key) if has_legacy_form else ""
    return exact, _hash_with_key(normalize_id(patient_id), key), legacy


def _hash_with_key(patient_id: str, key: str) -> str:
    message = f"{key}\0{normalize_spelling(patient_id)}".encode(errors="replace")
    return hashlib.sha256(message).hexdigest()[:16]


def _get_key() -> str:
    return _load_key(os.environ.get("FEATBOOST_KEY"), os.environ.get("FEATBOOST_HOME"))


@cache
def _load_key(environment_key: str | None, home_directory: str | None) -> str:
    """Return the user's key, creating it on first use. `home_directory` only keys the cache."""
    if environment_key:
        return environment_key
    from filelock import FileLock

    try:
        path = Path(get_home_directory(), "key")
        if not path.exists():
            with FileLock(path.with_suffix(".lock")), write_atomically(path) as partial_path:
                partial_path.touch(0o600)
                # Another process may have created the key while this one waited for the lock.
                key = path.read_bytes() if path.exists() else secrets.token_hex().encode()
                partial_path.write_bytes(key)
        return path.read_text().strip()
    except OSError as error:
        raise FeatboostError(
            f"The key for patient pseudonyms cannot be stored in {error.filename}: {error.strerror}.\n"
            "Set FEATBOOST_HOME to a writable directory, or FEATBOOST_KEY to a long secret."
        ) from error
