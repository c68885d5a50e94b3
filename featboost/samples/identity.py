"""The identity of a sample: a hash of its pixels or imported features.

Unlike `Samples.hashes`, it does not depend on the file's name, format or metadata.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from featboost.samples.table import HashArray, Samples

UNKNOWN_IDENTITY = 0
# Entirely black or white images occur in many patients, and identify none.
BLANK_IDENTITY = 1

# In this range of peak magnitudes, float16 keeps about three significant digits.
_FLOAT16_PEAK_RANGE = (2.0**-6, 2.0**15)


def hash_pixels(pixels: NDArray[np.uint8]) -> int:
    """Return the row hash of one contiguous network input."""
    first_value = pixels.flat[0]
    if first_value in (0, 255) and (pixels == first_value).all():
        return BLANK_IDENTITY
    return xxhash.xxh3_64_intdigest(pixels.data)


def hash_features(features: NDArray[np.float32]) -> HashArray:
    """Return the row hashes of one slide's imported `features`.

    They are equal for a copy in float16, which is how STAMP stores features.
    """
    peak = max(features.max(), -features.min())
    fits_float16 = _FLOAT16_PEAK_RANGE[0] <= peak <= _FLOAT16_PEAK_RANGE[1]
    values = features.astype("<f2" if fits_float16 else "<f4", order="C")
    return np.array([xxhash.xxh3_64_intdigest(row.data) for row in values], np.uint64)


def assign_identities(samples: Samples, row_hashes: HashArray) -> Samples:
    """Give all rows of each image, slide or volume one identity.

    It is the sum of their `row_hashes` modulo 2**64, so it does not depend on the order of the
    rows, and samples that share only some tiles or slices differ.
    """
    if not len(samples):
        return samples
    start_indices = samples.file_starts
    is_blank = row_hashes == BLANK_IDENTITY
    identities = np.add.reduceat(np.where(is_blank, 0, row_hashes), start_indices)
    identities[np.logical_and.reduceat(is_blank, start_indices)] = BLANK_IDENTITY
    is_incomplete = np.logical_or.reduceat(row_hashes == UNKNOWN_IDENTITY, start_indices)
    identities[is_incomplete] = UNKNOWN_IDENTITY
    row_counts = np.diff(start_indices, append=len(samples))
    return replace(samples, identities=np.repeat(identities, row_counts))


def list_content_keys(samples: Samples) -> set[str]:
    """Return the file hash and the identity of each image, slide or volume that is not blank."""
    rows = samples.file_starts
    rows = rows[samples.identities[rows] != BLANK_IDENTITY]
    identities = set(samples.identities[rows].tolist()) - {UNKNOWN_IDENTITY}
    return {*samples.hashes[rows].tolist(), *map(_format_identity, identities)}


def is_known_content(samples: Samples, content_keys: Set[str]) -> NDArray[np.bool_]:
    """Return whether each row's file hash or identity is among `content_keys`."""
    identities, inverse = np.unique(samples.identities, return_inverse=True)
    has_identity = np.array(
        [_format_identity(identity) in content_keys for identity in identities.tolist()], bool
    )
    has_hash = np.array([file_hash in content_keys for file_hash in samples.hashes], bool)
    is_known: NDArray[np.bool_] = has_identity[inverse] | has_hash
    return is_known & (samples.identities != BLANK_IDENTITY)


def is_identity_key(content_key: str) -> bool:
    """Return whether `content_key` is an identity, and not a file hash."""
    return content_key.startswith("id:")


def _format_identity(identity: int) -> str:
    return f"id:{identity:016x}"
