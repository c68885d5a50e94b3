"""What a model was fitted on, in a form that can be shared: no names, and no enumerable ids."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from featboost.samples import Samples
from featboost.samples.identity import list_content_keys
from featboost.samples.normalization import normalize_id
from featboost.samples.pseudonyms import (
    compute_key_fingerprint,
    compute_patient_pseudonyms,
    compute_pseudonym,
)

_MAX_PADDED_WIDTH = 12
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


@dataclass(frozen=True, eq=False)
class Provenance:
    """The training samples' content keys, and their patients' pseudonyms.

    `key` is the fingerprint of the secret key that made the pseudonyms. Format version 2 holds only
    the pseudonyms of ids as they were spelled, so `has_normalized_ids` is false for it.
    """

    hashes: NDArray[np.bytes_]
    patients: NDArray[np.bytes_]
    key: str
    has_normalized_ids: bool = False

    @classmethod
    def from_samples(cls, samples: Samples) -> Self:
        files = samples.subset(samples.file_starts)
        columns = compute_patient_pseudonyms(files, is_training=True)
        pseudonyms = {pseudonym for column in columns for pseudonym in column} - {""}
        return cls(
            np.array(sorted(list_content_keys(files)), bytes),
            np.array(sorted(pseudonyms), bytes),
            compute_key_fingerprint() if pseudonyms else "",
            has_normalized_ids=True,
        )

    @property
    def name(self) -> str:
        """The name of the local index of the training images."""
        return xxhash.xxh3_64_hexdigest(self.hashes.tobytes())

    @property
    def has_patients(self) -> bool:
        return len(self.patients) > 0

    def is_training_patient(self, samples: Samples) -> NDArray[np.bool_]:
        """Return, for each row, whether the model was fitted on its patient."""
        is_known = np.zeros(len(samples), bool)
        if not self.has_patients:
            return is_known
        pseudonyms = set(self.patients.astype(str))
        for column in compute_patient_pseudonyms(samples):
            is_known |= [pseudonym in pseudonyms for pseudonym in column]
        if not self.has_normalized_ids:
            known_ids = {
                patient_id
                for patient_id in set(samples.patients) - {""}
                if not pseudonyms.isdisjoint(map(compute_pseudonym, _list_spellings(patient_id)))
            }
            is_known |= [patient_id in known_ids for patient_id in samples.patients]
        return is_known


def _list_spellings(patient_id: str) -> set[str]:
    """Return `patient_id` with either separator, and with its last number padded to each width."""
    normalized = normalize_id(patient_id)
    spellings = {patient_id}
    if number := _LAST_NUMBER.search(normalized):
        prefix, suffix = normalized[: number.start()], normalized[number.end() :]
        spellings |= {
            prefix + number[0].zfill(width + 1) + suffix for width in range(_MAX_PADDED_WIDTH)
        }
    return {re.sub("[-_]", separator, spelling) for spelling in spellings for separator in "-_"}
